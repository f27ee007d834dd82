"""The reader of texts with one label or several."""

import itertools
import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from pydantic import Field

from rnnhub.data.columns import (
    LABEL_COLUMNS,
    TEXT_COLUMNS,
    UNLABELED,
    MissingValueError,
    Row,
    check_single_text,
    find_column,
    get_cell,
    normalize_column_name,
    parse_list,
    to_label,
    to_text,
)
from rnnhub.data.formats.annotation_tools import open_annotated
from rnnhub.data.formats.annotation_tools.label_studio import parse_choices
from rnnhub.data.formats.spans import to_list
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.split_source import SplitSource
from rnnhub.utils.errors import RnnhubError

_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class LabeledTextSettings(TableSettings):
    """The columns of a text classification table."""

    text_column: str | int | None = Field(
        None, description="The text column; by default `text`, `sentence`, `review` or similar, or the only other one."
    )
    label_column: str | int | Annotated[list[str | int], Field(min_length=1)] | None = Field(
        None,
        description="The label column, or a list of 0/1 columns with one per label; "
        "by default `label`, `class`, `category` or similar.",
    )
    label_separator: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="The separator between several labels in one cell."
    )


class LabeledText(NamedTuple):
    location: str
    text: str
    label: str | list[str]  # a list, which may be empty, means multi-label


def read_labeled_texts(source: SplitSource, settings: LabeledTextSettings) -> Iterator[LabeledText]:
    """Yield the texts and labels of `source`. The first row determines their columns."""
    source, settings, columns = open_annotated(source, settings, "label_column")
    rows = source.iter_rows(settings)
    if (first_row := next(rows, None)) is None:
        return
    if settings.text_column is None:
        check_single_text(columns, "data.text_column", source.name)
    requested = settings.label_column
    label_columns = [
        find_column(first_row.cells, name, LABEL_COLUMNS, "data.label_column", first_row.location)
        for name in to_list(requested)
    ]
    text_column = _find_text_column(first_row, label_columns, settings.text_column)
    for row in itertools.chain([first_row], rows):
        label: str | list[str]
        if isinstance(requested, list):
            label = [column.strip() for column in label_columns if _is_flagged(row, column)]
        else:
            label = _parse_labels(row, label_columns[0], settings.label_separator)
        yield LabeledText(row.location, to_text(get_cell(row, text_column), row.location), label)


def _find_text_column(row: Row, label_columns: list[str], requested: str | int | None) -> str:
    other_columns = [column for column in row.cells if column not in label_columns]
    # The only other column is the text regardless of its name, unless it is a row id.
    if requested is None and len(other_columns) == 1:
        value = row.cells[column := other_columns[0]]
        is_id = re.search(r"(^|_)(id|index)$", normalize_column_name(column))
        if not is_id and isinstance(value, str) and any(map(str.isalpha, value)):
            return column
    return find_column(row.cells, requested, TEXT_COLUMNS, "data.text_column", row.location)


def _parse_labels(row: Row, column: str, separator: str | None) -> str | list[str]:
    value = parse_list(parse_choices(get_cell(row, column)))
    if separator and not isinstance(value, list):
        value = [item for item in to_text(value, row.location).split(separator) if item.strip()]
    names = [to_label(item, row.location) for item in to_list(value)]
    if "" in names:
        raise MissingValueError(f"{row.location} has no label in {column!r}: it is empty, or marked as unlabeled (-1).")
    if not isinstance(value, list):
        return names[0]
    if len(set(names)) < len(names) and set(names) <= {"0", "1"}:
        raise RnnhubError(
            f"{row.location} has a list of 0s and 1s in {column!r}. "
            "List the labels' names there, or give each label a column and list those in data.label_column."
        )
    return list(dict.fromkeys(names))


def _is_flagged(row: Row, column: str) -> bool:
    flag = to_label(get_cell(row, column), row.location)
    if flag.lower() not in _FLAGS:
        error_class = MissingValueError if flag in ("", UNLABELED) else RnnhubError
        raise error_class(
            f"{row.location} has {flag!r:.40} in {column!r}, but data.label_column lists columns of 0 and 1."
        )
    return _FLAGS[flag.lower()]
