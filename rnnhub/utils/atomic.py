"""Atomic file writes: a reader sees either the old content or all of the new."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from rnnhub.utils.temporary import create_temporary_directory


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    with _stage_files(path.parent, [path.name]) as staging_directory:
        yield staging_directory / path.name


def replace_files(directory: Path, contents: dict[str, bytes]) -> None:
    """Flush every file to disk, and then rename them into `directory` in the order of `contents`."""
    with _stage_files(directory, list(contents)) as staging_directory:
        for name, content in contents.items():
            (staging_directory / name).write_bytes(content)


@contextlib.contextmanager
def _stage_files(directory: Path, names: list[str]) -> Iterator[Path]:
    # With the default mode, since on Windows a file keeps the permissions of the directory that it was created in.
    with create_temporary_directory(directory, mode=0o777) as staging_directory:
        yield staging_directory
        for name in names:
            with (staging_directory / name).open("rb+") as file:
                os.fsync(file.fileno())  # a network file system may report a full disk only now
        for name in names:
            (staging_directory / name).replace(directory / name)
