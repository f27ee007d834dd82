"""A model card's YAML metadata, with only ids that the Hugging Face Hub accepts. It validates them on every push."""

import itertools
import re
import unicodedata
from typing import Any

import yaml

from rnnhub.hub.licenses import HUB_LICENSES
from rnnhub.hub.manifest import ModelCardData
from rnnhub.text.languages import get_language_code

MAX_ID_LENGTH = 96  # of a repository's name
_FRONT_MATTER = re.compile(r"\A(?:\ufeff)?---\r?\n(.*?\n)---\r?\n", re.DOTALL)


class _Dumper(yaml.SafeDumper):
    """A dumper that also quotes names such as 1e-3 or 08: strings in PyYAML's YAML 1.1, but numbers in YAML 1.2."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|0o[0-7]+)$"), list("-+.0123456789")
)


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def build_metadata(about: ModelCardData, name: str, hub_task: str) -> dict[str, Any]:
    results = [
        {
            "task": {"type": hub_task},
            "dataset": {"type": make_dataset_id(dataset), "name": dataset, "split": split},
            "metrics": [{"type": score.metric, "value": score.value} for score in scores],
        }
        for (dataset, split), scores in itertools.groupby(about.scores, lambda score: (score.dataset, score.split))
    ]
    return {
        "library_name": "rnnhub",
        "pipeline_tag": hub_task,
        **_build_language_fields(about.language),
        **_build_license_fields(about.license),
        **({"model-index": [{"name": name, "results": results}]} if results else {}),
    }


def upgrade_metadata(card: str, about: ModelCardData) -> str:
    """Convert to valid ids the values that an earlier rnnhub copied from `about` into `card`. Keep a user's edits."""
    if not (match := _FRONT_MATTER.match(card)):
        return card
    try:
        original = yaml.safe_load(match[1])
        upgraded = _upgrade_fields(yaml.safe_load(match[1]), about)
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError):
        return card  # its structure was edited, so the Hub's validation reports any error
    return card if upgraded == original else f"---\n{dump_yaml(upgraded)}---\n{card[match.end() :]}"


def _upgrade_fields(metadata: dict[str, Any], about: ModelCardData) -> dict[str, Any]:
    copied_values = about.model_dump(mode="json", include={"language", "license"})
    replacements = {"language": _build_language_fields(about.language), "license": _build_license_fields(about.license)}
    upgraded: dict[str, Any] = {}
    for key, value in metadata.items():
        if key in copied_values and value == copied_values[key]:
            for field, replacement in replacements[key].items():
                upgraded.setdefault(field, replacement)  # the card may have the user's own license_name
        else:
            upgraded[key] = value
    for model in upgraded.get("model-index", ()):
        for dataset in (result["dataset"] for result in model["results"]):
            if dataset["type"] == dataset["name"]:
                dataset["type"] = make_dataset_id(dataset["name"])
    return upgraded


def make_dataset_id(name: str) -> str:
    """Convert `name` to the syntax of a repository id: "my orders.jsonl" becomes "my-orders.jsonl"."""
    owner, repository = match.groups() if (match := re.fullmatch(r"([\w-]+)/([^/]+)", name)) else ("", name)
    return "/".join(filter(None, [_make_slug(owner), _make_slug(repository) or "custom"]))


def get_language_id(language: str) -> str | None:
    """Return the ISO 639 code for a value such as "en", "zh-CN" or "English", or None if it is unknown."""
    language = language.strip().lower()
    if match := re.fullmatch(r"(code|multilingual)|([a-z]{2,3})([-_][a-z0-9]{2,8})*", language):
        return match[1] or match[2]
    return get_language_code(language)


def _build_language_fields(language: str | tuple[str, ...] | None) -> dict[str, Any]:
    values = (language,) if isinstance(language, str) else language or ()
    ids = list(dict.fromkeys(filter(None, map(get_language_id, values))))
    tags = [value.strip().replace("_", "-") for value in values if get_language_id(value) and re.search("[-_]", value)]
    fields = {"language": ids[0] if ids and isinstance(language, str) else ids, "language_bcp47": tags}
    return {key: value for key, value in fields.items() if value}


def _build_license_fields(license_name: str) -> dict[str, str]:
    """Map a license that the Hub does not list to "other", with the `license_name` that the Hub then requires."""
    slug = _make_slug(license_name.replace("_", "-")).lower()
    for license_id in (license_name.lower(), slug or "unknown"):
        if license_id in HUB_LICENSES - {"other"}:
            return {"license": license_id}
    return {"license": "other", "license_name": "mixed-or-restricted" if slug == "other" else slug}


def _make_slug(text: str) -> str:
    """Return ASCII words joined by single hyphens or dots, without the suffix ".git", which the Hub rejects."""
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    slug = "-".join(re.findall(r"\w+(?:\.\w+)*", unaccented, re.ASCII))[:MAX_ID_LENGTH].rstrip(".-")
    return re.sub(r"\.git$", "-git", slug)
