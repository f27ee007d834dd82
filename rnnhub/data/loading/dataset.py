"""Encoded examples on disk. Each column is concatenated and memory-mapped, so a dataset need not fit in RAM."""

import array
import contextlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Each column as a padded (batch, time) tensor, and its (batch,) lengths under "<column>_lengths".
Batch = dict[str, Tensor]
# Each column as a sequence of integers, or as a (time, ...) array, whose dtype is preserved.
Example = Mapping[str, Sequence[int] | np.ndarray]

_METADATA_NAME = "notes.json"  # cached teacher outputs outlive code changes, so this name is fixed
_INTEGER_TEMPLATE = np.zeros(0, np.int64)


def write_examples(directory: Path, examples: Iterable[Example], metadata: dict[str, Any]) -> None:
    """Write a `MemmapDataset`. `metadata` is serialized after `examples` is exhausted, which may update it."""
    bounds: dict[str, array.array] = {}
    layouts: dict[str, tuple[str, tuple[int, ...]]] = {}
    with contextlib.ExitStack() as stack:
        files = {}
        for example in examples:
            for column, values in example.items():
                steps = _to_array(values)
                if column not in files:
                    files[column] = stack.enter_context((directory / f"{column}.values").open("wb"))
                    bounds[column], layouts[column] = array.array("q", [0]), (steps.dtype.name, steps.shape[1:])
                files[column].write(steps.tobytes())
                bounds[column].append(bounds[column][-1] + len(values))
    for column, offsets in bounds.items():
        np.save(directory / f"{column}.npy", offsets)
    (directory / "layouts.json").write_text(json.dumps(layouts), "utf-8")
    (directory / _METADATA_NAME).write_text(json.dumps(metadata), "utf-8")


class MemmapDataset:
    """The examples that `write_examples` wrote to `directory`."""

    def __init__(self, directory: Path) -> None:
        self.metadata: dict[str, Any] = json.loads((directory / _METADATA_NAME).read_bytes())
        self.bounds = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in sorted(directory.glob("*.npy"))}
        self.values: dict[str, np.ndarray] = {}
        for column, (dtype, shape) in json.loads((directory / "layouts.json").read_bytes()).items():
            flat = np.memmap(directory / f"{column}.values", dtype, "r") if self.bounds[column][-1] else np.zeros(0)
            self.values[column] = np.asarray(flat, dtype).reshape(-1, *shape)

    def __len__(self) -> int:
        return len(next(iter(self.bounds.values()))) - 1

    def get_lengths(self, column: str) -> np.ndarray:
        return np.diff(self.bounds[column])

    def get_value(self, column: str, index: int) -> np.ndarray:
        return self.values[column][self.bounds[column][index] : self.bounds[column][index + 1]]

    def get_batch(self, indices: np.ndarray) -> Batch:
        batch = {}
        for column, bounds in self.bounds.items():
            starts = bounds[indices]
            lengths = bounds[indices + 1] - starts
            padded, valid_mask = _allocate_padded(lengths, self.values[column])
            padded[valid_mask] = self.values[column][(starts[:, None] + np.arange(padded.shape[1]))[valid_mask]]
            batch[column], batch[f"{column}_lengths"] = torch.from_numpy(padded), torch.from_numpy(lengths)
        return batch


def pad_examples(examples: Sequence[Example]) -> Batch:
    """Return the batch that `MemmapDataset.get_batch` would give for `examples`, which must not be empty."""
    batch = {}
    for column in examples[0]:
        arrays = [_to_array(example[column]) for example in examples]
        batch[column], batch[f"{column}_lengths"] = pad_arrays(arrays, arrays[0])
    return batch


def pad_sequences(sequences: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Return the zero-padded sequences, (batch, time), and their lengths, (batch,)."""
    lengths = np.array([len(sequence) for sequence in sequences], np.int64)
    padded, valid_mask = _allocate_padded(lengths)
    padded[valid_mask] = np.fromiter(itertools.chain.from_iterable(sequences), np.int64)
    return torch.from_numpy(padded), torch.from_numpy(lengths)


def pad_arrays(arrays: Sequence[np.ndarray], template: np.ndarray) -> tuple[Tensor, Tensor]:
    """Pad (time, ...) arrays like `pad_sequences`. `template` gives the dtype and shape, as `arrays` may be empty."""
    lengths = np.array([len(values) for values in arrays], np.int64)
    padded, _ = _allocate_padded(lengths, template)
    for row, values in zip(padded, arrays, strict=True):
        row[: len(values)] = values
    return torch.from_numpy(padded), torch.from_numpy(lengths)


def unpad_column(batch: Batch, column: str) -> list[list[int]]:
    rows = zip(batch[column].tolist(), batch[f"{column}_lengths"].tolist(), strict=True)
    return [row[:length] for row, length in rows]


def decode_text_column(batch: Batch, column: str) -> list[str]:
    """Return the texts in a column of code points."""
    return ["".join(map(chr, row)) for row in unpad_column(batch, column)]


def _to_array(values: Sequence[int] | np.ndarray) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else np.array(values, np.int32)


def _allocate_padded(lengths: np.ndarray, template: np.ndarray = _INTEGER_TEMPLATE) -> tuple[np.ndarray, np.ndarray]:
    """Return zeros and the mask of valid steps. There is at least one step, so models need no empty case."""
    valid_mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    dtype = np.float32 if template.dtype.kind == "f" else np.int64
    return np.zeros(valid_mask.shape + template.shape[1:], dtype), valid_mask
