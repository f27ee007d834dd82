"""JSON and JSON Lines files."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rnnhub.data.columns import Row
from rnnhub.data.formats.files import format_line_location, read_lines
from rnnhub.utils.errors import RnnhubError


def read_json_rows(path: Path, encoding: str) -> Iterator[Row]:
    """Yield the objects of one array, or one object per line: both layouts occur under either suffix."""
    lines = itertools.dropwhile(lambda line: not line[1].strip(), read_lines(path, encoding))
    for index, (line, text) in enumerate(lines):
        if index == 0 and text.lstrip().startswith("["):
            items = _parse_json("\n".join([text, *(later_text for _, later_text in lines)]), path, line)
            yield from (_to_row(f"{path.name} item {number}", item) for number, item in enumerate(items, 1))
        elif text.strip():
            yield _to_row(format_line_location(path, line), _parse_json(text, path, line))


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)  # accepts a literal tab inside a string
    except json.JSONDecodeError as error:
        line, reason = line + error.lineno - 1, f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        reason = "a number is too long, or the nesting too deep"
    location = format_line_location(path, line)
    raise RnnhubError(f"{location} is not valid JSON: {reason}. Give one object per line, or one array.")


def _to_row(location: str, item: object) -> Row:
    if not isinstance(item, dict):
        raise RnnhubError(f'{location} is not a JSON object such as {{"text": ...}}.')
    return Row(location, item)
