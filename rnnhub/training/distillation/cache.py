"""The disk cache of a teacher's outputs."""

import functools
import itertools
import logging
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.data.loading.dataset import MemmapDataset, write_examples
from rnnhub.training.distillation.teacher import Teacher
from rnnhub.utils.cache import compute_digest, get_cache_directory, get_cache_entry

logger = logging.getLogger(__name__)

HINT_SIZE = 64
CHUNK_CHARACTERS = 200_000  # per cache entry: the unit of sharding, and the most work that an interrupted rank loses
LOG_INTERVAL_SECONDS = 20
_FORMAT_VERSION = 1  # entries are too expensive to invalidate whenever the source code changes
_STORED_COLUMNS = ("places", "scores", "hints")  # the file names of `TeacherOutput`'s arrays


class TeacherOutput(NamedTuple):
    """The cached form of a `ForwardOutput`."""

    text: str  # truncated after the teacher's last token
    offsets: np.ndarray  # (tokens, 2)
    scores: np.ndarray
    hints: np.ndarray  # (tokens, HINT_SIZE): principal components of the hidden states

    def find_tokens(self, character_offsets: Sequence[int]) -> np.ndarray:
        """Return the index of the token that contains or else follows each offset, to align two tokenizers."""
        return np.searchsorted(self.offsets[:, 1], character_offsets, "right").clip(max=len(self.offsets) - 1)


class TeacherCache:
    """Runs a teacher once on each chunk of text, and stores its outputs.

    Args:
        sample: representative texts, on which the projection from hidden states to hints is fitted.
    """

    def __init__(self, teacher: Teacher, sample: Sequence[str]) -> None:
        self.teacher, self.key = teacher, compute_digest(_FORMAT_VERSION, teacher.fingerprint, list(sample))

        def write_projection(directory: Path) -> None:
            hidden_states = torch.cat([output.hidden_states for _, output in teacher.iter_outputs(sample)])
            np.save(directory / "directions.npy", _fit_projection(hidden_states))

        projection_path = get_cache_entry("teacher", self.key, write_projection) / "directions.npy"
        self.projection = torch.from_numpy(np.load(projection_path))

    def label_shard(
        self, groups: Sequence[Collection[str]], description: str, rank: int = 0, world_size: int = 1
    ) -> None:
        """Run the teacher on the chunks of `groups` that belong to `rank` and are not cached yet.

        Args:
            groups: collections of texts. Each is chunked separately, so changing one invalidates no other's entries.
            description: the texts' name in progress messages.
        """
        root = get_cache_directory("teacher")

        def iter_missing_chunks() -> Iterator[list[str]]:
            shard = itertools.islice(_iter_chunks(groups), rank, None, world_size)
            return (chunk for chunk in shard if not (root / compute_digest(self.key, chunk)).is_dir())

        description += f" (shard {rank + 1} of {world_size})" if world_size > 1 else ""
        progress = _ProgressLogger(sum(len(text) for chunk in iter_missing_chunks() for text in chunk), description)
        for chunk in iter_missing_chunks():
            self._open_chunk(chunk)
            progress.advance(sum(map(len, chunk)))

    def iter_outputs(self, groups: Sequence[Collection[str]], description: str) -> Iterator[TeacherOutput]:
        """Yield the output for each text of `groups`, in order. Chunks that no rank has labeled are labeled first."""
        self.label_shard(groups, description)
        for chunk in _iter_chunks(groups):
            dataset = self._open_chunk(chunk)
            for index, text in enumerate(chunk):
                offsets, scores, hints = (dataset.get_value(column, index) for column in _STORED_COLUMNS)
                yield TeacherOutput(text[: offsets[-1, 1]] if len(offsets) else "", offsets, scores, hints)

    def _open_chunk(self, texts: list[str]) -> MemmapDataset:
        """Open the cache entry of `texts`. Its file lock makes this wait for a rank that is writing it."""
        return MemmapDataset(
            get_cache_entry("teacher", compute_digest(self.key, texts), functools.partial(self._write_chunk, texts))
        )

    def _write_chunk(self, texts: Sequence[str], directory: Path) -> None:
        bias, weight, rows = self.projection[0], self.projection[1:], {}
        for index, (offsets, scores, hidden_states) in self.teacher.iter_outputs(texts):
            tensors = offsets.int(), scores.half(), (hidden_states @ weight + bias).half()
            rows[index] = {column: tensor.numpy() for column, tensor in zip(_STORED_COLUMNS, tensors, strict=True)}
        write_examples(directory, (rows[index] for index in range(len(texts))), {})


def _fit_projection(hidden_states: Tensor) -> np.ndarray:
    """Return the bias and weights (1 + width, HINT_SIZE) that give principal components with a mean variance of 1."""
    # Standardized, because a few of a transformer's features are outliers that carry little information.
    mean, std = hidden_states.mean(0), hidden_states.std(0, correction=0) + 1e-6
    standardized = (hidden_states - mean) / std
    variances, axes = torch.linalg.eigh(standardized.T @ standardized / len(hidden_states))
    weight = axes[:, -HINT_SIZE:] / std[:, None] / (variances[-HINT_SIZE:].mean() + 1e-6).sqrt()
    return F.pad(torch.cat([-mean[None] @ weight, weight]), (0, HINT_SIZE - weight.shape[1])).numpy()


def _iter_chunks(groups: Iterable[Collection[str]]) -> Iterator[list[str]]:
    for texts in groups:
        ends = itertools.accumulate(map(len, texts))
        for _, chunk in itertools.groupby(zip(ends, texts, strict=True), lambda pair: pair[0] // CHUNK_CHARACTERS):
            yield [text for _, text in chunk]


class _ProgressLogger:
    """Progress as log lines, since a progress bar is unreadable in a cluster's log file."""

    def __init__(self, total_characters: int, description: str) -> None:
        self.total_characters, self.description, self.done_characters = total_characters, description, 0
        self.start_time = self.last_log_time = time.perf_counter()
        if total_characters:
            logger.info("The teacher is labeling %s: %s characters.", description, f"{total_characters:,}")

    def advance(self, character_count: int) -> None:
        self.done_characters, now = self.done_characters + character_count, time.perf_counter()
        if 0 < self.done_characters < self.total_characters and now - self.last_log_time >= LOG_INTERVAL_SECONDS:
            fraction, self.last_log_time = self.done_characters / self.total_characters, now
            minutes = (now - self.start_time) * (1 / fraction - 1) / 60
            logger.info(f"The teacher has labeled {fraction:.0%} of {self.description}; {minutes:.1f} minutes remain.")
