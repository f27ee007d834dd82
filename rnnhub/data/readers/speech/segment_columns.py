"""The columns of a manifest that select a segment or a channel of the row's recording."""

import functools
import re
from typing import Any, Literal

from pydantic import Field

from rnnhub.audio.segments import TimeUnit
from rnnhub.data.columns import Row, find_column, find_matching_columns, parse_list, to_label, to_text
from rnnhub.data.formats.tables import TableSettings
from rnnhub.utils.errors import RnnhubError

_ROLES = {
    **dict.fromkeys(["start", "begin", "onset"], "start"),
    **dict.fromkeys(["end", "stop"], "end"),
    **dict.fromkeys(["duration", "dur"], "duration"),
    "offset": "offset",
}
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], "seconds"),
    **dict.fromkeys(["ms", "msec", "millis", "milliseconds"], "milliseconds"),
    **dict.fromkeys(["sample", "samples"], "samples"),
}
# For a name without separators: start_time, startTime, "Start (ms)", segment_start.
_COLUMN_NAME = re.compile(
    rf"(?:segment|seg|audio|clip|time|t)?({'|'.join(_ROLES)})(?:time|timestamp|ts|offset)?({'|'.join(_UNITS)})?"
)
_CHANNEL_INDICES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}
_NUMBER = r"(?:\d+[.,]?\d*|\.\d+)"

Columns = dict[str, tuple[str, str | None]]  # by mapping key: the column, and any unit that its name states


class SegmentSettings(TableSettings):
    """The columns that select a segment and a channel."""

    start_column: Literal[False] | str | int | None = Field(
        None,
        description="The column of a segment's start; by default `offset`, `start`, `begin` or `onset`. "
        "`false` reads whole files.",
    )
    end_column: str | int | None = Field(
        None, description="The column of a segment's end; by default `end` or `stop`, or `offset` beside `onset`."
    )
    time_unit: TimeUnit | None = Field(
        None, description="The unit of those columns; by default the unit in a column's name, or seconds."
    )
    channel_column: Literal[False] | str | int | None = Field(
        None,
        description="The column that selects a channel by `A`, `B`, `left`, `right` or a number; by default `channel`. "
        "`false` averages the channels.",
    )
    first_channel: Literal[0, 1] | None = Field(
        None, description="The number of the first channel, required if a row selects a channel by a number above 0."
    )


def read_channel(row: Row, settings: SegmentSettings) -> dict[str, Any]:
    """Return the keys for `select_channel`, or none if the row names no audio channel."""
    requested = settings.channel_column
    if requested is False or (requested is None and not find_matching_columns(row.cells, ["channel"])):
        return {}
    value = row.cells[find_column(row.cells, requested, ["channel"], "data.channel_column", row.location)]
    text = "" if isinstance(value, list | dict) else to_label(value, row.location).lower()
    if re.fullmatch(r"\d{1,2}", text):
        return {"channel": int(text), "first_channel": settings.first_channel}
    return {"channel": _CHANNEL_INDICES[text]} if text in _CHANNEL_INDICES else {}


def read_segment(row: Row, settings: SegmentSettings) -> dict[str, Any]:
    """Return the keys for `resolve_segment`, or none if the row stands for the whole recording."""
    if settings.start_column is False:
        return {}
    try:
        columns = _find_segment_columns(tuple(row.cells), settings.start_column, settings.end_column)
    except RnnhubError as error:
        raise RnnhubError(f"{row.location} {str(error).strip()}") from None
    stated_units = {unit for _, unit in columns.values() if unit}
    default_unit = settings.time_unit or (min(stated_units) if len(stated_units) == 1 else "seconds")
    times = {
        key: time
        for key, (column, unit) in columns.items()
        if (time := _parse_time(row, column, settings.time_unit or unit or default_unit, key == "end"))
    }
    units = {unit for _, unit in times.values()}
    if units <= {"seconds", "milliseconds"}:
        return {key: value / (1000 if unit == "milliseconds" else 1) for key, (value, unit) in times.items()}
    if len(units) > 1:
        raise RnnhubError(f"{row.location} mixes samples with another unit. Set data.time_unit.")
    return {key: value for key, (value, _) in times.items()} | {"time_unit": "samples"}


@functools.lru_cache(256)  # the rows of a JSON manifest may differ in their keys, but most do not
def _find_segment_columns(
    names: tuple[str, ...], start_column: str | int | None, end_column: str | int | None
) -> Columns:
    matches = {name: _COLUMN_NAME.fullmatch(re.sub(r"[\W_]", "", str(name).lower())) for name in names}
    candidates: dict[str, list[str]] = {}
    for name, match in matches.items():
        if match:
            candidates.setdefault(_ROLES[match[1]], []).append(name)
    has_onset = any(match and match[1] == "onset" for match in matches.values())
    if has_onset and "offset" in candidates:  # beside an onset, the offset is the end
        candidates.setdefault("end", candidates.pop("offset"))
    if "offset" in candidates and "start" in candidates:  # these then give a position in some source recording
        del candidates["start"]
        candidates.pop("end", None)
    if start_column is not None:
        candidates.pop("offset", None)
        candidates["start"] = [find_column(names, start_column, (), "data.start_column", "")]
    if end_column is not None:
        candidates["end"] = [find_column(names, end_column, (), "data.end_column", "")]
    # Without a start, a duration only describes the file, maybe in other units.
    if "end" in candidates or not candidates.keys() & {"start", "offset"}:
        candidates.pop("duration", None)
    columns: Columns = {}
    for key, choices in candidates.items():
        if len(choices := find_matching_columns(choices, [key]) or choices) > 1:
            raise RnnhubError(
                f"has the columns {choices[0]!r} and {choices[1]!r}. Set data.start_column and data.end_column."
            )
        match = matches[choices[0]]
        columns[key] = choices[0], _UNITS.get(match[2]) if match else None
    return columns


def _parse_time(row: Row, column: str, unit: str, is_end: bool) -> tuple[float, str] | None:
    """Return the value and its unit, or None for an empty cell and for Kaldi's -1, the end of the recording."""
    if isinstance(parse_list(row.cells[column]), list):  # the times of the words, not of the row
        return None
    text = to_text(row.cells[column], row.location).strip()
    if not text or (is_end and text in ("-1", "-1.0")):
        return None
    if match := re.fullmatch(rf"({_NUMBER}(?:[eE][-+]?\d+)?) ?(m?s)?", text):
        return float(match[1].replace(",", ".")), _UNITS.get(match[2], unit)
    if re.fullmatch(rf"(\d{{1,9}}:){{1,2}}{_NUMBER}", text):
        parts = reversed(text.replace(",", ".").split(":"))
        return sum(float(part) * 60**index for index, part in enumerate(parts)), "seconds"
    raise RnnhubError(
        f"{row.location} has the {column} {text!r:.40}. Give a number of {unit}, 0 or more, or a time such as 1:02.5; "
        "data.start_column=false reads whole files."
    )
