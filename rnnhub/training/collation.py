"""The `collate_fn` for a user's own DataLoader."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rnnhub.data.split_source import RowSource
from rnnhub.training.datamodule import TaskDataModule, move_batch
from rnnhub.training.preprocessing.encoding import InputSpec
from rnnhub.utils.errors import RnnhubError


class CollatedBatch(dict[str, Any]):
    """A batch that Lightning moves to a device as the task's DataModule would."""

    def to(self, device: torch.device, non_blocking: bool = False) -> dict[str, Any]:
        return move_batch(self, device, self["cpu_columns"].__contains__)


class Collator:
    """A module's `collate`. It holds no weights, so it is cheap to pickle for DataLoader workers."""

    def __init__(self, data_class: type[TaskDataModule]) -> None:
        self.data_class = data_class
        self.input_spec: InputSpec | None = None  # the module updates it whenever its model changes

    def __call__(self, rows: Sequence[Mapping[str, Any]], **settings: Any) -> CollatedBatch:
        """Encode `rows` as one batch.

        Args:
            rows: dicts with the columns of the task's data format. Prediction needs only the input column.
            settings: the settings of a recipe's `data` section, such as `text_column`.

        Returns:
            The padded tensors, (batch, time, ...), with their "<column>_lengths", (batch,); the "weight" that scales
            the summed loss to a mean; and the pipeline's "inputs". A `collate_fn` does not know whether it serves
            training or prediction, so if only one is possible the other's "target_error" or "input_error" is returned.
        """
        if self.input_spec is None:
            raise RnnhubError("The module has no model yet: call module.build_model(rows), or use from_pretrained.")
        source = RowSource("The batch", rows)
        data, batch = self.data_class(source, **settings), dict[str, Any]()
        try:
            batch |= data.encode_batch(source, self.input_spec)
        except RnnhubError as error:
            batch["target_error"] = str(error)
        try:
            batch["inputs"] = [data.get_pipeline_input(row, self.input_spec) for row in source.iter_rows(data.settings)]
        except RnnhubError as error:
            if "target_error" in batch:
                raise
            batch["input_error"] = str(error)
        return CollatedBatch(batch, cpu_columns=frozenset(filter(data.is_cpu_column, batch)))
