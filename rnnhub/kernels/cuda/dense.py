"""The output loss's dense functions on CUDA. Logits keep the autocast dtype, and one kernel computes the loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from rnnhub.kernels.cuda import device
from rnnhub.kernels.dense import accumulate_gradients
from rnnhub.kernels.transfer import materialize_tensor

__all__ = ["accumulate_gradients", "compute_cross_entropy", "multiply_matrices"]

MAX_BLOCK_SIZE = 4096


def multiply_matrices(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return left @ right if bias is None else torch.addmm(bias, left, right)


def compute_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    row_count, class_count = logits.shape
    losses = logits.new_empty(row_count, dtype=torch.float32)
    block_size = min(MAX_BLOCK_SIZE, triton.next_power_of_2(class_count))
    arguments = logits, materialize_tensor(targets), losses, float(smoothing), class_count, block_size
    device.launch_kernel(_run_cross_entropy, logits.device, (row_count,), *arguments, num_warps=8)
    return losses


@triton.jit
def _run_cross_entropy(
    logits: tensor, targets: tensor, losses: tensor, smoothing: tensor, class_count: tensor, BLOCK: constexpr
) -> None:
    """Process one row: an online log-sum-exp, then a second pass that overwrites the logits with the gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * class_count
    target = tl.load(targets + row)
    maximum = tl.full((), -3.4e38, tl.float32)
    total = tl.full((), 0.0, tl.float32)
    expected_logit = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, class_count, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < class_count, float("-inf")).to(tl.float32)
        previous, maximum = maximum, tl.maximum(maximum, tl.max(values, 0))
        total = total * tl.exp(previous - maximum) + tl.sum(tl.exp(values - maximum), 0)
        weights = _get_target_distribution(columns, target, smoothing, class_count)
        expected_logit += tl.where(weights > 0, values, 0.0) * weights
    loss = tl.log(total) + (maximum - tl.sum(expected_logit, 0))
    tl.store(losses + row, tl.where(target < 0, 0.0, tl.where(target < class_count, loss, float("nan"))))
    for start in range(0, class_count, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < class_count, 0.0).to(tl.float32)
        gradient = tl.exp(values - maximum) / total - _get_target_distribution(columns, target, smoothing, class_count)
        tl.store(logits + columns, tl.where(target < 0, 0.0, gradient), columns < class_count)


@triton.jit
def _get_target_distribution(columns: tensor, target: tensor, smoothing: tensor, class_count: tensor) -> tensor:
    """Return the label-smoothed probability of each of `columns`; zero past the last class."""
    uniform = tl.where(columns < class_count, smoothing / class_count, 0.0)
    return tl.where(columns == target, 1.0 - smoothing, 0.0) + uniform
