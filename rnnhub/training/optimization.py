"""The training steps of a LightningModule: its loss, optimizer, schedule and weight averaging."""

import abc
import math
import time
from typing import Any, ClassVar

import lightning
import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from rnnhub.data.loading.batching import ShardedLoader
from rnnhub.data.loading.dataset import Batch
from rnnhub.nn.modes import get_mode_lock
from rnnhub.training.averaging import WeightAverage
from rnnhub.training.cuda_graphs import GraphCache, pad_to_bucket
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.freezing import FrozenEntries
from rnnhub.training.optim import OptimSettings, build_optimizer, clip_gradients, compute_lr_factor
from rnnhub.utils.errors import RnnhubError

MIN_LOSS_SCALE = 2**-10


class OptimizationMixin(lightning.LightningModule, abc.ABC):
    """The part of `TaskModule` that trains `model`. A task implements `compute_loss`."""

    data_class: ClassVar[type[TaskDataModule]]
    graph_columns: ClassVar[tuple[str, ...]] = ()  # what `compute_loss` reads; empty if no CUDA graph can capture it
    optim: OptimSettings

    def __init__(self) -> None:
        super().__init__()
        self.seed = torch.initial_seed()
        self.seconds = 0.0  # the training time, summed over resumed runs
        self._weight_average, self._frozen_entries = WeightAverage(), FrozenEntries()
        self._graphs: GraphCache | None = None

    @property
    @abc.abstractmethod
    def model(self) -> Any: ...

    @abc.abstractmethod
    def prepare_batch(self, batch: Batch) -> Batch:
        """Validate a batch for training or evaluation, and cast its float inputs to the model's dtype."""

    @abc.abstractmethod
    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the loss, summed over the batch."""

    def replay_loss(self, graphs: GraphCache, batch: Batch) -> Tensor:
        """Return `compute_loss(batch)` from a CUDA graph."""
        return graphs.run(lambda padded: (self.compute_loss(padded),), pad_to_bucket(batch, self.graph_columns))[0]

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise RnnhubError(
                "Every parameter has requires_grad=False and the data has no new label, so there is nothing to train. "
                "Unfreeze the layers to train, for example with module.model.head.requires_grad_(True)."
            )
        # Fused optimizers unscale float16 gradients inside their step, which is too late for clipping.
        # For that reason Lightning rejects its own clipping with them, even in bfloat16.
        has_scaler = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        has_amp_clipping = self.trainer.gradient_clip_val and self.trainer.precision.endswith("mixed")
        fused = self.device.type in ("cpu", "cuda") and not (has_scaler or has_amp_clipping)
        optimizer = build_optimizer(self, self.optim, fused)
        step_count = self.trainer.estimated_stepping_batches
        step_count = step_count if step_count > 0 else math.inf
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: compute_lr_factor(step, self.optim, step_count)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val is not None:  # the Trainer's setting takes precedence
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif self.optim.clip_norm:
            norm = clip_gradients([*self.parameters()], self.optim.clip_norm)
            if self._is_logging_step(self.global_step + 1):
                self.log("grad_norm", norm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        with self._frozen_entries.preserve_values():
            super().optimizer_step(*args, **kwargs)
        if self.current_epoch + 1 >= (self.optim.average_from_epoch or math.inf):
            self._weight_average.update(self.model)

    def on_train_start(self) -> None:
        self._last_time, self._token_count, self._token_count_start = time.perf_counter(), 0, self.seconds
        self._graphs = GraphCache(self) if self.optim.cuda_graphs and self.device.type == "cuda" else None
        self._connect_loader()  # a run that resumes within an epoch skips on_train_epoch_start

    def on_train_epoch_start(self) -> None:
        self._connect_loader()  # the Trainer may have reloaded it

    def _connect_loader(self) -> None:
        """Make the loader follow the Trainer's progress, which a checkpoint restores.

        Lightning does not restore a loader's own state once `estimated_stepping_batches` has been read.
        """
        trainer = self.trainer
        if isinstance(loader := trainer.train_dataloader, ShardedLoader):
            progress = trainer.fit_loop.epoch_loop.batch_progress
            loader.get_position = lambda: (trainer.current_epoch, progress.current.ready)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._weight_average.swap_weights(self.model, use_average=False)
        # Dropout is seeded by the position in the run, so a resumed run needs no saved random state.
        seeds = np.random.SeedSequence([self.seed, self.current_epoch, batch_idx, self.global_rank])
        torch.default_generator.manual_seed(seed := int(seeds.generate_state(1)[0]))
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        batch = self.prepare_batch(batch)
        with get_mode_lock(self.model):  # otherwise a pipeline in another thread could disable dropout
            loss = self.replay_loss(self._graphs, batch) if self._graphs else self.compute_loss(batch)
            loss = loss * batch["weight"]
        self._token_count += int(batch[f"{self.data_class.input_column}_lengths"].sum())
        if self._is_logging_step(self.global_step + 1):
            self.check_finite()
            self.log("train_loss", loss, prog_bar=True, sync_dist=True)
            self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        now = time.perf_counter()
        self.seconds, self._last_time = self.seconds + now - self._last_time, now
        if self._is_logging_step(self.global_step) and (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            throughput = self._token_count / (self.seconds - self._token_count_start)
            self.log("tokens_per_second", throughput, sync_dist=True, reduce_fx="sum")
            self._token_count, self._token_count_start = 0, self.seconds

    def _is_logging_step(self, step_number: int) -> bool:
        """Lightning discards the values of other steps, and computing them would synchronize the GPU."""
        interval = getattr(self.trainer, "log_every_n_steps", 0)
        return interval > 0 and step_number % interval == 0

    def check_finite(self) -> None:
        """Raise if training has diverged. A NaN loss reaches every rank's weights, so occasional checks suffice."""
        scaler = getattr(self._trainer and self.trainer.precision_plugin, "scaler", None)
        # In float16, the scaler skips each non-finite step and halves its scale.
        has_scale_collapsed = scaler is not None and scaler.get_scale() < MIN_LOSS_SCALE
        sums = torch.stack([parameter.sum(dtype=torch.float32) for parameter in self.model.parameters()])
        if has_scale_collapsed or not sums.isfinite().all():
            raise RnnhubError(
                f"The loss became NaN or infinite by step {self.global_step}. Start again with a lower optim.lr."
            )

    def on_validation_epoch_start(self) -> None:
        # The average stays in the model until the next training step, so checkpoints hold the evaluated weights.
        self._weight_average.swap_weights(self.model, use_average=True)
        self.check_finite()
        super().on_validation_epoch_start()

    def on_train_end(self) -> None:
        self._graphs = None

    def on_fit_end(self) -> None:
        self._weight_average.swap_weights(self.model, use_average=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_finite()  # so that a diverged checkpoint never replaces a valid one
        if self._weight_average.steps:
            checkpoint["weight_average"] = dict(vars(self._weight_average))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._weight_average = WeightAverage(**checkpoint.get("weight_average", {}))
