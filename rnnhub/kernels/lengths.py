"""Validation of sequence lengths, and the masks and indices derived from them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rnnhub.kernels.transfer import is_capturing_graph, to_device, to_tensor
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.torch_internals import is_torch_compiling

Lengths = Tensor | np.ndarray | Sequence[int] | None


def resolve_lengths(padded: Tensor, lengths: Lengths) -> Tensor:
    """Return `check_lengths` of `lengths` for `padded` (batch, time, ...).

    A CUDA graph or a trace is replayed with other lengths, so during capture they are clamped instead of validated.
    """
    batch, time = padded.shape[:2]
    if is_torch_compiling():
        if lengths is None:
            return torch.full((batch,), time, device="cpu")
        from rnnhub.kernels import ops

        return ops.validate_lengths(to_tensor(lengths), batch, time)
    if torch.jit.is_tracing() or is_capturing_graph(padded.device):
        if lengths is None:
            return torch.full((batch,), time, device=padded.device)
        if isinstance(lengths, Tensor) and lengths.device == padded.device and lengths.shape == (batch,):
            return lengths.long().clamp(0, time)
    return check_lengths(lengths, batch, time)


def check_lengths(lengths: Lengths, batch: int, time: int) -> Tensor:
    """Validate `lengths` and return an int64 CPU copy, which stays valid until backward. None means `time` for all."""
    if lengths is None:
        return torch.from_numpy(np.full(batch, time, np.int64))
    python_lengths = (
        [_to_python(length) for length in lengths] if isinstance(lengths, list | tuple) else _to_python(lengths)
    )
    try:
        values = np.array(python_lengths)
    except ValueError:  # a ragged nested list
        values = np.array(python_lengths, dtype=object)
    if values.shape != (batch,) or (batch and values.dtype.kind not in "iu"):
        raise RnnhubError(
            f"lengths must be {batch} integers, one for each sequence; got {values.dtype} of shape {values.shape}."
        )
    if batch and not 0 <= min(numbers := values.tolist()) <= max(numbers) <= time:
        raise RnnhubError(
            f"lengths must lie between 0 and the {time} steps given; got {values.min()} to {values.max()}."
        )
    return torch.from_numpy(values.astype(np.int64, copy=False))


def _to_python(value: object) -> object:
    """Convert a tensor to Python numbers, since NumPy cannot read one on another device."""
    return value.tolist() if isinstance(value, Tensor) else value


def make_token_mask(lengths: Tensor, padded: Tensor) -> Tensor:
    """Return a (batch, time) mask that is false at the padding of `padded` (batch, time, ...)."""
    return torch.arange(padded.shape[1], device=padded.device) < to_device(lengths, padded.device)[:, None]


def make_token_index(lengths: Tensor, padded: Tensor) -> Tensor | slice:
    """Return an index into `padded.flatten(0, 1)` that skips padding, without synchronizing with a GPU."""
    valid_mask = (torch.arange(padded.shape[1]) < lengths.cpu()[:, None]).flatten()
    return slice(None) if valid_mask.all() else to_device(valid_mask.nonzero()[:, 0], padded.device)
