"""Tensor materialization and host-to-device copies that do not synchronize with the GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.torch_internals import is_functorch_active, is_lazy

_device_copies = WeakTensorKeyDictionary()


def materialize_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` as contiguous memory, materializing autograd's lazy zero tensors and negative views."""
    return (tensor.clone() if is_lazy(tensor) else tensor).contiguous()


def is_capturing_graph(device: torch.device) -> bool:
    """Return whether a CUDA graph is being captured on `device`, during which its tensors cannot be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def to_tensor(values: Any) -> Tensor:
    """Return a tensor unchanged, and a list or an array as a CPU tensor."""
    return values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")


def to_device(values: Any, device: torch.device) -> Tensor:
    """Move `values`, a tensor or a list, to `device`. Unlike `Tensor.to`, this does not wait for queued GPU work."""
    tensor = to_tensor(values)
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    if is_capturing_graph(device):
        raise RnnhubError("A CUDA graph cannot hold CPU values: warm up first, and give lengths and tags on the GPU.")
    if type(tensor) is not Tensor or is_functorch_active():  # it may have no memory to pin
        return tensor.to(device)
    # Pinning keeps the strides, and cannot write to those of an expanded tensor.
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def get_device_constant(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a cached copy of the constant `tensor` on `device`. It lives as long as `tensor`, for CUDA graphs."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    copies = _device_copies.setdefault(tensor, {})
    if device not in copies:
        with torch.inference_mode(False):  # training may use it later
            copies[device] = to_device(tensor.clone(), device)
    return copies[device]
