"""The HTTP handler for Hugging Face's automatic-speech-recognition requests, partial transcripts and live audio."""

import base64
import io
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from rnnhub.audio.reading import UNKNOWN_LENGTH, probe_streams, read_blocks
from rnnhub.audio.samples import SAMPLING_RATE, Resampler
from rnnhub.tasks.base.handler import Handler
from rnnhub.tasks.base.pipeline import Record
from rnnhub.tasks.speech.pipeline import LiveTranscript, SpeechOptions, SpeechPipeline
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings

MAX_SECONDS = 120
MAX_SAMPLES_PER_SECOND = 384_000  # over all channels. A small file can decompress to billions of samples
CHUNK_SECONDS = 0.5
GROWTH_FACTOR = 1.125  # of a recording between two transcriptions, so that all of them cost nine times the last


class _AudioFormat(Settings):
    sampling_rate: int = Field(ge=8000, le=96_000, description="The sampling rate of live audio, in hertz.")


class SpeechHandler(Handler):
    """For each recording, {text}. A stream's events are the transcript so far, and the last has final: true."""

    pipeline: SpeechPipeline
    widget, parameters_class = "transcript", SpeechOptions
    # A wide margin disables pruning, so that every step scores the whole alphabet for each beam.
    max_parameters: ClassVar[Mapping[str, int]] = {"num_beams": 32, "beam_margin": 20, "hot_words": 50}
    local_parameters = ("language_model",)
    input_schema: ClassVar[Mapping[str, Any]] = {
        "type": "string",
        "contentEncoding": "base64",
        "description": "A WAV, FLAC, Ogg, Opus or MP3 file, in base64.",
    }
    accepts_files, max_body_bytes = True, 16_000_000
    max_cost, cost_unit = MAX_SECONDS, "seconds of audio"

    def parse_input(self, value: Any, name: str) -> bytes:
        if isinstance(value, bytes):
            return value
        try:
            return base64.b64decode(value.replace("\r", "").replace("\n", ""), validate=True)
        except (ValueError, AttributeError):
            raise RnnhubError(f"{name} must be an audio file's content in base64, not a path or a URL.") from None

    def estimate_cost(self, item: bytes, parameters: SpeechOptions) -> float:
        """Return the total duration of the file's streams in seconds, from their corrected headers."""
        streams = probe_streams(io.BytesIO(item))
        for stream in streams:
            if stream.sampling_rate * stream.channel_count > MAX_SAMPLES_PER_SECOND:
                raise RnnhubError(
                    f"The audio has {stream.channel_count} channels at {stream.sampling_rate:,} Hz, but the limit is "
                    f"{MAX_SAMPLES_PER_SECOND:,} samples per second in total."
                )
        return sum(s.frame_count / s.sampling_rate if s.frame_count < UNKNOWN_LENGTH else MAX_SECONDS for s in streams)

    def predict_batch(self, items: list[bytes], parameters: SpeechOptions) -> list[Record]:
        recordings = [{"raw": _decode_audio(item), "sampling_rate": SAMPLING_RATE} for item in items]
        return self.pipeline.predict(recordings, parameters)

    def stream_events(self, item: bytes, parameters: SpeechOptions) -> Iterator[Record]:
        samples, chunk_size = _decode_audio(item), int(CHUNK_SECONDS * SAMPLING_RATE)
        transcript = self._open_transcript(SAMPLING_RATE, parameters)
        for start in range(0, len(samples), chunk_size):
            yield transcript.feed(samples[start : start + chunk_size]) | {"final": False}
        yield transcript.finish() | {"final": True}

    def open_session(self, values: Mapping[str, Any]) -> "_PcmSession":
        options = dict(values)
        audio_format = {key: options.pop(key) for key in values.keys() & _AudioFormat.model_fields}
        sampling_rate = _AudioFormat.parse(audio_format, "parameters").sampling_rate
        return _PcmSession(self._open_transcript(sampling_rate, self.parse_parameters(options)), sampling_rate)

    def get_widget_settings(self) -> Record:
        return {"seconds": MAX_SECONDS}

    def _open_transcript(self, sampling_rate: int, options: Any) -> "LiveTranscript | _BufferedTranscript":
        if self.config.bidirectional:
            return _BufferedTranscript(self.pipeline, sampling_rate, options)
        return LiveTranscript(self.pipeline, Resampler(sampling_rate, 1), options)


class _BufferedTranscript:
    """A `LiveTranscript` for a bidirectional model, which has to transcribe the whole recording again as it grows."""

    def __init__(self, pipeline: SpeechPipeline, sampling_rate: int, options: SpeechOptions) -> None:
        self._pipeline, self._sampling_rate, self._options = pipeline, sampling_rate, options
        self._chunks, self._sample_count = [np.zeros(0, np.float32)], 0
        self.finish()

    def feed(self, samples: np.ndarray) -> Record:
        self._chunks.append(samples)
        self._sample_count += len(samples)
        return self.finish() if self._sample_count >= self._next_update else self._result

    def finish(self) -> Record:
        self._chunks, count = [np.concatenate(self._chunks)], self._sample_count
        recording = {"raw": self._chunks[0], "sampling_rate": self._sampling_rate}
        self._result = self._pipeline.predict(recording, self._options)
        self._next_update = max(count * GROWTH_FACTOR, count + CHUNK_SECONDS * self._sampling_rate)
        return self._result


class _PcmSession:
    """A `LiveSession` for mono little-endian 16-bit samples."""

    def __init__(self, transcript: LiveTranscript | _BufferedTranscript, sampling_rate: int) -> None:
        self._transcript, self._sampling_rate, self._sample_count = transcript, sampling_rate, 0

    def feed(self, chunk: bytes) -> Record:
        if len(chunk) % 2:
            raise RnnhubError(f"A message of {len(chunk):,} bytes does not hold whole 16-bit samples.")
        self._sample_count += len(chunk) // 2
        _check_duration(self._sample_count / self._sampling_rate)
        return self._transcript.feed(np.frombuffer(chunk, "<i2") / np.float32(2**15)) | {"final": False}

    def finish(self) -> Record:
        return self._transcript.finish() | {"final": True}


def _decode_audio(file: bytes) -> np.ndarray:
    blocks, sample_count = [np.zeros(0, np.float32)], 0
    for block in read_blocks(file):
        blocks.append(block)
        _check_duration((sample_count := sample_count + len(block)) / SAMPLING_RATE)  # a header may omit the length
    return np.concatenate(blocks)


def _check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RnnhubError(f"The audio exceeds the limit of {MAX_SECONDS} seconds. Split it into parts.")
