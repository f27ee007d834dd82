"""Dropout and normalization for (batch, time, features) tensors."""

from numbers import Real
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.transfer import to_device
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.torch_internals import is_functorch_active

NormType = Literal["batch", "layer"]


def check_rate(name: str, rate: float) -> float:
    if not isinstance(rate, Real) or not 0 <= rate <= 1:
        raise RnnhubError(f"{name} must lie between 0 and 1; got {rate!r}.")
    return rate


def apply_dropout(x: Tensor, rate: float, training: bool, locked: bool = False) -> Tensor:
    """Apply dropout. If `locked`, each sequence uses one mask for all steps (Gal and Ghahramani 2016)."""
    if not training or not rate:
        return x
    return x * F.dropout(x.new_ones(len(x), 1, x.shape[2]), rate) if locked else sample_dropout(x, rate)


def sample_dropout(x: Tensor, rate: float) -> Tensor:
    """Compute `F.dropout`. The CPU generator is slow, so there each 64-bit sample masks four values."""
    if not x.is_cpu or rate == 1 or torch.compiler.is_compiling() or is_functorch_active():
        return F.dropout(x, rate)
    samples = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device="cpu").random_(-(2**63), None)
    keep_mask = samples.view(torch.int16)[: x.numel()].view(x.shape) >= int(rate * 2**16) - 2**15
    return x * keep_mask.view(torch.uint8).to(x.dtype).mul_(1 / (1 - rate))


class SequenceNorm(nn.Module):
    """Batch or layer normalization of the valid steps. The output has zeros at padding."""

    def __init__(self, norm_type: NormType, size: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(size) if norm_type == "batch" else nn.LayerNorm(size)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        norm = self.norm
        if isinstance(norm, nn.LayerNorm) and (x.is_cuda or torch.compiler.is_compiling()):  # static shapes
            valid_mask = make_token_mask(lengths, x)[..., None]
            return norm(x.where(valid_mask, 0)).where(valid_mask, 0)
        if isinstance(norm, nn.LayerNorm) and (lengths == x.shape[1]).all():
            return norm(x)
        # The indices are computed on the device of `lengths`, because counting tokens would synchronize a GPU.
        steps = torch.arange(x.shape[1], device=lengths.device)
        rows, steps = to_device((steps < lengths[:, None]).nonzero(), x.device).unbind(1)
        tokens = x[rows, steps]
        if isinstance(norm, nn.BatchNorm1d) and len(tokens) < 2:  # too few for batch statistics
            tokens = F.batch_norm(tokens, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
        else:
            tokens = norm(tokens)
        return tokens.new_zeros(x.shape).index_put((rows, steps), tokens)
