"""The regular grid of times that a series follows or is resampled to."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from rnnhub.data.formats.files import summarize_error
from rnnhub.data.timeseries.table import NumericTable
from rnnhub.utils.errors import RnnhubError

MAX_JITTER = 0.1  # the tolerated clock error, as a fraction of a step
# A longer grid indicates a mistyped date, and could exhaust memory.
MAX_STEPS_PER_ROW, MAX_EXTRA_STEPS = 10, 1000


@dataclasses.dataclass(frozen=True)
class TimeGrid:
    """The time of every step, past or future."""

    name: str
    start: Any  # a number or a Timestamp
    step: Any  # a number or a pandas offset

    def get_times(self, first: int, count: int) -> pd.Index:
        """Return the times of `count` steps from step index `first`."""
        if not isinstance(self.start, pd.Timestamp):
            if float(self.start) + float(self.step) * (first + count) >= 2**63:
                raise RnnhubError(f"{count:,} more steps of {self.step:.3g} would end past the largest time, 2**63.")
            return pd.Index(np.round(self.start + self.step * np.arange(first, first + count), 9), name=self.name)
        if isinstance(self.step, pd.offsets.Tick):
            return pd.date_range(self.start + self.step * first, periods=count, freq=self.step, name=self.name)
        # Days and months are counted in local time, where daylight saving time skips or repeats an hour.
        start = self.start.tz_localize(None).as_unit("us")  # nanoseconds overflow in 2262
        if start.year + (first + count - 1) * (self.seconds or 0) / (365.25 * 86_400) >= 10_000:
            raise RnnhubError(f"{count:,} more steps would end after the year 9999.")
        local_times = pd.date_range(start + self.step * first, periods=count, freq=self.step, name=self.name)
        return local_times.tz_localize(self.start.tz, ambiguous=np.ones(count, bool), nonexistent="shift_forward")

    @property
    def seconds(self) -> float | None:
        """The mean step length if the times are dates. config.json stores it as `step_seconds`."""
        if not isinstance(self.start, pd.Timestamp):
            return None
        start = pd.Timestamp("2001-01-01") + self.step * 0  # aligned to the offset, and never out of range
        with contextlib.suppress(OverflowError, ValueError):
            if (end := start + self.step * 20).year < 10_000:
                return (end - start).total_seconds() / 20
        raise RnnhubError("A step of the series is 400 years or more. Correct a mistyped time, or data.step.")

    @property
    def season(self) -> int:
        """The step count of the shortest calendar cycle: a day, a week or a year."""
        if (seconds := self.seconds) is None or seconds < 60:
            return 1
        days = next((days for days in (1, 7, 365.25) if days * 86_400 > 1.5 * seconds), 0)
        return max(1, round(days * 86_400 / seconds))


def infer_time_grid(times: pd.Index, name: str, table: NumericTable) -> tuple[np.ndarray, TimeGrid]:
    """Return each row's step index and the grid. Unlike `pandas.infer_freq`, this allows missing rows and jitter."""
    if times.nunique() < 2:
        raise RnnhubError(f"{table.name} has only one time, so its step is unknown. Give more rows, or set data.step.")
    is_dated = isinstance(times, pd.DatetimeIndex)
    ticks, start, unit = _convert_to_ticks(times) if is_dated else (times.to_numpy(), times.min(), 1)
    ticks = ticks - ticks.min()
    gaps = np.diff(np.unique(ticks))
    if gaps.dtype.kind == "f":  # 0.3 - 0.2 is not 0.1
        gaps = gaps.round(6 - int(np.log10(gaps.min())))
    sizes, counts = np.unique(gaps, return_counts=True)
    # If many rows are missing, the most frequent gap may be several steps.
    steps = [sizes[counts.argmax()].item(), sizes[(counts >= len(gaps) / 10).argmax()].item()]
    # If times are rounded or jittered, no single gap is the step, but their mean is close to it.
    mean = float(ticks.max() / np.round(gaps / np.median(gaps)).sum())
    steps += [round(step) if is_dated else step for step in (float(f"{mean:.3g}"), mean)]
    for step in steps:
        if np.abs(ticks / step - np.round(ticks / step)).max() <= MAX_JITTER:
            _check_step_count(ticks.max() / step, times, table)
            return np.round(ticks / step).astype(np.int64), TimeGrid(name, start, unit * step)
    positions = (ticks - np.unique(ticks)[(gaps == steps[0]).argmax()]) / steps[0]
    row = np.abs(positions - np.round(positions)).argmax()
    raise RnnhubError(
        f"{table.get_location(row)} has the time {times[row]}, which falls between the steps of the other rows. "
        "Correct it, or set data.step to a frequency such as 1h, 1D or 1MS (months) to average each step's rows."
    )


def _convert_to_ticks(times: pd.DatetimeIndex) -> tuple[np.ndarray, pd.Timestamp, pd.offsets.BaseOffset]:
    """Return `times` as integer counts of months, weekdays, days or their resolution; the first time; and that unit."""
    local_times, start = times.tz_localize(None), times.min()
    if (local_times - local_times.normalize()).nunique() > 1:
        return times.asi8, start, to_offset(times.unit)
    days, month_days = local_times.to_numpy().astype("M8[D]"), local_times.day
    gaps = np.diff(np.unique(days)).astype(int)
    if gaps.min() >= 26 and (month_days.nunique() == 1 or local_times.is_month_end.all() or (gaps % gaps.min()).any()):
        months = days.astype("M8[M]").astype(int)
        if month_days.min() > 25 and (month_days.nunique() > 1 or month_days[0] > 28):
            return months, start + pd.offsets.MonthEnd(0), pd.offsets.MonthEnd()
        return months, start, pd.DateOffset(months=1)
    if gaps.min() == 1 and len(gaps) >= 9 and np.is_busday(days).all():
        return np.busday_count(days.min(), days), start, pd.offsets.BDay()
    return days.astype(int), start, pd.offsets.Day()


def resample_times(times: pd.Index, name: str, table: NumericTable, step: float | str) -> tuple[np.ndarray, TimeGrid]:
    """Return each row's bin index at the frequency `step`, and the grid of the bins."""
    if isinstance(times, pd.DatetimeIndex) != isinstance(step, str):
        expected = "a number, like the times" if isinstance(step, str) else "a frequency such as 15min, 1h, 1D or 1MS"
        raise RnnhubError(f"data.step must be {expected}; got {step!r}.")
    if not isinstance(step, str):
        indices = np.floor((times - times.min()).to_numpy() / step + 1e-9)
        _check_step_count(indices.max(), times, table)
        return indices.astype(np.int64), TimeGrid(name, times.min(), int(step) if step.is_integer() else step)
    try:
        if (offset := to_offset(step)).n < 1:
            raise ValueError("it is not positive")
    except (ValueError, OverflowError) as error:
        raise RnnhubError(f"Bad value {step!r} for data.step: {summarize_error(error):.80}. Try 1h or 1MS.") from None
    step_seconds = TimeGrid(name, times.min(), offset).seconds or 1
    _check_step_count((times.max() - times.min()).total_seconds() / step_seconds, times, table)
    order = times.argsort()
    sizes = pd.Series(0, times[order]).resample(offset).size()
    return np.repeat(np.arange(len(sizes)), sizes)[order.argsort()], TimeGrid(name, sizes.index[0], offset)


def _check_step_count(step_count: float, times: pd.Index, table: NumericTable) -> None:
    if step_count > MAX_STEPS_PER_ROW * len(times) + MAX_EXTRA_STEPS:
        raise RnnhubError(
            f"{table.name} has {len(times):,} rows for {step_count:,.0f} steps, from {times.min()} "
            f"({table.get_location(times.argmin())}) to {times.max()} ({table.get_location(times.argmax())}). "
            "Correct a mistyped time, or set a longer data.step."
        )
