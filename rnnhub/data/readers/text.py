"""The reader of unlabeled texts."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rnnhub.data.columns import find_text_column, get_cell, to_text
from rnnhub.data.formats.files import format_line_location, read_lines
from rnnhub.data.formats.tables import TextSettings
from rnnhub.data.split_source import SplitSource, get_text_files


class TextRecord(NamedTuple):
    location: str
    text: str  # without its last line break


def read_texts(source: SplitSource, settings: TextSettings) -> Iterator[TextRecord]:
    """Yield a text file's lines, including blank ones, or the cells of a table's text column."""
    if paths := get_text_files(source, settings, TextSettings):
        for path in paths:
            for line_number, line in read_lines(path, settings.encoding):
                yield TextRecord(format_line_location(path, line_number), line)
        return
    rows = source.iter_rows(settings)
    if (first_row := next(rows, None)) is None:
        return
    column = find_text_column(first_row, settings.text_column, "data.text_column")
    for row in itertools.chain([first_row], rows):
        text = to_text(get_cell(row, column), row.location)
        yield TextRecord(row.location, text.replace("\r\n", "\n").removesuffix("\n"))
