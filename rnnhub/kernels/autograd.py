"""The autograd function that joins a backend's forward and backward kernels."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rnnhub.kernels import reference
from rnnhub.kernels.compiler.cell import Cell, Weights
from rnnhub.utils.torch_internals import has_storage

_WEIGHT_COUNT = len(Weights._fields)


class LayerKernel(Protocol):
    """A backend's kernels for one layer and one batch."""

    cell: Cell
    lengths: Tensor

    def forward(
        self, x: Tensor, states: list[Tensor], directions: list[Weights], keep_tape: bool
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the output, the final states, and the tape of activations for the backward pass."""

    def backward(
        self, tape: Tensor, dy: Tensor, d_final_states: list[Tensor], directions: list[Weights], needs_input_grad: bool
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Return the `grads` buffer, and the gradients of the initial states and of the input."""

    def compute_weight_gradients(self, x: Tensor, tape: Tensor, grads: Tensor) -> list[list[Tensor | None]]:
        """Return each direction's weight gradients, in the order of `Weights`."""


def run_layer(
    kernel: LayerKernel, x: Tensor, states: list[Tensor], directions: list[Weights]
) -> tuple[Tensor, list[Tensor]]:
    """Run `reference.run_layer` on `kernel`, recording the autograd graph if any input requires gradients."""
    tensors = [x, *states, *itertools.chain.from_iterable(directions)]
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        y, *final_states = _LayerFunction.apply(kernel, *tensors)
    else:
        y, final_states, _ = kernel.forward(x, states, directions, keep_tape=False)
    return y, final_states


def unflatten_inputs(cell: Cell, tensors: Sequence[Any]) -> tuple[Tensor, list[Tensor], list[Weights]]:
    """Split `tensors` into the input, the states and each direction's weights."""
    start = 1 + len(cell.step.states)
    directions = [Weights(*tensors[i : i + _WEIGHT_COUNT]) for i in range(start, len(tensors), _WEIGHT_COUNT)]
    return tensors[0], list(tensors[1:start]), directions


def compute_gradients(
    kernel: LayerKernel,
    tape: Tensor,
    x: Tensor,
    directions: list[Weights],
    needs_grad: Sequence[bool],
    d_outputs: Sequence[Tensor],
) -> list[Tensor | None]:
    """Return the gradients of the flattened inputs that `needs_grad` selects, and None for the others."""
    grads, d_states, dx = kernel.backward(tape, d_outputs[0], list(d_outputs[1:]), directions, needs_grad[0])
    gradients = [dx, *d_states]
    if any(needs_grad[len(gradients) :]):
        gradients += itertools.chain.from_iterable(kernel.compute_weight_gradients(x, tape, grads))
    return [gradients[index] if is_needed else None for index, is_needed in enumerate(needs_grad)]


class _LayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: LayerKernel, *tensors: Any) -> tuple[Tensor, ...]:
        y, final_states, tape = kernel.forward(*unflatten_inputs(kernel.cell, tensors), keep_tape=True)
        ctx.kernel = kernel
        ctx.save_for_backward(tape, *tensors)
        return y, *final_states

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        kernel, needs_grad = ctx.kernel, ctx.needs_input_grad[1:]
        tape, *tensors = ctx.saved_tensors
        # create_graph=True needs differentiable gradients, and batched gradients have no storage.
        if torch.is_grad_enabled() or not all(map(has_storage, d_outputs)):
            return None, *_compute_reference_gradients(kernel, tensors, needs_grad, list(d_outputs))
        x, _, directions = unflatten_inputs(kernel.cell, tensors)
        return None, *compute_gradients(kernel, tape, x, directions, needs_grad, d_outputs)


def _compute_reference_gradients(
    kernel: LayerKernel, tensors: list[Any], needs_grad: tuple[bool, ...], d_outputs: list[Tensor]
) -> list[Tensor | None]:
    with torch.enable_grad():
        # New views separate arguments that are the same tensor, or that were computed from each other.
        tensors = [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        x, states, directions = unflatten_inputs(kernel.cell, tensors)
        x, *states = (tensor.to(directions[0].weight_ih.dtype) for tensor in (x, *states))  # autocast mixes types
        y, final_states = reference.run_layer(kernel.cell, x, kernel.lengths, states, directions)
    is_differentiable = [output.requires_grad for output in (y, *final_states)]
    outputs, seeds = (list(itertools.compress(group, is_differentiable)) for group in ([y, *final_states], d_outputs))
    inputs = list(itertools.compress(tensors, needs_grad))
    gradients = iter(
        torch.autograd.grad(outputs, inputs, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True)
    )
    return [next(gradients) if is_needed else None for is_needed in needs_grad]
