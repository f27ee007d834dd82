"""The audio column of a table: file paths or embedded audio."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from rnnhub.audio.segments import SEGMENT_KEYS
from rnnhub.data.columns import Row, find_column, get_cell, to_text
from rnnhub.data.readers.speech.segment_columns import SegmentSettings, read_channel, read_segment
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import expand_user_path

AUDIO_COLUMNS = ("audio", "audio_filepath", "file_name", "filename", "audio_path", "wav_filename", "path", "file")


class AudioSettings(SegmentSettings):
    """The columns that locate a row's audio."""

    audio_column: str | int | None = Field(
        None, description=f"The audio column; by default the first of {', '.join(AUDIO_COLUMNS)}."
    )


def make_audio_getter(first_row: Row, settings: AudioSettings, directory: Path) -> Callable[[Row], dict[str, Any]]:
    """Return a function from a row to its audio, as `read_blocks` accepts it. Paths are relative to `directory`."""
    column = find_column(first_row.cells, settings.audio_column, AUDIO_COLUMNS, "data.audio_column", first_row.location)
    return lambda row: (
        _resolve_audio(get_cell(row, column), directory, row.location)
        | read_segment(row, settings)
        | read_channel(row, settings)
    )


def _resolve_audio(value: Any, directory: Path, location: str) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"bytes": value}
    segment = {}
    if isinstance(value, Mapping):
        if any(value.get(key) is not None for key in ("bytes", "raw", "array")):
            return dict(value)
        segment = {key: value[key] for key in (*SEGMENT_KEYS, "channel") if key in value}
        value = value.get("path")
    if not (name := to_text(value, location).strip()):
        raise RnnhubError(f"{location} names no audio file.")
    relative_path = expand_user_path(name.replace("\\", "/"))  # accept Windows separators on every platform
    path = directory / relative_path
    try:
        # The subdirectories are those of Common Voice and LJ Speech.
        for candidate in (path, directory / "clips" / relative_path, directory / "wavs" / f"{relative_path}.wav"):
            if candidate.is_file():
                return {"path": candidate} | segment
    except OSError as error:
        raise RnnhubError(f"{location} names {name!r:.200}, which cannot be read: {error.strerror}.") from None
    raise RnnhubError(f"{location} names {name!r:.200}, but there is no file {str(path)!r:.400}.")
