"""Doccano's JSON, JSON Lines and CSV exports, which include unannotated examples."""

import re
from collections.abc import Iterator
from typing import Any

from rnnhub.data.columns import TEXT_COLUMNS, Row, find_matching_columns, is_blank, parse_list
from rnnhub.data.formats.annotation_tools.export import Export
from rnnhub.data.formats.cell_types import is_date

_CSV_SEPARATOR = re.compile(r"(?<=\S)#(?=[^#\s])")  # "C#" and "issue #1" are single labels


def parse_export(columns: list[str], rows: Iterator[Row]) -> Export | None:
    """Parse a Doccano export. Return None if the table lacks its columns."""
    has_intents = {"text", "cats", "entities"} <= set(columns)
    is_current = {"id", "text", "Comments"} <= set(columns)
    is_legacy = (
        columns[:2] == ["id", "data"] and "label" in columns and not find_matching_columns(columns, TEXT_COLUMNS)
    )
    if not (has_intents or is_current or is_legacy):
        return None
    examples = [row._replace(cells=dict(row.cells)) for row in rows]
    if is_legacy and all(is_date(row.cells.get("data")) for row in examples):  # "data" means "date" in many languages
        return None
    if has_intents and any(isinstance(row.cells.get("cats"), dict) for row in examples):  # spaCy's category scores
        return None
    span_columns = ["entities"] if "entities" in columns else []
    label_columns = ["cats"] if has_intents else []
    if "label" in columns:
        has_spans = any(_is_span_list(row.cells.get("label")) for row in examples)
        (span_columns if has_spans else label_columns).append("label")
    for column in label_columns:
        label_lists = [_list_labels(row.cells.get(column)) for row in examples]
        # An empty list is a negative example where labels are independent, and otherwise an unannotated example.
        label_names = {str(label) for labels in label_lists for label in labels}
        allows_empty = len(label_names) == 1 or any(len(labels) > 1 for labels in label_lists)
        for row, labels in zip(examples, label_lists, strict=True):
            row.cells[column] = labels if labels or allows_empty else None
            if column == "cats":
                row.cells.setdefault("intent", labels)
    return Export(examples, [], label_columns, span_columns, "text" if "text" in columns else "data")


def _is_span_list(value: Any) -> bool:
    return isinstance(value := parse_list(value), list) and any(isinstance(item, list | tuple | dict) for item in value)


def _list_labels(value: Any) -> list[Any]:
    if isinstance(value := parse_list(value), list):
        return value
    return [] if is_blank(value) else _CSV_SEPARATOR.split(value) if isinstance(value, str) else [value]
