"""The ONNX graph of a forecasting model, with its prediction intervals."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.tasks.base.graphs import ExportSpec, GraphSpec, SampleInputs, TensorSpec
from rnnhub.tasks.forecasting.model import LEVELS, ForecastingModel


def declare_graphs(model: ForecastingModel) -> ExportSpec:
    config = model.config

    def run_graph(history: Tensor) -> tuple[Tensor, ...]:
        forecast = model(F.pad(history, (0, 0, config.window, 0), value=torch.nan)[:, -config.window :])
        values = forecast.values
        widths = torch.stack([model.compute_half_width(forecast, level) for level in LEVELS], 3)
        return values, (values[..., None] - widths).maximum(forecast.floor[..., None]), values[..., None] + widths

    column_count = len(model.column_names)
    history_axes, forecast_axes = ("batch", "time", column_count), ("batch", config.horizon, column_count)
    description = "(value - mean) / deviation for each column, oldest first; NaN is a missing value or left padding"
    inputs = {"history": TensorSpec(history_axes, description, SampleInputs.sample_with_missing_values)}
    outputs = {"forecast": TensorSpec(forecast_axes, "the forecast, standardized like history")}
    for bound in ("lower", "upper"):
        outputs[bound] = TensorSpec((*forecast_axes, len(LEVELS)), f"the standardized {bound} bound at each level")
    metadata = config.model_dump(include={"columns", "step_seconds", "window", "horizon"}) | {"levels": LEVELS}
    return ExportSpec({"model": GraphSpec(run_graph, inputs, outputs)}, metadata)
