"""Temporary directories that are removed even if their process is killed."""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

TEMPORARY_PREFIX = ".rnnhub-tmp-"
_LOCK, _CONTENT = "lock", "content"


@contextlib.contextmanager
def create_temporary_directory(parent: Path | None = None, mode: int = 0o700) -> Iterator[Path]:
    """Yield an empty directory under `parent`, by default the system's temporary directory.

    It is removed on exit. If the process is killed, the next call with the same `parent` removes it.
    """
    from filelock import FileLock  # imports asyncio, which a warm start does not need

    parent = parent or Path(tempfile.gettempdir())
    _remove_abandoned_directories(parent)
    root = parent / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:12]}"
    root.mkdir(mode)
    try:
        with FileLock(root / _LOCK, thread_local=False):
            (root / _CONTENT).mkdir()  # after locking, so content with a free lock has no live owner
            try:
                yield root / _CONTENT
            finally:
                shutil.rmtree(root / _CONTENT, ignore_errors=True)
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _remove_abandoned_directories(parent: Path) -> None:
    from filelock import FileLock

    for root in parent.glob(f"{TEMPORARY_PREFIX}*"):
        with contextlib.suppress(OSError):  # includes filelock.Timeout: the owner is running
            if not root.is_symlink() and (root / _CONTENT).is_dir():
                with FileLock(root / _LOCK, blocking=False):
                    shutil.rmtree(root / _CONTENT, ignore_errors=True)
                shutil.rmtree(root)
