"""An output layer fused with its cross-entropy loss, so that the logits of a whole batch are never materialized.

Logits are computed one chunk of tokens at a time. The gradients of a summed loss are known up to a scale factor as soon
as its logits are, so they are computed from the same chunk, and nothing is recomputed.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rnnhub.kernels.dispatch import select_loss_implementation
from rnnhub.kernels.lengths import make_token_index, make_token_mask
from rnnhub.kernels.transfer import is_capturing_graph
from rnnhub.nn.regularizers import check_rate
from rnnhub.utils.torch_internals import is_torch_compiling

CHUNK_LOGITS = 5_000_000  # 20 MB in float32
CUDA_CHUNK_LOGITS = 2**26  # each chunk costs a dozen launches


def select_targets(targets: Tensor, lengths: Tensor) -> tuple[Tensor | slice, Tensor]:
    """Return an index that skips the padding in the flattened `targets` (batch, time), and the selected targets.

    Shapes in a CUDA graph cannot depend on `lengths`, so during capture padding is kept, with a target of -1.
    """
    if is_capturing_graph(targets.device):
        return slice(None), targets.where(make_token_mask(lengths, targets), -1).flatten()
    index = make_token_index(lengths, targets)
    return index, targets.flatten()[index]


def compute_output_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """Compute the summed cross-entropy of `F.linear(hidden, weight, bias)`, in at least float32.

    Args:
        hidden: (..., size).
        weight: (vocabulary, size).
        bias: (vocabulary,).
        targets: (...), token ids as returned by `select_targets`.
        smoothing: label smoothing: the fraction of each target's probability that is spread over the vocabulary.

    Returns:
        The scalar loss.
    """
    check_rate("smoothing", smoothing)
    if not torch.is_grad_enabled():
        return compute_token_losses(hidden, weight, bias, targets, smoothing).sum()
    if is_torch_compiling():
        from rnnhub.nn import ops

        return ops.output_loss(hidden, weight, bias, targets, smoothing, ops.get_autocast_dtype(hidden))[0]
    return _OutputLossFunction.apply(hidden.flatten(0, -2), weight, bias, targets.flatten(), smoothing)


@torch.no_grad()
def compute_token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """Return the terms of `compute_output_loss` in the shape of `targets`, without gradients."""
    implementation = select_loss_implementation(hidden, weight, bias)
    multiply_matrices, compute_cross_entropy = implementation.multiply_matrices, implementation.compute_cross_entropy
    chunks = _split_chunks(hidden.flatten(0, -2), weight, targets.flatten())
    losses = [compute_cross_entropy(multiply_matrices(x, weight.T, bias), ids, smoothing) for x, ids in chunks]
    return torch.cat(losses).view(targets.shape)


def _split_chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Split the tokens into equal chunks, since each chunk costs a pass over the weights."""
    max_logits = CUDA_CHUNK_LOGITS if hidden.is_cuda else CHUNK_LOGITS
    count = max(1, min(len(hidden), -(-len(hidden) * len(weight) // max_logits)))
    return zip(hidden.tensor_split(count), targets.contiguous().tensor_split(count), strict=True)


class _OutputLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        implementation = select_loss_implementation(hidden, weight, bias)
        gradient_dtype = torch.promote_types(weight.dtype, torch.float32)
        d_weight, d_bias = (tensor.new_zeros(tensor.shape, dtype=gradient_dtype) for tensor in (weight, bias))
        d_hidden, losses = [], []
        for inputs, chunk_targets in _split_chunks(hidden, weight, targets):
            logits = implementation.multiply_matrices(inputs, weight.T, bias)
            losses.append(implementation.compute_cross_entropy(logits, chunk_targets, smoothing))
            d_hidden.append(implementation.multiply_matrices(logits, weight))
            if ctx.needs_input_grad[1]:
                implementation.accumulate_gradients(d_weight, d_bias, logits, inputs)
            else:
                d_bias += logits.sum(0, dtype=gradient_dtype)
        ctx.save_for_backward(torch.cat(d_hidden), d_weight, d_bias)
        return torch.cat(losses).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * d_loss for gradient in ctx.saved_tensors), None, None
