"""Token corruption for a denoising autoencoder (Hill et al. 2016)."""

import torch
from pydantic import Field
from torch import Tensor

from rnnhub.kernels.transfer import to_device
from rnnhub.models.backbone import Rate
from rnnhub.utils.settings import Settings


class NoiseConfig(Settings):
    """The per-token probability of each corruption."""

    drop_tokens: Rate = Field(0.0, description="The probability of deleting an input token in training.")
    swap_tokens: Rate = Field(0.0, description="The probability of swapping an input token with a neighbor.")
    mask_tokens: Rate = Field(0.0, description="The probability of replacing an input token with the unknown token.")


def corrupt_tokens(ids: Tensor, lengths: Tensor, noise: NoiseConfig, mask_id: int) -> tuple[Tensor, Tensor]:
    """Return the corrupted ids (batch, time) and lengths (batch,). Each row's end token is preserved.

    It samples on the device of `lengths`, because counting the dropped tokens would synchronize a GPU.
    """
    if not (noise.drop_tokens or noise.swap_tokens or noise.mask_tokens):
        return ids, lengths
    positions = torch.arange(ids.shape[1], device=lengths.device)
    is_corruptible = positions < lengths[:, None] - 1
    mask_samples, swap_samples, drop_samples = torch.rand(3, *ids.shape, device=lengths.device)
    ids = ids.masked_fill(to_device(is_corruptible & (mask_samples < noise.mask_tokens), ids.device), mask_id)

    # Neighbors are paired from a row's first or second token, so that no token is in two swaps.
    starts_pair = (positions + torch.randint(2, (len(ids), 1), device=lengths.device)) % 2 == 0
    is_swapped = starts_pair & (positions < lengths[:, None] - 2) & (swap_samples < noise.swap_tokens)
    is_dropped = is_corruptible & (drop_samples < noise.drop_tokens)
    order = (positions + 1.5 * is_swapped + len(positions) * is_dropped).argsort(1)
    return ids.gather(1, to_device(order, ids.device)), lengths - is_dropped.sum(1)
