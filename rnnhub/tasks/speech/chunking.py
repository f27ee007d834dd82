"""Chunked encoding of recordings of any length in bounded memory, from features to log-probabilities."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pydantic
import torch

from rnnhub.audio.features import FRAME_RATE
from rnnhub.audio.pauses import find_pauses
from rnnhub.decoding.ctc import CtcConfig, CtcDecoder
from rnnhub.hub.manifest import Manifest
from rnnhub.hub.resolve import resolve_model_directory
from rnnhub.tasks import TASKS
from rnnhub.tasks.speech.model import SpeechModel, StreamingState
from rnnhub.utils.errors import RnnhubError

MAX_UNCHUNKED_FRAMES = 40 * FRAME_RATE  # a longer recording is encoded in chunks
WINDOW_FRAMES, OVERLAP_FRAMES = 20 * FRAME_RATE, 4 * FRAME_RATE  # about the longest clip of a typical corpus
SPLICE_STEPS = 5  # the run of blank steps at which two windows are joined
MIN_PAUSE_FRAMES, LONG_PAUSE_FRAMES = 35, 3 * FRAME_RATE  # the minimum exceeds any gap within a word
MARGIN_FRAMES = 30  # the part of a long pause that stays with the speech on each side


class SpeechDecodingConfig(CtcConfig):
    """The CTC decoding options of the speech pipeline."""

    language_model: Any = pydantic.Field(
        None, description="The language model for shallow fusion: a name, a directory or a loaded model."
    )

    @pydantic.field_validator("hot_words", mode="before")
    @classmethod
    def _wrap_hot_words(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str) else value

    @pydantic.field_validator("language_model")
    @classmethod
    def _check_language_model(cls, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike | torch.nn.Module | None):
            raise ValueError("it must be a name, a directory or a loaded language model")
        return value


def load_language_model(name: Any) -> Any:
    """Load the language model `name`. A loaded model or None is returned unchanged."""
    if name is None or isinstance(name, torch.nn.Module):
        return name
    if (task := Manifest.read(directory := resolve_model_directory(name)).task) != "language_modeling":
        raise RnnhubError(f"{name} is a model for {task}, not a language model.")
    return TASKS[task].load_class("Model").from_pretrained(directory)


def build_decoder(
    model: SpeechModel, options: SpeechDecodingConfig, load: Callable[[Any], Any] = load_language_model
) -> CtcDecoder:
    hot_words = tuple(map(model.tokenizer.normalize_text, options.hot_words))
    return CtcDecoder(model.alphabet, options.model_copy(update={"hot_words": hot_words}), load(options.language_model))


def fits_single_pass(model: SpeechModel, features: np.ndarray) -> bool:
    """Return False if `encode_chunks` is needed. A long pause skews a bidirectional model's means and state."""
    if len(features) > MAX_UNCHUNKED_FRAMES:
        return False
    return not (model.config.bidirectional and find_pauses(features, LONG_PAUSE_FRAMES))


def encode_chunks(model: SpeechModel, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Map feature blocks (frames, bins) to blocks of log-probabilities (steps, symbols)."""
    encoder = (PhraseEncoder if model.config.bidirectional else CausalEncoder)(model)
    for block in blocks:
        for start in range(0, len(block), WINDOW_FRAMES):
            yield encoder.feed(block[start : start + WINDOW_FRAMES])
    yield encoder.finish()


class ChunkedEncoder:
    """Buffers features. Subclasses define `feed(features)` and `finish()`, which return log-probabilities."""

    def __init__(self, model: SpeechModel) -> None:
        self.model, self.stride = model, model.config.stride
        self.pending = np.zeros((0, model.config.mel_bins), np.float32)
        self.empty_output = np.zeros((0, model.tokenizer.size), np.float32)

    def _get_pending_batch(self, frame_count: int) -> torch.Tensor:
        return torch.from_numpy(self.pending[None, :frame_count]).to(self.model.head.weight.device)


class CausalEncoder(ChunkedEncoder):
    """Carries a causal model's state, so its output equals that for the whole recording."""

    def __init__(self, model: SpeechModel) -> None:
        super().__init__(model)
        self.state: StreamingState | None = None
        self.steps_to_skip = model.delay  # the delayed outputs before the first step's

    def feed(self, features: np.ndarray) -> np.ndarray:
        self.pending = np.concatenate([self.pending, features])
        frame_count = len(self.pending) // self.stride * self.stride
        return self._encode_chunk(frame_count, is_last=False) if frame_count else self.empty_output

    def finish(self) -> np.ndarray:
        has_pending_steps = len(self.pending) or (self.state and self.model.delay)
        return self._encode_chunk(len(self.pending), is_last=True) if has_pending_steps else self.empty_output

    def _encode_chunk(self, frame_count: int, is_last: bool) -> np.ndarray:
        log_probs, self.state = self.model.forward_chunk(self._get_pending_batch(frame_count), self.state, is_last)
        skipped = min(self.steps_to_skip, log_probs.shape[1])
        self.pending, self.steps_to_skip = self.pending[frame_count:], self.steps_to_skip - skipped
        return log_probs[0, skipped:].cpu().numpy()


class PhraseEncoder(ChunkedEncoder):
    """Splits at pauses and encodes each phrase separately, like a bidirectional model's training clips.

    Each speaker thus gets separate band means. A long pause is encoded too, as it may hold faint speech.
    """

    def __init__(self, model: SpeechModel) -> None:
        super().__init__(model)
        self.windows = WindowEncoder(model)
        # A model emits no space at a recording's ends, so one step of each pause becomes a space. The blank stays
        # possible, for aligning a transcript that has no space there.
        self.separator_step = np.full((1, model.tokenizer.size), -np.inf, np.float32)
        if model.alphabet.separator:
            self.separator_step[0, [model.alphabet.blank, model.alphabet.space]] = np.log([0.1, 0.9])
        else:
            self.separator_step[0, model.alphabet.blank] = 0

    def feed(self, features: np.ndarray) -> np.ndarray:
        self.pending, parts = np.concatenate([self.pending, features]), [self.empty_output]
        while len(self.pending) > WINDOW_FRAMES:
            # The second half is deferred, because a pause in it may continue in the next block.
            min_frames = WINDOW_FRAMES // 2 // self.stride * self.stride
            parts += self._encode_phrases(self._find_cuts(self.pending[:WINDOW_FRAMES]), min_frames)
        return np.concatenate(parts)

    def finish(self) -> np.ndarray:
        parts = self._encode_phrases(self._find_cuts(self.pending), len(self.pending))
        return np.concatenate([*parts, self.windows.finish()])

    def _find_cuts(self, features: np.ndarray) -> list[int]:
        """Return the first frame of each step that is replaced by `separator_step`."""
        cuts = []
        for start, end in find_pauses(features, MIN_PAUSE_FRAMES):
            after_sound, before_sound = start > 0, end < len(features)
            if end - start > 4 * MARGIN_FRAMES:
                cuts += [start + MARGIN_FRAMES] * after_sound + [end - MARGIN_FRAMES] * before_sound
            elif after_sound and before_sound:
                cuts.append((start + end) // 2)
        return [cut // self.stride * self.stride for cut in cuts]

    def _encode_phrases(self, cuts: list[int], frame_count: int) -> list[np.ndarray]:
        """Encode the pending frames up to the last cut, and at least `frame_count` of them."""
        parts, start = [], 0
        for cut in cuts:
            parts += [self.windows.feed(self.pending[start:cut]), self.windows.finish(), self.separator_step]
            start = cut + self.stride
        parts.append(self.windows.feed(self.pending[start:frame_count]))
        self.pending = self.pending[max(start, frame_count) :]
        return parts


class WindowEncoder(ChunkedEncoder):
    """Encodes overlapping windows, and joins them where both emit blanks, so that no character is repeated."""

    def __init__(self, model: SpeechModel) -> None:
        super().__init__(model)
        self.window, self.overlap = WINDOW_FRAMES // self.stride, OVERLAP_FRAMES // self.stride  # in steps
        self.tail = self.empty_output  # the last window's steps that overlap the next

    def feed(self, features: np.ndarray) -> np.ndarray:
        self.pending, parts = np.concatenate([self.pending, features]), [self.empty_output]
        while len(self.pending) > self.window * self.stride:
            part, self.tail = np.split(self._encode_window(self.window * self.stride), [-self.overlap])
            self.pending = self.pending[len(part) * self.stride :]
            parts.append(part)
        return np.concatenate(parts)

    def finish(self) -> np.ndarray:
        """Encode the remaining frames. The next `feed` starts a new recording."""
        log_probs = self._encode_window(len(self.pending)) if len(self.pending) else self.empty_output
        self.pending, self.tail = self.pending[:0], self.empty_output
        return log_probs

    def _encode_window(self, frame_count: int) -> np.ndarray:
        log_probs = self.model(self._get_pending_batch(frame_count))[0][0].cpu().numpy()
        if not len(self.tail):
            return log_probs
        middle = slice(self.overlap // 4, -self.overlap // 4)  # a window is inaccurate near its edges
        blanks = np.exp(self.tail[middle, 0]) + np.exp(log_probs[: self.overlap][middle, 0])
        cut = middle.start + SPLICE_STEPS // 2 + int(np.convolve(blanks, np.ones(SPLICE_STEPS), "valid").argmax())
        return np.concatenate([self.tail[:cut], log_probs[cut:]])
