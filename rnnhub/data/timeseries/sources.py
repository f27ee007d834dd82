"""Data sources of the numeric tasks, which also accept arrays and generated data."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from rnnhub.data.adding import adding_problem
from rnnhub.data.columns import Row
from rnnhub.data.formats.data_frame import is_data_frame
from rnnhub.data.formats.files import get_format
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.readers.signals import (
    NUMPY_SUFFIXES,
    Signal,
    SignalSettings,
    read_array_signals,
    read_file_signals,
    read_table_signals,
)
from rnnhub.data.sources import open_splits
from rnnhub.data.split_source import FileSource, SplitSource
from rnnhub.data.splits import is_split_mapping
from rnnhub.data.timeseries.table import NumericTable, to_numeric_table
from rnnhub.utils.cache import compute_digest
from rnnhub.utils.errors import RnnhubError

ADDING_ROW_COUNTS = {"train": 20_000, "validation": 1000, "test": 2000}


class _InMemorySource(SplitSource):
    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        raise RnnhubError(f"{self.name} holds numeric sequences, not a table.")


@dataclasses.dataclass(frozen=True)
class NumericTableSource(_InMemorySource):
    table: NumericTable

    def compute_fingerprint(self) -> str:
        return compute_digest(*((name, cells.tolist()) for name, cells in self.table.cells.items()))


@dataclasses.dataclass(frozen=True)
class ArraySource(_InMemorySource):
    sequences: Any
    targets: Any  # a label or a row of regression targets for each sequence

    def compute_fingerprint(self) -> str:
        signals = read_array_signals(self.name, self.sequences, self.targets)
        return compute_digest(*((hash_signal_values(signal), signal.columns, signal.target) for signal in signals))


@dataclasses.dataclass(frozen=True)
class AddingProblem(_InMemorySource):
    size: int
    length: int
    seed: int

    def compute_fingerprint(self) -> str:
        return compute_digest(self)  # an interrupted run stores this, so the class and field names are fixed


def hash_signal_values(signal: Signal) -> str:
    return hashlib.sha256(signal.values.tobytes()).hexdigest()


def open_series_splits(source: object, config: str | None = None) -> dict[str, SplitSource]:
    """Extend `open_splits` to arrays of shape (time,) or (time, columns)."""
    return _open_splits(source, config, lambda values: NumericTableSource("array", to_numeric_table(values, "array")))


def open_signal_splits(source: object, config: str | None = None) -> dict[str, SplitSource]:
    """Extend `open_splits` to a tuple (sequences, labels or targets) and to names such as "adding-200"."""
    if isinstance(source, str) and (match := re.fullmatch(r"adding-(\d{1,9})", source)):
        sizes = enumerate(ADDING_ROW_COUNTS.items())
        return {split: AddingProblem(source, size, int(match[1]), seed) for seed, (split, size) in sizes}
    return _open_splits(source, config, _open_signal_arrays)


def _open_signal_arrays(source: object) -> SplitSource:
    if not isinstance(source, tuple) or len(source) != 2:
        raise RnnhubError("Give arrays as a tuple: (sequences, their labels or targets).")
    return ArraySource("arrays", *source)


def _open_splits(source: Any, config: str | None, open_arrays: Callable[[Any], SplitSource]) -> dict[str, SplitSource]:
    def wrap_source(value: object) -> object:
        if is_data_frame(value):
            return NumericTableSource("data frame", NumericTable.from_frame("data frame", value))
        return open_arrays(value) if isinstance(value, tuple | list) or hasattr(value, "ndim") else value

    if is_split_mapping(source):
        return open_splits({split: wrap_source(value) for split, value in source.items()}, config=config)
    return open_splits(wrap_source(source), config=config)


def read_numeric_table(source: SplitSource, settings: TableSettings) -> NumericTable:
    if isinstance(source, NumericTableSource):
        return source.table
    return NumericTable.from_reader(source.name, source.iter_rows, settings)


def read_signals(source: SplitSource, settings: SignalSettings) -> Iterator[Signal]:
    """Read the sequences of `source`, with their labels or targets."""
    if isinstance(source, ArraySource):
        return read_array_signals(source.name, source.sequences, source.targets)
    if isinstance(source, AddingProblem):
        return read_array_signals(source.name, *adding_problem(source.size, source.length, source.seed))
    if isinstance(source, FileSource) and get_format(source.paths[0]) in NUMPY_SUFFIXES:
        return (signal for path in source.paths for signal in read_file_signals(path, settings))
    return read_table_signals(read_numeric_table(source, settings), settings)
