"""The CPU entry point of a recurrent layer."""

import torch
from torch import Tensor

from rnnhub.kernels import autograd
from rnnhub.kernels.compiler.cell import Cell, Weights
from rnnhub.kernels.cpu.rnn.layer_kernel import CPULayerKernel
from rnnhub.kernels.cpu.rnn.layout import get_layout


def run_layer(
    cell: Cell,
    x: Tensor,
    lengths: Tensor,
    states: list[Tensor],
    directions: list[Weights],
    weight_cache: dict | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Run `reference.run_layer` in float32. Without gradients, packed weights are kept in `weight_cache`."""
    dtype = directions[0].weight_ih.dtype
    if dtype != torch.float32:
        directions = [Weights._make(t if t is None else t.float() for t in weights) for weights in directions]
    kernel = make_kernel(cell, x, lengths, states, directions, weight_cache)
    output, final_states = autograd.run_layer(kernel, x.float(), [state.float() for state in states], directions)
    if dtype == torch.float32:
        return output, final_states
    return output.to(dtype), [state.to(dtype) for state in final_states]


def make_kernel(
    cell: Cell,
    x: Tensor,
    lengths: Tensor,
    states: list[Tensor],
    directions: list[Weights],
    weight_cache: dict | None = None,
    thread_count: int | None = None,
) -> CPULayerKernel:
    layout = get_layout(cell, x.shape[2], states[0].shape[2], directions[0].readout_size)
    return CPULayerKernel(layout, x.shape[1], lengths, len(directions), weight_cache, thread_count)
