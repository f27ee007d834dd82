"""The classification LightningModule."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.data.labels import NO_LABEL, LabelIndex, merge_label_variants
from rnnhub.data.loading.dataset import Batch, MemmapDataset, unpad_column
from rnnhub.hub.resolve import ModelName
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.tasks.base.pretrained_encoder import PretrainedEncoderModule
from rnnhub.tasks.classification.calibration import TemperatureSearch
from rnnhub.tasks.classification.data import ClassificationDataModule
from rnnhub.tasks.classification.model import ClassificationConfig, ClassificationModel
from rnnhub.tasks.classification.pipeline import ClassificationPipeline
from rnnhub.training.labeled_module import LabeledModule, check_enough_labels
from rnnhub.training.metrics import LabelMetrics, LabelPair
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error


class ClassificationMetrics(LabelMetrics):
    temperature_search: TemperatureSearch | None  # only during training


class ClassificationModule(PretrainedEncoderModule, LabeledModule):
    model_class, data_class, pipeline_class = ClassificationModel, ClassificationDataModule, ClassificationPipeline
    graph_columns = ("ids", "labels")
    class_weights: Tensor | None

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register_buffer("class_weights", None, persistent=False)

    def supports_cuda_graphs(self) -> bool:
        return super().supports_cuda_graphs() and not self.config.segments

    @classmethod
    def from_pretrained(cls, name: ModelName, **settings: Any) -> Self:
        """Load a pretrained model without its class weights, whose labels the new data may lack."""
        if "segments" in settings and settings["segments"] is None:  # a flat encoder has no document pooling
            settings.setdefault("document_pooling", ClassificationConfig.model_fields["document_pooling"].default)
        return super().from_pretrained(name, **{"class_weights": None} | settings)

    def infer_settings(self, data: ClassificationDataModule) -> dict[str, Any]:
        statistics, old_labels = data.get_label_statistics("train"), set(self.config.labels)
        labels = list(merge_label_variants(statistics.counts))
        if not old_labels.issuperset(labels):
            data.check_discrete_labels(labels)
        # Data with one label per row does not unset multi_label, unless that was set for unrelated labels.
        keeps_multi_label = self.config.multi_label and not (old_labels and old_labels.isdisjoint(labels))
        multi_label = keeps_multi_label or not statistics.is_single_label
        check_enough_labels(labels, data, min_count=1 if multi_label else 2)
        return {"labels": labels, "multi_label": multi_label}

    def initialize_from_data(self, data: ClassificationDataModule, old_vocab_size: int) -> None:
        if self.config.class_weights == "balanced":
            statistics = data.get_label_statistics("train")
            counts = torch.tensor(list(merge_label_variants(statistics.counts).values()))
            if self.config.multi_label:
                self.class_weights = (statistics.row_count - counts).clamp(min=1) / counts
            else:
                self.class_weights = statistics.row_count / len(counts) / counts

    def reset_fitted_state(self) -> None:
        super().reset_fitted_state()
        self.model.temperature.fill_(1)
        labels, weights = self.config.labels, self.config.class_weights
        if isinstance(weights, dict) and weights:
            label_index, self.class_weights = LabelIndex(labels), torch.ones(len(labels))
            for label, weight in weights.items():
                if label_index[label] >= len(labels):
                    raise make_unknown_name_error("label in model.class_weights,", label, labels)
                self.class_weights[label_index[label]] = weight
        elif weights and self.class_weights is None:
            raise RnnhubError("class_weights=balanced needs the label counts. Call module.build_model(rows) first.")

    def get_primary_metrics(self) -> dict[str, str]:
        if self.config.multi_label:
            return {"f1": "f1", "macro_f1": "macro_f1", "accuracy": "exact_match"}
        # Class weights indicate that rare classes matter, and accuracy is insensitive to those.
        names = {"accuracy": "exact_match", "macro_f1": "macro_f1"}
        return dict(reversed(names.items())) if self.config.class_weights else names

    def _compute_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits and the 0/1 targets, both (batch, labels). A label that the model lacks has no column."""
        logits, labels = self.model(batch["ids"], batch["ids_lengths"], batch.get("segment_lengths")), batch["labels"]
        label_count = logits.shape[1]
        columns = labels.where(make_token_mask(batch["labels_lengths"], labels), label_count).clamp(max=label_count)
        return logits, logits.new_zeros(len(logits), label_count + 1).scatter(1, columns, 1.0)[:, :-1]

    def _sum_loss(self, logits: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
        if self.config.multi_label:
            return F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="sum")
        return -(logits.log_softmax(-1) * (targets if weights is None else targets * weights)).sum()

    def compute_loss(self, batch: Batch) -> Tensor:
        return self._sum_loss(*self._compute_logits(batch), self.class_weights)

    def create_metric(self, dataset: MemmapDataset | None, is_fitting: bool, **options: Any) -> ClassificationMetrics:
        metric = ClassificationMetrics(self.get_metric_labels(dataset), **options)
        metric.temperature_search = TemperatureSearch() if is_fitting else None
        return metric

    def update_metric(self, metric: ClassificationMetrics, batch: Batch) -> None:
        logits, targets = self._compute_logits(batch)
        if metric.temperature_search is not None:
            metric.temperature_search.update(logits, targets, self.config.multi_label)
        true_labels = unpad_column(batch, "labels")
        if self.config.multi_label:
            predictions = [{label for label, is_set in enumerate(row) if is_set} for row in (logits > 0).tolist()]
            rows = [
                _pair_labels(set(true), predicted) for true, predicted in zip(true_labels, predictions, strict=True)
            ]
        else:
            best_labels = logits.argmax(-1).tolist()
            rows = [[(true, predicted)] for (true,), predicted in zip(true_labels, best_labels, strict=True)]
        metric.update(rows, self._sum_loss(logits, targets, None).item(), len(logits))

    def calibrate_model(self, metric: Any) -> None:
        self.model.temperature.fill_(metric.temperature_search.compute())


def _pair_labels(true: set[int], predicted: set[int]) -> list[LabelPair]:
    return [
        (label if label in true else NO_LABEL, label if label in predicted else NO_LABEL) for label in true | predicted
    ]
