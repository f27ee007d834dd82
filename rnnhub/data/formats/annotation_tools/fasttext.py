"""fastText's supervised format: a text per line, with each label as a word that starts with __label__."""

import dataclasses
import re
from collections.abc import Iterator

from rnnhub.data.columns import Row
from rnnhub.data.formats.files import format_line_location, get_format, read_lines
from rnnhub.data.formats.tables import TableSettings, is_table
from rnnhub.data.split_source import FileSource, SplitSource

_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_FIRST_LABEL = re.compile(r"(?<!\S)__label__[^\s,;]+(?!\S)")  # "__label__a,text" is a CSV row


@dataclasses.dataclass(frozen=True)
class FastTextFiles(FileSource):
    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        for path in self.paths:
            for line_number, line in read_lines(path, settings.encoding):
                if line.strip():
                    cells = {"text": _LABEL.sub("", line).strip(), "label": _LABEL.findall(line) or None}
                    yield Row(format_line_location(path, line_number), cells)


def open_fasttext(source: SplitSource, settings: TableSettings) -> SplitSource:
    """Wrap `source` in `FastTextFiles` if its first line has a label and no table setting is given."""
    if type(source) is not FileSource or settings.header is not None or settings.delimiter is not None:
        return source
    if is_table(path := source.paths[0]) and get_format(path) not in (".csv", ".tsv"):
        return source
    first_line = next((line for _, line in read_lines(path, settings.encoding) if line.strip()), "")
    return FastTextFiles(source.name, source.paths) if _FIRST_LABEL.search(first_line) else source
