"""Split names and their aliases."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

logger = logging.getLogger(__name__)

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "testa"], "validation"),
    **dict.fromkeys(["test", "testing", "testb"], "test"),
}


def infer_split(path: Path) -> str | None:
    """Return the split of the last alias in the file name, if there is one."""
    words = re.findall("[a-z]+", path.name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def is_split_mapping(source: object) -> TypeGuard[Mapping[Any, Any]]:
    """Return whether `source` maps splits to sources. A DatasetDict is a mapping, but a single source."""
    return isinstance(source, Mapping) and not hasattr(source, "with_format")


def abbreviate_names(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def warn_skipped(name: str, skipped: list[str], reason: str) -> None:
    if skipped:
        logger.warning("Skipping %s of %s: %s.", abbreviate_names(skipped), name, reason)
