"""The base pipeline for numeric sequences."""

import abc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rnnhub.data.formats.data_frame import is_data_frame
from rnnhub.models.numeric import NumericModel
from rnnhub.tasks.base.pipeline import BatchFunction, OptionsT, Pipeline, Record
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings


class NumericPipeline(Pipeline[OptionsT]):
    """A pipeline whose input is an array or a table. `table_settings_class` declares how a table is read."""

    model: NumericModel
    table_settings_class: ClassVar[type[Settings]]

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """Run the model. For a single input, `options` may include table settings such as `day_first=True`."""
        if values := {key: options.pop(key) for key in list(options) if key not in self.options_class.model_fields}:
            settings = self.table_settings_class.parse(values, "data")
            if not self._is_single_input(inputs):
                raise RnnhubError(f"The setting {min(values)} applies to one {self.input_name}, not to a list of them.")
            inputs = self.read_input(inputs, settings)
        return super().__call__(inputs, **options)

    @abc.abstractmethod
    def read_input(self, source: Any, settings: Any) -> object:
        """Read one input from a path, a data frame or an array, with `settings` of `table_settings_class`."""

    @abc.abstractmethod
    def predict_file(self, path: Path, settings: Any, options: OptionsT) -> Iterator[Record]:
        """Yield the table rows that `rnnhub predict` prints for a file."""

    def _is_single_input(self, value: Any) -> bool:
        """Treat a list of lists as (time, columns), unless the model has one column and the inner lists are longer."""
        if isinstance(value, str | os.PathLike) or is_data_frame(value):
            return True
        if hasattr(value, "ndim") and getattr(value, "dtype", None) != np.dtype(object):
            return value.ndim in (1, 2)
        if not isinstance(value, list | tuple | np.ndarray) or not len(value):
            return False
        if _is_number(first := value[0]):
            return True
        if not _is_step(first):
            return False
        return len(self.model.column_names) > 1 or all(_is_step(step) and len(step) == 1 for step in value)

    def _map_inputs(self, predict_batch: BatchFunction, inputs: Any, preprocess: BatchFunction = list) -> Any:
        inputs = list(inputs) if getattr(inputs, "ndim", None) == 3 else inputs
        return super()._map_inputs(predict_batch, inputs, preprocess)


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _is_step(value: Any) -> bool:
    is_flat = isinstance(value, list | tuple) or (getattr(value, "ndim", None) == 1 and not is_data_frame(value))
    return is_flat and len(value) > 0 and _is_number(value[0])
