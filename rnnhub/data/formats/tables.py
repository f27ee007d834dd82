"""Settings for reading tables, and the choice of a format by file suffix."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field, PositiveInt, StrictBool, field_validator

from rnnhub.data.columns import Row
from rnnhub.data.formats.delimited import read_delimited_records
from rnnhub.data.formats.excel import read_excel_records
from rnnhub.data.formats.files import get_format
from rnnhub.data.formats.grid import iter_grid_rows
from rnnhub.data.formats.json_rows import read_json_rows
from rnnhub.data.formats.parquet import read_parquet_rows
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_EXCEL_SUFFIXES = (".xlsx", ".xlsm")
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", *_JSON_SUFFIXES, *_EXCEL_SUFFIXES, *_UNSUPPORTED_SUFFIXES)


class TableSettings(Settings):
    """Options for reading a file. None infers a value from the file, and raises if the file is ambiguous."""

    encoding: str = Field("utf-8", description="Text encoding: any Python codec, such as `gbk`, `latin-1` or `utf-16`.")
    delimiter: str | None = Field(None, description="One character, or `tab`; if null, `,`, `;`, tab or a pipe.")
    quoted: bool | None = Field(None, description="Whether double quotes enclose fields; if null, inferred in TSV.")
    header: StrictBool | PositiveInt | None = Field(
        None, description="Line of the header (if null, the first after any title); `false` names columns 0, 1, ..."
    )
    sheet: str | int | None = Field(None, description="Name of the worksheet; if null, the only one with a table.")

    @field_validator("delimiter")
    @classmethod
    def _validate_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter in ("tab", r"\t"):  # a literal tab is hard to type in a shell
            return "\t"
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError("it must be one character other than a quote, or 'tab'")
        return delimiter


class TextSettings(TableSettings):
    text_column: str | int | None = Field(None, description="Column of texts; if null, `text` or a similar name.")


def is_table(path: Path) -> bool:
    """Return whether `path` has the suffix of a table format."""
    return get_format(path) in _TABLE_SUFFIXES


def is_json(path: Path) -> bool:
    """Return whether `path` has the suffix of JSON or JSON Lines."""
    return get_format(path) in _JSON_SUFFIXES


def read_table(path: Path, settings: TableSettings) -> Iterator[Row]:
    """Stream the non-empty rows of `path`. A file with an unknown suffix is read as delimited text."""
    if (suffix := get_format(path)) in _UNSUPPORTED_SUFFIXES:
        raise RnnhubError(f"Cannot read {suffix} files. Save {path.name} as .xlsx or .csv.")
    if suffix in _JSON_SUFFIXES:
        return read_json_rows(path, settings.encoding)
    if suffix == ".parquet":
        return read_parquet_rows(path)
    if is_excel := suffix in _EXCEL_SUFFIXES:
        records = read_excel_records(path, settings.sheet)
    else:
        records = read_delimited_records(path, settings.encoding, settings.delimiter, settings.quoted, settings.header)
    prefix = f"{path.name} {'row' if is_excel else 'line'}"
    has_texts = isinstance(settings, TextSettings) and settings.text_column is None
    return iter_grid_rows(records, settings.header, prefix, is_ragged=is_excel, has_texts=has_texts)
