"""Excel workbooks, streamed with openpyxl."""

import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rnnhub.data.columns import find_matching_columns
from rnnhub.data.formats.files import open_bytes, summarize_error
from rnnhub.data.formats.grid import Record, has_standard_header, take_sample
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error


def read_excel_records(path: Path, sheet: str | int | None) -> Iterator[Record]:
    """Stream the records of the worksheet named `sheet`, or else of the only one with a table."""
    import openpyxl

    with open_bytes(path) as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheets = {worksheet.title: worksheet for worksheet in workbook.worksheets}
            yield from _iter_records(sheets[_select_title(sheets, sheet, path)])
        # Invalid XML raises SyntaxError or TypeError, and an invalid zip header RuntimeError.
        except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError, TypeError, RuntimeError) as error:
            raise RnnhubError(f"{path} is corrupt, or is not an xlsx file: {summarize_error(error)}.") from None


def _select_title(sheets: dict[str, Any], requested: str | int | None, path: Path) -> str:
    if requested is not None:
        if not (titles := find_matching_columns(sheets, [str(requested)])):
            raise make_unknown_name_error("sheet", requested, sheets, f"Set data.sheet to a sheet of {path.name}.")
        return titles[0]
    visible = {
        title: take_sample(_iter_records(sheet)) for title, sheet in sheets.items() if sheet.sheet_state == "visible"
    }
    titles = [title for title, sample in visible.items() if sample]
    titles = [title for title in titles if has_standard_header(visible[title])] or titles  # skips a sheet of notes
    if len(titles) > 1:
        raise RnnhubError(f"{path.name} has the sheets {', '.join(map(repr, titles))}. Choose one with data.sheet.")
    return (titles or list(sheets))[0]


def _iter_records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs declare too small a size, which would truncate the table
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        # Excel escapes the carriage return of a line break, and openpyxl does not unescape it.
        fields = (value.replace("_x000D_", "\r") if isinstance(value, str) else value for value in values)
        yield Record(line, ["" if field is None else field for field in fields])
