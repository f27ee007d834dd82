"""Header detection for CSV files and worksheets, which may have a title above the table and totals below it."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rnnhub.data.columns import (
    LABEL_COLUMNS,
    TAG_COLUMNS,
    TEXT_COLUMNS,
    TOKEN_COLUMNS,
    Row,
    deduplicate_names,
    find_matching_columns,
    warn_once,
)
from rnnhub.utils.errors import RnnhubError

SAMPLE_SIZE = 50  # the lines from which the header and the delimiter are inferred
LINE_BREAK = re.compile(r"\r\n?|\n")
_STANDARD_NAMES = (*TEXT_COLUMNS, *LABEL_COLUMNS, *TOKEN_COLUMNS, *TAG_COLUMNS)
# Capitalized, as spreadsheets write it, because "total" may be a text.
_TOTAL = re.compile(
    r"((Grand |GRAND )?(Totals?|TOTALS?|Sum|SUM)|Grand total|Summe|Gesamt|Ergebnis|[合总][计和]|汇总)[:：]?"
)
_RECENT_RECORD_COUNT = 1000  # how many records a row of totals is compared with

Header = bool | int | None


class Record(NamedTuple):
    line: int  # the first, if a quoted field spans several
    fields: list[Any]

    @property
    def width(self) -> int:
        """The field count, without the trailing blank fields that spreadsheets pad with."""
        width = len(self.fields)
        while width and not str(self.fields[width - 1]).strip():
            width -= 1
        return width

    @property
    def standard_name_count(self) -> int:
        return len(find_matching_columns(self.fields, _STANDARD_NAMES))


def iter_grid_rows(
    records: Iterable[Record], header: Header, prefix: str, *, is_ragged: bool, has_texts: bool
) -> Iterator[Row]:
    """Yield the records below the header as rows keyed by column name.

    Args:
        records: All records of a file or worksheet.
        header: The `data.header` setting.
        prefix: The text before the line number in a location, such as "a.csv line".
        is_ragged: Whether records omit their trailing empty fields.
        has_texts: Whether the caller reads texts, in which case a single column needs no header.
    """
    records = (record for record in records if record.width and record.line >= (header or 0))
    if not (sample := list(itertools.islice(records, SAMPLE_SIZE))):
        return
    if header is None and has_texts and _is_headerless_column(sample, prefix):
        header = False
    if header is False:
        if len(sample) > 1 and _is_title(*sample[:2]):
            warn_once(f"Skipping {prefix} {sample.pop(0).line}, a title. If it is data, remove the empty row below.")
        first = sample[0]
        names = list(map(str, range(max(record.width for record in sample) if is_ragged else len(first.fields))))
    else:
        first = sample[0] if header else find_header(sample)
        names = deduplicate_names(map(str, first.fields[: first.width]))
        del sample[: sample.index(first) + 1]
        if len(names) > 1 and sample and all(map(is_dashes, sample[0].fields)):
            warn_once(f"Skipping {prefix} {sample.pop(0).line}, a row of units or a separator: it has only dashes.")
    for record in _drop_totals_row(itertools.chain(sample, records), prefix):
        location, fields = f"{prefix} {record.line}", record.fields
        if record.width > len(names) or (len(fields) < len(names) and not is_ragged):
            hint = "Name every column" if is_ragged else "Check its quotes and data.delimiter"
            raise RnnhubError(
                f"{location} has {len(fields)} fields, but {prefix} {first.line} has {len(names)}. "
                f"{hint}, or set data.header to the header's line."
            )
        # Concatenated files repeat their header, each with its byte-order mark.
        is_header = fields[1:] == first.fields[1:] and str(fields[0]).strip('\ufeff"') == str(first.fields[0])
        if header is False or len(names) == 1 or not is_header:
            yield Row(location, dict(itertools.zip_longest(names, fields[: len(names)], fillvalue="")), record.line)


def find_header(sample: list[Record]) -> Record:
    """Return the first record that is not a title. A title is narrower than the table."""
    counts = collections.Counter(record.width for record in sample)
    table_width = max(counts, key=lambda width: (counts[width], width))
    header = next(record for record in sample if record.width >= table_width or record.standard_name_count)
    # If a title is as wide as the table, only standard column names identify the header.
    if table_width == 1 and not header.standard_name_count:  # one such name could be a text, except after an empty row
        separated = (below for above, below in itertools.pairwise(sample[:5]) if below.line > above.line + 1)
        header = next((record for record in separated if record.standard_name_count), header)
    return next((record for record in [header, *sample[:5]] if record.standard_name_count > 1), header)


def take_sample(records: Iterable[Record]) -> list[Record]:
    """Return the first `SAMPLE_SIZE` records that are not blank."""
    return list(itertools.islice((record for record in records if record.width), SAMPLE_SIZE))


def has_standard_header(sample: list[Record]) -> bool:
    return bool(sample and find_header(sample).standard_name_count)


def is_dashes(field: object) -> bool:
    """Return whether `field` is blank except for dashes, which mean "no unit" or form a separator line."""
    return isinstance(field, str) and not field.strip(" -–—")


def _is_title(first: Record, second: Record) -> bool:
    """Return whether `first` is a single cell above an empty row, which marks a title in a headerless table."""
    line_count = len(LINE_BREAK.split(str(first.fields[0])))
    return first.width == 1 < second.width and second.line > first.line + line_count


def _is_headerless_column(sample: list[Record], prefix: str) -> bool:
    """Return whether the table is one column that starts with a text. Raise if that text could be a name."""
    first = find_header(sample)
    if first.width > 1 or first.standard_name_count:
        return False
    value = str(first.fields[0]).strip()
    # A form's export has its question as the header.
    is_sentence = value.endswith(tuple(".!。！")) or (len(value.split()) > 3 and not value.endswith(tuple("?:？：")))
    if is_sentence and not any(record.standard_name_count for record in sample[:5]):  # otherwise it may be a title
        return True
    raise RnnhubError(
        f"{prefix} {first.line} has {value!r:.60}, which could be the only column's name or its first text. "
        f"Set data.header={first.line} if it is the name, or data.header=false if it is a text."
    )


def _drop_totals_row(records: Iterable[Record], prefix: str) -> Iterator[Record]:
    recent = collections.deque[Record](maxlen=_RECENT_RECORD_COUNT)
    for record in records:
        if recent:
            yield recent[-1]
        recent.append(record)
    if len(recent) > 1 and _is_totals_row(recent[-1], list(recent)[:-1]):
        warn_once(f"Skipping {prefix} {recent[-1].line}, a row of totals. If it is data, move it up from the end.")
    elif recent:
        yield recent[-1]


def _is_totals_row(last: Record, previous: Sequence[Record]) -> bool:
    """Return whether `last` is "Total" and numbers. It is data if `previous` has the word, or the numbers as labels."""
    (_, word), *numbers = _get_filled_fields(last)
    if not (numbers and _TOTAL.fullmatch(word)) or any(char.isalpha() for _, text in numbers for char in text):
        return False
    if any(text == word for _, text in _get_filled_fields(previous[-1])):
        return False
    if len(previous) == 1 or last.width < previous[-1].width:  # one record's sums equal its values
        return True
    return not {field for record in previous for field in _get_filled_fields(record)} >= set(numbers)


def _get_filled_fields(record: Record) -> list[tuple[int, str]]:
    return [(index, text) for index, field in enumerate(record.fields) if (text := str(field).strip())]
