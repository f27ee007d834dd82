"""The base class of models that generate text."""

from typing import Any

import torch
from torch import Tensor, nn

from rnnhub.models.backbone import ResizableAxes
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.linear import Linear


class LMHeadModel(PreTrainedModel):
    """A model with an output layer over the vocabulary, optionally tied to the embeddings (Press and Wolf 2017)."""

    def _add_output_layer(self, size: int) -> None:
        """Add `head` and `bias`, and the `projection` that maps vectors of `size` features to their input."""
        tied = self.encoder.embedding if self.config.tie_weights else None
        self.projection = Linear(size, tied.embedding_dim) if tied and tied.embedding_dim != size else nn.Identity()
        self.head = None if tied else Linear(size, self.tokenizer.size, bias=False)
        self.bias = nn.Parameter(torch.zeros(self.tokenizer.size))

    def _get_output_weights(self, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the output layer's weight and bias for `token_ids`, or for the whole vocabulary if it is None."""
        layer: Any = self.head or self.encoder.embedding
        if token_ids is None:
            return layer.weight, self.bias
        return layer.weight.index_select(0, token_ids), self.bias.index_select(0, token_ids)

    def get_resizable_axes(self) -> ResizableAxes:
        return super().get_resizable_axes() | {name: {0: self.tokenizer.tokens} for name in ("head.weight", "bias")}
