"""Lookup of table columns by name, and conversion of cells to texts, labels and lists."""

import ast
import contextlib
import functools
import json
import logging
import numbers
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rnnhub.utils.errors import RnnhubError

logger = logging.getLogger(__name__)

TEXT_COLUMNS = (
    *("text", "sentence", "review", "content", "comment", "comment_text", "message", "body", "tweet"),
    *("utterance", "query", "document", "文本", "内容", "评论"),
)
LABEL_COLUMNS = ("label", "labels", "class", "category", "sentiment", "intent", "target", "topic", "标签", "类别")
TOKEN_COLUMNS = ("tokens", "words", "token", "word")
TAG_COLUMNS = ("tags", "ner_tags", "ner", "tag", "ner_tag")
SPAN_COLUMNS = ("spans", "entities", "slots")
VECTOR_COLUMNS = ("vector", "embedding", "embeddings")
DATE_COLUMNS = ("timestamp", "datetime", "date_time", "date", "ds", "time", "日期", "时间")
UNLABELED = "-1"  # the label of every row in a GLUE-style test split
# The two inputs of a text-pair task. "text_pair" is the second input beside any other column.
_PAIR_COLUMNS = (
    *((f"{stem}{a}", f"{stem}{b}") for stem in ("sentence", "question", "text") for a, b in ("12", ("_1", "_2"))),
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")),
    *(("question", second) for second in ("sentence", "passage", "context", "text")),
    *(("query", second) for second in ("passage", "document", "text")),
    ("text", "text2"),
    ("text", "text_b"),
    ("premise", "hypothesis"),
)

_STRING_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


class MissingValueError(RnnhubError):
    """A table lacks a required column, or a row has no value in it."""


class Row(NamedTuple):
    location: str  # "reviews.csv line 7"
    cells: dict[str, Any]
    line: int = 0  # in a CSV file, worksheet or data frame, where a skipped number is an empty row


def normalize_column_name(name: object) -> str:
    """Fold the letter case of `name`, and replace its spaces and hyphens with underscores."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def find_matching_columns(columns: Iterable[str], names: Sequence[str]) -> list[str]:
    """Return the `columns` that equal one of `names` after normalization, in the order of `names`."""
    normalized = [(normalize_column_name(column), column) for column in columns]
    return [column for name in map(normalize_column_name, names) for key, column in normalized if key == name]


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Number repeated names: "note", "note (2)"."""
    unique: dict[str, None] = {}
    counts: dict[str, int] = {}  # avoids quadratic time if a name has many repeats
    for name in names:
        numbered = name
        while numbered in unique:
            counts[name] = counts.get(name, 1) + 1
            numbered = f"{name} ({counts[name]})"
        unique[numbered] = None
    return list(unique)


def find_column(
    columns: Iterable[str],
    requested: str | int | None,
    default_names: Sequence[str],
    setting: str,
    location: str = "The table",
) -> str:
    """Return the one column that matches `requested`, or else `default_names`.

    Args:
        columns: The table's column names.
        requested: The name from the user's settings, if any.
        default_names: Standard names. The first takes precedence, and matches of several others are an error.
        setting: The setting that selects the column, for error messages.
        location: The table or row, for error messages.
    """
    columns = list(columns)
    if requested is not None and str(requested) in columns:
        return str(requested)
    names = default_names if requested is None else [str(requested)]
    matches = find_matching_columns(columns, names[:1]) or find_matching_columns(columns, names)
    matches += [f"{name} (2)" for name in matches if f"{name} (2)" in columns]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise RnnhubError(f"{location} has the columns {_format_columns(matches)}. Choose one with {setting}.")
    raise MissingValueError(
        f"{location} has no column {next(iter(names), 'to use')!r}, only {_format_columns(columns)}. "
        f"Choose one with {setting}; if these are not the headers, set data.header to their line, or to false."
    )


def find_text_column(row: Row, requested: str | int | None, setting: str) -> str:
    """Return the `requested` column, or else the only column, or else the one with a standard name for text."""
    if requested is None:
        if len(row.cells) == 1:
            return next(iter(row.cells))
        check_single_text(row.cells, setting, row.location)
    return find_column(row.cells, requested, TEXT_COLUMNS, setting, row.location)


def check_single_text(columns: Iterable[str], setting: str, location: str) -> None:
    """Raise if `columns` hold a text pair, of which a model would read only one text."""
    names = {normalize_column_name(column): column for column in columns}
    for pair in (*_PAIR_COLUMNS, *((first, "text_pair") for first in (*TEXT_COLUMNS, *names) if first != "text_pair")):
        if names.keys() >= set(pair):
            raise RnnhubError(
                f"{location} has a text pair in {names[pair[0]]!r} and {names[pair[1]]!r}, but a model reads one text "
                f"per row. Join them in one column, or set {setting} to read only one."
            )


@functools.lru_cache(1024)  # bounded, because a server reads new data indefinitely
def warn_once(message: str) -> None:
    """Log `message` once, because readers make several passes over a file."""
    logger.warning(message)


@contextlib.contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the messages that `warn_once` logs inside the context."""
    messages: list[str] = []

    def record_message(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return True

    logger.addFilter(record_message)
    try:
        yield messages
    finally:
        logger.removeFilter(record_message)


def _format_columns(columns: Sequence[str]) -> str:
    names = [repr(name if len(name) <= 40 else f"{name[:37]}...") for name in columns[:30]]
    return ", ".join(names) + (" and more" if len(columns) > len(names) else "")


def get_cell(row: Row, column: str) -> Any:
    """Return the value of a column that was found in an earlier row. JSON objects may spell its key differently."""
    if column in row.cells:
        return row.cells[column]
    if matches := find_matching_columns(row.cells, [column]):
        return row.cells[matches[0]]
    raise MissingValueError(f"{row.location} has no {column!r}, which the first row has.")


def is_null(value: object) -> bool:
    """Return whether `value` is None, NaN, or pandas' NA or NaT."""
    return type(value).__name__ in ("NoneType", "NAType", "NaTType") or (
        isinstance(value, numbers.Real) and value != value
    )


def is_blank(value: object) -> bool:
    """Return whether `value` is null or only whitespace. An empty list is not blank."""
    return is_null(value) or not str(value).strip()


def to_text(value: object, location: str) -> str:
    """Format a cell as a spreadsheet displays it: "" for a null, and "1" for 1.0."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeError:  # JSON can encode a lone surrogate, which no tokenizer accepts
            raise RnnhubError(f"{location} holds half of a character (a lone surrogate), as in a cut emoji.") from None
        return value
    if isinstance(value, list | tuple | dict | bytes):
        raise RnnhubError(f"{location} has {value!r:.60}, where text is expected.")
    return "" if is_null(value) else str(int(value) if isinstance(value, float) and value.is_integer() else value)


def to_label(value: object, location: str) -> str:
    """Return one canonical label for 1, 1.0 and "1,0"; for True and "TRUE"; and for composed and decomposed é."""
    label = unicodedata.normalize("NFC", to_text(value, location).strip())
    if integer := re.fullmatch(r"(-?\d+)[.,]00?", label):
        return integer[1]
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", label):  # the format of numpy.savetxt
        return to_text(float(label), location)
    return label.lower() if label.lower() in ("true", "false") else label


def normalize_label(label: str) -> str:
    """Return a comparison key that ignores letter case, character width and a trailing period."""
    return re.sub(r"(?<=\w)[.。]$", "", unicodedata.normalize("NFKC", label).casefold())


def parse_mapping(value: Any) -> Any:
    """Parse a dict that a CSV cell holds in JSON or Python syntax. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        match parse_list(f"[{value}]"):
            case [dict() as mapping]:
                return mapping
    return value


def parse_list(value: Any) -> Any:
    """Parse a list that a CSV cell holds in JSON, Python or NumPy syntax. Return any other value unchanged."""
    if not isinstance(value, str) or not (text := value.strip()).startswith("[") or not text.endswith("]"):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if re.fullmatch(r"\[[\d\s]+\]", text):
        return text[1:-1].split()
    # NumPy omits the commas, and Python would concatenate adjacent strings.
    text = re.sub(rf"""({_STRING_LITERAL})(\s+(?=['"]))?""", lambda match: match[1] + ("," if match[2] else ""), text)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return list(ast.literal_eval(text))
    return value
