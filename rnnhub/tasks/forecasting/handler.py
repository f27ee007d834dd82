"""The HTTP handler for forecasts, for which Hugging Face defines no format."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from pydantic import Field

from rnnhub.data.readers.forecasting import SeriesSettings, TimeSeries
from rnnhub.tasks.base.numeric_handler import NumericHandler
from rnnhub.tasks.base.pipeline import Record
from rnnhub.tasks.forecasting.pipeline import ForecastingOptions, ForecastingPipeline


class ForecastingParameters(SeriesSettings, ForecastingOptions):
    history: int = Field(0, ge=0, le=1000, description="Add this many of the last input steps to the response.")


class ForecastingHandler(NumericHandler):
    """{times, columns, notices}. A column is {name, forecast, lower, upper}; notices are warnings about the input."""

    pipeline: ForecastingPipeline
    widget, parameters_class = "forecast", ForecastingParameters
    max_parameters: ClassVar[Mapping[str, int]] = {"steps": 2**31}
    cost_unit = "values (input and forecast)"

    def estimate_cost(self, item: bytes | np.ndarray, parameters: ForecastingParameters) -> float:
        return super().estimate_cost(item, parameters) + (parameters.steps or 0) * len(self.config.columns)

    def predict_batch(self, items: list[bytes | np.ndarray], parameters: ForecastingParameters) -> list[Record]:
        histories = []
        for item in items:
            with self._open_source(item, parameters) as source:
                histories.append(self.pipeline.read_input(source, parameters))
        forecasts = self.pipeline.predict(histories, parameters)
        return [_build_result(*pair, parameters.history) for pair in zip(histories, forecasts, strict=True)]

    def get_widget_settings(self) -> Record:
        window, horizon = self.config.window, self.config.horizon
        parameters = {"history": min(max(window, 3 * horizon), 300)}
        return {"example": self._build_example_table(window), "horizon": horizon, "parameters": parameters}


def _build_result(series: TimeSeries, forecast: pd.DataFrame, history_steps: int) -> Record:
    bands = forecast.to_numpy().T.reshape(len(series.columns), 3, -1).tolist()
    columns = [
        {"name": name, "forecast": values, "lower": lower, "upper": upper}
        for name, (values, lower, upper) in zip(series.columns, bands, strict=True)
    ]
    result = {"times": _serialize_times(forecast.index), "columns": columns, "notices": list(series.notices)}
    if count := min(history_steps, len(series.values)):
        result["history_times"] = _serialize_times(series.time_grid.get_times(len(series.values) - count, count))
        for column, values in zip(columns, series.values[-count:].T, strict=True):
            column["history"] = np.where(np.isnan(values), np.array(None), values).tolist()
    return result


def _serialize_times(times: pd.Index) -> list[Any]:
    return (times.astype(str) if isinstance(times, pd.DatetimeIndex) else times).tolist()
