"""The columns of a split whose rows may differ in their keys."""

import itertools

from rnnhub.data.formats.tables import TableSettings, is_json
from rnnhub.data.split_source import FileSource, SplitSource

_SAMPLE_ROW_COUNT = 1000


def list_columns(source: SplitSource, settings: TableSettings) -> list[str]:
    """Return the keys of all rows, in order of appearance. Only JSON files lack a schema and are read in full."""
    is_schemaless = isinstance(source, FileSource) and any(map(is_json, source.paths))
    rows = itertools.islice(source.iter_rows(settings), None if is_schemaless else _SAMPLE_ROW_COUNT)
    return list(dict.fromkeys(column for row in rows for column in row.cells))
