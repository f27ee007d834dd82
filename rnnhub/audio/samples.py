"""Conversion of samples of any dtype, channel count and rate to mono float32 at 16 kHz."""

import numbers
from typing import Any

import numpy as np
import soxr

from rnnhub.utils.errors import RnnhubError

SAMPLING_RATE = 16_000
MIN_SAMPLING_RATE, MAX_SAMPLING_RATE = 2000, 768_000
MAX_CHANNELS = 64
MAX_AMPLITUDE = 100  # filters and mixing overshoot 1, but floats beyond this are unscaled integers
ANTIPHASE_ENERGY_RATIO = (
    10  # two channels are in opposite phase if their difference has this multiple of their sum's energy
)
PHASE_WINDOW_SECONDS = 0.25  # over which those energies are summed


class Resampler:
    """A streaming converter to mono float32 at 16 kHz. Its output does not depend on the chunk boundaries.

    Args:
        rate: The input's sampling rate in hertz.
        channels: The input's channel count.
        name: The recording's name in error messages.
    """

    def __init__(self, rate: float, channels: int = 1, name: str = "The audio") -> None:
        self.rate, self.channels, self.name = validate_sampling_rate(rate, name), channels, name
        self._stream = None if rate == SAMPLING_RATE else soxr.ResampleStream(self.rate, SAMPLING_RATE, 1, "float32")
        self._reset_phase()

    def feed(self, chunk: Any) -> np.ndarray:
        """Convert a (time,), (time, channels) or (channels, time) chunk to (time,), delayed by the filter."""
        mix, *other_channels = _to_channel_major(to_sample_array(chunk, self.name), self.channels, self.name)
        for index, channel in enumerate(other_channels):
            mix = mix + self._align_phase(mix, channel, index)
        samples = np.ascontiguousarray(mix / np.float32(self.channels))
        return self._stream.resample_chunk(samples) if self._stream else samples

    def finish(self) -> np.ndarray:
        """Flush the filter's remaining samples. The next `feed` starts a new recording."""
        remainder = np.zeros(0, np.float32)
        self._reset_phase()
        if self._stream:
            remainder = self._stream.resample_chunk(remainder, last=True)
            self._stream.clear()
        return remainder

    def _reset_phase(self) -> None:
        # For each channel but the first: the cumulative evidence of opposite phase, at the latest window's samples.
        self._evidence_sums = [np.zeros(1)] * (self.channels - 1)

    def _align_phase(self, mix: np.ndarray, channel: np.ndarray, index: int) -> np.ndarray:
        """Return the (time,) `channel`, inverted where it would cancel `mix`, as with a miswired cable."""
        window, history = round(PHASE_WINDOW_SECONDS * self.rate), self._evidence_sums[index]
        evidence = (mix - channel) ** 2 - ANTIPHASE_ENERGY_RATIO * (mix + channel) ** 2
        sums = np.concatenate([history[:-1], np.cumsum(np.append(history[-1], evidence))])
        self._evidence_sums[index] = sums[-window:].copy()
        window_starts = np.maximum(np.arange(len(history), len(sums)) - window, 0)
        return np.where(sums[len(history) :] > sums[window_starts], -channel, channel)


def validate_sampling_rate(rate: Any, name: str) -> float:
    if not isinstance(rate, numbers.Real) or not MIN_SAMPLING_RATE <= float(rate) <= MAX_SAMPLING_RATE:
        raise RnnhubError(
            f"{name} has the sampling rate {rate!r:.40}. "
            f"Give it in hertz, from {MIN_SAMPLING_RATE:,} to {MAX_SAMPLING_RATE:,}."
        )
    return float(rate)


def to_sample_array(samples: Any, name: str) -> np.ndarray:
    """Convert an array, a tensor or a list to a numeric NumPy array with one or two axes."""
    if hasattr(samples, "detach"):
        samples = samples.detach().cpu()
        samples = (samples.float() if samples.is_floating_point() else samples).numpy()  # NumPy has no bfloat16
    try:
        array = np.asarray(samples)
    except ValueError:
        raise RnnhubError(f"{name} has channels of different lengths.") from None
    if array.dtype.kind not in "fiu":
        advice = ' For raw PCM, pass numpy.frombuffer(data, "int16").' if isinstance(samples, bytes) else ""
        raise RnnhubError(f"{name} has samples that are not real numbers.{advice}")
    if array.ndim not in (1, 2):
        raise RnnhubError(f"{name} has the shape {array.shape}. Give (time,), (time, channels) or (channels, time).")
    return array


def to_time_major(array: np.ndarray, name: str) -> np.ndarray:
    """Return a whole recording as (time, channels). Its shorter axis is taken to be the channel axis."""
    if array.ndim == 1 or not array.size:
        return array.reshape(-1, 1)
    if min(array.shape) > MAX_CHANNELS:
        raise RnnhubError(f"{name} has the shape {array.shape}, which is more than {MAX_CHANNELS} channels.")
    return array.T if array.shape[0] < array.shape[1] else array


def check_integer_scale(recording: np.ndarray, name: str) -> None:
    """Reject 16-bit values in int32, which would scale to silence. Quiet 24-bit audio has a zero low byte."""
    if recording.dtype != np.int32 or not recording.size:
        return
    if -(2**15) <= recording.min() <= recording.max() <= 2**15 and (recording & 0xFF).any():
        raise RnnhubError(f"{name} has 32-bit integers that would all fit in 16 bits. Give them as int16.")


def _to_channel_major(array: np.ndarray, channels: int, name: str) -> np.ndarray:
    """Return scaled samples of shape (channels, time)."""
    if not array.size:
        return np.zeros((channels, 0), np.float32)
    array = array[:, None] if array.ndim == 1 else array
    array = array if array.shape[1] == channels else array.T
    if array.shape[1] != channels:
        raise RnnhubError(f"{name} has a chunk of shape {array.T.shape}, but channels={channels}.")
    return _scale_to_float(array, name).T


def _scale_to_float(array: np.ndarray, name: str) -> np.ndarray:
    """Convert to float32 with a full scale of 1."""
    if array.dtype.kind == "f":
        if not np.isfinite(peak := float(np.abs(array).max())):
            raise RnnhubError(f"{name} has samples that are NaN or infinite.")
        if peak > MAX_AMPLITUDE:
            raise RnnhubError(f"{name} has float samples as large as {peak:g}. Scale them to between -1 and 1.")
        return array.astype(np.float32, copy=False)
    if array.itemsize > 4 and array.any():
        raise RnnhubError(f"{name} has 64-bit integers, whose scale is unknown. Give int16, or floats from -1 to 1.")
    full_scale = 2.0 ** (8 * array.itemsize - 1)
    return array.astype(np.float32) / full_scale - (1.0 if array.dtype.kind == "u" else 0.0)
