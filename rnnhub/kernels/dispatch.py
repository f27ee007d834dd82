"""Selection of the implementation that runs a layer, a CRF or a dense operation."""

import functools
import importlib
import importlib.util
import itertools
import os
from types import ModuleType
from typing import Literal, cast, get_args

import torch
from torch import Tensor, nn

from rnnhub.kernels import crf, crf_scan, cudnn, dense, linear_scan, reference
from rnnhub.kernels.compiler.cell import Cell, Weights
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error
from rnnhub.utils.torch_internals import is_torch_compiling, is_transform_active

Backend = Literal["auto", "reference", "triton"]
_BACKENDS = get_args(Backend)

_CAN_COMPILE = os.environ.get("NUMBA_DISABLE_JIT", "0") in ("0", "")  # kernels cannot run as plain Python


def run_layer(
    backend: Backend,
    cell: Cell,
    x: Tensor,
    lengths: Tensor,
    states: list[Tensor],
    directions: list[Weights],
    weight_cache: dict | None,
) -> tuple[Tensor, list[Tensor]]:
    """Run one recurrent layer on the implementation that `backend` selects.

    Args:
        x: (batch, time, input_size).
        lengths: (batch,), as returned by `resolve_lengths`.
        states: one (directions, batch, size) tensor for each of the cell's states.
        directions: the weights of the forward direction and, if bidirectional, of the reverse direction.
        weight_cache: a dictionary in which the CPU kernels may keep packed weights between calls.

    Returns:
        The output (batch, time, directions * hidden_size), with zeros at padding, and the final states.
    """
    if backend != "reference" and is_torch_compiling():
        from rnnhub.kernels import ops

        return ops.run_layer(backend, cell, x, lengths, states, directions)
    backend, arguments = _resolve_backend(backend, x), (cell, x, lengths, states, directions)
    if backend != "reference" and _can_use_kernels(x, *states, *itertools.chain(*directions)):
        if backend == "triton" and x.numel():
            return _import_kernels("cuda.layer").run_layer(*arguments)
        if backend == "auto" and x.is_cuda and cudnn.is_supported(cell, x, lengths):
            return cudnn.run_layer(*arguments)
        if backend == "auto" and x.is_cpu and _CAN_COMPILE:
            return _import_kernels("cpu.rnn.layer").run_layer(*arguments, weight_cache)
        if not x.is_cpu and x.numel() and linear_scan.is_affine(cell):
            return linear_scan.run_layer(*arguments)
    return reference.run_layer(*arguments)


def select_crf_implementation(backend: Backend, parameters: crf.CRFParameters, emissions: Tensor) -> ModuleType:
    """Return the module that implements the functions of `rnnhub.kernels.crf` for these inputs."""
    backend = _resolve_backend(backend, emissions)
    if backend != "reference" and _can_use_kernels(emissions, *parameters[:3]):
        if backend == "triton" and emissions.numel() and emissions.shape[2] <= _import_kernels("cuda.crf").MAX_TAGS:
            return _import_kernels("cuda.crf")
        if backend == "auto" and emissions.is_cpu and _CAN_COMPILE:
            return _import_kernels("cpu.crf.functional")
        if not emissions.is_cpu:
            return crf_scan
    return crf


def select_dense_implementation(*tensors: Tensor | None) -> ModuleType:
    """Return the module that implements the functions of `rnnhub.kernels.dense` for these operands."""
    return _import_kernels("cpu.dense") if _can_use_cpu_kernels(*tensors) else dense


def select_loss_implementation(hidden: Tensor, *weights: Tensor) -> ModuleType:
    """Return the dense implementation for the output loss, which also has a Triton kernel."""
    has_kernel = hidden.is_cuda and hidden.numel() and not torch.compiler.is_compiling()
    if has_kernel and _can_use_kernels(hidden, *weights) and _resolve_backend("auto", hidden) == "triton":
        return _import_kernels("cuda.dense")
    return select_dense_implementation(hidden, *weights)


def select_decode_implementation(*weights: Tensor | None) -> ModuleType | None:
    """Return `rnnhub.kernels.cpu.decode.program` if it supports these weights, and otherwise None."""
    is_float32 = all(weight is None or weight.dtype == torch.float32 for weight in weights)
    return _import_kernels("cpu.decode.program") if is_float32 and _can_use_cpu_kernels(*weights) else None


def _can_use_cpu_kernels(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or not _CAN_COMPILE or os.environ.get("RNNHUB_BACKEND") == "reference":
        return False
    return all(tensor is None or tensor.is_cpu for tensor in tensors) and _can_use_kernels(*tensors)


def is_cpu_bfloat16_supported() -> bool:
    """Return whether the CPU kernels are faster under bfloat16 autocast."""
    return _CAN_COMPILE and _import_kernels("cpu.gemm.bfloat16").IS_SUPPORTED


def is_cpu_backend_enabled() -> bool:
    """Return whether the environment lets the backend "auto" select the CPU kernels."""
    return _CAN_COMPILE and os.environ.get("RNNHUB_BACKEND", "") in ("", "auto")


def _resolve_backend(backend: Backend, x: Tensor) -> Backend:
    """Return the backend for `x`. A `backend` other than "auto" overrides RNNHUB_BACKEND."""
    selected = (os.environ.get("RNNHUB_BACKEND") or "auto") if backend == "auto" else backend
    if selected not in _BACKENDS:
        raise make_unknown_name_error("RNNHUB_BACKEND" if backend == "auto" else "backend", selected, _BACKENDS)
    if selected == "triton":
        if backend == "auto" and not x.is_cuda and torch.cuda.is_available():
            return "auto"  # Lightning moves a model to the CPU after training, where it must still run
        require_triton(x.device)
    return cast("Backend", selected)


@functools.cache
def require_triton(device: torch.device) -> None:
    if device.type != "cuda":
        reason = f"the input is on {device}" if torch.cuda.is_available() else "PyTorch finds none"
        raise RnnhubError(f"The triton backend needs a CUDA GPU, but {reason}.")
    if importlib.util.find_spec("triton") is None:
        raise RnnhubError("The triton backend needs the triton package, which PyTorch's CUDA builds for Linux bring.")
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        raise RnnhubError("The triton backend needs an NVIDIA GPU of compute capability 8.0 or later.")
    if importlib.import_module("triton").knobs.runtime.interpret:
        raise RnnhubError("The triton backend's programs wait for each other, so it cannot run with TRITON_INTERPRET.")


def _can_use_kernels(*tensors: Tensor | None) -> bool:
    """Return whether `tensors` are plain tensors of at most 32 bits, and no tracer or transform is active."""
    is_plain = all(t is None or (type(t) in (Tensor, nn.Parameter) and t.element_size() <= 4) for t in tensors)
    return is_plain and not is_transform_active()


@functools.cache
def _import_kernels(module_name: str) -> ModuleType:
    """Import a kernel module on first use: Numba and Triton are slow to import, and Triton may be missing."""
    return importlib.import_module(f"rnnhub.kernels.{module_name}")
