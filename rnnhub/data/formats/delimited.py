"""CSV and TSV files. Unlike `pandas.read_csv`, the csv module reports line numbers and does not pad short rows."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rnnhub.data.formats.files import format_line_location, get_format, read_lines
from rnnhub.data.formats.grid import (
    LINE_BREAK,
    SAMPLE_SIZE,
    Header,
    Record,
    find_header,
    has_standard_header,
    take_sample,
)
from rnnhub.utils.errors import RnnhubError


class _QuoteError(RnnhubError):
    pass


def read_delimited_records(
    path: Path, encoding: str, delimiter: str | None, quoted: bool | None, header: Header
) -> Iterator[Record]:
    """Stream the records of `path`. A `delimiter` or `quoted` of None is inferred from the file."""
    csv.field_size_limit(2**31 - 1)  # the default rejects a long document
    lines = (text for line, text in read_lines(path, encoding, keep_endings=True) if line >= (header or 0))
    head = list(itertools.islice(lines, SAMPLE_SIZE))
    # csv.Sniffer is misled by titles and by punctuation in prose, so each candidate is parsed and scored.
    samples = {
        candidate: take_sample(itertools.starmap(Record, enumerate(csv.reader(head, delimiter=candidate))))
        for candidate in delimiter or ",;\t|"
    }
    candidates = list(samples)
    if not delimiter and get_format(path) in (".tsv", ".tab"):
        candidates = ["\t", *(candidate for candidate in ",;" if has_standard_header(samples[candidate]))]
    delimiter = max(candidates, key=lambda candidate: _score_sample(samples[candidate]))
    # Spaces after a delimiter are padding if the header has them, and part of the text otherwise.
    names = find_header(samples[delimiter]).fields if samples[delimiter] else []
    if quoted is None:
        quoted = delimiter != "\t" or _is_quoted_tsv(path, encoding)
    return _parse_records(path, encoding, delimiter, quoted, any(name.startswith(" ") for name in names[1:]))


def _score_sample(sample: list[Record]) -> tuple[bool, bool, int]:
    if not sample:
        return False, False, 0
    header = find_header(sample)
    complete_count = sum(len(record.fields) == len(header.fields) for record in sample)
    return header.standard_name_count > 0, header.width > 1, complete_count


def _is_quoted_tsv(path: Path, encoding: str) -> bool:
    """Return whether quotes enclose fields. In many TSV files they do not, and a stray one would merge rows."""
    try:
        for line, fields in _parse_records(path, encoding, "\t", quoted=True):
            if any("\t" in field and LINE_BREAK.search(field) for field in fields):
                return False
            if len(fields) == 1 and LINE_BREAK.search(fields[0]):
                raise RnnhubError(
                    f"{format_line_location(path, line)} opens a quote that closes on a later line. "
                    "Set data.quoted=true if those lines are one text, or data.quoted=false if each is a row."
                )
    except _QuoteError:
        return False
    return True


def _parse_records(path: Path, encoding: str, delimiter: str, quoted: bool, padded: bool = False) -> Iterator[Record]:
    lines = (text for _, text in read_lines(path, encoding, keep_endings=True))
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader, line = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True), 1
    try:
        for fields in reader:
            yield Record(line, fields)
            line = reader.line_num + 1
    except csv.Error:
        raise _QuoteError(
            f"{format_line_location(path, line)} opens a quote that does not close at the end of a field. "
            "Double the quotes inside a quoted field, or set data.quoted=false if they are all plain text."
        ) from None
