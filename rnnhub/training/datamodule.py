"""The base DataModule: sharded loaders over the preprocessed data."""

from collections.abc import Callable
from typing import Any, NoReturn

import lightning
import numpy as np
import torch

from rnnhub.data.loading.batching import LengthGroupedBatchSampler, ShardedLoader
from rnnhub.data.loading.dataset import Batch, MemmapDataset
from rnnhub.kernels.transfer import to_device
from rnnhub.training.preprocessing.encoding import HasInputSpec, InputSpec, Preprocessor
from rnnhub.utils.errors import RnnhubError

EVALUATION_BATCH_SIZE = 256
# Unless data.batch_size is set, the batch size is reduced until an epoch has MIN_EPOCH_STEPS steps.
MIN_BATCH_SIZE, MAX_BATCH_SIZE, MIN_EPOCH_STEPS = 4, 32, 16


def move_batch(batch: Batch, device: torch.device, is_cpu_column: Callable[[str], bool]) -> Batch:
    """Move the tensors to `device`, except those of CPU columns."""
    return batch | {
        column: to_device(values, device)
        for column, values in batch.items()
        if isinstance(values, torch.Tensor) and not is_cpu_column(column)
    }


class TaskDataModule(Preprocessor, lightning.LightningDataModule):
    """The data of one task. It knows nothing of a model but its `InputSpec`.

    Args:
        source: a file, a directory of splits, a corpus name, a Hub dataset, a `datasets` object or a data frame.
        validation, test: the same, for a split that `source` lacks or that is to be replaced.
        settings: the settings of a recipe's `data` section.
    """

    input_spec: InputSpec | None = None  # set by the LightningModule, before the Trainer requests a loader

    def warn_once(self, message: str) -> None:
        if self.trainer is None or self.trainer.is_global_zero:
            super().warn_once(message)

    def get_batch_size(self, row_count: int) -> int:
        """Return the training batch size for a dataset of `row_count` rows."""
        return self.settings.batch_size or min(MAX_BATCH_SIZE, max(MIN_BATCH_SIZE, row_count // MIN_EPOCH_STEPS))

    def create_batch_sampler(
        self, dataset: MemmapDataset, batch_size: int, seed: int | None
    ) -> LengthGroupedBatchSampler:
        """Create a sampler for training, or for evaluation if `seed` is None."""
        lengths = dataset.get_lengths(self.input_column)
        return LengthGroupedBatchSampler(lengths, batch_size, self.settings.batch_tokens, seed)

    def create_loader(
        self, split: str, model: HasInputSpec, *, training: bool = False, **sharding: Any
    ) -> ShardedLoader:
        """Create a loader without a Trainer.

        Args:
            split: "train", "validation" or "test".
            model: provides the tokenizer and the labels.
            training: whether to shuffle and to use the training batch size.
            sharding: the `rank`, `world_size` and `accumulation` of `ShardedLoader`.

        Returns:
            A loader of dicts that have each column, (batch, time, ...), and its "<column>_lengths", (batch,).
        """
        dataset = self.get_dataset(split, model)
        batch_size = self.get_batch_size(len(dataset)) if training else EVALUATION_BATCH_SIZE
        sampler = self.create_batch_sampler(dataset, batch_size, self.settings.seed if training else None)
        term_counts = dataset.get_lengths(self.target_column) if self.target_column else np.ones(len(dataset), np.int8)
        return ShardedLoader(dataset, sampler, term_counts.take, **sharding)

    def train_dataloader(self) -> ShardedLoader:
        return self._create_trainer_loader("train")

    def val_dataloader(self) -> ShardedLoader | list:
        return self._create_trainer_loader("validation") if "validation" in self.splits else []

    def test_dataloader(self) -> ShardedLoader:
        return self._create_trainer_loader("test")

    def predict_dataloader(self) -> NoReturn:
        raise RnnhubError(
            "A DataModule has no prediction split. Pass a DataLoader with collate_fn=module.collate, "
            "or call rnnhub.pipeline(module.model) on the inputs."
        )

    def is_cpu_column(self, column: str) -> bool:
        """Lengths stay on the CPU, where reading them does not synchronize the GPU."""
        return column.endswith("lengths")

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int = 0) -> Batch:
        return move_batch(batch, device, self.is_cpu_column)

    def _create_trainer_loader(self, split: str) -> ShardedLoader:
        if self.trainer is None or self.input_spec is None:
            raise RnnhubError("Batches need a model's tokenizer: use a Trainer, or call create_loader(split, model).")
        sharding = {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}
        if training := split == "train":
            sharding["accumulation"] = self.trainer.accumulate_grad_batches
        return self.create_loader(split, self.input_spec, training=training, **sharding)
