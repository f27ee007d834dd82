"""Label Studio, Prodigy, Doccano and fastText files, converted to the tables that the task readers accept."""

from typing import Any, Literal, TypeVar

from rnnhub.data.columns import normalize_column_name
from rnnhub.data.formats.annotation_tools import doccano, label_studio, prodigy
from rnnhub.data.formats.annotation_tools.export import Export, select_annotated_rows
from rnnhub.data.formats.annotation_tools.fasttext import open_fasttext
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.readers.schema import list_columns
from rnnhub.data.split_source import SplitSource

SettingsT = TypeVar("SettingsT", bound=TableSettings)


def open_annotated(
    source: SplitSource, settings: SettingsT, setting_name: Literal["label_column", "tag_column"]
) -> tuple[SplitSource, SettingsT, list[str]]:
    """Return `source` as a table of gold annotations, `settings` with the format's columns, and the column names."""
    source = open_fasttext(source, settings)
    columns = list_columns(source, settings)
    if (export := _parse_export(source, settings, columns, getattr(settings, setting_name))) is None:
        return source, settings, columns
    source, defaults = select_annotated_rows(export, source, setting_name, getattr(settings, setting_name))
    settings = settings.replace(**{key: value for key, value in defaults.items() if getattr(settings, key) is None})
    return source, settings, list_columns(source, settings)


def read_export(source: SplitSource, settings: TableSettings, label_column: Any = None) -> Export | None:
    """Parse an annotation tool's export. Return None if `source` is an ordinary table."""
    source = open_fasttext(source, settings)
    return _parse_export(source, settings, list_columns(source, settings), label_column)


def _parse_export(source: SplitSource, settings: TableSettings, columns: list[str], requested: Any) -> Export | None:
    if normalize_column_name(requested) == "answer":  # then "accept" and "reject" are the classes
        return None
    exports = (tool.parse_export(columns, source.iter_rows(settings)) for tool in (label_studio, prodigy, doccano))
    return next(filter(None, exports), None)
