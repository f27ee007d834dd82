"""Parsing of time columns. pandas parses the dates; this module rewrites the formats that it would misread."""

import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from rnnhub.data.columns import normalize_column_name, to_text
from rnnhub.data.formats.cell_types import is_missing
from rnnhub.data.timeseries.table import NumericTable
from rnnhub.data.timeseries.time_columns import CALENDAR_UNITS, MIDNIGHT
from rnnhub.utils.errors import RnnhubError

MAX_TIME_LENGTH = 200  # characters
MAX_NUMERIC_TIME = 2**62  # so that a difference fits in 64 bits. Nanoseconds since 1970 reach it in 2116
# Fractions of the time span in regular steps: one day-month order must reach the first, the other not the second.
MIN_REGULAR_FRACTION, MAX_IRREGULAR_FRACTION = 0.7, 0.5
_DIGIT_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_YEAR_LAST = re.compile(r"^(\d\d?)([./-])\s?(\d\d?)\2\s?(\d{4}|\d\d)(?!\d)(.*)")
_INTERVAL = re.compile(r"^((?:.*[ T])?(\d\d?):(\d\d))\s?[-–]\s?(\d\d?):(\d\d)$")
_UTC_OFFSET = re.compile(r"(\d:\d\d(?::\d\d)?(?:\.\d+)?(?: ?[AP]M)?)\s?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$")
_ZONE_NAME = re.compile(r"^(.*:\d\d(?:\.\d+)?(?: ?[AP]M)?) \(?(?!GMT)([A-Z]{2,3}T)\)?$")
# Hours from UTC. CST and BST also name zones in Asia, so these apply only to a column that changes zone.
_ZONE_HOURS = {"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "AEST": 10, "AEDT": 11}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_REWRITES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^(\d{4})\s?年\s?(\d\d?)\s?月\s?(\d\d?)\s?日\s?": r"\1-\2-\3 ",
    r"^(\d{4})(?:\s?年\s?|M)(\d\d?)\s?月?$": r"\1-\2-1",
    r"^(\d\d?)[./-](\d{4})$": r"\2-\1-1",
    r"^(?:(\d{4})[ /-](Q[1-4])|(Q[1-4])[ /-]?(\d{4}))$": r"\1\4\2\3",
    r"^([A-Za-z]{3,9})[ '-](\d\d)$": lambda match: f"1 {match[1]} {_expand_year(match[2])}",  # Excel's Jan-24
    # pandas would reverse the sign of GMT+1, as POSIX does.
    r"(?:GMT|UTC)([-+])(\d\d?):?(\d\d)?(?: \(.*\))?$": lambda match: f"{match[1]}{match[2]:0>2}:{match[3] or '00'}",
}


def parse_times(table: NumericTable, names: Sequence[str], day_first: bool | None) -> pd.Index:
    """Return each row's time from the columns `names`, as a DatetimeIndex or a numeric Index."""
    for name in names:
        for (row,) in np.argwhere(list(map(is_missing, table.cells[name]))):
            raise RnnhubError(f"{table.get_location(row)} has no time in {name!r}.")
    if len(names) == 1 and not isinstance(table.cells[names[0]][0], str):
        match pd.Series(table.cells[names[0]]).infer_objects().array:
            case pd.arrays.DatetimeArray() as dates:
                return pd.DatetimeIndex(dates)
            case pd.arrays.PeriodArray() as periods:
                return pd.DatetimeIndex(periods.to_timestamp(), freq=None)
            case pd.arrays.TimedeltaArray() as durations:
                return pd.Index(durations.total_seconds())
    units, rows = list(map(normalize_column_name, names)), zip(*(table.cells[name] for name in names), strict=True)
    parts = ([to_text(cell, table.get_location(row)).strip() for cell in cells] for row, cells in enumerate(rows))
    texts = pd.Series([_join_parts(units, row_parts) for row_parts in parts], dtype=object)
    if not (is_invalid := texts.str.len() > MAX_TIME_LENGTH).any():
        times = _parse_texts(_drop_interval_ends(texts), units, day_first, table)
        is_invalid = times.isna()
    for (row,) in np.argwhere(np.asarray(is_invalid)):
        raise RnnhubError(
            f"{table.get_location(row)} has {texts[row]!r:.40} in {' and '.join(map(repr, names))}, which is not a "
            "date such as 2024-01-31 or 2024-01-31 14:00. data.time_column selects the column, and data.day_first "
            "the order of day and month."
        )
    if day_first is None and isinstance(times, pd.DatetimeIndex) and not re.search(r"\d{4}", texts[0]):
        # 24/01/31 and "Jan 31" parse as dates in 2031, and then the year changes from row to row.
        is_next_year = (np.abs(np.diff(times.year)) == 1) & (np.diff(times.month) == 0)
        is_yearly = times.month.nunique() == 1 and (times.is_month_start | times.is_month_end).all()
        if not is_yearly and 2 * is_next_year.sum() > len(is_next_year):
            raise RnnhubError(
                f"{table.get_location(0)} has {texts[0]!r:.40}, whose last number seems to be a day and not a year. "
                "Write the dates with four-digit years; or if it is the year, set data.day_first."
            )
    return times


def _join_parts(units: list[str], parts: list[str]) -> str:
    """Join one row's time cells. Numbers are interpreted by their column names, or else from the year down."""
    by_unit = dict(zip(units, parts, strict=True))
    if len(parts) == 1:
        return parts[0]
    if by_unit.keys() == {"year", "quarter"}:
        return f"{by_unit['year']}Q{by_unit['quarter'].lstrip('Qq')}"
    if by_unit.keys() == {"year", "week"}:
        return f"{by_unit['year']}-W{by_unit['week'].lstrip('Ww'):0>2}"
    if units[1:] == ["hour"] and parts[1].isdecimal():
        parts = [parts[0], f"{parts[1]}:00"]
    if not all(part.isdecimal() for part in parts):
        return " ".join([MIDNIGHT.sub("", parts[0]), *parts[1:]])
    if not by_unit.keys() <= set(CALENDAR_UNITS):
        by_unit = dict(zip(CALENDAR_UNITS, parts, strict=False))
    defaults = dict(zip(CALENDAR_UNITS, "?11000", strict=True))
    return "{year}-{month}-{day} {hour}:{minute:0>2}:{second:0>2}".format_map(defaults | by_unit)


def _drop_interval_ends(texts: pd.Series) -> pd.Series:
    """Keep the starts of equally long intervals such as 10:00-11:00, whose ends would parse as UTC offsets."""
    parts = texts.str.extract(_INTERVAL)
    numbers = parts.iloc[:, 1:].astype(float)
    starts, durations = numbers @ [60, 1, 0, 0], numbers @ [-60, -1, 60, 1] % 1440
    return parts[0] if durations.nunique(dropna=False) == 1 < starts.nunique() else texts


def _parse_texts(texts: pd.Series, units: list[str], day_first: bool | None, table: NumericTable) -> pd.Index:
    """Parse ISO weeks, numbers, times of day or dates. An invalid text gives NaT or NaN."""
    weeks = texts.str.extract(rf"^((?:19|20)\d\d)[ -]?W{'?' * ('week' in units)}(\d\d)$")
    if weeks[0].notna().all():
        return pd.Index(pd.to_datetime(weeks[0] + " " + weeks[1] + " 1", format="%G %V %u", errors="coerce")).rename(
            None
        )
    if texts.str.fullmatch(r"[-+]?[0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?").all():
        return _parse_numeric_times(pd.Index(texts.str.replace(",", ".")), "date" in "".join(units))
    if texts.str.fullmatch(r"\d+:\d\d(?::\d\d(?:[.,]\d+)?)?").all():
        parts = (texts + ":0").str.replace(",", ".").str.split(":", expand=True)[[0, 1, 2]].astype(float)
        seconds = pd.Index(parts @ [3600, 60, 1])
        unwrapped = pd.Index(np.unwrap(seconds, period=86_400))  # rows in order may pass midnight
        return unwrapped if unwrapped.is_monotonic_increasing and not seconds.is_monotonic_decreasing else seconds
    # One zone name throughout leaves the times unchanged. Several, such as CET and CEST, become offsets.
    has_one_zone = texts.str.extract(_ZONE_NAME)[1].nunique(dropna=False) == 1
    texts = texts.str.replace(_ZONE_NAME, r"\1" if has_one_zone else _format_zone_offset, regex=True)
    for pattern, replacement in _REWRITES.items():
        texts = texts.str.replace(pattern, replacement, regex=True)
    texts = _move_year_first(texts, _infer_day_first(texts, table) if day_first is None else day_first)
    times, local_texts = _parse_utc(texts), texts.str.replace(_UTC_OFFSET, r"\1", regex=True)
    if (local_texts == texts).all() or times.hasnans:
        return times.tz_localize(None)
    # Daily rows stay calendar days, although daylight saving time makes some days 23 hours long.
    local_times = _parse_utc(local_texts).tz_localize(None)
    return local_times if not local_times.hasnans and len(set(local_times.time)) == 1 else times


def _parse_numeric_times(texts: pd.Index, is_named_date: bool) -> pd.Index:
    """Parse dates such as 20240131, or else return the numbers."""
    if (is_too_large := np.abs(texts.astype(float)) >= MAX_NUMERIC_TIME).any():
        return pd.Index(np.where(is_too_large, np.nan, 0))
    numbers, digit_count = pd.Index(pd.to_numeric(texts)), len(texts[0])
    candidates = texts.where(
        texts.str.fullmatch(rf"(?:1[6-9]|2[01])\d{{{digit_count - 2}}}") & (digit_count in _DIGIT_FORMATS)
    )
    dates = pd.to_datetime(candidates, format=_DIGIT_FORMATS.get(digit_count), errors="coerce")
    # Smaller numbers are serial dates, and larger ones are seconds since 1970.
    requires_dates = is_named_date and numbers.dtype.kind == "i" and 80_000 <= numbers.max() < 10**8
    return dates if requires_dates or not dates.hasnans else numbers


def _format_zone_offset(match: re.Match[str]) -> str:
    return f"{match[1]}{_ZONE_HOURS[match[2]]:+03}:00" if match[2] in _ZONE_HOURS else ""


def _infer_day_first(texts: pd.Series, table: NumericTable) -> bool:
    """Infer one order for the whole column: pandas' `dayfirst` is only a hint, which it overrides row by row."""
    parts = texts.str.extract(_YEAR_LAST).dropna()
    numbers = parts[[0, 2]].astype(int)
    if len(decisive := numbers[numbers.max(axis=1) > 12]):
        return bool(decisive.iloc[0, 0] > 12)
    if (parts[1] == ".").all() or not len(ambiguous_rows := numbers.index[numbers[0] != numbers[2]]):
        return True  # dates with dots have the day first
    # The wrong order turns 12 regular steps into a cluster and a long gap.
    fractions = [_measure_regular_fraction(_parse_utc(_move_year_first(texts, order))) for order in (False, True)]
    if min(fractions) >= MAX_IRREGULAR_FRACTION or max(fractions) < MIN_REGULAR_FRACTION:
        raise RnnhubError(
            f"{table.get_location(ambiguous_rows[0])} has {texts[ambiguous_rows[0]]!r}, and neither a date nor the "
            "spacing shows whether the day or the month comes first. Set data.day_first=true or data.day_first=false."
        )
    return fractions[1] > fractions[0]


def _move_year_first(texts: pd.Series, day_first: bool) -> pd.Series:
    def reorder_date(match: re.Match[str]) -> str:
        day, month = match.group(1, 3) if day_first else match.group(3, 1)
        # pandas would swap an invalid month with the day.
        return f"{_expand_year(match[4])}-{month:0>2}-{day:0>2}{match[5]}" if int(month) <= 12 else ""

    return texts.str.replace(_YEAR_LAST, reorder_date, regex=True)


def _measure_regular_fraction(times: pd.DatetimeIndex) -> float:
    """Return the fraction of the time span that lies in steps of the median length, within the variation of months."""
    if not (gaps := np.diff(times.dropna().unique().sort_values().asi8).astype(float)).size:
        return 1.0
    return float(gaps[np.isclose(gaps, np.quantile(gaps, 0.5, method="lower"), rtol=0.12)].sum() / gaps.sum())


def _expand_year(year: str) -> str:
    return year if len(year) == 4 else f"{19 if int(year) >= 69 else 20}{year}"  # strptime's rule


def _parse_utc(texts: pd.Series) -> pd.DatetimeIndex:
    """Parse dates, with 24:00 as the next midnight. A text without a year gives NaT, as pandas would invent one."""
    starts = texts.str.replace(r"(?<=\d[ T])24:00(?::00)?(?![:\d])", "00:00", regex=True)
    has_year = texts.str.contains(r"\d{4}|\d[ /-][A-Za-z]{3,}[ /-]\d\d|\d, \d\d\b")
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(
            starts.str.strip().where(has_year, "").tolist(), format="mixed", errors="coerce", utc=True
        )
    return times + (starts != texts).to_numpy().astype("m8[D]")
