"""The embedding table, with embedding dropout and an optional pretrained basis."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnhub.nn.regularizers import check_rate


class Embedding(nn.Embedding):
    """An embedding table with embedding dropout: a dropped token is zero at all its positions in one batch.

    During training the table may be `weight + basis @ projection`, where `basis` is a wide, frozen, pretrained table.
    The projection learns the directions that the task needs, so it also updates tokens absent from the training data.

    Args:
        tokens: the vocabulary size.
        size: the size of each vector.
        dropout: the probability of zeroing a token's vector for one batch.
    """

    basis: nn.Parameter | None
    projection: nn.Parameter | None

    def __init__(self, tokens: int, size: int, dropout: float = 0.0) -> None:
        super().__init__(tokens, size, _weight=torch.empty(tokens, size))
        self.dropout = check_rate("dropout", dropout)
        self.register_parameter("basis", None)
        self.register_parameter("projection", None)
        self.register_load_state_dict_pre_hook(Embedding._allocate_basis)
        if not self.weight.is_meta:  # sampling on the meta device would import torch's compiler
            self.reset_parameters()

    def forward(self, ids: Tensor) -> Tensor:
        vectors = super().forward(ids)
        if self.basis is not None and self.projection is not None:
            vectors = vectors + F.embedding(ids, self.basis).to(vectors.dtype) @ self.projection
        if not self.training or not self.dropout:
            return vectors
        return vectors * F.dropout(vectors.new_ones(self.num_embeddings, 1), self.dropout)[ids]

    def attach_basis(self, basis: Tensor) -> None:
        """Add `basis` (tokens, any width). The projection starts at zero, so the table does not change."""
        self.basis = nn.Parameter(basis.to(self.weight.device, torch.float16), requires_grad=False)
        self.projection = nn.Parameter(self.weight.new_zeros(basis.shape[1], self.embedding_dim))

    def compute_table(self) -> Tensor:
        """Compute the effective table (tokens, size)."""
        if self.basis is None or self.projection is None:
            return self.weight
        return self.weight + self.basis.to(self.weight.dtype) @ self.projection

    def merge_basis(self) -> None:
        """Merge the basis into `weight`, and remove it. The effective table does not change."""
        if self.basis is not None:
            self.weight.data, self.basis, self.projection = self.compute_table().detach(), None, None

    def _allocate_basis(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Allocate the basis before loading a `state_dict` that has one."""
        if self.basis is None and f"{prefix}basis" in state_dict:
            self.attach_basis(state_dict[f"{prefix}basis"].clone())


def get_merged_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's state dict with each embedding's basis merged into its weight."""
    merged = dict(model.state_dict())
    for name, module in model.named_modules():
        if isinstance(module, Embedding) and module.basis is not None:
            merged[f"{name}.weight"] = module.compute_table().detach()
            del merged[f"{name}.basis"], merged[f"{name}.projection"]
    return merged
