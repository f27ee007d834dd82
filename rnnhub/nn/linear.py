"""A linear layer whose large matrix products run on the CPU kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnhub.kernels import dense
from rnnhub.kernels.dispatch import select_dense_implementation
from rnnhub.kernels.precision import INT8_ENABLED
from rnnhub.nn.decode_step import trace_as_primitive
from rnnhub.utils.torch_internals import has_storage, is_torch_compiling

MIN_ROWS, MIN_WORK = 16, 2**23  # below these, packing the weights or calling the kernel costs more than it saves


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@trace_as_primitive
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`. Under autocast, the result may stay in float32."""
    is_small = (rows := x.shape[:-1].numel()) < MIN_ROWS or rows * weight.numel() < MIN_WORK
    if is_torch_compiling() and not is_small and x.is_cpu and x.dtype == weight.dtype == torch.float32:
        from rnnhub.kernels import ops

        y = ops.gemm(x.reshape(rows, x.shape[-1]), weight.T, bias, ops.get_autocast_dtype(x))
        return y.view(*x.shape[:-1], y.shape[1])
    # The last bits of torch's products depend on the batch, and a later rounding to int8 would magnify that.
    if torch.compiler.is_compiling() or (is_small and not INT8_ENABLED.get()):
        return F.linear(x, weight, bias)
    if (implementation := select_dense_implementation(x, weight, bias)) is dense or weight.dtype != torch.float32:
        return F.linear(x, weight, bias)
    flat = x.reshape(rows, x.shape[-1])
    if torch.is_grad_enabled():
        y = _LinearFunction.apply(flat, weight, bias)
    else:
        y = implementation.multiply_matrices(flat, weight.T, bias)
    return y.view(*x.shape[:-1], y.shape[1])


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return select_dense_implementation(x).multiply_matrices(x, weight.T, bias)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_input_grad, needs_weight_grad, needs_bias_grad) = ctx.saved_tensors, ctx.needs_input_grad
        # create_graph=True needs differentiable gradients, and batched gradients have no storage.
        implementation = dense if torch.is_grad_enabled() or not has_storage(dy) else select_dense_implementation(dy)
        return (
            implementation.multiply_matrices(dy, weight) if needs_input_grad else None,
            implementation.multiply_matrices(dy.T, x) if needs_weight_grad else None,
            dy.sum(0) if needs_bias_grad else None,
        )
