"""Decoding of every supported audio input to blocks of mono float32 at 16 kHz."""

import contextlib
import functools
import io
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import soundfile

from rnnhub.audio.containers import Section, SectionReader, find_sections, has_xing_header
from rnnhub.audio.samples import Resampler, check_integer_scale, to_sample_array, to_time_major, validate_sampling_rate
from rnnhub.audio.segments import SEGMENT_KEYS, resolve_segment, select_channel
from rnnhub.utils.errors import RnnhubError

BLOCK_SAMPLES = 1 << 17  # samples read at once, over all channels
MAX_HOURS = 24  # a small compressed file can contain weeks of silence
UNKNOWN_LENGTH = 2**62  # libsndfile reports at least this many frames for a stream that states no length
# libsndfile decodes the remaining pages of a truncated Ogg file, and reports the truncation only in its log.
_TRUNCATED_OGG = re.compile("lacks an end-of-stream|without an end-of-stream|junk after the last page", re.IGNORECASE)
_MAX_TRAILING_TAG_BYTES = 2048
_INPUT_HINT = 'Give a path, the bytes of a file, an open binary file, or {"raw": samples, "sampling_rate": hertz}.'


def read_audio(audio: Any, name: str | None = None) -> np.ndarray:
    """Return the concatenated output of `read_blocks`, of shape (time,)."""
    return np.concatenate([np.zeros(0, np.float32), *read_blocks(audio, name)])


def read_blocks(audio: Any, name: str | None = None) -> Iterator[np.ndarray]:
    """Decode audio in bounded memory.

    Args:
        audio: A path, a file's bytes, a binary file object, {"raw" or "array", "sampling_rate"} or {"bytes", "path"}.
            A mapping may also select a segment or a channel; see `resolve_segment` and `select_channel`.
        name: The recording's name in error messages. It defaults to the path.

    Returns:
        Non-empty float32 blocks of shape (time,), at 16 kHz.
    """
    fields = audio if isinstance(audio, Mapping) else {"bytes": audio}
    content, is_file = get_audio_content(fields), _get_first_value(fields, "raw", "array") is None
    name = name or (os.fsdecode(content) if is_file and isinstance(content, str | os.PathLike) else "The audio")
    return filter(len, (_read_file_blocks if is_file else _read_array_blocks)(content, fields, name))


def get_audio_content(audio: Any) -> Any:
    """Return the samples, bytes, path or open file that `read_blocks` would read."""
    return _get_first_value(audio, "raw", "array", "bytes", "path") if isinstance(audio, Mapping) else audio


def _get_first_value(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _check_duration(seconds: float, name: str) -> None:
    if seconds > MAX_HOURS * 3600:
        raise RnnhubError(f'{name} exceeds the limit of {MAX_HOURS} hours. Read parts, with "offset" and "duration".')


def _read_array_blocks(samples: Any, fields: Mapping[str, Any], name: str) -> Iterator[np.ndarray]:
    array = to_time_major(to_sample_array(samples, name), name)
    check_integer_scale(array, name)
    channels = select_channel(fields, array.shape[1], name)
    array = array[:, channels.start : channels.stop]
    resampler = Resampler(_get_first_value(fields, "sampling_rate"), array.shape[1], name)
    array = array[slice(*resolve_segment(fields, resampler.rate, len(array), name))]
    _check_duration(len(array) / resampler.rate, name)
    block_length = BLOCK_SAMPLES // array.shape[1]
    yield from (resampler.feed(array[start : start + block_length]) for start in range(0, len(array), block_length))
    yield resampler.finish()


class StreamInfo(NamedTuple):
    section: Section
    sampling_rate: int
    channel_count: int
    frame_count: int  # `UNKNOWN_LENGTH` or more if the stream does not state it


class _SequentialSoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Keep soundfile from seeking after every read, which restarts an MP3 decoder with a click."""
        return False


def probe_streams(file: IO[bytes], name: str = "The audio") -> list[StreamInfo]:
    """Describe each stream that is concatenated in the seekable `file`, without decoding it."""
    streams = []
    for section in find_sections(file, name):
        with _open_decoder(SectionReader(file, section), name) as decoder:
            validate_sampling_rate(decoder.samplerate, name)
            streams.append(StreamInfo(section, decoder.samplerate, decoder.channels, decoder.frames))
    return streams


@functools.lru_cache(64)
def _probe_path(path: str, version: tuple[int, ...]) -> list[StreamInfo]:
    """Call `probe_streams` with a cache, in whose key `version` identifies the file's content."""
    with _open_seekable(path, path) as file:
        return probe_streams(file, path)


def _open_decoder(reader: SectionReader, name: str) -> soundfile.SoundFile:
    try:
        return _SequentialSoundFile(reader)
    except soundfile.SoundFileError:
        reason = "is damaged, or is not" if reader.seek(0, os.SEEK_END) else "has no bytes, so it is not"
        raise RnnhubError(f"{name} {reason} WAV, FLAC, Ogg, Opus or MP3 audio.") from None


def _read_file_blocks(source: Any, fields: Mapping[str, Any], name: str) -> Iterator[np.ndarray]:
    with _open_seekable(source, name) as file:
        # Probing scans the whole file, so the many segments of one long recording share the result.
        if isinstance(source, str | os.PathLike) and fields.keys() & SEGMENT_KEYS and os.path.isfile(source):  # noqa: PTH113
            stat = os.fstat(file.fileno())
            streams = _probe_path(os.fsdecode(source), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        else:
            streams = probe_streams(file, name)
        seconds = 0.0
        selected = _select_frames(streams, fields, name)
        for (rate, channel_count), group in itertools.groupby(selected, lambda item: item[0][1:3]):
            channels = select_channel(fields, channel_count, name)
            resampler = Resampler(rate, len(channels), name)
            for stream, start, end in group:
                for block in _decode_frames(SectionReader(file, stream.section), start, end, name):
                    _check_duration(seconds := seconds + len(block) / rate, name)  # the header may state no length
                    yield resampler.feed(block[:, channels.start : channels.stop])
            yield resampler.finish()


def _select_frames(
    streams: list[StreamInfo], fields: Mapping[str, Any], name: str
) -> Iterator[tuple[StreamInfo, int, int]]:
    """Yield each stream with the first frame and the end of its part of the segment in `fields`."""
    rate = streams[0].sampling_rate  # the unit of the common timeline
    lengths = [-(-stream.frame_count * rate // stream.sampling_rate) for stream in streams]
    start, end = resolve_segment(fields, rate, sum(lengths), name)
    if end < UNKNOWN_LENGTH:
        _check_duration((end - start) / rate, name)
    for stream, length in zip(streams, lengths, strict=True):
        first, last = (min(max(0, index * stream.sampling_rate // rate), stream.frame_count) for index in (start, end))
        if first < last or not length:  # a truncated Ogg stream has the length 0, and decoding reports it
            yield stream, first, last
        start, end = start - length, end - length


def _decode_frames(reader: SectionReader, start: int, end: int, name: str) -> Iterator[np.ndarray]:
    """Yield (frames, channels) blocks."""
    truncation_error = RnnhubError(f"{name} is cut short or damaged.")
    header = reader.read(1 << 16)
    reader.seek(0)
    with _open_decoder(reader, name) as decoder:
        if _TRUNCATED_OGG.search(decoder.extra_info):
            raise truncation_error
        position = start
        try:
            if 0 < start < end:
                decoder.seek(start)
            block_size = BLOCK_SAMPLES // decoder.channels
            while position < end and len(block := decoder.read(min(block_size, end - position), "float32", True)):
                position += len(block)
                yield block
        except soundfile.SoundFileError:
            raise truncation_error from None
        if position < end < UNKNOWN_LENGTH and (decoder.format != "MP3" or has_xing_header(header)):
            raise truncation_error
        if decoder.format == "MP3" and start < end == decoder.frames:
            _check_mp3_fully_read(reader, name)


def _check_mp3_fully_read(stream: SectionReader, name: str) -> None:
    """Raise if audio remains, since libsndfile stops at an MP3's stated or estimated length."""
    consumed_bytes = stream.tell()
    if stream.seek(0, os.SEEK_END) - consumed_bytes > _MAX_TRAILING_TAG_BYTES + consumed_bytes // 100:
        raise RnnhubError(f"{name} is an MP3 whose length is missing or wrong. Encode it again, as WAV or FLAC.")


@contextlib.contextmanager
def _open_seekable(file: Any, name: str) -> Iterator[IO[bytes]]:
    """Yield `file` as a seekable binary stream at offset 0."""
    with contextlib.ExitStack() as stack:
        if isinstance(file, bytes | bytearray | memoryview):
            file = io.BytesIO(file)
        elif isinstance(file, str | os.PathLike):
            try:
                file = stack.enter_context(Path(os.path.expanduser(file)).open("rb"))  # noqa: PTH111
            except (OSError, ValueError) as error:
                raise RnnhubError(f"Cannot read {name:.300}: {getattr(error, 'strerror', error)}.") from None
        elif not hasattr(file, "read") or isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
            raise RnnhubError(f"{name} cannot be read from {' '.join(repr(file).split()):.60}. {_INPUT_HINT}")
        if not (hasattr(file, "seekable") and file.seekable()):
            shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))
            file = copy
        file.seek(0)
        yield file
