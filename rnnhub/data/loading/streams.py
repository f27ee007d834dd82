"""One token stream, split into windows for truncated backpropagation.

The stream is circular: its last token, a line break, is the input from which its first token is predicted. So every
token is a target exactly once per epoch, at any starting offset.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from rnnhub.data.loading.dataset import Batch, MemmapDataset

Partition = Literal["sequential", "random"]
COUNT_CHUNK_SIZE = 2**22  # np.bincount copies its input to int64


def count_tokens(tokens: np.ndarray, vocab_size: int) -> np.ndarray:
    """Return each token's frequency in `tokens`, (vocab_size,)."""
    counts = np.zeros(vocab_size, np.int64)
    for start in range(0, len(tokens), COUNT_CHUNK_SIZE):
        counts += np.bincount(tokens[start : start + COUNT_CHUNK_SIZE], minlength=vocab_size)
    return counts


class TokenStream:
    """A dataset's concatenated "ids". Windows are (rows, 3): start, length, and the number of context tokens."""

    def __init__(self, dataset: MemmapDataset) -> None:
        self.tokens, self.metadata, self.row_count = dataset.values["ids"], dataset.metadata, len(dataset)

    def __len__(self) -> int:
        return len(self.tokens)

    def get_batch(self, windows: np.ndarray) -> Batch:
        """Return the input "ids" and the "targets", (rows, time). Values beyond a row's length are undefined."""
        starts, lengths, contexts = windows.T
        positions = starts[:, None] + np.arange(-1, lengths.max(initial=1))
        tokens = self.tokens[positions % len(self)].astype(np.int64)
        batch = {"ids": tokens[:, :-1], "targets": tokens[:, 1:], "ids_lengths": lengths, "context_lengths": contexts}
        return {column: torch.from_numpy(values.copy()) for column, values in batch.items()}

    @staticmethod
    def get_lengths(windows: np.ndarray) -> np.ndarray:
        return windows[:, 1]


@dataclass(frozen=True)
class WindowBatchSampler:
    """A sampler of windows. With a `seed`, each epoch starts at a random offset, which moves the window boundaries."""

    token_count: int
    batch_size: int
    window: int
    partition: Partition
    seed: int | None

    def __len__(self) -> int:
        return -(-self.token_count // (self.batch_size * self.window))

    def get_batches(self, epoch: int) -> list[np.ndarray]:
        """Return the windows of each global batch."""
        generator = np.random.default_rng([self.seed or 0, epoch])
        offset = 0 if self.seed is None else generator.integers(self.window)
        if self.partition == "random":
            starts = generator.permutation(np.arange(0, self.token_count, self.window))
            windows = np.stack([starts + offset, np.minimum(self.window, self.token_count - starts), 0 * starts], -1)
            return np.split(windows, range(self.batch_size, len(windows), self.batch_size))
        # Every batch has every row, possibly with length 0, so that a row keeps its rank and its index in the state.
        bounds = self.token_count * np.arange(self.batch_size + 1) // self.batch_size
        contexts = self.window * np.arange(len(self))[:, None]
        starts = bounds[:-1] + contexts
        lengths = np.clip(bounds[1:] - starts, 0, self.window)
        return list(np.stack(np.broadcast_arrays(starts + offset, lengths, contexts), -1))
