"""A depthwise convolution over time that carries its context as state."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.transfer import to_device
from rnnhub.nn.decode_step import trace_as_primitive


class DepthwiseConvolution(nn.Module):
    """One filter per feature, as in Griffin (De et al. 2024). It is causal, or centered if `bidirectional`.

    The state has a row per direction, like a recurrent layer's: the inputs just before the sequence and, if
    `bidirectional`, those just after it. A sequence can therefore be processed in chunks.
    """

    def __init__(self, size: int, kernel_size: int, bidirectional: bool) -> None:
        super().__init__()
        self.state_size = size * (kernel_size // 2 if bidirectional else kernel_size - 1)
        self.weight, self.bias = nn.Parameter(torch.empty(kernel_size, size)), nn.Parameter(torch.zeros(size))
        if not self.weight.is_meta:
            nn.init.uniform_(self.weight, -(kernel_size**-0.5), kernel_size**-0.5)

    def forward(self, x: Tensor, lengths: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Convolve each sequence and its context.

        Args:
            x: (batch, time, size). Padding is ignored.
            lengths: (batch,)
            state: (directions, batch, state_size)

        Returns:
            The output (batch, time, size), unspecified at padding, and the state for the adjacent chunks.
        """
        return convolve_depthwise(x, lengths, state, self.weight, self.bias)


@trace_as_primitive
def convolve_depthwise(
    x: Tensor, lengths: Tensor, state: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `DepthwiseConvolution.forward` for `weight` (kernel_size, size) and `bias` (size,)."""
    contexts = state.to(x.dtype).unflatten(2, (-1, x.shape[2]))
    context_steps, lengths = contexts.shape[2], to_device(lengths, x.device)
    last_steps = (lengths[:, None] + torch.arange(context_steps, device=x.device))[..., None].expand_as(contexts[0])
    padded = torch.cat([contexts[0], x.where(make_token_mask(lengths, x)[..., None], 0)], 1)
    new_contexts = [padded.gather(1, last_steps)]
    if len(contexts) == 2:
        padded = F.pad(padded, (0, 0, 0, context_steps)).scatter(1, last_steps + context_steps, contexts[1])
        new_contexts.append(padded[:, context_steps : 2 * context_steps])
    output = bias
    for tap in range(len(weight)):  # unlike F.conv1d, this rounds the same way for every batch shape
        output = output + padded[:, tap : tap + x.shape[1]] * weight[tap]
    return output, torch.stack(new_contexts).flatten(2)
