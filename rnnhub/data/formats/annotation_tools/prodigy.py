"""Prodigy's `db-out` export, in which a row is gold only if its "answer" is "accept"."""

from collections.abc import Iterator
from typing import Any

from rnnhub.data.columns import Row, is_blank, parse_list
from rnnhub.data.formats.annotation_tools.export import Export
from rnnhub.utils.errors import RnnhubError

_ANSWERS = ("accept", "reject", "ignore")
_LABEL_COLUMNS: tuple[str, ...] = ("accept", "label")  # of the choice and the binary interface
_LABEL_VIEWS = ("classification", "choice")


def parse_export(columns: list[str], rows: Iterator[Row]) -> Export | None:
    """Parse a Prodigy export. Return None unless the table has an "answer" column with only Prodigy's values."""
    if "answer" not in columns:
        return None
    tasks = []
    for row in rows:
        if not is_blank(answer := row.cells.get("answer")) and answer not in _ANSWERS:
            return None
        tasks.append(row)
    if all(is_blank(task.cells.get("answer")) for task in tasks):
        return None
    label_columns = [column for column in _LABEL_COLUMNS if column in columns][:1]
    # In the classification interfaces, spans only highlight a pattern's match.
    has_spans = "spans" in columns and any(
        not label_columns or (parse_list(task.cells.get("spans")) and task.cells.get("_view_id") not in _LABEL_VIEWS)
        for task in tasks
    )
    is_binary = label_columns == ["label"] and not has_spans and _is_binary(tasks)
    gold_rows, excluded_rows = [], []
    for task in tasks:
        answer = task.cells.get("answer")
        if is_blank(answer) or answer == "accept":
            cells = {column: _get_label(task, column) for column in label_columns}
            if has_spans:
                cells["spans"] = _list_spans(task)
            gold_rows.append(task._replace(cells=task.cells | cells))
        elif is_binary and answer == "reject":
            gold_rows.append(task._replace(cells=task.cells | {"label": []}))
        else:
            excluded_rows.append(task)
    if label_columns == ["label"] and not has_spans:
        gold_rows = _merge_accepted_labels(gold_rows)
    return Export(gold_rows, excluded_rows, label_columns, ["spans"] if has_spans else [], is_binary=is_binary)


def _is_binary(tasks: list[Row]) -> bool:
    """Return whether all tasks have the same label, so that the rejected ones are its negative examples."""
    labels = {str(task.cells.get("label")) for task in tasks}
    return len(labels) == 1 and any(task.cells.get("answer") == "reject" for task in tasks)


def _get_label(task: Row, column: str) -> Any:
    """Return the label or the selected options, or None if a single-choice task has no selection."""
    value = parse_list(task.cells.get(column))
    match task.cells.get("config"):
        case {"choice_style": "single"} if value == []:
            return None
    return None if is_blank(value) else value


def _list_spans(task: Row) -> Any:
    if task.cells.get("_view_id") == "ner":
        raise RnnhubError(
            f"{task.location} is from Prodigy's binary ner interface, which leaves the text's other entities unmarked. "
            "Complete the annotations with ner.silver-to-gold."
        )
    if is_blank(spans := parse_list(task.cells.get("spans"))):
        return []
    if not isinstance(spans, list):
        return spans
    return [span for span in spans if not isinstance(span, dict) or span.get("answer", "accept") == "accept"]


def _merge_accepted_labels(rows: list[Row]) -> list[Row]:
    """Merge the rows of one text, since the binary interface writes one row per label."""
    merged, first_rows = [], dict[str, Row]()
    for row in rows:
        label, text = row.cells["label"], row.cells.get("text")
        if isinstance(label, str) and isinstance(text, str):
            row.cells["label"] = [label]
            if (first := first_rows.setdefault(text, row)) is not row:
                first.cells["label"].append(label)
                continue
        merged.append(row)
    return merged
