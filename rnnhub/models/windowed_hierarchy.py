"""A `Hierarchy` over one long sequence of token ids, in memory that does not grow with its length."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rnnhub.models.encoder import TextEncoder
from rnnhub.nn import windows
from rnnhub.nn.hierarchy import Hierarchy
from rnnhub.nn.pooling import Pooling
from rnnhub.nn.stack import State


@dataclasses.dataclass
class WindowedHierarchy:
    """The upper level runs over windows of segment indices, and computes segment vectors on demand.

    Args:
        ids: (time,)
        segment_lengths: (segments,), on the CPU and padded with zeros.
    """

    hierarchy: Hierarchy
    encoder: TextEncoder
    pooling: Pooling
    ids: Tensor
    segment_lengths: Tensor

    def __post_init__(self) -> None:
        self._starts = self.segment_lengths.cumsum(0) - self.segment_lengths
        self._indices = torch.arange(len(self.segment_lengths), device="cpu")[None]
        self._counts = self.segment_lengths.count_nonzero()[None]

    def pool(self) -> Tensor:
        """Compute `Hierarchy.forward` for the sequence: (size,)."""
        upper = self.hierarchy
        return windows.pool_in_windows(self._encode_upper, upper.rnn, upper.pooling, self._indices, self._counts)[0]

    def compute_segment_attention(self) -> Tensor:
        """Compute `Hierarchy.segment_attention` for the sequence: (segments,)."""
        upper = self.hierarchy
        weights = windows.attend_in_windows(self._encode_upper, upper.rnn, upper.pooling, self._indices, self._counts)
        return weights[0] * bool(self._counts)

    def compute_step_attention(self) -> Tensor:
        """Compute `Hierarchy.compute_step_attention` for the sequence: (time,)."""
        weights = self.ids.new_zeros(len(self.ids), dtype=torch.float32)
        segment_weights = self.compute_segment_attention()
        for indices in self._indices[0].split(windows.WINDOW_STEPS):
            rows = self._map_segments(windows.compute_attention, indices)
            for index, row, (start, length) in zip(indices.tolist(), rows, self._get_extents(indices), strict=True):
                weights[start : start + length] = segment_weights[index] * row[:length]
        return weights

    def _encode_lower(self, ids: Tensor, lengths: Tensor, state: State | None) -> tuple[Tensor, State]:
        return self.encoder.backbone(self.encoder.embed(ids), lengths, state)

    def _encode_upper(self, indices: Tensor, counts: Tensor, state: State | None) -> tuple[Tensor, State]:
        vectors = torch.stack(self._map_segments(windows.encode_and_pool, indices[0]))[None]
        return self.hierarchy.encode_segments(vectors, counts, state)

    def _map_segments(self, function: Callable[..., Tensor], indices: Tensor) -> list[Tensor]:
        """Apply a `function` of `windows` to batches of the segments `indices`, and return one row per segment."""

        def run_batch(extents: Sequence[tuple[int, int]]) -> Tensor:
            rows = [self.ids[start : start + length] if length else self.ids[:1] for start, length in extents]
            lengths = torch.tensor([length for _, length in extents], device="cpu")
            return function(self._encode_lower, self.encoder.backbone, self.pooling, pad_sequence(rows, True), lengths)

        extents, results = self._get_extents(indices), dict[int, Tensor]()
        order = sorted(range(len(extents)), key=lambda index: -extents[index][1])
        while (done_count := len(results)) < len(order):
            max_length = max(1, extents[order[done_count]][1])
            batch = order[done_count : done_count + max(1, windows.WINDOW_STEPS // max_length)]
            results.update(zip(batch, windows.run_checkpointed(run_batch, [extents[i] for i in batch]), strict=True))
        return [results[index] for index in range(len(extents))]

    def _get_extents(self, indices: Tensor) -> list[tuple[int, int]]:
        """Return each segment's start and length."""
        return list(zip(self._starts[indices].tolist(), self.segment_lengths[indices].tolist(), strict=True))
