"""Numeric sequences with a label or regression targets, from arrays, .npz files and tables with one row per step."""

import itertools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from rnnhub.data.columns import (
    LABEL_COLUMNS,
    find_column,
    find_matching_columns,
    is_null,
    normalize_label,
    to_label,
    to_text,
    warn_once,
)
from rnnhub.data.formats.data_frame import is_data_frame
from rnnhub.data.formats.files import get_format, open_bytes, summarize_error
from rnnhub.data.timeseries.table import Column, Columns, NumericTable, are_index_names, make_index_names, to_step_array
from rnnhub.data.timeseries.time_columns import TimeSettings, find_time_columns
from rnnhub.data.unlabeled import UnlabeledError
from rnnhub.utils.errors import RnnhubError

ID_COLUMNS = ("id", "sequence_id", "series_id", "sample_id", "unique_id", "sequence", "series", "recording")
CLASS_COLUMNS = (*(name for name in LABEL_COLUMNS if name != "target"), "activity")
NUMPY_SUFFIXES = (".npz", ".npy")


class SignalSettings(TimeSettings):
    id_column: Literal[False] | Column | None = Field(
        None, description="Column of sequence ids; if null, `id` or a similar name; `false` reads one sequence."
    )
    label_column: Column | None = Field(None, description="Column of class labels; if null, `label` or a similar name.")
    target_column: Columns | None = Field(None, description="Regression target column, or a list; if null, `target`.")


class Signal(NamedTuple):
    location: str
    name: str  # the sequence id
    columns: tuple[str, ...]
    values: np.ndarray  # (time, columns), with NaN for a missing value
    target: str | dict[str, float] | None = None  # a label, or regression targets by name


def read_file_signals(
    path: Path, settings: SignalSettings, model_columns: Sequence[str] | None = None
) -> Iterator[Signal]:
    """Read the sequences of a NumPy file or a table. See `read_table_signals` for `model_columns`."""
    if get_format(path) in NUMPY_SUFFIXES:
        return _read_numpy_signals(path, requires_targets=model_columns is None)
    return read_table_signals(NumericTable.from_file(path, settings), settings, model_columns)


def read_array_signals(name: str, sequences: Any, targets: Any, target_key: str = "y") -> Iterator[Signal]:
    """Pair sequences with targets. Floats are regression targets and other values labels, unless `target_key` says."""
    target_names, has_targets = list(map(str, getattr(targets, "columns", ()))), targets is not None
    try:
        targets = _to_target_array(targets, target_key) if has_targets else np.full(len(sequences), None)
        if len(sequences) != len(targets):
            raise RnnhubError(f"{name} has {len(sequences)} sequences, but {len(targets)} labels or targets.")
    except (TypeError, ValueError):
        raise RnnhubError(f"{name} must hold sequences, and one label or one row of targets for each.") from None
    if has_targets and len(targets) and _are_all_missing(targets):
        raise UnlabeledError(f"{name} has no labels or targets: all are missing.")
    for index, (sequence, target) in enumerate(zip(sequences, targets, strict=True)):
        location = f"{name} sequence {index}"
        if targets.dtype.kind == "f" and target_key != "labels":
            if are_index_names(target_names):
                target_names = [f"target_{column}" for column in range(target.size)] if target.size > 1 else ["target"]
            target = _build_target_dict(target_names, target.ravel().tolist(), location)
        elif target is not None:
            target = _parse_label(np.asarray(target).squeeze().tolist(), location)
        if is_data_frame(sequence):
            signal, *others = read_table_signals(NumericTable.from_frame(location, sequence), SignalSettings(), ())
            if others:
                raise RnnhubError(f"{location} holds {len(others) + 1} sequences. Give one data frame for each.")
            yield Signal(location, str(index), signal.columns, signal.values, target)
        else:
            values = to_step_array(sequence, location)
            yield Signal(location, str(index), make_index_names(values.shape[1]), values, target)


def _are_all_missing(cells: np.ndarray) -> bool:
    return all(is_null(cell) or str(cell).strip().lower() in ("", "nan", "<na>", "?") for cell in cells.flat)


def _to_target_array(targets: object, target_key: str) -> np.ndarray:
    """Convert `targets` to an array. NumPy makes NaN among strings "nan", and floats with None into labels."""
    if (array := np.asarray(targets, float if target_key == "targets" else None)).dtype.kind not in "UO":
        return array
    cells = np.asarray(targets, object)
    is_numeric = all(isinstance(cell, int | float | None) for cell in cells.flat)
    return cells.astype(float) if is_numeric and any(isinstance(cell, float) for cell in cells.flat) else cells


def _read_numpy_signals(path: Path, requires_targets: bool) -> Iterator[Signal]:
    try:
        with open_bytes(path) as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {"x": loaded} if isinstance(loaded, np.ndarray) else {key.lower(): loaded[key] for key in loaded}
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        raise RnnhubError(
            f"Cannot read {path.name}: {summarize_error(error):.80}. It must hold plain arrays: "
            "pad sequences of different lengths, and save their `lengths`."
        ) from None
    target_key = next((key for key in ("labels", "targets", "y") if key in arrays and requires_targets), "")
    lacks_targets = requires_targets and not target_key
    if "x" not in arrays or arrays["x"].ndim not in (2, 3) or lacks_targets:
        raise (UnlabeledError if "x" in arrays and lacks_targets else RnnhubError)(
            f"{path.name} holds {', '.join(f'{key} {array.shape}' for key, array in arrays.items()):.200}. "
            "It needs x (sequences, time, columns) and, to train or evaluate, one of labels, targets and y."
        )
    sequences = arrays["x"]
    if (lengths := arrays.get("lengths")) is not None:
        count, time = sequences.shape[:2]
        if lengths.shape != (count,) or lengths.dtype.kind not in "iu" or ((lengths < 0) | (lengths > time)).any():
            raise RnnhubError(f"The lengths in {path.name} must be {count} integers from 0 to {time}.")
        sequences = [sequence[:length] for sequence, length in zip(sequences, lengths, strict=True)]
    return read_array_signals(path.name, sequences, arrays.get(target_key), target_key)


def read_table_signals(
    table: NumericTable, settings: SignalSettings, model_columns: Sequence[str] | None = None
) -> Iterator[Signal]:
    """Group the rows of `table` by sequence id, and sort each group by time.

    Args:
        table: One row per step.
        settings: Column selection, and number and date formats.
        model_columns: The input columns of a model that predicts, in which case labels and targets are not read.
    """
    from rnnhub.data.timeseries.timestamps import parse_times  # imports pandas, which arrays do not need

    has_targets = model_columns is None
    label_columns, target_columns = _find_target_columns(table, settings, has_targets)
    id_columns, groups = find_matching_columns(table.cells, ID_COLUMNS), {"0": list(range(len(table)))}
    if settings.id_column is not False and (has_targets or settings.id_column is not None or id_columns):
        id_columns = [find_column(table.cells, settings.id_column, ID_COLUMNS, "data.id_column", table.name)]
        groups = _group_rows(table, id_columns[0])
    columns = table.find_requested_columns(settings, model_columns or ())
    time_columns = find_time_columns(table, settings, columns, groups.values())
    times = parse_times(table, time_columns, settings.day_first).values if time_columns else np.arange(len(table))
    reserved = [*label_columns, *target_columns, *id_columns, *time_columns]
    columns = columns or table.select_value_columns(reserved)
    if overlap := set(columns) & {*label_columns, *target_columns}:
        raise RnnhubError(f"data.columns lists {min(overlap)!r}, which holds the labels or targets.")
    if model_columns and settings.id_column is None and not id_columns:
        _check_single_sequence(table, [*reserved, *columns])
    numbers = table.parse_numbers([*columns, *(target_columns if has_targets else ())], settings)
    if len(groups) == len(table) > 1:
        warn_once(f"Each id of {table.name} has one row, so each sequence has one step. Check data.id_column.")
    for name, group in groups.items():
        rows = np.array(group)[np.argsort(times[group], kind="stable")]
        for (step,) in np.argwhere(times[rows[1:]] == times[rows[:-1]]):
            raise RnnhubError(
                f"{table.get_location(rows[step + 1])} has the id and the time of {table.get_location(rows[step])}. "
                "Remove one, check data.id_column, or keep the row order with data.time_column=false."
            )
        location = table.get_location(group[0])
        signal = Signal(location, name, tuple(columns), numbers[rows, : len(columns)])
        if not has_targets:
            yield signal
        elif label_columns:
            labels = [to_label(cell, location) or None for cell in table.cells[label_columns[0]][group]]
            label = _get_unique_value(labels, group, label_columns[0], table)
            yield signal._replace(target=_parse_label(label, location))
        else:
            pairs = zip(numbers[group, len(columns) :].T.tolist(), target_columns, strict=True)
            targets = [_get_unique_value(values, group, column, table) for values, column in pairs]
            yield signal._replace(target=_build_target_dict(target_columns, targets, location))


def _group_rows(table: NumericTable, id_column: str) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for row, cell in enumerate(table.cells[id_column]):
        if not (sequence_id := to_text(cell, table.get_location(row)).strip()):
            raise RnnhubError(f"{table.get_location(row)} has no id in {id_column!r}.")
        groups.setdefault(sequence_id, []).append(row)
    return groups


def _check_single_sequence(table: NumericTable, used_columns: Sequence[str]) -> None:
    """Reject a table in which an unused column resembles an id: each of its values has one run of rows."""
    for name in (name for name in table.cells if name not in used_columns):
        runs = [value for value, _ in itertools.groupby(map(str, table.cells[name]))]
        if 1 < len(set(runs)) <= len(table) / 2:
            message = (
                f"{name!r} may identify {len(set(runs)):,} sequences in {table.name}. Set data.id_column={name} if it "
                "does, or data.id_column=false to read the table as one sequence."
            )
            if len(runs) == len(set(runs)):
                raise RnnhubError(message)
            warn_once(message)


def _check_labeled(table: NumericTable, settings: SignalSettings) -> None:
    requested = settings.label_column if settings.target_column is None else settings.target_column
    names = (
        [*CLASS_COLUMNS, "target"] if requested is None else requested if isinstance(requested, list) else [requested]
    )
    if all(_are_all_missing(table.cells[name]) for name in find_matching_columns(table.cells, list(map(str, names)))):
        expected = "'label' or 'target'" if requested is None else repr(requested)
        raise UnlabeledError(
            f"{table.name} has no values in a column {expected}; its columns are "
            f"{', '.join(map(repr, table.cells)):.200}. "
            "Set data.label_column to classify, or data.target_column to predict numbers."
        )


def _find_target_columns(table: NumericTable, settings: SignalSettings, required: bool) -> tuple[list[str], list[str]]:
    """Return the label column (a list of at most one) and the regression target columns."""
    if required:
        _check_labeled(table, settings)
    if settings.target_column is not None:
        if settings.label_column is not None:
            raise RnnhubError("Set data.label_column to classify or data.target_column to predict numbers, not both.")
        return [], table.find_columns(settings.target_column, "data.target_column")
    targets = find_matching_columns(table.cells, ["target"])
    if settings.label_column is None and not find_matching_columns(table.cells, CLASS_COLUMNS):
        return [], targets
    label = find_column(table.cells, settings.label_column, CLASS_COLUMNS, "data.label_column", table.name)
    if required and targets and settings.label_column is None:
        raise RnnhubError(
            f"{table.name} has {label!r} and {targets[0]!r}. Set data.label_column or data.target_column."
        )
    return [label], [name for name in targets if name != label]  # a target is never a feature by default


def _get_unique_value(values: Sequence[Any], rows: list[int], column: str, table: NumericTable) -> Any:
    """Return the one value that a sequence's `rows` have in `column`, ignoring missing values, or else None."""
    present = [(row, value) for row, value in zip(rows, values, strict=True) if not is_null(value)]
    for row, value in present:
        if normalize_label(str(value)) != normalize_label(str(present[0][1])):
            raise RnnhubError(
                f"{table.get_location(row)} has {value!r} in {column!r}, but {table.get_location(present[0][0])} of "
                f"the same sequence has {present[0][1]!r}. A sequence has one label or target; check data.id_column."
            )
    return present[0][1] if present else None


def _parse_label(value: object, location: str) -> str:
    if isinstance(value, list):
        raise RnnhubError(f"{location} has the target {value!r:.40}. Give one label, or targets as floats.")
    if not (label := to_label(value.decode(errors="replace") if isinstance(value, bytes) else value, location)):
        raise RnnhubError(f"{location} has no label.")
    return label


def _build_target_dict(names: Sequence[str], values: Sequence[float | None], location: str) -> dict[str, float]:
    if all(map(is_null, values)):
        raise RnnhubError(f"{location} has no target.")
    return dict(zip(names, np.array(values, float).tolist(), strict=True))
