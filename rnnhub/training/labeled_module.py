"""The LightningModule of tasks that are evaluated by comparing predicted and true labels."""

import abc
from collections.abc import Sequence
from typing import Any

from rnnhub.data.loading.dataset import MemmapDataset
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.module import TaskModule
from rnnhub.utils.errors import RnnhubError


class LabeledModule(TaskModule):
    @abc.abstractmethod
    def get_primary_metrics(self) -> dict[str, str]:
        """Map the reported metric names, the most important first, to their keys in `LabelMetrics`."""

    def get_metric_labels(self, dataset: MemmapDataset | None) -> Sequence[str]:
        """Return the model's labels, followed by any others in `dataset`."""
        return self.config.labels if dataset is None else dataset.metadata["labels"]

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        """Return the first metric, with ties broken by the lower loss."""
        return next(iter(scores.values())) - 1e-4 * scores["loss"]

    def build_report(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Omit the primary metrics that are undefined for this data."""
        details = {name: scores[name] for name in ("loss", "rows", "labels", "confusion")}
        return {name: scores[key] for name, key in self.get_primary_metrics().items() if key in scores} | details

    def check_report(self, report: dict[str, Any], data_name: str, model_name: str) -> None:
        data_labels = [label for label, scores in report["labels"].items() if scores["support"]]
        if data_labels and set(data_labels).isdisjoint(self.config.labels):
            raise RnnhubError(
                f"{data_name} has the labels {', '.join(data_labels):.200}, but {model_name} has "
                f"{', '.join(self.config.labels):.200}. Rename them, or fine-tune the model."
            )


def check_enough_labels(labels: Sequence[str], data: TaskDataModule, min_count: int = 2) -> None:
    if len(labels) < min_count:
        description = f"only the label {labels[0]!r}" if labels else "no labels"
        raise RnnhubError(f"{data.get_split_name('train')} has {description}; training requires at least {min_count}.")
