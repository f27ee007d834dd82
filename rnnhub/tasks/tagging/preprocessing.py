"""The tags that a tagger's config implies, for the model and its DataModule alike."""

from typing import Any

from rnnhub.text.schemes import Scheme, build_tag_set


def get_inner_scheme(config: Any) -> Scheme:
    """Return the scheme that the model learns, whichever scheme the data has."""
    return "BIO" if config.scheme == "plain" else "BIOES"


def list_tags(config: Any) -> list[str]:
    """Return the model's output tags. With plain tags, no word is outside a span."""
    return build_tag_set(config.labels, get_inner_scheme(config))[config.scheme == "plain" :]
