"""Label Studio's JSON, JSON-MIN and CSV exports: one row for each annotation of a task."""

from collections.abc import Iterator
from typing import Any

from rnnhub.data.columns import (
    LABEL_COLUMNS,
    TEXT_COLUMNS,
    Row,
    find_matching_columns,
    is_blank,
    parse_list,
    parse_mapping,
)
from rnnhub.data.formats.annotation_tools.export import Export
from rnnhub.utils.errors import RnnhubError

_METADATA_COLUMNS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}


def parse_export(columns: list[str], rows: Iterator[Row]) -> Export | None:
    """Parse a Label Studio export. Return None for any other table."""
    if {"annotator", "annotation_id", "lead_time"} <= set(columns):
        return _parse_minimal_export(columns, list(rows))
    if "data" in columns and {"annotations", "completions"} & set(columns):
        tasks = list(rows)
        if all(isinstance(task.cells.get("data"), dict) for task in tasks):
            return _parse_full_export(tasks)
    return None


def parse_choices(value: Any) -> Any:
    """Unwrap {"choices": [...]}, the minimal exports' form for several labels. Return other values unchanged."""
    match parse_mapping(value):
        case {"choices": list(choices)}:
            return choices
    return value


def _parse_full_export(tasks: list[Row]) -> Export:
    annotated: list[tuple[Row, dict[str, list[Any]]]] = []
    excluded_rows = []
    control_types: dict[str, str] = {}  # by the control's from_name
    for task in tasks:
        row = task._replace(cells=task.cells["data"])
        if not (annotations := _list_gold_results(task)):
            excluded_rows.append(row)
        for results in annotations:
            values: dict[str, list[Any]] = {}
            for name, control_type, items in filter(None, map(_parse_result, results)):
                values.setdefault(name, []).extend(items)
                control_types[name] = control_type
            annotated.append((row, values))
    # An imported field that has a control's name is a pre-annotation, which is overwritten.
    rows = [
        row._replace(cells=row.cells | {name: values.get(name, []) for name in control_types})
        for row, values in annotated
    ]
    label_columns = [name for name, control_type in control_types.items() if control_type == "choices"]
    span_columns = [name for name in control_types if name not in label_columns]
    return _build_export(rows, excluded_rows, label_columns, span_columns)


def _parse_result(result: Any) -> tuple[str, str, list[Any]] | None:
    """Return the control's name, its type, and its span or choices; None for other results, such as relations."""
    match result:
        case {"type": "labels", "from_name": str(name), "value": dict(span)}:
            return name, "labels", [span]
        case {"type": "choices", "from_name": str(name), "value": {"choices": list(choices), **rest}}:
            return None if "start" in rest else (name, "choices", choices)  # with "start", they describe one span
    return None


def _list_gold_results(task: Row) -> list[list[Any]]:
    """Return each submitted annotation's results, or only the ground truth if marked. Predictions are not gold."""
    annotations = task.cells.get("annotations") or task.cells.get("completions") or []
    if not isinstance(annotations, list) or not all(
        isinstance(annotation, dict) and isinstance(annotation.get("result"), list) for annotation in annotations
    ):
        raise RnnhubError(f'{task.location} is not a Label Studio task: each of its annotations needs a "result" list.')
    submitted = [item for item in annotations if not (item.get("was_cancelled") or item.get("skipped"))]
    ground_truth = [item for item in submitted if item.get("ground_truth")]
    return [item["result"] for item in ground_truth or submitted]


def _parse_minimal_export(columns: list[str], rows: list[Row]) -> Export:
    """Infer the control columns from their values and names, since these exports do not identify them."""
    columns = [column for column in columns if column not in _METADATA_COLUMNS]
    span_columns = [column for column in columns if any(_is_span_list(row.cells.get(column)) for row in rows)]
    others = [column for column in columns if column not in span_columns]
    label_columns = [column for column in others if any(_has_choices(row.cells.get(column)) for row in rows)]
    label_columns += [column for column in find_matching_columns(others, LABEL_COLUMNS) if column not in label_columns]
    if not label_columns and len(others) == 2 and len(text_columns := find_matching_columns(others, TEXT_COLUMNS)) == 1:
        label_columns = [column for column in others if column not in text_columns]
    annotated_rows, excluded_rows = list[Row](), list[Row]()
    for row in rows:
        cells = {column: row.cells.get(column) for column in columns}
        for column in (*label_columns, *span_columns):
            value = parse_list(parse_choices(cells[column]))
            cells[column] = [] if is_blank(value) else value if isinstance(value, list) else [value]
        is_annotated = not is_blank(row.cells.get("annotation_id"))
        (annotated_rows if is_annotated else excluded_rows).append(row._replace(cells=cells))
    return _build_export(annotated_rows, excluded_rows, label_columns, span_columns)


def _has_choices(value: Any) -> bool:
    return parse_choices(value) is not value


def _is_span_list(value: Any) -> bool:
    match parse_list(value):
        case [{"start": _, "end": _, "labels": _}, *_]:
            return True
    return False


def _build_export(
    rows: list[Row], excluded_rows: list[Row], label_columns: list[str], span_columns: list[str]
) -> Export:
    for column in label_columns:
        if all(len(row.cells[column]) < 2 for row in rows):  # a single-choice control: no choice is no gold label
            for row in rows:
                row.cells[column] = row.cells[column] or None
    fields = {key for row in rows for key, value in row.cells.items() if isinstance(value, str)}
    return Export(rows, excluded_rows, label_columns, span_columns, fields.pop() if len(fields) == 1 else None)
