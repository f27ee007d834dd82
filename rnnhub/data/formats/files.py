"""Bytes and lines of plain or gzipped files, with errors that name the file and line."""

import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from rnnhub.utils.errors import RnnhubError


def get_format(path: Path) -> str:
    """Return the suffix that identifies the format: ".csv" for "Reviews.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_line_location(path: Path, number: int) -> str:
    return f"{path.name} line {number}"


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for binary reading, with decompression if its suffix is .gz."""
    if path.is_dir():
        raise RnnhubError(f"{path} is a directory, but a file is expected.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield cast(IO[bytes], stream)
    except FileNotFoundError:
        raise RnnhubError(f"No such file: {path}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise RnnhubError(f"{path} is corrupt, or is not a gzip file: {error}.") from None
    except OSError as error:
        raise RnnhubError(f"Cannot read {path}: {error.strerror or summarize_error(error)}.") from None


def read_lines(path: Path, encoding: str = "utf-8", *, keep_endings: bool = False) -> Iterator[tuple[int, str]]:
    """Yield (line number, text) from 1. LF and CRLF end a line, and so does CR in a file without LF between lines.

    With `keep_endings`, every LF, CRLF and CR ends a line and stays in it, for parsers whose fields can span lines.
    """
    with open_bytes(path) as stream:
        yield from decode_lines(stream, str(path), encoding, keep_endings=keep_endings)


def decode_lines(
    stream: IO[bytes], name: str, encoding: str = "utf-8", *, keep_endings: bool = False
) -> Iterator[tuple[int, str]]:
    """Apply `read_lines` to an open `stream`, which error messages call `name`."""
    try:
        # A strict decoder fails per buffer, before the invalid line. Escaped bytes are detected per line.
        file = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="" if keep_endings else "\n")
    except LookupError:
        raise RnnhubError(f"Unknown encoding {encoding!r} in data.encoding. Try utf-8, gbk or latin-1.") from None
    number = 1
    try:
        with file:
            for line in file if keep_endings else _strip_endings(file):
                line.encode()  # fails on an escaped byte
                yield number, line.removeprefix("\ufeff") if number == 1 else line
                number += 1
    except UnicodeError:
        raise RnnhubError(
            f"{name} line {number} is not valid {encoding}. "
            "Set data.encoding to the file's encoding, such as gbk, cp1252 or utf-16."
        ) from None


def _strip_endings(lines: Iterator[str]) -> Iterator[str]:
    """Strip the endings of `lines`. They were split at LF, so a file with CR endings is a single line."""
    head = list(itertools.islice(lines, 1))
    if head and "\r" in head[0].rstrip("\r\n"):  # otherwise no lookahead, which would block on a pipe
        head += itertools.islice(lines, 1)
        if len(head) == 1:
            head = head[0].removesuffix("\n").removesuffix("\r").split("\r")
    return (line.rstrip("\r\n") for line in itertools.chain(head, lines))


def summarize_error(error: BaseException) -> str:
    """Return the first line of another library's error message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
