"""Regularly spaced time series, from rows that may be unsorted, duplicated or missing."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat

from rnnhub.data.columns import find_matching_columns
from rnnhub.data.formats.grid import LINE_BREAK
from rnnhub.data.timeseries.serial_dates import convert_serial_dates, find_serial_date_columns
from rnnhub.data.timeseries.table import NumericTable
from rnnhub.data.timeseries.time_columns import TimeSettings, find_time_columns
from rnnhub.data.timeseries.time_grid import TimeGrid, infer_time_grid, resample_times
from rnnhub.data.timeseries.timestamps import parse_times
from rnnhub.utils.errors import RnnhubError

SERIES_ID_COLUMNS = ("unique_id", "series_id", "item_id", "series", "id", "ticker", "symbol")


class SeriesSettings(TimeSettings):
    duplicates: Literal["mean", "sum", "first", "last"] | None = Field(
        None, description="Aggregation of rows that have the same time; if null, their values must be equal."
    )
    step: PositiveFloat | str | None = Field(
        None, description="pandas frequency (`15min`, `1MS`) or number to resample to, by `duplicates` or the mean."
    )
    serial_dates: bool | None = Field(
        None, description="Whether times from 20,000 to 80,000 are spreadsheet dates; if null, the column name decides."
    )
    empty_rows: Literal["gap", "skip"] | None = Field(
        None, description="Whether an empty row in a table without times is a missing step (`gap`) or is ignored."
    )


@dataclasses.dataclass(frozen=True)
class TimeSeries:
    name: str
    columns: tuple[str, ...]
    values: np.ndarray  # (time, columns), with NaN for a missing value
    time_grid: TimeGrid
    notices: tuple[str, ...] = ()  # warnings about merged rows and missing values


def read_series(table: NumericTable, settings: SeriesSettings, model_columns: Sequence[str] = ()) -> TimeSeries:
    """Parse `table` and align its rows to a regular time grid.

    Args:
        table: One column per series, and optionally time columns.
        settings: Column selection, number and date formats, and resampling.
        model_columns: The series that a model forecasts, which are never taken as time columns.

    Returns:
        The columns that `settings` or the model select, or else all numeric ones.
    """
    requested = table.find_requested_columns(settings, model_columns)
    time_columns = find_time_columns(table, settings, requested)
    if not time_columns and settings.time_column is None and settings.serial_dates is not False:
        time_columns = find_serial_date_columns(table, requested)
    if settings.duplicates is None:
        _check_single_series(table, [*time_columns, *requested])
    columns = tuple(requested or table.select_value_columns(time_columns))
    if settings.columns is None and (omitted := table.find_numeric_columns([*time_columns, *columns])):
        raise RnnhubError(
            f"{table.name} has the series {', '.join(map(repr, omitted)):.200}, which the model does not forecast. Set "
            f"data.columns=[{', '.join(columns):.200}] to forecast only the model's, or fine-tune it on all of them."
        )
    values, notices, step = table.parse_numbers(columns, settings), list[str](), settings.step
    if time_columns:
        times = parse_times(table, time_columns, settings.day_first)
        times = convert_serial_dates(times, time_columns[0], table, settings.serial_dates)
        name = (len(time_columns) == 1 and time_columns[0].strip()) or "time"
        indices, time_grid = resample_times(times, name, table, step) if step else infer_time_grid(times, name, table)
        aggregation = settings.duplicates or ("mean" if step else None)
        values, notices = _aggregate_rows(values, indices, aggregation, table)
        if step and aggregation == "sum" and (row_counts := np.bincount(indices))[-1] < 0.8 * np.median(row_counts):
            notices.append(f"the last step sums only {row_counts[-1]:,} rows of about {np.median(row_counts):,.0f}")
    elif step:
        raise RnnhubError(f"data.step needs times, but {table.name} has none. Name them in data.time_column.")
    else:
        values, time_grid = _insert_empty_rows(values, table, settings.empty_rows), TimeGrid("step", 0, 1)
    if missing_count := int(np.isnan(values).sum()):
        first_time = time_grid.get_times(int(np.isnan(values).any(1).argmax()), 1).astype(str)[0]
        notices.append(f"{missing_count:,} of {values.size:,} values are missing (the first at {first_time})")
    return TimeSeries(table.name, columns, values, time_grid, tuple(notices))


def _check_single_series(table: NumericTable, excluded: Sequence[str]) -> None:
    """Reject a long-format table, whose series would be averaged or concatenated."""
    for column in find_matching_columns((name for name in table.cells if name not in excluded), SERIES_ID_COLUMNS):
        if 1 < (series_count := len(set(map(str, table.cells[column])))) <= len(table) / 2:
            raise RnnhubError(
                f"{table.name} holds {series_count:,} series, which {column!r} identifies. Give each series its own "
                "column, or set data.duplicates to mean or sum to merge them."
            )


def _insert_empty_rows(values: np.ndarray, table: NumericTable, mode: str | None) -> np.ndarray:
    """Return the (steps, columns) values of a table without times, where a missing value is saved as an empty row."""
    skip_counts = np.maximum(np.diff(table.lines) - 1, 0)
    for row in np.flatnonzero(skip_counts):  # a quoted cell may span lines
        line_break_count = sum(len(LINE_BREAK.findall(str(cells[row]))) for cells in table.cells.values())
        skip_counts[row] = max(0, skip_counts[row] - line_break_count)
    is_double_spaced = len(skip_counts) > 1 and (skip_counts == 1).all()
    if mode == "skip" or not skip_counts.any() or (mode is None and is_double_spaced):
        return values
    if mode is None:
        raise RnnhubError(
            f"{table.get_location(skip_counts.nonzero()[0][0] + 1)} follows an empty row, and no time column shows "
            "whether that is a step. Set data.empty_rows=gap if it is a missing value, or data.empty_rows=skip."
        )
    return np.insert(values, np.repeat(np.arange(1, len(values)), skip_counts), np.nan, axis=0)


def _aggregate_rows(
    values: np.ndarray, indices: np.ndarray, aggregation: str | None, table: NumericTable
) -> tuple[np.ndarray, list[str]]:
    """Return one row per step index, and any warning. Without an `aggregation`, a step's rows must be equal."""
    steps = np.full((indices.max() + 1, values.shape[1]), np.nan)
    steps[indices] = values
    if not (duplicate_count := len(indices) - len(np.unique(indices))):
        return steps, []
    groups = pd.DataFrame(values).groupby(indices)
    steps[np.unique(indices)] = groups.agg(aggregation or "first").where(groups.count() > 0)
    for row, _ in () if aggregation else np.argwhere(np.abs(values - steps[indices]) > 0):
        raise RnnhubError(
            f"{table.get_location(row)} has the time of {table.get_location((indices == indices[row]).argmax())}, but "
            "other values. Give each series its own column, or set data.duplicates to mean, sum, first or last "
            "(as for the hour that repeats when daylight saving time ends)."
        )
    outcome = f"the {aggregation} is taken" if aggregation else "have the same values"
    return steps, [f"{duplicate_count:,} rows share a step with an earlier row, and {outcome}"]
