"""Pause detection from the signal level."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rnnhub.audio.features import FRAME_RATE

THRESHOLD_FRACTION = 0.25  # of the range from the background level to the peak
MIN_DEPTH = 2.0  # nats below the peak, about 9 dB, so that stationary sound has no pauses


def find_pauses(features: np.ndarray, min_frames: int) -> list[list[int]]:
    """Return the [start, end) frame indices of each pause of at least `min_frames` in (frames, bins) `features`."""
    if len(features) < min_frames:
        return []
    levels = _get_centered_windows(features.mean(1), 2).mean(1)
    background, peak = _get_centered_windows(levels, FRAME_RATE).min(1), levels.max()
    is_quiet = levels < np.minimum(background + THRESHOLD_FRACTION * (peak - background), peak - MIN_DEPTH)
    bounds = np.flatnonzero(np.diff(is_quiet, prepend=False, append=False)).reshape(-1, 2)
    return bounds[bounds[:, 1] - bounds[:, 0] >= min_frames].tolist()


def _get_centered_windows(values: np.ndarray, radius: int) -> np.ndarray:
    """Return (frames, 2 * radius + 1) windows of (frames,) `values`, with edge padding."""
    return sliding_window_view(np.pad(values, radius, "edge"), 2 * radius + 1)
