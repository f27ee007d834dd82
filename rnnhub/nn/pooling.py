"""Pooling over time."""

from typing import Literal

import torch
from torch import Tensor, nn

from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.transfer import to_device

PoolingType = Literal["last", "max", "mean", "attention"]


class Pooling(nn.Module):
    """Pooling that ignores padding. An empty sequence gives zeros.

    Args:
        kind: "last", "max", "mean" or "attention".
        size: the number of input features.
        bidirectional: for "last", take the second half of the features from the first step.
    """

    def __init__(self, kind: PoolingType, size: int, bidirectional: bool) -> None:
        super().__init__()
        self.kind, self.bidirectional = kind, bidirectional
        if kind == "attention":
            self.scorer = nn.Sequential(nn.Linear(size, size), nn.Tanh(), nn.Linear(size, 1, bias=False))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Pool a padded batch.

        Args:
            x: (batch, time >= 1, size), with zeros at padding.
            lengths: (batch,)

        Returns:
            (batch, size)
        """
        lengths = to_device(lengths, x.device)
        if self.kind == "attention":
            return (self.compute_attention_weights(x, lengths)[..., None] * x).sum(1)
        if self.kind == "mean":
            return x.sum(1) / lengths.clamp(min=1)[:, None]
        if self.kind == "max":  # an empty sequence keeps its first padding step, which is zeros
            x = x + torch.where(make_token_mask(lengths.clamp(min=1), x), 0, -torch.inf).to(x.dtype)[..., None]
            return x.max(1).values if x.requires_grad else x.amax(1)  # amax is faster, except in the backward pass
        last = x[torch.arange(x.shape[0], device=x.device), (lengths - 1).clamp(min=0)]
        half = x.shape[2] // 2  # the backward direction ends at the first step
        return torch.cat([last[:, :half], x[:, 0, half:]], dim=1) if self.bidirectional else last

    def compute_attention_weights(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Compute each step's attention weight: (batch, time)."""
        return self.scorer(x)[..., 0].where(make_token_mask(lengths.clamp(min=1), x), -torch.inf).softmax(1)

    def compute_log_weight(self, window: Tensor) -> Tensor:
        """Compute the log weight (1,) of an unpadded `window` (1, time, size) for `merge_windows`."""
        scores = self.scorer(window)[..., 0] if self.kind == "attention" else window.new_zeros(window.shape[:2])
        return scores.float().logsumexp(1)

    def merge_windows(self, vectors: Tensor, log_weights: Tensor) -> Tensor:
        """Merge one sequence's pooled `vectors` (windows, size) with `log_weights` (windows,) into (size,)."""
        if self.kind in ("mean", "attention"):
            return (log_weights.softmax(0)[:, None] * vectors).sum(0).to(vectors.dtype)
        return self(vectors[None], torch.tensor([len(vectors)]))[0]
