"""The Hugging Face Hub's rules for a model card's metadata. Nothing here is derived from rnnhub's code.

Sources: the Hub's "Model Cards" and "Licenses" pages, its model card specification (hub-docs/modelcard.md), the
docstring of `huggingface_hub.ModelCardData`, and the pattern that the Hub's error quotes for `dataset.type`.
"""

import re

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from huggingface_hub.utils import HFValidationError, validate_repo_id

# The part of the "Licenses" page that the tests use.
LICENSES = {"apache-2.0", "mit", "bsd-3-clause", "gpl-3.0", "openrail++", "cc0-1.0", "unknown", "other"}
LICENSES |= {"cc-by-2.0", "cc-by-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc-by-nc-4.0", "cc-by-nd-4.0"}
PIPELINE_TAGS = {"automatic-speech-recognition", "feature-extraction", "text-classification", "text-generation"}
PIPELINE_TAGS |= {"time-series-forecasting", "token-classification", "translation", "other"}


class Yaml12Loader(yaml.SafeLoader):
    """The Hub reads YAML 1.2, in which 1e-3 and 08 are numbers."""


Yaml12Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+(e[-+]?\d+)?$"), list("0123456789"))


def matches_pattern(pattern, value):
    return isinstance(value, str) and bool(re.fullmatch(pattern, value, re.ASCII | re.DOTALL))


def is_repository_id(value):
    try:
        validate_repo_id(value)
    except HFValidationError:
        return False
    return matches_pattern(r"(?:[\w-]+/)?[\w.-]+", value)


def get_values(metadata, key):
    values = metadata.get(key, [])
    return values if isinstance(values, list) else [values]


def find_metadata_errors(card):
    match = REGEX_YAML_BLOCK.search(card)
    metadata = yaml.load(match[2], Yaml12Loader) if match else {}
    return [message for is_valid, message in check_metadata(metadata) if not is_valid]


def check_metadata(metadata):
    for value in get_values(metadata, "license"):
        yield value in LICENSES, '"license" must be one of the listed identifiers'
    for value in get_values(metadata, "license_name"):
        yield matches_pattern(r"[a-z0-9.-]+", value), '"license_name" must be a lower-case identifier'
    for value in get_values(metadata, "language"):
        yield matches_pattern("[a-z]{2,3}|code|multilingual", value), '"language" must be an ISO 639 code'
    for value in get_values(metadata, "pipeline_tag"):
        yield value in PIPELINE_TAGS, '"pipeline_tag" must be a task of the Hub'
    for key in ("datasets", "base_model"):
        yield all(map(is_repository_id, get_values(metadata, key))), f'"{key}" must be a repository id'
    for model in metadata.get("model-index", []):
        yield matches_pattern(".+", model.get("name")), '"model-index.name" must be a string'
        for result in model.get("results", []):
            dataset = result.get("dataset", {})
            yield result.get("task", {}).get("type") in PIPELINE_TAGS, '"task.type" must be a task of the Hub'
            yield is_repository_id(dataset.get("type")), '"dataset.type" must be a repository id'
            yield matches_pattern(".+", dataset.get("name")), '"dataset.name" must be a string'
            for metric in result.get("metrics") or [{}]:
                yield matches_pattern(".+", metric.get("type")), '"metrics.type" must be a string'
                yield isinstance(metric.get("value"), int | float | str), '"metrics.value" is required'
