"""The reference recurrent layer in plain PyTorch, which defines the kernels' results on any device and dtype."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.kernels.compiler.cell import READOUT, Cell, Weights
from rnnhub.kernels.lengths import make_token_mask


def run_layer(
    cell: Cell, x: Tensor, lengths: Tensor, states: list[Tensor], directions: list[Weights]
) -> tuple[Tensor, list[Tensor]]:
    """Run one layer, in one direction or both.

    Args:
        x: (batch, time, input_size).
        lengths: (batch,).
        states: one (directions, batch, size) tensor for each of the cell's states.
        directions: the weights of the forward direction and, if bidirectional, of the reverse direction.

    Returns:
        The output (batch, time, directions * hidden_size), with zeros at padding, and the final states.
    """
    valid_mask = make_token_mask(lengths, x)
    x = x.where(valid_mask[..., None], 0)  # padding may hold anything, even NaN
    results = [
        _run_direction(cell, x, valid_mask, [state[index] for state in states], weights, reverse=index == 1)
        for index, weights in enumerate(directions)
    ]
    outputs, final_states = zip(*results, strict=True)
    return torch.cat(outputs, dim=-1), [torch.stack(state) for state in zip(*final_states, strict=True)]


def _run_direction(
    cell: Cell, x: Tensor, valid_mask: Tensor, states: list[Tensor], weights: Weights, reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    hidden_size, dtype = states[0].shape[-1], states[0].dtype

    def apply_linear(value: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply autocast only to the product, as the kernels do: some cell operations reject mixed dtypes."""
        return F.linear(value, weight, bias).to(dtype)

    def mask_padding(value: Tensor, active: Tensor) -> Tensor:
        """Zero inactive rows. Their results are discarded, but a NaN (from 0 / 0) would still reach the gradients."""
        return value.where(active, 0) if torch.is_grad_enabled() else value

    def project(active: Tensor, gate: int, value: Tensor) -> Tensor:
        if gate not in cell.step.projections:  # the result is never used, so the gate has no weights
            return torch.zeros_like(states[0])
        weight, bias, rows = weights.weight_readout, weights.bias_readout, slice(None)
        if gate != READOUT:
            start = cell.recurrent_gates.index(gate) * hidden_size
            weight, bias, rows = weights.weight_hh, weights.bias_hh, slice(start, start + hidden_size)
        assert weight is not None
        return mask_padding(
            apply_linear(mask_padding(value, active), weight[rows], None if bias is None else bias[rows]), active
        )

    projected = mask_padding(apply_linear(x, weights.weight_ih, weights.bias_ih), valid_mask[..., None])
    steps = list(zip(projected.unbind(1), valid_mask[..., None].unbind(1), strict=True))
    outputs = []
    for x_t, active in reversed(steps) if reverse else steps:
        masked_states = [mask_padding(state, active) for state in states]
        new_states = cell(x_t.chunk(cell.gates, dim=-1), functools.partial(project, active), masked_states)
        states = [new.where(active, old) for new, old in zip(new_states, states, strict=True)]
        outputs.append(states[0].where(active, 0))
    if not outputs:
        return projected[..., :hidden_size], states
    return torch.stack(outputs[::-1] if reverse else outputs, dim=1), states
