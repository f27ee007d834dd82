"""Batches of similar lengths, sharded across ranks.

An epoch's batches depend only on the lengths, the seed and the epoch. So every world size trains on the same global
batches, all ranks take the same number of steps, and a run can resume at any batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from rnnhub.data.loading.dataset import Batch
from rnnhub.data.loading.streams import WindowBatchSampler

BUCKET_RATIO = 1.25  # of the longest to the shortest length in a bucket: larger shuffles better, smaller pads less


def compute_batch_bounds(lengths: np.ndarray, max_rows: int, max_tokens: int) -> list[int]:
    """Return the batch boundaries in ascending `lengths`. Only a single-row batch can exceed `max_tokens`, padded."""
    bounds = [0]
    while bounds[-1] < len(lengths):
        window = lengths[bounds[-1] : bounds[-1] + min(max_rows, max_tokens)]
        padded_sizes = np.maximum(window, 1) * np.arange(1, len(window) + 1)
        bounds.append(bounds[-1] + max(1, int(np.searchsorted(padded_sizes, max_tokens, "right"))))
    return bounds


class LengthGroupedBatchSampler:
    """A sampler of batches whose examples have similar lengths.

    Args:
        lengths: (examples,)
        max_rows: the maximum number of examples in a batch.
        max_tokens: the maximum number of tokens in a batch, including padding.
        seed: if None, every epoch runs from the shortest example to the longest.
        subset: the indices of the examples to use; all if None.
    """

    def __init__(
        self, lengths: np.ndarray, max_rows: int, max_tokens: int, seed: int | None, subset: np.ndarray | None = None
    ) -> None:
        self.seed, self.subset = seed, subset
        lengths = lengths if subset is None else lengths[subset]
        if seed is None:
            self.buckets = lengths
        else:
            exponents = np.ceil(np.log(np.maximum(lengths, 1)) / np.log(BUCKET_RATIO))
            self.buckets = np.maximum(lengths, BUCKET_RATIO**exponents).astype(np.int64)  # each bucket's upper bound
        self.bounds = compute_batch_bounds(np.sort(self.buckets), max_rows, max_tokens)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def get_batches(self, epoch: int) -> list[np.ndarray]:
        """Return the example indices of each global batch."""
        if self.seed is None:
            batches = np.split(np.argsort(self.buckets, kind="stable"), self.bounds[1:-1])
        else:
            generator = np.random.default_rng([self.seed, epoch])
            shuffled = generator.permutation(len(self.buckets))
            batches = np.split(shuffled[np.argsort(self.buckets[shuffled], kind="stable")], self.bounds[1:-1])
            batches = [batches[index] for index in generator.permutation(len(batches))]
        return batches if self.subset is None else [self.subset[indices] for indices in batches]


class BatchDataset(Protocol):
    def __len__(self) -> int: ...

    def get_batch(self, indices: np.ndarray, /) -> Batch:
        """Return the batch for one item of a batch sampler."""


@dataclass
class ShardedLoader:
    """One rank's shard of each batch. A shard may be empty: no row is repeated or dropped to balance the ranks.

    A batch's "weight" scales the shard's summed loss to the mean over the whole optimizer step, that is, over all ranks
    and all accumulated batches.

    Args:
        get_term_counts: returns each row's number of terms in that mean.
        accumulation: the number of batches in an optimizer step.
        get_position: returns the epoch, and the index of the batch to start at.
    """

    dataset: BatchDataset
    batch_sampler: LengthGroupedBatchSampler | WindowBatchSampler
    get_term_counts: Callable[[np.ndarray], np.ndarray]
    rank: int = 0
    world_size: int = 1
    accumulation: int = 1
    get_position: Callable[[], tuple[int, int]] = lambda: (0, 0)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Batch]:
        # This runs when the first batch is fetched, after Lightning has restored its counters.
        epoch, start_index = self.get_position()
        batches = self.batch_sampler.get_batches(epoch)
        for index in range(start_index, len(batches)):
            step_start = index - index % self.accumulation
            step_batches = batches[step_start : step_start + self.accumulation]
            term_count = sum(self.get_term_counts(indices).sum() for indices in step_batches)
            # DDP averages over ranks and Lightning over accumulated batches, so the weight cancels both divisions.
            weight = torch.tensor(self.world_size * self.accumulation / max(term_count, 1), dtype=torch.float32)
            yield self.dataset.get_batch(batches[index][self.rank :: self.world_size]) | {"weight": weight}

    def state_dict(self) -> dict:
        """Mark the loader as resumable for Lightning. Its only state comes from `get_position`."""
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass
