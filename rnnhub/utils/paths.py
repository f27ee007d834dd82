"""Local paths and Hugging Face Hub ids."""

import os
import re
from pathlib import Path

_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(@\S+)?", re.ASCII)


def expand_user_path(name: str | os.PathLike[str]) -> Path:
    """Expand "~" to the home directory. Path.expanduser would raise for a file named "~draft.csv"."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_hub_id(name: str) -> bool:
    """Return whether `name` is `owner/repo`. If the owner exists locally, it is a path and must not cause a request."""
    match = _HUB_ID.fullmatch(name)
    return bool(match and not Path(match["owner"]).exists())
