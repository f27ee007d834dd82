"""The on-disk cache: directories that are created once under a file lock, verified by checksum and pruned."""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs

from rnnhub.utils.checksums import compute_crc, get_cached_crc
from rnnhub.utils.resources import PACKAGE_DIRECTORY
from rnnhub.utils.temporary import create_temporary_directory

MAX_UNUSED_DAYS = 30
ENTRY_MARKER = ".rnnhub-entry.json"  # identifies a cache entry as rnnhub's, and lists its files' checksums


def compute_digest(*parts: object) -> str:
    """Return a 20-character hash of `parts`, each of which must have a stable repr."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@functools.cache
def compute_source_digest(subpackage: str = "") -> str:
    """Hash the Python source under `subpackage`, so that a code change invalidates cache keys that include it."""
    return compute_digest(*(path.read_text("utf-8") for path in sorted((PACKAGE_DIRECTORY / subpackage).rglob("*.py"))))


def get_cache_directory(namespace: str) -> Path:
    """Return a writable directory under `RNNHUB_CACHE` or the user's cache, or a temporary one if that is read-only."""
    directory = Path(os.environ.get("RNNHUB_CACHE") or platformdirs.user_cache_dir("rnnhub")).absolute() / namespace
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()  # os.access ignores Windows' permissions and quotas
    except OSError:
        directory = _get_temporary_cache() / namespace
        directory.mkdir(parents=True, exist_ok=True)
    return directory


@functools.cache
def _get_temporary_cache() -> Path:
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(create_temporary_directory())


def get_cache_entry(namespace: str, key: str, populate: Callable[[Path], object]) -> Path:
    """Return a cache entry's directory, and create it first if it is missing or corrupt.

    Args:
        namespace: The subdirectory of the cache, such as "data".
        key: The entry's name, which must change whenever its content would.
        populate: Writes the entry into an empty directory. One process calls it while the others wait.
    """
    entry = get_cache_directory(namespace) / key
    if not _verify_entry(entry):
        from filelock import FileLock  # imports asyncio, which a cache hit does not need

        with FileLock(f"{entry}.lock"):
            if not _verify_entry(entry):
                _create_entry(entry, populate)
    return entry


def get_expiring_cache_entry(namespace: str, key: str, populate: Callable[[Path], object]) -> Path:
    """Call `get_cache_entry`. Creating an entry also removes those in `namespace` unused for `MAX_UNUSED_DAYS`."""

    def prune_and_populate(directory: Path) -> None:
        _prune_entries(get_cache_directory(namespace))
        populate(directory)

    entry = get_cache_entry(namespace, key, prune_and_populate)
    with contextlib.suppress(OSError):
        os.utime(entry)
    return entry


def _create_entry(entry: Path, populate: Callable[[Path], object]) -> None:
    with create_temporary_directory(entry.parent) as temporary_directory:
        (new_entry := temporary_directory / "new").mkdir(mode=0o700)  # it may contain the user's text
        populate(new_entry)
        # Subdirectories contain audio corpora, which are too large to verify each time; FLAC has its own checksums.
        checksums = {path.name: compute_crc(path) for path in new_entry.iterdir() if path.is_file()}
        (new_entry / ENTRY_MARKER).write_text(json.dumps({"key": entry.name, "crc32": checksums}), "ascii")
        with contextlib.suppress(FileNotFoundError):
            entry.rename(temporary_directory / "corrupt")
        new_entry.rename(entry)


def _read_entry_checksums(entry: Path) -> dict[str, int] | None:
    """Return None unless rnnhub created `entry` under this name, which excludes a user's renamed copy."""
    try:
        marker = json.loads((entry / ENTRY_MARKER).read_bytes())
        return dict(marker["crc32"]) if marker["key"] == entry.name else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _verify_entry(entry: Path) -> bool:
    if (checksums := _read_entry_checksums(entry)) is None:
        return False
    try:
        return all(get_cached_crc(entry / name) == expected for name, expected in checksums.items())
    except OSError:
        return False


def _prune_entries(directory: Path) -> None:
    for entry in directory.glob("*/"):
        with contextlib.suppress(OSError):  # another process may be removing it, or own it
            is_expired = time.time() - entry.stat().st_mtime > MAX_UNUSED_DAYS * 86_400
            if is_expired and not entry.is_symlink() and _read_entry_checksums(entry) is not None:
                with create_temporary_directory(directory) as temporary_directory:
                    entry.rename(temporary_directory / "expired")  # an interrupted rmtree could lose the marker
                Path(f"{entry}.lock").unlink()
