"""A top-down span parser: it recursively splits each span at its highest-scoring gap."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnhub.data.formats.bracketed_trees import Node
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.nn.linear import Linear

TIE_TOLERANCE = 1e-3  # of gaps with scores this close the first wins, so that rounding in a batch does not decide


class SpanParser(nn.Module):
    """A scorer of gaps: the dot product of a key from the adjacent words and a query from the span's end words."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.roles, self.scale = Linear(input_size, 4 * size), size**-0.5

    def forward(self, words: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each word's query terms as a span's first and last word, and the key of the preceding gap.

        words: (batch, words, input_size). Each result is (batch, words, size).
        """
        first, last, before, after = self.roles(words).float().chunk(4, dim=-1)
        return first, last, (before.roll(1, 1) + after).tanh() * self.scale

    def compute_loss(self, words: Tensor, splits: Tensor, counts: Tensor) -> Tensor:
        """Return the cross-entropy summed over `splits` (batch, splits, 3), of which each row has `counts`."""
        first, last, keys = self(words)
        start, gap, end = splits.split(1, dim=-1)
        queries = (first.take_along_dim(start, 1) + last.take_along_dim((end - 1).clamp(min=0), 1)).relu()
        gaps, valid_mask = torch.arange(words.shape[1], device=words.device), make_token_mask(counts, splits)
        outside_mask = ((gaps <= start) | (gaps >= end)) & valid_mask[..., None]
        scores = (queries @ keys.mT).float().masked_fill(outside_mask, -torch.inf)
        return F.cross_entropy(scores.flatten(0, 1), gap[..., 0].where(valid_mask, -100).flatten(), reduction="sum")

    def parse(self, words: Tensor, counts: list[int]) -> list[list[Node]]:
        """Return an unlabeled binary tree for each row, over its first `counts` words."""
        rows = zip(*(part.detach().cpu().numpy() for part in self(words)), counts, strict=True)
        return [_decode_tree(*row) for row in rows]


def _decode_tree(first: np.ndarray, last: np.ndarray, keys: np.ndarray, count: int) -> list[Node]:
    """Return the nodes in post-order, filled in from the root. A span of n words has 2n - 1 nodes."""
    nodes, stack = {}, [(2 * count - 2, 0, count)]
    while stack:
        index, start, end = stack.pop()
        if end - start == 1:
            nodes[index] = Node("", start, end, ())
            continue
        gap = start + 1
        if end - start > 2:
            scores = keys[gap:end] @ np.maximum(first[start] + last[end - 1], 0)
            gap += int((scores >= scores.max() - TIE_TOLERANCE).argmax())
        left, right = index - 2 * (end - gap), index - 1
        nodes[index] = Node("", start, end, (left, right))
        stack += [(left, start, gap), (right, gap, end)]
    return [nodes[index] for index in range(len(nodes))]
