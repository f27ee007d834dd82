"""An export's directory. The checksums in export.json distinguish exported files from the user's."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rnnhub.hub.manifest import WEIGHTS_NAME
from rnnhub.utils.atomic import replace_files
from rnnhub.utils.errors import RnnhubError

MANIFEST_FILE = "export.json"
FORMAT = "rnnhub-onnx-1"


def find_replaceable_files(directory: Path, names: Iterable[str]) -> set[str]:
    """Return an earlier export's unmodified files. Raise if `names` would replace any other file."""
    try:
        if (directory / WEIGHTS_NAME).exists():  # a model directory has, or may later get, its own tokenizer.json
            raise RnnhubError(f"{directory} is a model directory. Export to another, such as {directory / 'onnx'}.")
        existing = {path.name for path in directory.iterdir()} if directory.exists() else set()
        checksums = _read_checksums(directory) if MANIFEST_FILE in existing else {}
        recorded = existing & checksums.keys()
        replaceable = {name for name in recorded if _compute_checksum(directory / name) == checksums[name]}
    except OSError as error:
        raise RnnhubError(f"Cannot export to {directory}: {error.strerror}.") from None
    replaceable |= {MANIFEST_FILE} if checksums else set()
    for name in names:
        path = directory / name
        if name not in replaceable and os.path.lexists(path):  # `lexists` also handles case-insensitive file systems
            raise RnnhubError(f"{path} exists and is not an unmodified export file. Choose another directory.")
    return replaceable


def write_export(directory: Path, contents: dict[str, bytes], description: dict[str, Any]) -> list[Path]:
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    text = json.dumps({"format": FORMAT, **description, "sha256": checksums}, indent=2, ensure_ascii=False)
    contents = {MANIFEST_FILE: f"{text}\n".encode(), **contents}
    stale = find_replaceable_files(directory, contents) - contents.keys()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        replace_files(directory, contents)
        for name in stale:
            (directory / name).unlink()
    except OSError as error:
        raise RnnhubError(f"Cannot export to {directory}: {error.strerror}.") from None
    return [directory / name for name in sorted(contents)]


def _read_checksums(directory: Path) -> dict[str, str]:
    """Return the checksums in export.json, or an empty dict if that is not an export's manifest."""
    try:
        description = json.loads((directory / MANIFEST_FILE).read_bytes())
        return dict(description["sha256"]) if description["format"] == FORMAT else {}
    except (ValueError, TypeError, KeyError):
        return {}


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
