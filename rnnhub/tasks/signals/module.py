"""The signals LightningModule: classification and regression on sequences of numbers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.data.columns import normalize_column_name
from rnnhub.data.labels import merge_label_variants
from rnnhub.data.loading.dataset import Batch
from rnnhub.data.timeseries.scaling import FeatureStatistics
from rnnhub.data.timeseries.table import are_index_names
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.missing_values import sum_errors
from rnnhub.tasks.signals.data import SignalsDataModule
from rnnhub.tasks.signals.model import SignalsModel
from rnnhub.tasks.signals.pipeline import SignalsPipeline
from rnnhub.training.labeled_module import LabeledModule, check_enough_labels
from rnnhub.training.metrics import LabelMetrics, RegressionMetrics

MAX_SCALE_CHANGE = 10  # as a ratio of standard deviations, and as a shift of the mean in standard deviations


class SignalsModule(LabeledModule):
    """It classifies if the training data has labels, and regresses if it has targets."""

    model_class, data_class, pipeline_class = SignalsModel, SignalsDataModule, SignalsPipeline

    def infer_settings(self, data: SignalsDataModule) -> dict[str, Any]:
        labels = list(merge_label_variants(data.get_label_statistics("train").counts))
        statistics = data.get_feature_statistics()
        if labels:  # otherwise it has targets
            check_enough_labels(labels, data)
        merged = {
            key: _merge_statistics(getattr(self.config, key), columns, data) for key, columns in statistics.items()
        }
        return {"labels": labels} | merged

    def resize_model(self, config: Any, data: Any) -> PreTrainedModel:
        if _is_matched_by_index(self.model.column_names, names := [column.name for column in config.columns]):
            self.model.column_names = names
        return super().resize_model(config, data)

    def _compute_outputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the model's output and the summed loss. A label that the model lacks adds nothing to it."""
        output = self.model(batch["values"], batch["values_lengths"])
        if self.config.targets:
            return output, sum_errors(output, batch["targets"][:, 0], self.config.loss)
        labels = batch["labels"][:, 0]
        return output, F.cross_entropy(output, labels.where(labels < output.shape[1], -100), reduction="sum")

    def compute_loss(self, batch: Batch) -> Tensor:
        return self._compute_outputs(batch)[1]

    def get_primary_metrics(self) -> dict[str, str]:
        if self.config.targets:
            return {name: name for name in ("mse", "mae", "naive_mse")}
        return {"accuracy": "exact_match", "macro_f1": "macro_f1"}

    def create_metric(self, dataset: Any, is_fitting: bool, **options: Any) -> LabelMetrics | RegressionMetrics:
        if self.config.labels:
            return LabelMetrics(self.get_metric_labels(dataset), **options)
        return RegressionMetrics(self.model.output_names, [1.0] * len(self.config.targets), **options)

    def update_metric(self, metric: Any, batch: Batch) -> None:
        """Errors are in the targets' original units. The naive baseline is their training mean."""
        output, loss = self._compute_outputs(batch)
        if self.config.labels:
            pairs = zip(batch["labels"][:, 0].tolist(), output.argmax(-1).tolist(), strict=True)
            metric.update([[pair] for pair in pairs], loss.item(), len(output))
        else:
            scales = torch.tensor([target.deviation for target in self.config.targets], dtype=torch.float64)
            metric.update(batch["targets"][:, 0].cpu() * scales, output.cpu() * scales, 0 * scales, loss.item())

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        return super().compute_monitor_value(scores) if self.config.labels else -scores["loss"]

    def build_report(self, scores: dict[str, Any]) -> dict[str, Any]:
        return super().build_report(scores) if self.config.labels else scores

    def check_report(self, report: dict[str, Any], data_name: str, model_name: str) -> None:
        if self.config.labels:
            super().check_report(report, data_name, model_name)


def _is_matched_by_index(old_names: list[str], new_names: list[str]) -> bool:
    return len(old_names) == len(new_names) and (are_index_names(old_names) or are_index_names(new_names))


def _merge_statistics(
    old_columns: tuple[FeatureStatistics, ...], new_columns: list[FeatureStatistics], data: SignalsDataModule
) -> list[FeatureStatistics]:
    """Keep the statistics that a pretrained model's weights were trained with, unless a column's unit has changed."""
    old_names, new_names = [column.name for column in old_columns], [column.name for column in new_columns]
    keys = new_names if _is_matched_by_index(old_names, new_names) else old_names
    old_by_name = dict(zip(map(normalize_column_name, keys), old_columns, strict=True))
    merged = []
    for new in new_columns:
        old = old_by_name.get(normalize_column_name(new.name), new)
        name = new.name if are_index_names(old_names) else old.name
        ratio = 1 if new.is_constant else new.deviation / old.deviation
        if not (is_similar := max(ratio, 1 / ratio, abs(new.mean - old.mean) / old.deviation) <= MAX_SCALE_CHANGE):
            data.warn_once(
                f"{data.get_split_name('train')}: {name!r} is on another scale than the model's, and is measured anew."
            )
        merged.append((old if is_similar else new).replace(name=name, gaps=old.gaps or new.gaps))
    return merged
