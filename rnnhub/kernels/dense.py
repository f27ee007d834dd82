"""Reference dense operations in plain PyTorch. `dispatch.select_dense_implementation` may select kernels instead."""

import numpy as np
import torch
from torch import Tensor


def multiply_matrices(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left` (rows, depth) @ `right` (depth, columns) + `bias`, in at least float32."""
    result = left @ right if bias is None else torch.addmm(bias, left, right)
    return result.to(torch.promote_types(result.dtype, torch.float32))


def accumulate_gradients(d_weight: Tensor, d_bias: Tensor, d_output: Tensor, inputs: Tensor) -> None:
    """Add a linear layer's gradients to `d_weight` and `d_bias`, given `d_output` and `inputs`, both (rows, size)."""
    d_weight += d_output.T @ inputs
    d_bias += d_output.sum(0, dtype=d_bias.dtype)


def compute_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Return the losses (rows,), and overwrite `logits` (rows, classes) with their gradient.

    A negative target, which only the GPU implementations accept, has zero loss and zero gradient.
    """
    classes, ignored, log_p = targets[:, None].clamp(min=0), targets[:, None] < 0, logits.log_softmax(1)
    losses = -log_p.gather(1, classes)
    torch.exp(log_p, out=logits)
    if smoothing:
        losses = losses.lerp(-log_p.mean(1, keepdim=True), smoothing)
        logits -= smoothing / logits.shape[1]
    logits.scatter_add_(1, classes, logits.new_full(classes.shape, smoothing - 1)).masked_fill_(ignored, 0)
    return losses.masked_fill(ignored, 0)[:, 0]


def find_top_k(logits: Tensor, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's `count` largest logits in descending order, their indices, and the row's log-sum-exp."""
    values, classes = logits.float().topk(count)
    return values.cpu().numpy(), classes.cpu().numpy(), logits.float().logsumexp(1).cpu().numpy()
