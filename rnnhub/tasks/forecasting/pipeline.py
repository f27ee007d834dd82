"""The pipeline from a time series to a data frame of forecasts."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from rnnhub.data.columns import deduplicate_names, normalize_column_name, warn_once
from rnnhub.data.readers.forecasting import SeriesSettings, TimeSeries, read_series
from rnnhub.data.timeseries.scaling import OUTLIER_Z_SCORE, match_columns, standardize_values, unstandardize_values
from rnnhub.data.timeseries.table import NumericTable, to_numeric_table
from rnnhub.tasks.base.numeric_pipeline import NumericPipeline
from rnnhub.tasks.base.pipeline import Record
from rnnhub.tasks.forecasting.model import LEVELS, ForecastingModel
from rnnhub.tasks.forecasting.plot import draw_forecast
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import expand_user_path
from rnnhub.utils.plotting import FigurePath
from rnnhub.utils.settings import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_HORIZONS = 100
SIGNIFICANT_DIGITS = 6  # relative to a column's standard deviation: the precision of float32


class ForecastingOptions(Settings):
    steps: int | None = Field(
        None,
        ge=1,
        description="The number of steps to forecast; null is the model's horizon, beyond which it is autoregressive.",
    )
    level: float = Field(0.9, ge=LEVELS[0], le=LEVELS[-1], description="The coverage of the prediction intervals.")


class _SamplingOptions(Settings):
    count: int = Field(ge=1, le=100_000, description="The number of sample paths.")
    seed: int = Field(ge=0, lt=2**32, description="The random seed.")


class ForecastingPipeline(NumericPipeline[ForecastingOptions]):
    model: ForecastingModel
    input_name, options_class, table_settings_class = "history", ForecastingOptions, SeriesSettings

    def predict(self, inputs: Any, options: ForecastingOptions) -> Any:
        """Return a data frame for each history: a data frame, a table's path, or a (time,) or (time, columns) array.

        It has a row for each future time, and the columns `name`, `name_lower` and `name_upper` for each input column.
        """
        if (steps := options.steps or 0) > MAX_HORIZONS * (horizon := self.model.config.horizon):
            raise RnnhubError(f"steps is {steps:,}, but the limit is {MAX_HORIZONS} times the horizon of {horizon}.")
        return self._map_inputs(functools.partial(self._predict_batch, options=options), inputs)

    def plot(self, history: Any, path: FigurePath | None = None, **options: Any) -> "Figure":
        """Plot the end of a history with its forecast.

        Args:
            history: one input.
            path: a .png or .svg file to write, if any.
            options: call options and table settings, as for a call.

        Returns:
            A matplotlib figure with a panel for each column.
        """
        call_options = {key: options.pop(key) for key in options.keys() & ForecastingOptions.model_fields}
        series = self.read_input(history, SeriesSettings.parse(options, "data"))
        return self._plot_forecast(series, self.parse_options(call_options), path)

    def sample(self, history: Any, count: int = 100, seed: int = 0, **settings: Any) -> np.ndarray:
        """Sample future paths from a latent model.

        Args:
            history: one input.
            count: the number of paths.
            seed: the random seed.
            settings: table settings, as for a call.

        Returns:
            (count, horizon, columns), in the columns' own units.
        """
        sampling = _SamplingOptions.parse({"count": count, "seed": seed})
        series = self.read_input(history, SeriesSettings.parse(settings, "data"))
        with self._inference_mode():
            paths = self.model.sample(self._build_windows([series]), sampling.count, sampling.seed)
        return self._unstandardize_values(paths[:, 0])

    def read_input(self, source: Any, settings: SeriesSettings | None = None, name: str = "The history") -> TimeSeries:
        """Read a history as a sorted, evenly spaced series with only the model's columns."""
        if isinstance(source, TimeSeries):
            return source
        config, model_names, settings = self.model.config, self.model.column_names, settings or SeriesSettings()
        if isinstance(source, str | os.PathLike):
            table = NumericTable.from_file(expand_user_path(source), settings)
        else:
            table = to_numeric_table(source, name)
        series = read_series(table, settings, model_names)
        indices = match_columns(series.columns, config.columns, series.name)
        if unused := [column for index, column in enumerate(series.columns) if index not in indices]:
            raise RnnhubError(
                f"data.columns lists {', '.join(map(repr, unused)):.200}, but the model forecasts only "
                f"{', '.join(model_names):.200}. Remove the others, or fine-tune the model on all of them."
            )
        # An array's columns are named by their indices, so they take the model's names.
        names = [
            model_name if (column := series.columns[index]).isdecimal() else column
            for index, model_name in zip(indices, model_names, strict=True)
        ]
        series = dataclasses.replace(series, columns=tuple(names), values=series.values[:, indices])
        window = standardize_values(series.values[-config.window :], config.columns, series.name)
        for (index,) in np.argwhere(np.isnan(window).all(0)):
            raise RnnhubError(f"{series.name} has no value of {names[index]!r} in its last {config.window} steps.")
        series = dataclasses.replace(series, notices=(*series.notices, *self._find_warnings(series, window)))
        for notice in series.notices:
            warn_once(f"{series.name}: {notice}.")
        return series

    def predict_file(
        self, path: Path, settings: SeriesSettings, options: ForecastingOptions, plot_path: Path | None = None
    ) -> Iterator[Record]:
        """Yield a row for each forecast step, and write a plot to any `plot_path`."""
        series = self.read_input(path, settings)
        if plot_path:
            self._plot_forecast(series, options, plot_path)
        forecast = self.predict(series, options)
        if isinstance(forecast.index, pd.DatetimeIndex):
            forecast.index = forecast.index.astype(str)
        yield from forecast.reset_index().to_dict("records")

    def format_columns(self, result: pd.DataFrame) -> Record:
        """Return the first forecast step."""
        return result.iloc[0].to_dict()

    def _plot_forecast(self, series: TimeSeries, options: ForecastingOptions, path: FigurePath | None) -> "Figure":
        forecast = self.predict(series, options)
        history_steps = max(min(self.model.config.window, 12 * len(forecast), 300), 3 * len(forecast), 24)
        return draw_forecast(series, forecast, options.level, history_steps, path)

    def _find_warnings(self, series: TimeSeries, window: np.ndarray) -> Iterator[str]:
        config, seconds = self.model.config, series.time_grid.seconds
        for name, model_name in zip(series.columns, self.model.column_names, strict=True):
            if normalize_column_name(name) != normalize_column_name(model_name) and not model_name.isdecimal():
                yield f"{name!r} is taken for {model_name!r}, the column in the training data"
        if empty_count := int(np.isnan(window).all(1)[::-1].argmin()):
            yield f"its last {empty_count:,} steps are empty, and the forecast starts after them"
        if len(window) < config.window:
            yield f"the model looks back {config.window} steps, and is less accurate with fewer"
        if seconds and config.step_seconds and abs(seconds / config.step_seconds - 1) > 0.1:
            actual, expected = (pd.Timedelta(seconds=value) for value in (seconds, config.step_seconds))
            yield f"its steps are about {actual} long, but the model was trained on steps of {expected}"
        # Values in too large a unit are all near zero, which may be only one or two deviations from the mean.
        maxima = np.nanmax(np.abs(series.values[-config.window :]), 0)
        training_rms = np.array([0 if c.is_constant else np.hypot(c.mean, c.deviation) for c in config.columns])
        is_too_small = (maxima > 0) & (maxima < training_rms / OUTLIER_Z_SCORE)
        if np.nanmax(np.abs(window)) > OUTLIER_Z_SCORE or is_too_small.any():
            yield "its values are far from those in the training data; fine-tune the model on this series"

    def _is_single_input(self, value: Any) -> bool:
        return isinstance(value, TimeSeries) or super()._is_single_input(value)

    def _load_input(self, value: Any, index: int | None) -> tuple[TimeSeries, int]:
        series = self.read_input(value, name="The history" if index is None else f"History {index}")
        return series, max(1, self.model.config.value_count // 128)

    def _build_windows(self, histories: list[TimeSeries]) -> Tensor:
        """Return standardized windows (batch, window, columns). A short history is left-padded with NaN."""
        config = self.model.config
        windows = np.full((len(histories), config.window, len(config.columns)), np.nan, np.float32)
        for window, series in zip(windows, histories, strict=True):
            values = series.values[-config.window :]
            window[-len(values) :] = standardize_values(values, config.columns, series.name)
        return torch.from_numpy(windows).to(self.device)

    def _predict_batch(self, histories: list[TimeSeries], options: ForecastingOptions) -> list[pd.DataFrame]:
        model, windows, horizon = self.model, self._build_windows(histories), self.model.config.horizon
        steps, output = options.steps or horizon, model(windows)
        values, half_width = output.values, model.compute_half_width(output, options.level)
        while values.shape[1] < steps:
            values = torch.cat([values, model(torch.cat([windows, values], 1)[:, -windows.shape[1] :]).values], 1)
        # Intervals are not calibrated beyond the horizon. There the last width grows as for a random walk.
        later_steps = torch.arange(horizon, values.shape[1], device=self.device)[:, None] + 1
        half_width = torch.cat([half_width, half_width[:, -1:] * (later_steps / horizon).sqrt()], 1)
        bands = torch.stack([values, (values - half_width).maximum(output.floor), values + half_width], 2)[:, :steps]
        cells = self._unstandardize_values(bands).swapaxes(2, 3).reshape(len(histories), steps, -1)
        frames = []
        for series, rows in zip(histories, cells, strict=True):
            names = (name + suffix for name in series.columns for suffix in ("", "_lower", "_upper"))
            _, *columns = deduplicate_names([series.time_grid.name, *names])
            frames.append(pd.DataFrame(rows, series.time_grid.get_times(len(series.values), steps), columns))
        return frames

    def _unstandardize_values(self, standardized: Tensor) -> np.ndarray:
        """Convert (..., columns) to the columns' own units, rounded to `SIGNIFICANT_DIGITS`."""
        columns = self.model.config.columns
        values = unstandardize_values(standardized.cpu().numpy(), columns)
        for index, column in enumerate(columns):
            values[..., index] = values[..., index].round(SIGNIFICANT_DIGITS - int(np.ceil(np.log10(column.deviation))))
        return values + 0.0  # turns -0.0 into 0.0
