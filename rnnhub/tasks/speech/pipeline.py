"""The pipeline that transcribes recordings and live audio, in the format of transformers' speech recognition."""

import collections
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rnnhub.audio.features import FRAME_RATE, LogMelStream
from rnnhub.audio.reading import get_audio_content, read_blocks
from rnnhub.audio.samples import MAX_CHANNELS, SAMPLING_RATE, Resampler
from rnnhub.data.loading.dataset import pad_arrays
from rnnhub.decoding.ctc import CtcDecoder, Transcript, align_transcript
from rnnhub.tasks.base.pipeline import MAX_BATCH_ELEMENTS, SORTED_BATCHES, Pipeline, Record
from rnnhub.tasks.speech.chunking import (
    MAX_UNCHUNKED_FRAMES,
    WINDOW_FRAMES,
    CausalEncoder,
    SpeechDecodingConfig,
    build_decoder,
    encode_chunks,
    fits_single_pass,
    load_language_model,
)
from rnnhub.tasks.speech.model import SpeechModel
from rnnhub.utils.errors import RnnhubError

Features = np.ndarray | Iterator[np.ndarray]  # (frames, bins) for a single pass, or lazily decoded blocks of them
DECODER_CACHE_SIZE = 4
MISSING_RATE_MESSAGE = 'Samples need their rate: give {"raw": samples, "sampling_rate": hertz}.'
UNSUPPORTED_OPTIONS = {  # those of transformers' pipeline, with a hint for each
    **dict.fromkeys(["chunk_length_s", "stride_length_s"], "Leave it out: long recordings are always read in parts."),
    **dict.fromkeys(["generate_kwargs", "decoder_kwargs"], "Give options such as num_beams directly."),
    "batch_size": "Give it to rnnhub.pipeline.",
    "sampling_rate": MISSING_RATE_MESSAGE,
}


class SpeechOptions(SpeechDecodingConfig):
    return_timestamps: Literal["word", True, False] | None = Field(
        None, description='"word" or true adds chunks: a {text, timestamp} for each word, in seconds.'
    )


class SpeechPipeline(Pipeline[SpeechOptions]):
    model: SpeechModel
    input_name, options_class = "recording", SpeechOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The caches avoid loading and indexing a language model at every call.
        cache = functools.lru_cache(DECODER_CACHE_SIZE)
        model, load_cached = self.model, cache(load_language_model)
        # The tokenizer is part of the key, because fitting may add characters to the model.
        self._build_decoder = cache(lambda options, _tokenizer: build_decoder(model, options, load_cached))

    def __reduce__(self) -> tuple:
        """Copy and pickle without the cached decoders."""
        return type(self), (self.model, self.device, self.batch_size, self.precision)

    def parse_options(self, values: Mapping[str, Any], section: str = "") -> SpeechOptions:
        if unsupported := values.keys() & UNSUPPORTED_OPTIONS:
            raise RnnhubError(f"{min(unsupported)} is not an option here. {UNSUPPORTED_OPTIONS[min(unsupported)]}")
        return super().parse_options(values, section)

    def predict(self, inputs: Any, options: SpeechOptions) -> Any:
        """Return `{"text"}` for each recording, and with `return_timestamps` also "chunks"."""
        decoder, with_timestamps = self._get_decoder(options), bool(options.return_timestamps)
        return self._map_inputs(functools.partial(self._transcribe_batch, decoder, with_timestamps), inputs)

    def align(self, audio: Any, text: str) -> Record:
        """Compute the forced alignment of a known transcript.

        Args:
            audio: one recording.
            text: its transcript.

        Returns:
            `{"text", "chunks"}`, as with `return_timestamps="word"`.
        """
        if not self._is_single_input(audio) or not isinstance(text, str):
            raise RnnhubError("align takes one recording, and its transcript as a text.")
        with self._inference_mode():
            (blocks,) = self._compute_log_probs([self._load_input(audio, None)[0]])
            log_probs = np.concatenate(list(blocks))
        transcript = align_transcript(log_probs, self.model.tokenizer.normalize_text(text), self.model.alphabet)
        return self._build_result(transcript, with_timestamps=True)

    def stream(self, sampling_rate: float = SAMPLING_RATE, channels: int = 1, **options: Any) -> "LiveTranscript":
        """Start transcribing one recording that arrives in chunks.

        Args:
            sampling_rate: of the chunks, in hertz.
            channels: the number of audio channels.
            options: as for a call.

        Returns:
            The stream, with `feed` and `finish`.
        """
        if self.model.config.bidirectional:
            raise RnnhubError("Streaming needs a causal model, but this one has bidirectional=true.")
        if not isinstance(channels, int) or not 1 <= channels <= MAX_CHANNELS:
            raise RnnhubError(f"channels must be from 1 to {MAX_CHANNELS}; got {channels!r}.")
        return LiveTranscript(self, Resampler(sampling_rate, channels), self.parse_options(options))

    def format_columns(self, result: Record) -> Record:
        if "chunks" not in result:
            return result
        words = ("{} [{:.2f} {:.2f}]".format(chunk["text"], *chunk["timestamp"]) for chunk in result["chunks"])
        return {"text": result["text"], "words": "; ".join(words)}

    def _get_decoder(self, options: SpeechOptions) -> CtcDecoder:
        return self._build_decoder(options, self.model.tokenizer)

    def _is_single_input(self, value: Any) -> bool:
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "fiu"):
            raise RnnhubError(MISSING_RATE_MESSAGE)
        return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview | Mapping) or hasattr(value, "read")

    def _load_inputs(self, inputs: Iterable[Any]) -> Iterator[tuple[Features, int]]:
        """Load a list in a thread pool, since decoding a file takes longer than the forward pass.

        Other inputs are loaded serially: an iterator may reuse a file or an array, and open files may share a position.
        """
        thread_count = torch.get_num_threads() if isinstance(inputs, list | tuple) else 1
        if thread_count == 1 or any(hasattr(get_audio_content(value), "read") for value in inputs):
            yield from super()._load_inputs(inputs)
            return
        futures = collections.deque[Future]()
        with ThreadPoolExecutor(thread_count) as pool:
            for index, value in enumerate(inputs):
                futures.append(pool.submit(self._load_checked_input, index, value))
                if len(futures) > 4 * thread_count:
                    yield futures.popleft().result()
            yield from (future.result() for future in futures)

    def _load_input(self, value: Any, index: int | None) -> tuple[Features, int]:
        name = None if index is None or isinstance(get_audio_content(value), str | os.PathLike) else f"Input {index}"
        blocks, loaded, frame_count = self.model.log_mel.transform_blocks(read_blocks(value, name)), [], 0
        for block in blocks:
            loaded.append(block)
            if (frame_count := frame_count + len(block)) > MAX_UNCHUNKED_FRAMES:
                # This size ends the group, so the recording is processed at once, in a batch of its own.
                return itertools.chain(loaded, blocks), SORTED_BATCHES * MAX_BATCH_ELEMENTS
        features = np.concatenate(loaded)
        return features if fits_single_pass(self.model, features) else iter([features]), frame_count

    def _compute_log_probs(self, recordings: list[Features]) -> list[Iterable[np.ndarray]]:
        """Return each recording's log-probabilities, in blocks of (steps, symbols)."""
        rows = self._encode_batch([item for item in recordings if isinstance(item, np.ndarray)])
        return [
            [next(rows)] if isinstance(item, np.ndarray) else encode_chunks(self.model, item) for item in recordings
        ]

    def _encode_batch(self, recordings: list[np.ndarray]) -> Iterator[np.ndarray]:
        features, lengths = pad_arrays(recordings, recordings[0])
        log_probs, step_counts = self.model(features.to(self.device), lengths)
        yield from (row[:count] for row, count in zip(log_probs.cpu().numpy(), step_counts.tolist(), strict=True))

    def _transcribe_batch(self, decoder: CtcDecoder, with_timestamps: bool, recordings: list[Features]) -> list[Record]:
        results = []
        for blocks in self._compute_log_probs(recordings):
            stream = decoder.stream()
            for block in blocks:
                stream.feed(block)
            results.append(self._build_result(stream.finish(), with_timestamps))
        return results

    def _build_result(self, transcript: Transcript, with_timestamps: bool) -> Record:
        if not with_timestamps:
            return {"text": transcript.text}
        stride = self.model.config.stride
        chunks = [
            {"text": word.text, "timestamp": (word.start * stride / FRAME_RATE, word.end * stride / FRAME_RATE)}
            for word in transcript.words
        ]
        return {"text": transcript.text, "chunks": chunks}


class LiveTranscript:
    """The streaming state of one recording. A pipeline holds none of it, and so can serve many streams."""

    def __init__(self, pipeline: SpeechPipeline, resampler: Resampler, options: SpeechOptions) -> None:
        self._pipeline, self._resampler, self._with_timestamps = pipeline, resampler, bool(options.return_timestamps)
        self._features, self._encoder = LogMelStream(pipeline.model.log_mel), CausalEncoder(pipeline.model)
        self._decoder, self._is_finished = pipeline._get_decoder(options).stream(), False

    def feed(self, chunk: Any) -> Record:
        """Process any number of samples, and return the transcript so far. Its last words may still change."""
        self._check_open()
        with self._pipeline._inference_mode():
            self._feed_features(self._features.feed(self._resampler.feed(chunk)))
        return self._pipeline._build_result(self._decoder.partial(), self._with_timestamps)

    def finish(self) -> Record:
        """Close the stream, and return the final transcript."""
        self._check_open()
        self._is_finished = True
        with self._pipeline._inference_mode():
            features = self._features.feed(self._resampler.finish())
            self._feed_features(np.concatenate([features, self._features.finish()]))
            self._decoder.feed(self._encoder.finish())
            return self._pipeline._build_result(self._decoder.finish(), self._with_timestamps)

    def _feed_features(self, features: np.ndarray) -> None:
        for start in range(0, len(features), WINDOW_FRAMES):
            self._decoder.feed(self._encoder.feed(features[start : start + WINDOW_FRAMES]))

    def _check_open(self) -> None:
        if self._is_finished:
            raise RnnhubError("This stream is finished. Call stream() again for another recording.")
