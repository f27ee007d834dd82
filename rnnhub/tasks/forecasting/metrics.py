"""A forecaster's metrics, and the calibration of its intervals."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from rnnhub.tasks.forecasting.model import LEVELS
from rnnhub.training.metrics import RegressionMetrics

BIN_COUNT, BINS_PER_OCTAVE, MIN_RATIO = 128, 6, 2**-8


class ForecastMetrics(RegressionMetrics):
    covered_count: Tensor

    def __init__(
        self, names: Sequence[str], scales: Sequence[float], interval_widths: "IntervalWidths | None", **options: Any
    ) -> None:
        super().__init__(names, scales, **options)
        self.interval_widths = interval_widths  # only during training
        self.add_state("covered_count", torch.zeros((), dtype=torch.int64), "sum")

    def update(self, targets: Tensor, predicted: Tensor, naive: Tensor, loss: float, half_width: Any = 0) -> None:
        """Add tensors of shape (batch, horizon, columns)."""
        super().update(targets, predicted, naive, loss)
        self.covered_count += ((targets - predicted).abs() <= half_width).sum().cpu()

    def compute(self) -> dict[str, Any]:
        return super().compute() | {"coverage_90": self.covered_count.item() / max(1, self.sums[0].sum().item())}


class IntervalWidths(torchmetrics.Metric):
    """Split conformal prediction, for each forecast step and each column: quantiles of |error| / spread.

    They come from a histogram, which takes constant memory and adds up across ranks.
    """

    full_state_update = False
    counts: Tensor  # (horizon, columns, BIN_COUNT)

    def __init__(self, horizon: int, column_count: int, default_widths: Tensor) -> None:
        """`default_widths` (horizon, 1, LEVELS) are lower bounds where there are too few errors for a quantile."""
        super().__init__()
        self.default_widths = default_widths.cpu()
        self.add_state("counts", torch.zeros(horizon, column_count, BIN_COUNT, dtype=torch.int64), "sum")

    def update(self, ratios: Tensor) -> None:
        """Add `ratios`, (batch, horizon, columns), with NaN where nothing was observed."""
        ratios = ratios.cpu().permute(1, 2, 0)
        bins = ((ratios.nan_to_num(0) / MIN_RATIO).log2() * BINS_PER_OCTAVE).clamp(0, BIN_COUNT - 1).long()
        self.counts.scatter_add_(2, bins, (~ratios.isnan()).long())

    def compute(self) -> Tensor:
        """Return the widths, (horizon, columns, LEVELS)."""
        counts = self.counts.cpu().double()
        cumulative, total = counts.cumsum(2), counts.sum(2, keepdim=True)
        ranks = ((total + 1) * torch.tensor(LEVELS, dtype=torch.float64) - 1e-9).ceil()
        bins = torch.searchsorted(cumulative, ranks.minimum(total))
        excess = (cumulative.gather(2, bins) - ranks.minimum(total)) / counts.gather(2, bins).clamp(min=1)
        widths = (MIN_RATIO * ((bins + 1 - excess) * math.log(2) / BINS_PER_OCTAVE).exp()).float()
        return widths.where(ranks <= total, widths.maximum(self.default_widths))
