"""The CTC loss (Graves et al. 2006), in at least float32."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.kernels.cpu.ctc.loss import run_forward_backward
from rnnhub.kernels.cpu.ctc.search import compile_kernel
from rnnhub.utils.torch_internals import is_torch_compiling


def compute_ctc_loss(log_probs: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
    """Compute the CTC loss, summed over a batch in which every row has enough frames for its target.

    Args:
        log_probs: (batch, time, symbols) from `log_softmax`, with the blank at index 0.
        lengths: (batch,), the frame counts.
        targets: (batch, max target length).
        target_lengths: (batch,).

    Returns:
        The scalar loss.
    """
    if not len(log_probs):
        return log_probs.sum()
    if is_torch_compiling():
        from rnnhub.nn import ops

        return ops.ctc_loss(log_probs, lengths, targets, target_lengths)[0]
    if log_probs.is_cpu:
        probabilities = log_probs.detach().double().exp().contiguous().numpy()
        posteriors, loss = np.zeros(probabilities.shape, np.float32), 0.0
        for row, (frame_count, length) in enumerate(zip(lengths.tolist(), target_lengths.tolist(), strict=True)):
            loss += compile_kernel(run_forward_backward)(
                probabilities[row, :frame_count], targets[row, :length].numpy(), posteriors[row]
            )
        if not np.isnan(loss):
            return _PrecomputedLoss.apply(log_probs, loss, torch.from_numpy(-posteriors))
    return F.ctc_loss(log_probs.transpose(0, 1), targets, lengths, target_lengths, reduction="sum")


class _PrecomputedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, loss: float, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return log_probs.new_tensor(loss)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * d_loss, None, None
