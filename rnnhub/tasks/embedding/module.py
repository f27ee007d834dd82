"""Training an encoder to predict each text's target vector."""

from typing import Any

import torch
import torchmetrics
from torch import Tensor

from rnnhub.data.loading.dataset import Batch
from rnnhub.tasks.embedding.data import EmbeddingDataModule
from rnnhub.tasks.embedding.model import EmbeddingModel
from rnnhub.tasks.embedding.pipeline import EmbeddingPipeline
from rnnhub.training.module import TaskModule


class MeanCosine(torchmetrics.Metric):
    full_state_update = False
    totals: Tensor  # the sum of the cosines, and the row count

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("totals", torch.zeros(2, dtype=torch.float64), "sum")

    def update(self, cosines: Tensor) -> None:
        self.totals += torch.tensor([cosines.double().sum().item(), len(cosines)], dtype=torch.float64)

    def compute(self) -> dict[str, float]:
        total, row_count = self.totals.tolist()
        return {"cosine": (mean := total / max(1, row_count)), "loss": 2 - 2 * mean, "rows": int(row_count)}


class EmbeddingModule(TaskModule):
    """The LightningModule of a sentence encoder, trained on the cosine between predicted and target vectors."""

    model_class, data_class, pipeline_class = EmbeddingModel, EmbeddingDataModule, EmbeddingPipeline
    fixed_settings = (*TaskModule.fixed_settings, "pooling")

    def infer_settings(self, data: EmbeddingDataModule) -> dict[str, Any]:
        return {"vector_size": data.get_vector_size()}

    def compute_loss(self, batch: Batch) -> Tensor:
        return compute_cosine_loss(self.model(batch["ids"], batch["ids_lengths"]), batch)

    def create_metric(self, dataset: Any, is_fitting: bool, **options: Any) -> MeanCosine:
        return MeanCosine(**options)

    def update_metric(self, metric: MeanCosine, batch: Batch) -> None:
        metric.update(_compute_cosines(self.model(batch["ids"], batch["ids_lengths"]), batch))

    def get_primary_metrics(self) -> tuple[str, ...]:
        return ("cosine",)

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        return scores["cosine"]


def compute_cosine_loss(vectors: Tensor, batch: Batch) -> Tensor:
    """Sum the squared distances from the unit `vectors` (batch, size) to `batch["targets"]` (batch, 1, size)."""
    return (2 - 2 * _compute_cosines(vectors, batch)).sum()


def _compute_cosines(vectors: Tensor, batch: Batch) -> Tensor:
    return (vectors * batch["targets"][:, 0]).sum(-1)
