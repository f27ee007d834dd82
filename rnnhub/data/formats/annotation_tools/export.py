"""The common representation of annotation tools' exports."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rnnhub.data.columns import MissingValueError, Row, find_matching_columns, warn_once
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.split_source import SplitSource
from rnnhub.utils.errors import RnnhubError


@dataclasses.dataclass(frozen=True)
class Export:
    """A tool's export as a flat table. A cell of None in an annotation column means that it has no gold value."""

    rows: list[Row]
    excluded_rows: list[Row]  # rejected, ignored or never annotated
    label_columns: list[str]
    span_columns: list[str]
    text_column: str | None = None  # None selects a column with a default name
    is_binary: bool = False  # whether every row accepts or rejects one and the same label


@dataclasses.dataclass(frozen=True)
class _SelectedRows(SplitSource):
    source: SplitSource
    selected: list[Row]

    def compute_fingerprint(self) -> str:
        return self.source.compute_fingerprint()

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        return iter(self.selected)


def select_annotated_rows(
    export: Export, source: SplitSource, setting_name: str, requested: Any
) -> tuple[SplitSource, dict[str, Any]]:
    """Return the rows with a gold value in the `requested` or the tool's own column, and the settings to read them."""
    candidates = export.span_columns if setting_name == "tag_column" else export.label_columns
    if requested is not None:
        candidates = find_matching_columns(candidates, [str(requested)])
    if len(candidates) > 1:
        raise RnnhubError(
            f"{source.name} has the annotations {', '.join(map(repr, candidates)):.200}. "
            f"Choose one with data.{setting_name}."
        )
    column = next(iter(candidates), None)  # if None, the reader looks for the column as in any table
    rows = [row for row in export.rows if column is None or row.cells.get(column) is not None]
    if not rows:
        raise MissingValueError(f"{source.name} has no accepted annotations. Check it, and data.{setting_name}.")
    if skipped_count := len(export.excluded_rows) + len(export.rows) - len(rows):
        warn_once(f"{source.name}: skipping {skipped_count:,} rows that are rejected, ignored or not annotated.")
    return _SelectedRows(source.name, source, rows), {setting_name: column, "text_column": export.text_column}
