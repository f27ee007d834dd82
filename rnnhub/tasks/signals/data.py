"""The signals DataModule: sequences of numbers, each with a label or targets."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rnnhub.data.columns import Row
from rnnhub.data.formats.data_frame import is_data_frame
from rnnhub.data.loading.dataset import Example
from rnnhub.data.readers.signals import Signal, SignalSettings, read_array_signals
from rnnhub.data.split_source import RowSource, SplitSource
from rnnhub.data.timeseries.scaling import (
    FeatureStatistics,
    compute_feature_statistics,
    match_columns,
    standardize_values,
)
from rnnhub.data.timeseries.sources import hash_signal_values, open_signal_splits, read_signals
from rnnhub.data.timeseries.table import are_index_names, to_step_array
from rnnhub.training.preprocessing.encoding import InputSpec
from rnnhub.training.preprocessing.labeled import LabelContext, LabeledDataModule
from rnnhub.training.preprocessing.optional_test import OptionalTestDataModule
from rnnhub.training.preprocessing.splits import DataSettings
from rnnhub.utils.errors import RnnhubError

logger = logging.getLogger(__name__)


class SignalsDataSettings(DataSettings, SignalSettings):
    pass


class SignalsDataModule(OptionalTestDataModule, LabeledDataModule):
    """`source` may also be a tuple (sequences, labels or targets), a data frame, or a name such as "adding-200".

    A row for `module.collate` has "values", (time, columns), and a "label" or a numeric "target".
    """

    settings_class, input_column = SignalsDataSettings, "values"
    config_fields = ("labels", "columns", "targets")

    def __init__(self, source: Any, **settings: Any) -> None:
        super().__init__(source, **settings)
        self._signals: dict[int, list[Signal]] = {}  # by source id: a table must be read whole, so it is read once

    def open_sources(self, source: Any, config: str | None = None) -> dict[str, SplitSource]:
        return open_signal_splits(source, config)

    def read_records(self, source: SplitSource) -> Iterator[Signal]:
        if isinstance(source, RowSource):
            return map(_read_row, source.iter_rows(self.settings))
        if id(source) not in self._signals:
            self._signals[id(source)] = list(read_signals(source, self.settings))
        return iter(self._signals[id(source)])

    def get_pipeline_input(self, row: Row, spec: InputSpec) -> Any:
        return _get_sequence(row)

    def iter_label_flags(self, source: SplitSource) -> Iterator[bool]:
        """The label -1 marks an unlabeled sequence, unless the training split has that class."""
        targets = [signal.target for signal in self.read_records(source)]
        is_class = "-1" in targets and any(
            signal.target == "-1" for signal in self.read_records(self.sources.get("train", source))
        )
        return (target is not None and (target != "-1" or is_class) for target in targets)

    def get_text(self, record: Signal) -> str:
        return hash_signal_values(record)

    def get_labels(self, record: Signal) -> Sequence[str]:
        if record.target is None:
            raise RnnhubError(f"{record.location} has no label or target.")
        return [record.target] if isinstance(record.target, str) else []

    def get_sample(self, record: Signal) -> tuple[Any, str]:
        return record.values, str(record.target)

    def get_caption(self, record: Signal) -> str:
        return record.location

    def get_feature_statistics(self) -> dict[str, list[FeatureStatistics]]:
        """Return the statistics of the "columns" and the "targets" in the training rows."""

        def fill(directory: Path) -> None:
            self.count_rows("train")  # raises for an empty source
            first, *_ = records = list(self.iter_records("train"))
            for record in records:
                if record.columns != first.columns:
                    raise RnnhubError(f"{record.location} has other columns than {first.location}.")
            name = self.get_split_name("train")
            if not are_index_names(first.columns):
                logger.info("Reading the columns %s.", ", ".join(first.columns))
            statistics = {
                "columns": compute_feature_statistics(first.columns, (record.values for record in records), name),
                "targets": (),
            }
            if isinstance(first.target, dict):
                statistics["targets"] = compute_feature_statistics(
                    list(first.target), map(_get_target_array, records), name
                )
            serialized = {key: [column.model_dump() for column in columns] for key, columns in statistics.items()}
            (directory / "scales.json").write_text(json.dumps(serialized), "utf-8")

        saved = json.loads((self.get_cache_entry("train", ("scales",), fill) / "scales.json").read_bytes())
        return {key: [FeatureStatistics(**column) for column in columns] for key, columns in saved.items()}

    def encode_records(self, records: list[Signal], context: LabelContext) -> Iterator[Example]:
        config = context.config
        for record in records:
            location, target = record.location, record.target
            columns = match_columns(record.columns, config.columns, location)
            values = standardize_values(record.values[:, columns], config.columns, location)
            if np.isnan(values).any():
                context.record_warning("sequences have missing values, and take the latest known ones there", location)
            if isinstance(target, str) and config.labels:
                yield {"values": values, "labels": [context.labels[target]]}
            elif isinstance(target, dict) and config.targets:
                target_columns = match_columns(list(target), config.targets, f"The target of {location}")
                targets = standardize_values(_get_target_array(record)[:, target_columns], config.targets, location)
                yield {"values": values, "targets": targets}
            else:
                raise RnnhubError(
                    f"{location} has a label, but the model predicts numbers. Give floats, or set data.target_column."
                    if config.targets
                    else f"{location} has a target, but the model classifies. Give labels, or set data.label_column."
                )


def _get_sequence(row: Row) -> Any:
    values = row.cells.get("values")
    if values is None:
        raise RnnhubError(f'{row.location} has no "values": a sequence of shape (time, columns).')
    return values if is_data_frame(values) else to_step_array(values, row.location)


def _read_row(row: Row) -> Signal:
    key = "target" if "target" in row.cells else "label"
    if row.cells.get(key) is None:
        raise RnnhubError(f"{row.location} has no label or target.")
    (signal,) = read_array_signals(row.location, [_get_sequence(row)], [row.cells[key]], f"{key}s")
    return signal._replace(location=row.location)


def _get_target_array(record: Any) -> np.ndarray:
    """Return the targets as (1, targets)."""
    return np.array([list(record.target.values())])
