"""A series as a dataset. Each example is a forecast origin, with the window before it and the horizon after it."""

import numpy as np
import torch

from rnnhub.data.loading.dataset import Batch


class WindowDataset:
    """Every origin that has a complete horizon; if there is none, one origin with a truncated horizon.

    Windows are complete too, unless that would leave nothing to evaluate, or under half of the series to train on.

    Args:
        values: (time, columns), standardized.
        start: the first step that may be forecast.
        season: the period of the naive forecast, in steps.
    """

    def __init__(self, values: np.ndarray, start: int, window: int, horizon: int, season: int, training: bool) -> None:
        self.window, self.horizon, self.season = window, horizon, season
        last = len(values) - horizon
        first = start or max(1, min(window, last // 2 if training else last))
        origins = np.arange(first, min(max(first, last) + 1, len(values)))
        self.values = np.pad(values, ((window, horizon), (0, 0)), constant_values=np.nan)
        observed_counts = np.concatenate([[0], (~np.isnan(self.values)).sum(1).cumsum()])
        at_start, at_origin, at_end = (observed_counts[origins + shift] for shift in (0, window, window + horizon))
        is_usable = (at_origin > at_start) & (at_end > at_origin)
        self.origins, self.target_counts = origins[is_usable], (at_end - at_origin)[is_usable]
        last_observed = np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))[:, None]))
        self.filled_values = np.nan_to_num(np.take_along_axis(values, last_observed, 0))

    def __len__(self) -> int:
        return len(self.origins)

    def get_batch(self, indices: np.ndarray) -> Batch:
        """Return "history", (batch, window, columns), and "future" and "naive", (batch, horizon, columns)."""
        origins = self.origins[indices, None]
        steps = torch.from_numpy(self.values[origins + np.arange(self.window + self.horizon)])
        last_season = origins - self.season + np.arange(self.horizon) % self.season
        return {
            "history": steps[:, : self.window],
            "history_lengths": torch.full((len(indices),), self.window),
            "future": steps[:, self.window :],
            "naive": torch.from_numpy(self.filled_values[np.where(last_season < 0, origins - 1, last_season)]),
        }
