"""Detection of the columns that hold a table's times."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from rnnhub.data.columns import DATE_COLUMNS, find_column, find_matching_columns, normalize_column_name, warn_once
from rnnhub.data.formats.cell_types import is_date, is_missing
from rnnhub.data.timeseries.table import Columns, NumberSettings, NumericTable
from rnnhub.utils.errors import RnnhubError

TIME_COLUMNS = (*DATE_COLUMNS, "period", "step", "week", "month", "quarter", "year", "day", "t")
CALENDAR_UNITS = ("year", "month", "day", "hour", "minute", "second")
MIDNIGHT = re.compile(r"[ T]00:00:00(\.0+)?$")  # the suffix of a date from a spreadsheet or a data frame
COLUMN_SAMPLE_SIZE = 200


class TimeSettings(NumberSettings):
    time_column: Columns | Literal[False] | None = Field(
        None, description="Time column, or a list such as `[year, month]`; detected if null; `false` keeps row order."
    )
    day_first: bool | None = Field(None, description="Whether `01/02/2024` is in February; required if ambiguous.")


def find_time_columns(
    table: NumericTable, settings: TimeSettings, value_columns: Sequence[str], sequences: Iterable[list[int]] = ()
) -> list[str]:
    """Return the columns that together give a row's time, or none if the rows are consecutive steps.

    `value_columns` are not candidates. `sequences` are the row indices of each sequence, if the table has several.
    """
    if settings.time_column is not None:
        return [] if settings.time_column is False else table.find_columns(settings.time_column, "data.time_column")
    candidates = [name for name in table.cells if name not in value_columns]

    def find_columns(*names: str) -> list[str]:
        return find_matching_columns(candidates, names)

    if len(pair := find_columns("date", "time")) == 2 and _is_majority(table.cells[pair[1]], lambda v: ":" in str(v)):
        return pair
    if len(pair := find_columns("date", "hour")) == 2:
        days = {MIDNIGHT.sub("", str(cell)) for cell in table.cells[pair[0]]}
        if len(days) <= len(table) / 2 and not any(":" in day for day in days):
            return pair
    if date_columns := find_columns(*DATE_COLUMNS):
        return date_columns[:1]
    calendar = find_columns(*CALENDAR_UNITS)
    if len(calendar) > 1 and tuple(map(normalize_column_name, calendar)) == CALENDAR_UNITS[: len(calendar)]:
        return calendar
    if date_columns := [name for name in candidates if _is_majority(table.cells[name], is_date)]:
        return date_columns[:1]
    if len(pair := find_columns("year", "week")) == 2 or len(pair := find_columns("year", "quarter")) == 2:
        return pair
    if set(find_columns(*TIME_COLUMNS)) - {"T"}:
        return [find_column(candidates, None, TIME_COLUMNS, "data.time_column", table.name)]
    return ["T"] if "T" in candidates and len(table.cells) > 1 and _is_t_time(table, settings, sequences) else []


def _is_t_time(table: NumericTable, settings: TimeSettings, sequences: Iterable[list[int]]) -> bool:
    """Return whether column "T" is evenly spaced in every sequence, which a temperature is not."""
    try:
        values = table.parse_numbers(["T"], settings)[:, 0]
    except RnnhubError:
        return False
    all_gaps = [np.diff(np.sort(values[rows])) for rows in sequences] or [np.diff(np.sort(values))]
    is_even = all((gaps > 0).all() and np.allclose(gaps, gaps[:1], rtol=0.01, atol=0) for gaps in all_gaps)
    if is_time := is_even and max(map(len, all_gaps)) > 2:
        warn_once("Taking 'T' as the time, since it is evenly spaced. If it is not, set data.time_column=false.")
    else:
        warn_once("Not taking 'T' as the time, since it is unevenly spaced. If it is, set data.time_column=T.")
    return is_time


def _is_majority(cells: np.ndarray, predicate: Callable[[object], bool]) -> bool:
    """Test a sample from the whole column, since its first rows may be empty or hold a note."""
    sample = [cell for cell in cells[:: len(cells) // COLUMN_SAMPLE_SIZE + 1] if not is_missing(cell)]
    return 2 * sum(map(predicate, sample)) >= len(sample) > 0
