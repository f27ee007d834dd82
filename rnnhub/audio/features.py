"""Log-mel features with 25 ms Hann windows and a 10 ms hop.

A value is the natural logarithm of a bin's power density plus `ENERGY_FLOOR`, scaled so that white noise has its
variance in every bin. Frame t is centered on the t-th hop. It depends only on its own window, whose mean is removed.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from rnnhub.audio.samples import SAMPLING_RATE
from rnnhub.utils.errors import RnnhubError

WINDOW_LENGTH, HOP_LENGTH, FFT_LENGTH = 400, 160, 512
FRAME_RATE = SAMPLING_RATE // HOP_LENGTH
WINDOW_MARGIN = (WINDOW_LENGTH - HOP_LENGTH) // 2  # the samples by which a window extends beyond its hop on each side
MIN_FREQUENCY = 20
ENERGY_FLOOR = 1e-9  # white noise at -90 dBFS, a little above that of 16-bit samples
SILENCE_LOG_ENERGY = float(np.log(ENERGY_FLOOR))  # the features of digital silence
FREQUENCIES = np.fft.rfftfreq(FFT_LENGTH, 1 / SAMPLING_RATE)

_HANN = np.sin(np.pi * np.arange(WINDOW_LENGTH) / WINDOW_LENGTH) ** 2
_NORMALIZED_WINDOW = (_HANN / np.linalg.norm(_HANN)).astype(np.float32)
_FRAMES_PER_BLOCK = 256  # so that a block's spectra fit in the CPU cache


def hz_to_mel(frequency: np.ndarray | float) -> np.ndarray:
    return 1127 * np.log1p(np.divide(frequency, 700))


def compute_spectra(windows: np.ndarray) -> np.ndarray:
    """Return the complex (frames, frequencies) spectra of (frames, WINDOW_LENGTH) windows."""
    return np.fft.rfft((windows - windows.mean(1, keepdims=True)) * _NORMALIZED_WINDOW, FFT_LENGTH)


class LogMel:
    """A log-mel extractor with triangular filters, evenly spaced on HTK's mel scale from 20 Hz to `max_frequency`."""

    def __init__(self, bin_count: int = 80, max_frequency: float = SAMPLING_RATE / 2) -> None:
        if bin_count < 2 or not MIN_FREQUENCY < max_frequency <= SAMPLING_RATE / 2:
            raise RnnhubError(
                f"Log-mel features need mel_bins >= 2 and {MIN_FREQUENCY} < highest_hz <= {SAMPLING_RATE // 2}; "
                f"got {bin_count} and {max_frequency:g}."
            )
        edges, step = np.linspace(hz_to_mel(MIN_FREQUENCY), hz_to_mel(max_frequency), bin_count + 2, retstep=True)
        triangles = np.maximum(0, 1 - np.abs(hz_to_mel(FREQUENCIES) - edges[1:-1, None]) / step)
        self.bin_count = bin_count
        self.widths = triangles.sum(1)  # (bins,), in FFT bins
        if not self.widths.all():
            raise RnnhubError(
                f"{bin_count} mel bins up to {max_frequency:g} Hz are too narrow for 25 ms windows. Use fewer."
            )
        self.center_frequencies = 700 * np.expm1(edges[1:-1] / 1127)  # (bins,), in hertz
        self.filters = (triangles / self.widths[:, None]).astype(np.float32)  # (bins, FREQUENCIES)
        bin_indices, self._columns = np.nonzero(self.filters)
        self._weights = self.filters[bin_indices, self._columns]
        self._starts = np.searchsorted(bin_indices, np.arange(bin_count))

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Return the float32 features, of shape (ceil(time / 160), bins), of (time,) samples at 16 kHz."""
        return np.concatenate(list(self.transform_blocks([samples])))

    def transform_blocks(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the same frames for a recording in blocks. A yielded array may be empty."""
        stream = LogMelStream(self)
        yield from map(stream.feed, blocks)
        yield stream.finish()

    def compute_full_windows(self, samples: np.ndarray) -> np.ndarray:
        """Return (frames, bins) features for the windows that lie entirely within the (time,) `samples`."""
        if len(samples) < WINDOW_LENGTH:
            return np.zeros((0, self.bin_count), np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(samples, WINDOW_LENGTH)[::HOP_LENGTH]
        starts = range(0, len(windows), _FRAMES_PER_BLOCK)
        return np.concatenate([self._compute_frames(windows[start : start + _FRAMES_PER_BLOCK]) for start in starts])

    def _compute_frames(self, windows: np.ndarray) -> np.ndarray:
        spectra = compute_spectra(windows)
        power = spectra.real**2 + spectra.imag**2
        # A matrix product would round differently for different numbers of frames.
        return np.log(np.add.reduceat(power.take(self._columns, 1) * self._weights, self._starts, 1) + ENERGY_FLOOR)


class LogMelStream:
    """A streaming `LogMel` for 16 kHz chunks of any size. A frame is returned once its window is complete."""

    def __init__(self, features: LogMel) -> None:
        self.features = features
        self._pending = np.zeros(WINDOW_MARGIN, np.float32)

    def feed(self, samples: np.ndarray) -> np.ndarray:
        """Consume (time,) samples, and return the (frames, bins) features that they complete."""
        pending = np.concatenate([self._pending, samples], dtype=np.float32)
        frames = self.features.compute_full_windows(pending)
        self._pending = pending[len(frames) * HOP_LENGTH :].copy()
        return frames

    def finish(self) -> np.ndarray:
        """Return the frames whose windows extend past the end. The next `feed` starts a new recording."""
        frames = self.feed(np.zeros(-(len(self._pending) - WINDOW_MARGIN) % HOP_LENGTH + WINDOW_MARGIN, np.float32))
        self._pending = np.zeros(WINDOW_MARGIN, np.float32)
        return frames
