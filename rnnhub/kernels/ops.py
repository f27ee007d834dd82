"""The recurrent layer, length validation and GEMM as `torch.library` operators, which `torch.compile` does not trace.

This module is imported only during compilation. Eager calls run the same kernels directly, since dispatching a custom
operator costs tens of microseconds. A compiled graph runs outside autocast, so operators take its dtype as an argument.
"""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from rnnhub.kernels import autograd, dispatch
from rnnhub.kernels.compiler.cell import CELLS_BY_KEY, Cell, Weights
from rnnhub.kernels.cpu.gemm.microkernel import get_requested_precision
from rnnhub.kernels.cpu.memory import allocate_pooled_tensor
from rnnhub.kernels.cpu.rnn.layer import make_kernel
from rnnhub.kernels.cpu.rnn.layout import get_layout
from rnnhub.kernels.lengths import check_lengths

# Packed weights, by the storage of `weight_ih`. A weak reference to the parameter would break `swap_tensors`.
_weight_caches: weakref.WeakKeyDictionary[torch.UntypedStorage, dict] = weakref.WeakKeyDictionary()


def get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the autocast dtype of the device of `tensor`, or None if autocast is disabled."""
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def restore_autocast(tensor: Tensor, dtype: torch.dtype | None) -> torch.autocast:
    """Return a context manager for the autocast state that `get_autocast_dtype` described."""
    return torch.autocast(tensor.device.type, dtype, enabled=dtype is not None)


def differentiate_function(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    needs_grad: Sequence[bool],
    d_outputs: Sequence[Tensor] | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `function(*inputs)` with autograd, from inside an operator.

    Args:
        needs_grad: for each input, whether to compute its gradient.
        d_outputs: the gradients of the outputs; None for one scalar output.

    Returns:
        The detached outputs, and a new contiguous gradient for each input that needs one.
    """
    # Operators run with the autograd dispatch keys excluded. Leaving inference mode includes them again.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_(flag) for tensor, flag in zip(inputs, needs_grad, strict=True)]
        outputs = function(*leaves)
        is_differentiable = [output.requires_grad for output in outputs]
        gradients = torch.autograd.grad(
            list(itertools.compress(outputs, is_differentiable)),
            list(itertools.compress(leaves, needs_grad)),
            d_outputs and list(itertools.compress(d_outputs, is_differentiable)),
            materialize_grads=True,
        )
    copies = [gradient.detach().clone(memory_format=torch.contiguous_format) for gradient in gradients]
    return [output.detach() for output in outputs], copies


def make_fake_gradients(inputs: Sequence[Tensor], needs_grad: Sequence[bool]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(inputs, needs_grad)]


def insert_none(values: Sequence[object], is_present: Sequence[bool]) -> list[Any]:
    """Invert `itertools.compress`: a differentiable list argument or result of an operator cannot hold None."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in is_present]


@custom_op("rnnhub::validate_lengths", mutates_args=())
def validate_lengths(lengths: Tensor, batch_size: int, max_length: int) -> Tensor:
    """Run `check_lengths` when the compiled graph runs."""
    return check_lengths(lengths, batch_size, max_length)


@validate_lengths.register_fake
def _make_fake_lengths(lengths: Tensor, batch_size: int, max_length: int) -> Tensor:
    return torch.empty(batch_size, dtype=torch.int64, device="cpu")


def run_layer(
    backend: str, cell: Cell, x: Tensor, lengths: Tensor, states: list[Tensor], directions: list[Weights]
) -> tuple[Tensor, list[Tensor]]:
    """Run `dispatch.run_layer` as the operator `recurrent_layer`."""
    weights = [tensor for direction in directions for tensor in direction]
    dtype = directions[0].weight_ih.dtype
    inputs = [tensor.to(dtype) for tensor in (x, *states)] + [tensor for tensor in weights if tensor is not None]
    is_present = [True] * (1 + len(states)) + [tensor is not None for tensor in weights]
    tape_stride = 0
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if needs_grad and backend == "auto" and x.is_cpu and dtype == torch.float32:
        sizes = x.shape[2], states[0].shape[2], directions[0].readout_size
        tape_stride = _get_tape_stride(cell.key, *[operator.index(size) for size in sizes])
    output, *final_states, _ = recurrent_layer(
        inputs, lengths, is_present, cell.key, backend, tape_stride, get_autocast_dtype(x)
    )
    return output, final_states


@torch.compiler.assume_constant_result
def _get_tape_stride(cell_key: int, input_size: int, hidden_size: int, readout_size: int) -> int:
    if not dispatch.is_cpu_backend_enabled():
        return 0
    return get_layout(CELLS_BY_KEY[cell_key], input_size, hidden_size, readout_size).tape_stride


@custom_op("rnnhub::recurrent_layer", mutates_args=())
def recurrent_layer(
    inputs: list[Tensor],
    lengths: Tensor,
    is_present: list[bool],
    cell_key: int,
    backend: str,
    tape_stride: int,
    autocast_dtype: torch.dtype | None,
) -> list[Tensor]:
    """Run one recurrent layer.

    Args:
        inputs: the input (batch, time, input_size), the initial states and each direction's `Weights`, in one dtype.
        lengths: (batch,).
        is_present: false at the position of each weight that is None, and so is left out of `inputs`.
        tape_stride: the floats per token that the CPU kernel saves for the backward pass. With 0, any backend may
            run, nothing is saved, and the backward pass recomputes the forward pass.

    Returns:
        The output (batch, time, directions * hidden_size), the final states, and the tape.
    """
    cell, (x, states, directions) = _unpack_inputs(inputs, is_present, cell_key)
    tape_size = _get_tape_size(x, len(directions), tape_stride)
    with restore_autocast(x, autocast_dtype):
        if not tape_stride:
            weight = directions[0].weight_ih
            caches = _weight_caches.setdefault(weight.untyped_storage(), {})
            # Layers may share `weight_ih`, and one thread must not repack the weights that another is reading.
            cache = caches.setdefault((weight.storage_offset(), threading.get_ident()), {})
            outputs = _run_backend(lengths, is_present, cell_key, backend, cache, *inputs)
            return [*outputs, x.new_empty(tape_size)]
        kernel = make_kernel(cell, x, check_lengths(lengths, *x.shape[:2]), states, directions)
        tape = allocate_pooled_tensor(tape_size).zero_()
        output, final_states, _ = kernel.forward(x, states, directions, True, tape[: kernel.tape_size])
    tape[-1] = kernel.thread_count  # it determines the order of the tokens, and may change before the backward pass
    return [output, *final_states, tape]


@recurrent_layer.register_fake
def _make_fake_layer_outputs(
    inputs: list[Tensor], lengths: Tensor, is_present: list[bool], cell_key: int, backend: str, tape_stride: int, _: Any
) -> list[Tensor]:
    _, (x, states, directions) = _unpack_inputs(inputs, is_present, cell_key)
    output_shape = (*x.shape[:2], len(directions) * states[0].shape[2])
    shapes = [output_shape, *(state.shape for state in states), (_get_tape_size(x, len(directions), tape_stride),)]
    return [x.new_empty(shape) for shape in shapes]


@custom_op("rnnhub::recurrent_layer_backward", mutates_args=())
def recurrent_layer_backward(
    inputs: list[Tensor],
    needs_grad: list[bool],
    d_outputs: list[Tensor],
    tape: Tensor,
    lengths: Tensor,
    is_present: list[bool],
    cell_key: int,
    backend: str,
    tape_stride: int,
    autocast_dtype: torch.dtype | None,
) -> list[Tensor]:
    """Return the gradients of those `inputs` of `recurrent_layer` that `needs_grad` selects."""
    cell, (x, states, directions) = _unpack_inputs(inputs, is_present, cell_key)
    with restore_autocast(x, autocast_dtype):
        if not tape_stride:
            function = functools.partial(_run_backend, lengths, is_present, cell_key, backend, None)
            return differentiate_function(function, inputs, needs_grad, d_outputs)[1]
        kernel = make_kernel(cell, x, check_lengths(lengths, *x.shape[:2]), states, directions, None, int(tape[-1]))
        kernel.precision = get_requested_precision(for_gradients=True)
    is_needed = insert_none(needs_grad, is_present)
    gradients = autograd.compute_gradients(kernel, tape[: kernel.tape_size], x, directions, is_needed, d_outputs)
    return [gradient for gradient in gradients if gradient is not None]


recurrent_layer_backward.register_fake(lambda inputs, needs_grad, *_: make_fake_gradients(inputs, needs_grad))


def _save_layer_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    tensors, lengths, *ctx.options = inputs
    ctx.needs_grad = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(output[-1])
    ctx.save_for_backward(output[-1], lengths, *tensors)


def _run_layer_backward(ctx: Any, d_outputs: list[Tensor]) -> tuple:
    tape, lengths, *inputs = ctx.saved_tensors
    gradients = recurrent_layer_backward(inputs, ctx.needs_grad, d_outputs[:-1], tape, lengths, *ctx.options)
    return insert_none(gradients, ctx.needs_grad), None, *[None] * len(ctx.options)


recurrent_layer.register_autograd(_run_layer_backward, setup_context=_save_layer_context)


def _unpack_inputs(
    inputs: Sequence[Tensor], is_present: list[bool], cell_key: int
) -> tuple[Cell, tuple[Tensor, list[Tensor], list[Weights]]]:
    cell = CELLS_BY_KEY[cell_key]
    return cell, autograd.unflatten_inputs(cell, insert_none(inputs, is_present))


def _get_tape_size(x: Tensor, direction_count: int, tape_stride: int) -> int:
    """Return an upper bound of `CPULayerKernel.tape_size` that is independent of the lengths, plus one."""
    return x.shape[0] * (direction_count * x.shape[1] * tape_stride + 1) + 1 if tape_stride else 0


def _run_backend(
    lengths: Tensor, is_present: list[bool], cell_key: int, backend: Any, weight_cache: dict | None, *inputs: Tensor
) -> list[Tensor]:
    cell, (x, states, directions) = _unpack_inputs(inputs, is_present, cell_key)
    lengths = check_lengths(lengths, *x.shape[:2])
    output, final_states = dispatch.run_layer(backend, cell, x, lengths, states, directions, weight_cache)
    return [tensor.to(x.dtype).contiguous() for tensor in (output, *final_states)]


@custom_op("rnnhub::gemm", mutates_args=())
def gemm(left: Tensor, right: Tensor, bias: Tensor | None, autocast_dtype: torch.dtype | None) -> Tensor:
    """Return `left` (rows, depth) @ `right` (depth, columns) + `bias` (columns,), all in float32."""
    with restore_autocast(left, autocast_dtype):
        return dispatch.select_dense_implementation(left, right, bias).multiply_matrices(left, right, bias)


gemm.register_fake(lambda left, right, *_: left.new_empty(left.shape[0], right.shape[1]))


def _save_gemm_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    left, right, _, ctx.autocast_dtype = inputs
    ctx.save_for_backward(left, right)


def _run_gemm_backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    return (
        gemm(d_output, right.T, None, ctx.autocast_dtype) if ctx.needs_input_grad[0] else None,
        gemm(d_output.T, left, None, ctx.autocast_dtype).T if ctx.needs_input_grad[1] else None,
        d_output.sum(0) if ctx.needs_input_grad[2] else None,
        None,
    )


gemm.register_autograd(_run_gemm_backward, setup_context=_save_gemm_context)
