"""Spreadsheet serial dates, which count days: 45300 is 2024-01-09."""

import contextlib
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from rnnhub.data.columns import normalize_column_name
from rnnhub.data.timeseries.table import NumericTable
from rnnhub.utils.errors import RnnhubError

MIN_SERIAL, MAX_SERIAL = 20_000, 80_000  # in 1954 and 2119


def find_serial_date_columns(table: NumericTable, excluded: Collection[str]) -> list[str]:
    """Return the first column of a file whose numbers are in the serial range and regularly spaced, if any."""
    for name, cells in table.cells.items() if table.lines and len(table.cells) > 1 else ():
        with contextlib.suppress(ValueError):
            days = np.array([str(cell).replace(",", ".") for cell in cells], float)
            if name not in excluded and len(days) > 2 and MIN_SERIAL < days.min() <= days.max() < MAX_SERIAL:
                gaps = np.diff(days) * np.sign(days[-1] - days[0])
                # Weekends and month lengths make some gaps differ.
                if (gaps > 0).all() and np.isclose(gaps, np.median(gaps), rtol=0.04).mean() > 2 / 3:
                    return [name]
    return []


def convert_serial_dates(times: pd.Index, name: str, table: NumericTable, requested: bool | None) -> pd.Index:
    """Convert `times` to dates if `requested`, or if `name` implies dates. A column "time" may hold seconds."""
    if isinstance(times, pd.DatetimeIndex) or requested is False:
        return times
    if not MIN_SERIAL < times.min() <= times.max() < MAX_SERIAL:
        if requested:
            raise RnnhubError(f"data.serial_dates needs numbers from {MIN_SERIAL:,} to {MAX_SERIAL:,} in {name!r}.")
        return times
    dates = pd.to_datetime(times, unit="D", origin="1899-12-30").round("s")
    if requested or re.search(r"date|日期|^(ds|day|week|month|quarter)$", normalize_column_name(name)):
        return dates
    is_time_of_day = ":" in str(table.cells[name][0])  # already parsed to seconds
    if table.lines and not is_time_of_day and normalize_column_name(name) not in ("t", "step"):
        raise RnnhubError(
            f"{table.get_location(0)} has {times[0]} in {name!r}, which may be a spreadsheet's serial number for "
            f"{dates[0].date()}. Set data.serial_dates=true if those are dates, or data.serial_dates=false."
        )
    return times
