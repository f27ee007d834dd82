import torch
import torchmetrics
from rnnhub.tasks.counting.data import CountingDataModule
from rnnhub.tasks.counting.model import CountingModel
from rnnhub.tasks.counting.pipeline import CountingPipeline

from rnnhub.training.module import TaskModule


class CountError(torchmetrics.Metric):
    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("totals", torch.zeros(3), "sum")

    def update(self, errors):
        self.totals += torch.tensor([errors.abs().sum(), errors.square().sum(), len(errors)])

    def compute(self):
        absolute, squared, rows = self.totals.tolist()
        return {"count_error": absolute / rows, "loss": squared / rows, "rows": int(rows)}


class CountingModule(TaskModule):
    model_class, data_class, pipeline_class = CountingModel, CountingDataModule, CountingPipeline

    def _compute_errors(self, batch):
        return self.model(batch["ids"], batch["ids_lengths"]) - batch["targets"][:, 0]

    def compute_loss(self, batch):
        return self._compute_errors(batch).square().sum()

    def create_metric(self, dataset, is_fitting, **options):
        return CountError(**options)

    def update_metric(self, metric, batch):
        metric.update(self._compute_errors(batch))

    def get_primary_metrics(self):
        return ("count_error",)

    def compute_monitor_value(self, scores):
        return -scores["count_error"]
