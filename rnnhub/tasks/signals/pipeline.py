"""The pipeline from numeric sequences to labels, in the text classifier's format, or to regression targets."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rnnhub.data.columns import warn_once
from rnnhub.data.formats.data_frame import is_data_frame
from rnnhub.data.loading.dataset import pad_arrays
from rnnhub.data.readers.signals import Signal, SignalSettings, read_file_signals, read_table_signals
from rnnhub.data.timeseries.scaling import OUTLIER_Z_SCORE, match_columns, standardize_values, unstandardize_values
from rnnhub.data.timeseries.table import NumericTable, make_index_names, to_step_array
from rnnhub.tasks.base.labels import select_labels
from rnnhub.tasks.base.numeric_pipeline import NumericPipeline
from rnnhub.tasks.base.options import LabelOptions, TopK
from rnnhub.tasks.base.pipeline import Record, wrap_single_result
from rnnhub.tasks.signals.model import SignalsModel
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import expand_user_path

MAX_STEPS = 2_000_000  # each takes some kilobytes of memory


class SignalsPipeline(NumericPipeline[LabelOptions]):
    model: SignalsModel
    input_name, options_class, table_settings_class = "sequence", LabelOptions, SignalSettings

    def check_options(self, options: LabelOptions) -> None:
        if options.top_k != "default" and self.model.config.targets:
            raise RnnhubError("top_k is for labels, but this model predicts numbers.")

    def predict(self, inputs: Any, options: LabelOptions) -> Any:
        """Return `[{"label", "score"}]` or `[{target: value}]` for one sequence, and one such dict for each of several.

        A sequence is a (time, columns) array, nested lists, a data frame or a table's path. With `top_k`, each gives
        a list.
        """
        return wrap_single_result(self._map_inputs(functools.partial(self._predict_batch, top_k=options.top_k), inputs))

    def sequences(self, table: Any, **settings: Any) -> list[Signal]:
        """Split a table into sequences, which the pipeline accepts as inputs.

        Args:
            table: a path or a data frame.
            settings: table settings, as in a recipe's `data` section, such as `id_column="trial"`.

        Returns:
            The sequences, each with its id as `name`.
        """
        return self.read_signals(table, SignalSettings.parse(settings, "data"))

    def read_signals(self, table: Any, settings: SignalSettings, name: str = "The data frame") -> list[Signal]:
        """Like `sequences`, with validated `settings`. Error messages call a data frame `name`."""
        if is_data_frame(table):
            return list(read_table_signals(NumericTable.from_frame(name, table), settings, self.model.column_names))
        if not isinstance(table, str | os.PathLike):
            raise RnnhubError(f"Sequences are read from a file or a data frame; got a {type(table).__name__}.")
        return list(read_file_signals(expand_user_path(table), settings, self.model.column_names))

    def read_input(self, source: Any, settings: SignalSettings | None = None, name: str = "The input") -> Signal:
        if isinstance(source, Signal):
            return source
        if is_data_frame(source) or isinstance(source, str | os.PathLike):
            if len(signals := self.read_signals(source, settings or SignalSettings(), name)) != 1:
                raise RnnhubError(f"{name} holds {len(signals)} sequences, not one. Pass pipeline.sequences(table).")
            return signals[0]
        values = to_step_array(source, name)
        return Signal(name, "", make_index_names(values.shape[1]), values)

    def predict_file(self, path: Path, settings: SignalSettings, options: LabelOptions) -> Iterator[Record]:
        """Yield a row for each sequence or, with `top_k`, for each of its labels."""
        signals = self.read_signals(path, settings)
        for signal, result in zip(signals, self.predict(iter(signals), options), strict=True):
            for record in wrap_single_result(result):
                yield {"id": signal.name} | {f"predicted_{name}": value for name, value in record.items()}

    def format_columns(self, result: Record) -> Record:
        return result

    def _is_single_input(self, value: Any) -> bool:
        return isinstance(value, Signal) or super()._is_single_input(value)

    def _load_input(self, value: Any, index: int | None) -> tuple[np.ndarray, int]:
        signal = self.read_input(value, name="The input" if index is None else f"Input {index}")
        if len(signal.values) > MAX_STEPS:
            raise RnnhubError(f"{signal.location} has {len(signal.values):,} steps, and the limit is {MAX_STEPS:,}.")
        columns = self.model.config.columns
        indices = match_columns(signal.columns, columns, signal.location)
        values = standardize_values(signal.values[:, indices], columns, signal.location)
        outliers, gaps = (np.abs(values) > OUTLIER_Z_SCORE).any(0), np.isnan(values).any(0)
        for column, has_outliers, has_gaps in zip(columns, outliers, gaps, strict=True):
            if has_outliers:
                warn_once(f"Some values of {column.name!r} are far from those in the training data.")
            if has_gaps and not column.gaps:
                warn_once(f"Some values of {column.name!r} are missing, but none were in the training data.")
        return values, len(values)

    def _predict_batch(self, sequences: list[np.ndarray], top_k: TopK) -> list[Any]:
        values, lengths = pad_arrays(sequences, sequences[0])
        output, names = self.model(values.to(self.device), lengths).cpu(), self.model.output_names
        if targets := self.model.config.targets:
            rows = unstandardize_values(output.numpy(), targets).tolist()
            return [dict(zip(names, row, strict=True)) for row in rows]
        return select_labels(output.softmax(-1), names, top_k)
