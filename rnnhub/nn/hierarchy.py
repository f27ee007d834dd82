"""A two-level recurrent encoder: words into sentences into a document, or frames into segments.

It follows Yang et al. 2016, with a residual connection around the upper layer. Segment vectors thus reach the output
directly, so a pretrained flat encoder remains useful as the lower level.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnnhub.kernels.lengths import make_token_index, make_token_mask
from rnnhub.kernels.transfer import to_device
from rnnhub.nn.pooling import Pooling, PoolingType
from rnnhub.nn.recurrent import Recurrent, RecurrentStack
from rnnhub.nn.regularizers import apply_dropout
from rnnhub.nn.stack import LayerStack, State
from rnnhub.utils.errors import RnnhubError

SegmentLengths = Tensor | Sequence[Sequence[int]]

# Segments are encoded in groups of similar lengths. A few steps of padding cost less than another call.
PADDING_RATIO, PADDING_ALLOWANCE = 1.25, 256


def fixed_segments(lengths: Tensor | Sequence[int], size: int) -> Tensor:
    """Split sequences into segments of a fixed size.

    Args:
        lengths: (batch,)
        size: the steps per segment. A sequence's last segment has the remainder.

    Returns:
        The segment lengths (batch, segments), padded with zeros.
    """
    if not isinstance(size, int) or size < 1:
        raise RnnhubError(f"A segment's size must be a positive integer; got {size!r}.")
    lengths = torch.as_tensor(lengths, dtype=torch.int64, device="cpu")
    max_length: Any = torch.cat([lengths, lengths.new_ones(1)]).max()  # a tensor, so that it stays dynamic in a trace
    return (lengths[:, None] - torch.arange(0, max_length, size)).clamp(0, size)


class Hierarchy(nn.Module):
    """The upper level above a flat encoder, which consists of a `Recurrent` and a `Pooling`.

    The flat encoder processes each segment from a zero state. It is an argument of each call instead of a submodule, so
    that its weights have the same names in flat and hierarchical models.

    Args:
        lower: provides the upper layer's cell, size, directions and dropout.
        pooling: the pooling over segments.
    """

    def __init__(self, lower: RecurrentStack, pooling: PoolingType = "attention") -> None:
        super().__init__()
        inherited = ("bidirectional", "bias", "readout_size", "dropout", "locked_dropout", "weight_dropout", "backend")
        arguments = {name: getattr(lower, name) for name in inherited}
        self.rnn = Recurrent(lower.cell, lower.output_size, lower.hidden_size, **arguments)
        self.pooling = Pooling(pooling, lower.output_size, lower.bidirectional)

    def forward(self, lower: LayerStack, pooling: Pooling, x: Tensor, segment_lengths: SegmentLengths) -> Tensor:
        """Encode each sequence as one vector.

        Args:
            lower: the flat encoder's layers.
            pooling: the pooling within a segment.
            x: (batch, time, lower.input_size)
            segment_lengths: (batch, segments), padded with zeros. Segments are consecutive from the first step.

        Returns:
            (batch, lower.output_size), with zeros for an empty sequence.
        """
        return self.pooling(*self._encode_levels(lower, pooling, x, _validate_segment_lengths(segment_lengths, x)))

    def segment_attention(
        self, lower: LayerStack, pooling: Pooling, x: Tensor, segment_lengths: SegmentLengths
    ) -> Tensor:
        """Compute each segment's attention weight, (batch, segments) with zeros at padding. See `forward`."""
        output, counts = self._encode_levels(lower, pooling, x, _validate_segment_lengths(segment_lengths, x))
        return self.pooling.compute_attention_weights(output, counts) * make_token_mask(counts, output)

    def compute_step_attention(
        self, lower: LayerStack, pooling: Pooling, x: Tensor, segment_lengths: SegmentLengths
    ) -> Tensor:
        """Compute each step's weight in its segment times the segment's, (batch, time) with zeros at padding."""
        weights = x.new_zeros(x.shape[:2].numel())
        segment_lengths = _validate_segment_lengths(segment_lengths, x)

        def pool(output: Tensor, lengths: Tensor, steps: Tensor) -> Tensor:
            valid_index = make_token_index(lengths, output)
            step_weights = pooling.compute_attention_weights(output, lengths).flatten()
            weights[steps.flatten()[valid_index]] = step_weights[valid_index].to(weights)
            return pooling(output, lengths)

        vectors = _pool_segments(lower, pool, x, segment_lengths)
        segment_weights = self.pooling.compute_attention_weights(*self._encode_upper(vectors, segment_lengths))
        positions = torch.arange(x.shape[1]).repeat(len(x), 1)
        segment_indices = torch.searchsorted(segment_lengths.cumsum(1), positions, right=True)
        segment_indices = to_device(segment_indices.clamp(max=segment_weights.shape[1] - 1), x.device)
        return weights.view(x.shape[:2]) * segment_weights.gather(1, segment_indices)

    def encode_segments(self, vectors: Tensor, counts: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Return the contextualized `vectors` (batch, segments, size) and the final state. `counts` is (batch,)."""
        dropout = self.rnn.dropout, self.training, self.rnn.locked_dropout
        context, state = self.rnn(apply_dropout(vectors, *dropout), state, lengths=counts)
        return apply_dropout(vectors + context, *dropout), state

    def _encode_levels(self, lower: LayerStack, pooling: Pooling, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        vectors = _pool_segments(lower, lambda output, group, _: pooling(output, group), x, lengths)
        return self._encode_upper(vectors, lengths)

    def _encode_upper(self, vectors: Tensor, segment_lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the contextualized `vectors` (batch, segments, size) and each sequence's segment count."""
        counts = segment_lengths.count_nonzero(1)
        return self.encode_segments(vectors, counts)[0], counts


def _run_batch_first(layer: LayerStack, x: Tensor, lengths: Tensor) -> Tensor:
    """Map `x` (batch, time, input_size) to (batch, time, output_size), whatever `layer.batch_first` is."""
    if layer.batch_first:
        return layer(x, lengths=lengths)[0]
    return layer(x.transpose(0, 1), lengths=lengths)[0].transpose(0, 1)


def _pool_segments(
    lower: LayerStack, pool: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, segment_lengths: Tensor
) -> Tensor:
    """Compute the segment vectors (batch, segments, size), with zeros at padding.

    `pool` takes a group's output (rows, time, size), its lengths, and its steps' offsets in `x.flatten(0, 1)`.
    """
    starts = (segment_lengths.cumsum(1) - segment_lengths + x.shape[1] * torch.arange(len(x))[:, None]).flatten()
    lengths, order = segment_lengths.flatten().sort(descending=True, stable=True)
    order = order[lengths > 0]
    # There is always one group, even without segments, because DDP requires a gradient for every weight.
    group_sizes = list(_iter_group_sizes(lengths[: len(order)])) or [0]
    group_lengths = lengths[: len(order)].split(group_sizes)
    steps = []
    for row_starts, row_lengths in zip(starts[order].split(group_sizes), group_lengths, strict=True):
        positions = torch.arange(max([1, *row_lengths[:1].tolist()])).minimum(row_lengths[:, None] - 1)
        steps.append(to_device(row_starts[:, None] + positions, x.device))
    # One gather for all groups, because each gather's gradient is as large as `x`.
    gathered = x.flatten(0, 1).index_select(0, torch.cat([offsets.flatten() for offsets in steps]))
    groups = zip(gathered.split([offsets.numel() for offsets in steps]), steps, group_lengths, strict=True)
    group_vectors = [
        pool(_run_batch_first(lower, frames.unflatten(0, offsets.shape), row_lengths), row_lengths, offsets)
        for frames, offsets, row_lengths in groups
    ]
    pooled = torch.cat(group_vectors)
    vectors = pooled.new_zeros(len(starts), pooled.shape[1]).index_copy(0, to_device(order, x.device), pooled)
    return vectors.unflatten(0, segment_lengths.shape)


def _iter_group_sizes(lengths: Tensor) -> Iterator[int]:
    """Yield group sizes for descending `lengths`. A single group would be mostly padding."""
    while len(lengths):
        padded = lengths[0] * torch.arange(1, len(lengths) + 1)
        yield (size := int((padded <= PADDING_RATIO * lengths.cumsum(0) + PADDING_ALLOWANCE).sum()))
        lengths = lengths[size:]


def _validate_segment_lengths(segment_lengths: SegmentLengths, x: Tensor) -> Tensor:
    """Return `segment_lengths` as int64 on the CPU."""
    if not isinstance(x, Tensor) or x.dim() != 3:
        raise RnnhubError("The input must be a tensor of shape (batch, time, features).")
    requirement = f"segment_lengths must be integers of shape ({len(x)}, segments), with zeros only at the end of a row"
    try:
        lengths = torch.as_tensor(segment_lengths, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise RnnhubError(f"{requirement}.") from None
    if lengths.dim() != 2 or len(lengths) != len(x) or not lengths.shape[1] or lengths.is_floating_point():
        raise RnnhubError(f"{requirement}; got {lengths.dtype} of shape {tuple(lengths.shape)}.")
    if (lengths < 0).any() or ((lengths[:, :-1] == 0) & (lengths[:, 1:] > 0)).any():
        raise RnnhubError(f"{requirement}, and none negative.")
    if (lengths.sum(1) > x.shape[1]).any():
        raise RnnhubError(f"segment_lengths add up to {int(lengths.sum(1).max())} steps, but {x.shape[1]} are given.")
    return lengths.long()
