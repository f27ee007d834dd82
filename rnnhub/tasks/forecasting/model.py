"""The forecasting model: missing values, centering, columns and intervals. All values are standardized."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnhub.models.backbone import ResizableAxes
from rnnhub.models.numeric import NumericModel
from rnnhub.nn.missing_values import fill_missing_values, sum_errors
from rnnhub.tasks import TASKS
from rnnhub.tasks.forecasting.config import ForecastingConfig
from rnnhub.tasks.forecasting.latent import LatentAutoregression
from rnnhub.tasks.forecasting.networks import FixedWindow, SegmentRnn
from rnnhub.utils.errors import RnnhubError

LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)  # the calibrated coverage levels; others are interpolated
MIN_SPREAD = 0.01
RECENT_STEPS = 24  # or the horizon, if that is longer
_NETWORKS = {"rnn": SegmentRnn, "linear": FixedWindow, "mlp": FixedWindow, "latent": LatentAutoregression}


class Forecast(NamedTuple):
    """A forecast. Each tensor is (batch, horizon, columns), or broadcasts to that shape."""

    values: Tensor
    spread: Tensor  # the unit of the calibrated interval widths
    floor: Tensor


class ForecastingModel(NumericModel):
    task, hub_task, config_class = "forecasting", "time-series-forecasting", ForecastingConfig
    plain_metrics = TASKS[task].plain_metrics
    example = "history.csv"
    widths: Tensor  # (horizon, columns, LEVELS): interval half-widths in units of `spread`; zeros until calibrated

    def __init__(self, config: ForecastingConfig, tokenizer: Any = None) -> None:
        super().__init__(config)
        self.network: Any = _NETWORKS[config.kind](config)
        self.register_buffer("widths", torch.zeros(config.horizon, len(self.column_names), len(LEVELS)))

    def forward(self, history: Tensor) -> Forecast:
        """Forecast the next `horizon` steps.

        Args:
            history: (batch, window, columns), with NaN for missing values.

        Returns:
            The point forecast, with the spread and lower bound of its intervals.
        """
        x, center = self._center_history(history)
        if self.config.kind == "latent":
            paths = self._join_columns(self.network.sample(x, self.config.samples))
            values, spread = paths.mean(0), paths.std(0)
        else:
            values, spread = self._join_columns(self.network(x)), self._compute_volatility(history)
        floor = self._compute_floor(history)
        values = self._restore_constant_columns(values + center, history)
        return Forecast(values.maximum(floor), spread + MIN_SPREAD, floor)

    def compute_loss(self, history: Tensor, future: Tensor) -> Tensor:
        """Sum the loss over the observed values of `future` (batch, horizon, columns)."""
        x, center = self._center_history(history)
        if self.config.kind == "latent":
            return self.network.compute_negative_elbo(x, self._separate_columns(future - center))
        return sum_errors(self._join_columns(self.network(x)), future - center, self.config.loss)

    def sample(self, history: Tensor, count: int, seed: int = 0) -> Tensor:
        """Sample future paths (count, batch, horizon, columns)."""
        if self.config.kind != "latent":
            raise RnnhubError("Only a latent model draws samples: train with model.kind=latent.")
        x, center = self._center_history(history)
        paths = self._join_columns(self.network.sample(x, count, seed, share_noise=False)) + center
        return self._restore_constant_columns(paths, history).maximum(self._compute_floor(history))

    def compute_half_width(self, forecast: Forecast, level: float) -> Tensor:
        """Compute the half-width (batch, horizon, columns) of the prediction interval with coverage `level`."""
        widths = self.widths.where(self.widths > 0, self.get_default_widths())
        position = float(np.interp(_compute_z_score(level), list(map(_compute_z_score, LEVELS)), range(len(LEVELS))))
        lower_index = min(int(position), len(LEVELS) - 2)
        return forecast.spread * widths[..., lower_index].lerp(widths[..., lower_index + 1], position - lower_index)

    def get_default_widths(self) -> Tensor:
        """Return the widths (horizon, 1, LEVELS) of a Gaussian random walk, for use without validation data."""
        steps = torch.arange(1, self.config.horizon + 1, device=self.widths.device)[:, None, None]
        growth = torch.ones_like(steps) if self.config.kind == "latent" else (steps * torch.pi / 2).sqrt()
        return growth * self.widths.new_tensor(list(map(_compute_z_score, LEVELS)))

    def _center_history(self, history: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's input (series, window, width) and the center that was subtracted from it."""
        expected = self.config.window, len(self.column_names)
        if history.shape[1:] != expected:
            raise RnnhubError(f"The history must be (batch, {expected[0]}, {expected[1]}); got {tuple(history.shape)}.")
        x = fill_missing_values(history)
        center = x.mean(1, keepdim=True) if self.config.centre == "mean" else x[:, -1:] * (self.config.centre == "last")
        return self._separate_columns(x - center), center

    def _separate_columns(self, x: Tensor) -> Tensor:
        """Reshape (batch, time, columns) to (series, time, width). Unless `joint`, each column is a series."""
        return x if self.config.joint else x.transpose(1, 2).flatten(0, 1)[..., None]

    def _join_columns(self, x: Tensor) -> Tensor:
        """Invert `_separate_columns`, keeping any leading dimensions."""
        if self.config.joint:
            return x.float()
        column_count = len(self.column_names)
        return x[..., 0].unflatten(-2, (x.shape[-3] // column_count, column_count)).transpose(-1, -2).float()

    def _compute_volatility(self, history: Tensor) -> Tensor:
        """Compute the mean absolute difference (batch, 1, columns), averaged over recent steps and the window."""
        differences = history.diff(dim=1).abs()
        recent = differences[:, -max(RECENT_STEPS, self.config.horizon) :]
        return torch.stack([differences.nanmean(1), recent.nanmean(1)], 1).nanmean(1, keepdim=True).nan_to_num(1)

    def _restore_constant_columns(self, values: Tensor, history: Tensor) -> Tensor:
        """Keep a column constant if it is so in training and in the window, because its errors have no scale."""
        if not any(constant := [column.is_constant for column in self.config.columns]):
            return values
        x = fill_missing_values(history)
        return values.where((x != x[:, -1:]).any(1, keepdim=True) | ~x.new_tensor(constant).bool(), x[:, -1:])

    def _compute_floor(self, history: Tensor) -> Tensor:
        """Compute the lower bound (batch, 1, columns): zero for a column whose training minimum is exactly zero."""
        zeros = history.new_tensor([-c.mean / c.deviation if c.least == 0 else -torch.inf for c in self.config.columns])
        return zeros.where(~(history < zeros).any(1, keepdim=True), -torch.inf)

    def get_resizable_axes(self) -> ResizableAxes:
        axes = {"widths": {1: self.column_names}}
        return axes if self.config.joint else axes | {"network.columns": {0: self.column_names}}

    def describe_architecture(self) -> str:
        config, parameters = self.config, sum(parameter.numel() for parameter in self.parameters())
        shape = f"{config.num_layers} x {config.hidden_size}"
        recurrent = f"{config.cell}, {shape}{config.describe_blocks()}, over segments of {config.segment}"
        descriptions = {
            "rnn": f"A recurrent network for forecasting: {recurrent}",
            "latent": f"A latent autoregressive model: {config.latent_size} latent values, started by {recurrent}",
            "mlp": f"A fixed-window forecaster: a perceptron, {shape}",
            "linear": "A fixed-window forecaster: linear",
        }
        return f"{descriptions[config.kind]}; {parameters:,} parameters"

    def describe_outputs(self) -> str:
        return (
            f"{super().describe_outputs()} "
            f"It forecasts {self.config.horizon} steps from the last {self.config.window}. "
            "Errors are in standard deviations of the training rows, and the naive ones are of repeating the last "
            "season. coverage_90 is the share of values inside the 90% intervals, which validation data calibrated."
        )


def _compute_z_score(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)
