"""The forecasting LightningModule. Each validation also calibrates the prediction intervals."""

from typing import Any, ClassVar

from torch import Tensor

from rnnhub.data.loading.dataset import Batch
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.missing_values import sum_errors
from rnnhub.tasks.forecasting.data import ForecastingDataModule
from rnnhub.tasks.forecasting.metrics import ForecastMetrics, IntervalWidths
from rnnhub.tasks.forecasting.model import ForecastingModel
from rnnhub.tasks.forecasting.pipeline import ForecastingPipeline
from rnnhub.training.module import TaskModule
from rnnhub.utils.errors import RnnhubError

MIN_VALIDATION_HORIZONS = 4  # in the validation steps; adjacent forecasts have correlated errors


class ForecastingModule(TaskModule):
    model_class, data_class, pipeline_class = ForecastingModel, ForecastingDataModule, ForecastingPipeline
    fine_tuning_defaults: ClassVar = {"lr": 1e-3}
    fixed_settings = (
        *("kind", "window", "horizon", "centre", "joint", "segment"),
        *("cell", "hidden_size", "num_layers", "readout_size", "latent_size"),
        *("norm", "norm_position", "residual", "conv_kernel_size", "ffn_size"),
    )

    def infer_settings(self, data: ForecastingDataModule) -> dict[str, Any]:
        """Fine-tuning recomputes the column statistics, which lets a model transfer to another series."""
        steps, horizon, name = data.get_step_range("train")[1], self.config.horizon, data.get_split_name("train")
        if steps <= horizon:
            raise RnnhubError(f"{name} has {steps:,} steps to train on, but model.horizon is {horizon}. It needs more.")
        start, end = data.get_step_range("validation") if "validation" in data.splits else (0, 0)
        if end - start < (min_steps := MIN_VALIDATION_HORIZONS * horizon):
            data.warn_once(
                f"{name} has {end - start:,} validation steps, so the intervals will be rough. To calibrate them "
                f"takes {min_steps:,} or more: raise data.validation_fraction, or lower model.horizon."
            )
        return {"columns": data.get_feature_statistics(), "step_seconds": data.load_series("train").step_seconds}

    def resize_model(self, config: Any, data: Any) -> PreTrainedModel:
        if config.joint and [column.name for column in config.columns] != self.model.column_names:
            raise RnnhubError(
                f"A model with model.joint=true keeps its columns: {', '.join(self.model.column_names):.200}. "
                "List them in data.columns, in this order."
            )
        return super().resize_model(config, data)

    def reset_fitted_state(self) -> None:
        super().reset_fitted_state()
        self.model.widths.zero_()

    def compute_loss(self, batch: Batch) -> Tensor:
        return self.model.compute_loss(batch["history"], batch["future"])

    def get_primary_metrics(self) -> tuple[str, ...]:
        return "mse", "mae", "naive_mse", "naive_mae", "coverage_90"

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        return -scores["loss"]

    def build_report(self, scores: dict[str, Any]) -> dict[str, Any]:
        return {name: scores[name] for name in self.get_primary_metrics()} | scores

    def create_metric(self, dataset: Any, is_fitting: bool, **options: Any) -> ForecastMetrics:
        names, scales = self.model.column_names, [column.deviation for column in self.config.columns]
        widths = (
            IntervalWidths(self.config.horizon, len(names), self.model.get_default_widths()) if is_fitting else None
        )
        return ForecastMetrics(names, scales, widths, **options)

    def update_metric(self, metric: ForecastMetrics, batch: Batch) -> None:
        targets, forecast = batch["future"], self.model(batch["history"])
        is_latent = self.config.kind == "latent"
        loss = self.compute_loss(batch) if is_latent else sum_errors(forecast.values, targets, self.config.loss)
        half_width = self.model.compute_half_width(forecast, 0.9)
        metric.update(targets, forecast.values, batch["naive"], loss.item(), half_width)
        if metric.interval_widths is not None:
            metric.interval_widths.update((targets - forecast.values).abs() / forecast.spread)

    def calibrate_model(self, metric: Any) -> None:
        self.model.widths.copy_(metric.interval_widths.compute())
