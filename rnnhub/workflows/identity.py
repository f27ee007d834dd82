"""Run identity: the inputs that determine a run's result, used to decide whether an output directory resumes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rnnhub.data.split_source import hash_files
from rnnhub.hub.manifest import TOKENIZER_NAME, WEIGHTS_NAME, Manifest
from rnnhub.hub.resolve import get_public_name
from rnnhub.training.publishing import get_recipe_sections
from rnnhub.utils.cache import compute_digest
from rnnhub.utils.paths import expand_user_path, is_hub_id
from rnnhub.workflows.plan import HARDWARE_KEYS, TrainingPlan


@dataclass(frozen=True)
class RunIdentity:
    """The values that a run stores in its stamp, run.json."""

    values: Mapping[str, Any] = field(default_factory=dict)  # JSON values, by keys that can be shown to the user
    optional_keys: frozenset[str] = frozenset()  # a stamp from an earlier version may lack these and still match

    def describe_change(self, stamp: Mapping[str, Any]) -> str | None:
        """Describe the first difference from an earlier run's `values`, or return None if there is none."""
        for key in {**stamp, **self.values}:
            previous, current = stamp.get(key), self.values.get(key)
            if previous != current and (key in stamp or key not in self.optional_keys):
                is_digest = " " in key  # such as "the train data"
                return f"{key} has changed" if is_digest else f"{key} was {previous!r} and is now {current!r}"
        return None


def compute_identity(plan: TrainingPlan) -> RunIdentity:
    """Compute the identity from all settings, defaults included, and from the content of the data and model files."""
    values = {
        key: value for key, value in get_settings(plan).items() if key.removeprefix("trainer.") not in HARDWARE_KEYS
    }
    values |= {f"the {split} data": fingerprint for split, fingerprint in plan.data.fingerprints.items()}
    optional_digests = {}
    if plan.base:
        manifest = Manifest.read(plan.base.directory)
        values["the base model"] = hash_files((name, plan.base.directory / name) for name in manifest.data_files)
        optional_digests["the base model's config"] = compute_digest(manifest.model)
    elif embeddings_digest := _hash_embeddings(plan.recipe.model.get("embeddings")):
        optional_digests["the model.embeddings file"] = embeddings_digest
    if plan.recipe.teacher:  # its weights and the transfer text are part of the train data's fingerprint
        optional_digests["the teacher's label set"] = compute_digest(plan.data.teacher.labels)
    serialized = json.dumps(values | optional_digests, default=str)
    return RunIdentity(json.loads(serialized), frozenset({*optional_digests, *_list_default_keys(plan)}))


def get_settings(plan: TrainingPlan) -> dict[str, Any]:
    """Return every setting, keyed as an override is."""
    distill = plan.data.get_public_settings() if plan.recipe.teacher else {}
    sections = get_recipe_sections(plan.module, plan.data) | {"distill": distill, "trainer": plan.recipe.trainer}
    flat = {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}
    models = {key: get_public_name(name) for key in ("base", "teacher") if (name := getattr(plan.recipe, key))}
    return {"task": plan.recipe.task, "base": None, "seed": plan.recipe.seed} | models | flat


def _list_default_keys(plan: TrainingPlan) -> list[str]:
    """List the settings that the recipe omits or sets to their defaults."""
    sections = {"model": plan.module.config, "data": plan.data.settings, "optim": plan.module.optim}
    if plan.recipe.teacher:
        sections["distill"] = plan.data.distill
    return [
        f"{section}.{name}"
        for section, settings in sections.items()
        for name, info in type(settings).model_fields.items()
        if name not in getattr(plan.recipe, section)
        or getattr(settings, name) == info.get_default(call_default_factory=True)
    ]


def _hash_embeddings(source: str | None) -> str | None:
    """Hash the embeddings at a local path, or return None. A missing file is reported when it is loaded."""
    if not source or is_hub_id(source):
        return None
    path = expand_user_path(source)
    paths = [path / TOKENIZER_NAME, path / WEIGHTS_NAME] if path.is_dir() else [path]
    return hash_files(("embeddings", path) for path in paths) if all(path.is_file() for path in paths) else None
