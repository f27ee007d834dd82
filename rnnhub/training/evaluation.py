"""The validation and test steps of a LightningModule, and evaluation without a Trainer."""

import abc
from collections.abc import Collection, Sequence
from typing import Any

import lightning
import torch
from torchmetrics import Metric

from rnnhub.data.loading.batching import ShardedLoader
from rnnhub.data.loading.dataset import Batch
from rnnhub.nn.modes import evaluation_mode, get_mode_lock, set_training
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.torch_internals import tree_leaves

MONITOR = "val_score"  # higher is better, for every task


class EvaluationMixin(lightning.LightningModule, abc.ABC):
    """The part of `TaskModule` that evaluates `model`.

    The methods that a task implements need no Trainer. All state of an evaluation pass belongs to its metric.
    """

    def __init__(self) -> None:
        super().__init__()
        self._running_metrics: list[Metric] = []  # one for each loader
        self._training_modules: list[torch.nn.Module] = []  # to return to training mode after validation

    @property
    @abc.abstractmethod
    def model(self) -> Any: ...

    @abc.abstractmethod
    def prepare_batch(self, batch: Batch) -> Batch: ...

    @abc.abstractmethod
    def create_metric(self, dataset: Any, is_fitting: bool, **options: Any) -> Metric:
        """Create the metric for one evaluation pass.

        Args:
            dataset: the encoded split, or None under a user's DataLoader.
            is_fitting: whether the pass is a validation during `Trainer.fit`.
            options: for `torchmetrics.Metric`.

        Returns:
            A metric that computes a dict with the primary metrics, "loss" and "rows".
        """

    @abc.abstractmethod
    def update_metric(self, metric: Any, batch: Batch) -> None: ...

    @abc.abstractmethod
    def get_primary_metrics(self) -> Collection[str]:
        """Return the names of the metrics to report, the most important first."""

    @abc.abstractmethod
    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        """Combine the primary metrics and "loss" into the value that the best checkpoint maximizes."""

    def calibrate_model(self, metric: Any) -> None:
        """Update the model's calibration from `metric`, after a validation during `Trainer.fit`."""

    def build_report(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Select the computed `scores` to report, with the primary metrics first."""
        return scores

    def check_report(self, report: dict[str, Any], data_name: str, model_name: str) -> None:
        """Raise if the scores are meaningless because the data does not match the model."""

    def get_card_metadata(self, data: Any, splits: Sequence[str]) -> dict[str, Any]:
        """Return fields of the model card's data, besides the scores on `splits`."""
        return {}

    def set_decoding_options(self, options: dict[str, Any]) -> None:
        """Use these options of the task's pipeline in evaluation."""
        raise RnnhubError(f"decoding.{min(options)} does not apply to a model for {self.model.task}.")

    @torch.inference_mode()
    def score(self, data: TaskDataModule, split: str) -> dict[str, Any]:
        """Evaluate the model on a whole split. It needs no Trainer, and does not affect one that is running.

        Args:
            data: the task's DataModule.
            split: "train", "validation" or "test".

        Returns:
            The primary metrics, "loss", "rows", and any details such as the scores of each label.
        """
        loader = data.create_loader(split, self.model)
        metric = self.create_metric(loader.dataset, False, sync_on_compute=False)
        with evaluation_mode(self.model):
            for batch in loader:
                self.update_metric(metric, self.prepare_batch(data.transfer_batch_to_device(batch, self.device)))
        return self.build_report(metric.compute())

    def on_validation_model_eval(self) -> None:
        """Save the modes under the lock. Without it, Lightning could save those of a pipeline in another thread."""
        with get_mode_lock(self.model):
            self._training_modules = [module for module in self.modules() if module.training]
            super().on_validation_model_eval()

    def on_validation_model_train(self) -> None:
        with get_mode_lock(self.model):
            set_training(self._training_modules, True)
            self._training_modules = []

    def on_validation_epoch_start(self) -> None:
        self._start_pass(self.trainer.val_dataloaders)

    def on_test_epoch_start(self) -> None:
        self._start_pass(self.trainer.test_dataloaders)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.update_metric(self._running_metrics[dataloader_idx], self.prepare_batch(batch))

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self.log(MONITOR, self.compute_monitor_value(self._finish_pass("val")), sync_dist=True, reduce_fx="max")

    def on_test_epoch_end(self) -> None:
        self._finish_pass("test")

    def _start_pass(self, loaders: Any) -> None:
        datasets = [loader.dataset if isinstance(loader, ShardedLoader) else None for loader in tree_leaves(loaders)]
        self._running_metrics = [self.create_metric(dataset, self.trainer.state.fn == "fit") for dataset in datasets]

    def _finish_pass(self, prefix: str) -> dict[str, float]:
        """Log each loader's scores. The first loader calibrates the model, and its scores are returned."""
        metrics, self._running_metrics = self._running_metrics, []
        if self.trainer.world_size > 1:  # metrics accumulate on the CPU, but NCCL reduces only GPU tensors
            metrics = [metric.to(self.device) for metric in metrics]
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.calibrate_model(metrics[0])
        for index, metric in enumerate(metrics[1:], 1):
            self._log_scores(metric, prefix, f"/dataloader_idx_{index}")
        return self._log_scores(metrics[0], prefix)

    def _log_scores(self, metric: Metric, prefix: str, suffix: str = "") -> dict[str, float]:
        """Log and return the primary metrics and the loss."""
        report = self.build_report(metric.compute())
        scores = {name: report[name] for name in [*self.get_primary_metrics(), "loss"] if name in report}
        for index, (name, value) in enumerate(scores.items()):
            key = f"{prefix}_{name}{suffix}"
            # The ranks already agree, but Lightning warns without sync_dist.
            self.log(key, value, prog_bar=not index, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)
        return scores
