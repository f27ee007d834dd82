"""The segment and the channel of a recording that a mapping selects."""

import numbers
from collections.abc import Mapping
from typing import Any, Literal, get_args

from rnnhub.utils.errors import RnnhubError

TimeUnit = Literal["seconds", "milliseconds", "samples"]

TIME_KEYS = ("offset", "duration", "start", "end")
SEGMENT_KEYS = (*TIME_KEYS, "time_unit")
ROUNDING_SECONDS = 0.1  # manifests round times, and MP3 encoders pad clips
MAX_OVERRUN_SECONDS = 1.0  # of "end" past the recording, since some manifests have whole seconds


def resolve_segment(fields: Mapping[str, Any], rate: float, length: int, name: str) -> tuple[int, int]:
    """Return the segment's first sample index and its end.

    Args:
        fields: Any of "offset" or "start", "duration" or "end", and their "time_unit", which defaults to seconds.
        rate: The recording's sampling rate in hertz.
        length: Its sample count.
        name: The recording's name in error messages.
    """
    if (unit := fields.get("time_unit") or "seconds") not in get_args(TimeUnit):
        raise RnnhubError(f"{name} has the time_unit {unit!r:.40}. Give seconds, milliseconds or samples.")
    scale = {"seconds": rate, "milliseconds": rate / 1000, "samples": 1}[unit]
    indices = {}
    for key in TIME_KEYS:
        if (value := fields.get(key)) is not None:
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < 1e12):
                raise RnnhubError(f"{name} has the {key} {value!r:.40}. Give a number of {unit}, 0 or more.")
            indices[key] = round(float(value) * scale)
    if "offset" in indices and "start" in indices:
        raise RnnhubError(f'{name} has both "offset" and "start". Give one of them.')
    start = indices.get("offset", indices.get("start", 0))
    end = indices.get("end", start + indices["duration"] if "duration" in indices else max(start, length))
    # Corpora of clips keep each clip's position in its source recording under "start" and "end".
    if "start" in indices and end > length > 0 and abs(end - start - length) <= min(ROUNDING_SECONDS * rate, start / 2):
        return 0, length
    is_empty = "end" in indices and end <= start
    is_outside = start >= length > 0 if "start" in indices else start > length
    overruns = bool(indices.keys() & {"start", "end"}) and end > length + MAX_OVERRUN_SECONDS * rate
    if is_empty or is_outside or overruns:
        requested_times = " and ".join(f"{key}={fields[key]}" for key in indices)
        raise RnnhubError(
            f"{name} lasts {length / rate:g} s, so it has no segment with {requested_times} in {unit}. For a table, "
            "data.time_unit sets the unit, and data.start_column=false reads whole files."
        )
    return start, min(end, length)


def select_channel(fields: Mapping[str, Any], channel_count: int, name: str) -> range:
    """Return the index of the "channel" in `fields`, or else all indices. A mono recording needs no selection.

    "first_channel" is the number of the first channel: 0 by default, and None if a table leaves it ambiguous.
    """
    indices = range(channel_count)
    if channel_count == 1 or (channel := fields.get("channel")) is None:
        return indices
    first_channel = fields.get("first_channel", 0)
    is_ambiguous = first_channel is None and channel != 0
    if is_ambiguous or not isinstance(channel, numbers.Integral) or int(channel) - (first_channel or 0) not in indices:
        raise RnnhubError(
            f"{name} has {channel_count} channels, and the channel {channel!r:.40} does not identify one. For a table, "
            "set data.first_channel to 0 or 1, or data.channel_column=false to average the channels."
        )
    index = int(channel) - (first_channel or 0)
    return indices[index : index + 1]
