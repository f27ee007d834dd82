"""Device properties and kernel launches: the CUDA backend's only direct uses of the GPU."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from rnnhub.kernels.transfer import materialize_tensor
from rnnhub.utils.errors import RnnhubError

PIPELINE_STAGES = 1  # with more, Triton may issue a loop's loads early, ahead of the barrier that makes them valid


class DeviceProperties(NamedTuple):
    multiprocessor_count: int  # this many programs are guaranteed to be resident at once
    shared_memory: int  # bytes per program


@functools.cache
def get_properties(device: torch.device) -> DeviceProperties:
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return DeviceProperties(properties["multiprocessor_count"], properties["max_shared_mem"])


def prepare_operand(tensor: Tensor, *shape: int) -> Tensor:
    """Return `tensor` as contiguous memory, after checking its shape: a parameter may have been replaced."""
    if tensor.shape != shape:
        raise RnnhubError(f"Expected a tensor of shape {shape}; got {tuple(tensor.shape)}.")
    return materialize_tensor(tensor)


def launch_kernel(
    kernel: triton.JITFunction, device: torch.device, grid: tuple[int, ...], *arguments: Any, **options: Any
) -> None:
    with torch.cuda.device(device):  # Triton launches on the current device, wherever the tensors are
        kernel[grid](*arguments, num_stages=PIPELINE_STAGES, **options)
