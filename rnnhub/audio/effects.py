"""Waveform effects, approximated on mel energies: (frames, bins) power densities without `ENERGY_FLOOR`."""

import numpy as np

from rnnhub.audio.features import ENERGY_FLOOR, FRAME_RATE, FREQUENCIES, HOP_LENGTH, WINDOW_LENGTH, LogMel

NOISE_FRAMES = 3000


def to_energies(features: np.ndarray) -> np.ndarray:
    energies = np.exp(features, dtype=np.float32)
    energies -= ENERGY_FLOOR
    return np.abs(energies, out=energies)  # rounding can make silence slightly negative


def to_features(energies: np.ndarray) -> np.ndarray:
    return np.log(energies + ENERGY_FLOOR)


def db_to_power(decibels: np.ndarray | float) -> np.ndarray:
    return np.power(10, decibels / 10, dtype=np.float32)


def stretch_time(energies: np.ndarray, speed: float) -> np.ndarray:
    """Change the tempo by the factor `speed`, and keep the pitch."""
    if len(energies) < 2:
        return energies
    positions = (np.arange(max(1, round(len(energies) / speed))) + 0.5) * speed - 0.5
    return _interpolate(energies, np.minimum(np.maximum(positions, 0), len(energies) - 1), axis=0)


def trim_silence(energies: np.ndarray, threshold_db: float = 35, margin: int = 5) -> np.ndarray:
    """Remove the ends that are `threshold_db` below the loudest frame, but keep `margin` frames for weak consonants."""
    if not len(energies):
        return energies
    levels = energies.sum(1)
    loud_indices = np.flatnonzero(levels >= levels.max() * db_to_power(-threshold_db))
    return energies[max(0, loud_indices[0] - margin) : loud_indices[-1] + 1 + margin]


def compute_reverb_tail(energies: np.ndarray, seconds: float) -> np.ndarray:
    """Return reverberation that has the direct sound's energy and decays by 60 dB in `seconds`."""
    decay = 10 ** (-6 / (seconds * FRAME_RATE))
    tail = np.zeros_like(energies)
    tail[1:] = energies[:-1] * (1 - decay)
    shift = 1
    while shift < seconds * FRAME_RATE:  # each pass doubles the frames summed
        tail[shift:] += tail[:-shift] * decay**shift
        shift *= 2
    return tail


class SpectralEffects:
    """The effects that depend on the bins' frequencies."""

    def __init__(self, features: LogMel) -> None:
        self.features = features
        self._bin_weights = (features.widths / features.widths.sum()).astype(np.float32)
        self._bin_indices = np.arange(features.bin_count)
        self._ripples = np.cos(np.pi * np.arange(1, 5)[:, None] * (self._bin_indices + 0.5) / features.bin_count)
        # Computed from a waveform, since a bin's variance depends on its width, and adjacent bins are correlated.
        white = np.random.default_rng(0).standard_normal((NOISE_FRAMES - 1) * HOP_LENGTH + WINDOW_LENGTH, np.float32)
        self._white_noise = to_energies(features.compute_full_windows(white))

    def compute_power(self, energies: np.ndarray) -> float:
        """Return the waveform's mean square within the frequency range of the bins."""
        return float(np.einsum("tb,b->", energies, self._bin_weights)) / max(1, len(energies))

    def warp_frequencies(self, energies: np.ndarray, factor: float) -> np.ndarray:
        """Multiply every frequency by `factor`, as a different vocal tract length or playback speed does."""
        centers = self.features.center_frequencies
        return _interpolate(energies, np.interp(centers / factor, centers, self._bin_indices), axis=1) / factor

    def compute_lowpass_gains(self, rate: float) -> np.ndarray:
        """Return the (bins,) gains of sampling at `rate`, with a filter that rolls off over the band's last tenth."""
        response = np.clip((1 - FREQUENCIES / (rate / 2)) * 10, 0, 1)
        return self.features.filters @ (np.sin(response * np.pi / 2) ** 4).astype(np.float32)

    def compute_equalizer_gains(self, decibels: np.ndarray) -> np.ndarray:
        """Return (bins,) gains from the (4,) amplitudes of a tilt and of three increasingly fine ripples."""
        return db_to_power(decibels @ self._ripples)

    def sample_noise(self, frame_count: int, exponent: float, rng: np.random.Generator) -> np.ndarray:
        """Return (frames, bins) noise of power 1 and density frequency ** -exponent: 0 is white, 1 pink, 2 brown."""
        density = (np.maximum(self.features.center_frequencies, 100) ** -exponent).astype(np.float32)
        white = self._white_noise.take(np.arange(frame_count) + rng.integers(NOISE_FRAMES), 0, mode="wrap")
        return white * (density / (density @ self._bin_weights))


def _interpolate(values: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    floors = positions.astype(np.intp)
    weights = (positions - floors).astype(np.float32).reshape((1, -1) if axis else (-1, 1))
    return values.take(floors, axis) * (1 - weights) + values.take(floors + 1, axis, mode="clip") * weights
