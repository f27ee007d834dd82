"""Attention over an encoder's states: additive (Bahdanau et al. 2015), and dot and general (Luong et al. 2015)."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rnnhub.nn.decode_step import trace_as_primitive
from rnnhub.nn.linear import Linear

AttentionType = Literal["additive", "dot", "general"]
MAX_ADDITIVE_ELEMENTS = 2**22  # of the (queries, keys, size) sums in memory at once: 16 MB in float32


class AttentionMemory(NamedTuple):
    """A source's keys, values and mask, computed once for all queries."""

    keys: Tensor  # (batch, heads, source, size / heads)
    values: Tensor  # as `keys`
    mask: Tensor  # (batch, 1, 1, source), added to the scores

    def select(self, rows: Tensor) -> "AttentionMemory":
        return AttentionMemory._make(tensor.index_select(0, rows) for tensor in self)


class Attention(nn.Module):
    """Multi-head attention. A head scores key k for query q by `v . tanh(Wq q + Wk k)`, `q . k` or `Wq q . Wk k`.

    Both dot products are divided by the square root of the head size.
    """

    def __init__(self, attention_type: AttentionType, size: int, heads: int = 1) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Identity() if attention_type == "dot" else Linear(size, size)
        self.key = nn.Identity() if attention_type == "dot" else Linear(size, size, bias=False)
        self.value, self.output = Linear(size, size, bias=False), Linear(size, size)
        self.vector = nn.Parameter(torch.empty(size)) if attention_type == "additive" else None
        if self.vector is not None and not self.vector.is_meta:
            nn.init.normal_(self.vector, std=(size // heads) ** -0.5)

    def build_memory(self, states: Tensor, valid_mask: Tensor) -> AttentionMemory:
        """Project `states` (batch, source, size). Each row of `valid_mask` (batch, source) needs a true entry."""
        keys, values = (self._split_heads(layer(states)).contiguous() for layer in (self.key, self.value))
        return AttentionMemory(keys, values, valid_mask[:, None, None].to(keys.dtype).log())

    def forward(self, queries: Tensor, memory: AttentionMemory) -> Tensor:
        """Map `queries` (batch, time, size) to contexts of the same shape."""
        contexts = compute_context(self._split_heads(self.query(queries)), memory, self.vector)
        return self.output(contexts.transpose(1, 2).flatten(2))

    def compute_weights(self, queries: Tensor, memory: AttentionMemory) -> Tensor:
        """Compute the attention weights (batch, heads, time, source)."""
        return _compute_weights(self._split_heads(self.query(queries)), memory, self.vector)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)


@trace_as_primitive
def compute_context(queries: Tensor, memory: AttentionMemory, vector: Tensor | None) -> Tensor:
    """Map `queries` (batch, heads, time, size / heads) to contexts. `vector` selects additive attention."""
    if vector is None:
        return F.scaled_dot_product_attention(queries, *memory)
    return _compute_weights(queries, memory, vector) @ memory.values


def _compute_weights(queries: Tensor, memory: AttentionMemory, vector: Tensor | None) -> Tensor:
    if vector is None:
        scores = (queries * queries.shape[3] ** -0.5) @ memory.keys.mT
    else:
        scores = _compute_additive_scores(queries, memory.keys, vector.view(queries.shape[1], 1, -1, 1))
    return (scores + memory.mask).softmax(3)


def _compute_additive_scores(queries: Tensor, keys: Tensor, vector: Tensor) -> Tensor:
    """Score the queries in chunks, with gradient checkpointing, to bound the memory of the sums."""

    def score_chunk(chunk: Tensor) -> Tensor:
        return ((chunk[:, :, :, None] + keys[:, :, None]).tanh() @ vector)[..., 0]

    chunks = queries.split(max(1, MAX_ADDITIVE_ELEMENTS // max(1, keys.numel())), 2)
    if len(chunks) == 1:
        return score_chunk(queries)
    return torch.cat([checkpoint(score_chunk, chunk, use_reentrant=False) for chunk in chunks], 2)
