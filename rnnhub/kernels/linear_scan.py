"""The recurrence h' = a * h + b as a log-depth scan in plain PyTorch, and layers of the cells that have that form."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.kernels.compiler.cell import Cell, Weights
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.scan import compute_prefixes


def linear_scan(a: Tensor, b: Tensor, h0: Tensor, lengths: Tensor, reverse: bool = False) -> tuple[Tensor, Tensor]:
    """Compute `h[t] = a[t] * h[t - 1] + b[t]` over a ragged batch.

    Args:
        a, b: (batch, time >= 1, size); padding may hold any value.
        h0: (batch, size).
        lengths: (batch,).
        reverse: whether each sequence runs from its last valid step to its first.

    Returns:
        The states (batch, time, size) with zeros at padding, and the final state (batch, size).
    """
    valid_mask = make_token_mask(lengths, a)[..., None]
    a, b = a.where(valid_mask, 1), b.where(valid_mask, 0)  # padding carries the state over
    states = _LinearScanFunction.apply(a.flip(1), b.flip(1), h0) if reverse else _LinearScanFunction.apply(a, b, h0)
    return (states.flip(1) if reverse else states).where(valid_mask, 0), states[:, -1]


class _LinearScanFunction(torch.autograd.Function):
    """A scan whose gradient is the same scan in reverse, so no intermediate results are saved."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, h0: Tensor) -> Tensor:
        steps = torch.stack([a, b], 2)
        offset_mask = torch.arange(2, device=a.device)[:, None]

        def compose_steps(first: Tensor, second: Tensor) -> Tensor:  # (a2 * a1, a2 * b1 + b2)
            return torch.addcmul(second * offset_mask, second[:, :, :1], first)

        initial = torch.stack([torch.zeros_like(h0), h0], 1)[:, None]
        states = torch.addcmul(b, a, compute_prefixes(compose_steps, initial, steps)[:, :, 1])
        ctx.save_for_backward(a, h0, states)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor, ...]:
        a, h0, states = ctx.saved_tensors
        d_b = _LinearScanFunction.apply(
            F.pad(a[:, 1:], (0, 0, 0, 1)).flip(1), d_states.flip(1), torch.zeros_like(h0)
        ).flip(1)
        return d_b * torch.cat([h0[:, None], states[:, :-1]], 1), d_b, d_b[:, 0] * a[:, 0]


@dataclass
class _Affine:
    """`a * h + b`, passed to a cell in place of its state h. An operation that is not affine in h raises an error."""

    a: Any
    b: Any

    def __add__(self, other: Any) -> "_Affine":
        other = other if isinstance(other, _Affine) else _Affine(0, other)
        return _Affine(self.a + other.a, self.b + other.b)

    def __mul__(self, factor: Any) -> "_Affine":
        return NotImplemented if isinstance(factor, _Affine) else _Affine(self.a * factor, self.b * factor)

    def __sub__(self, other: Any) -> "_Affine":
        return self + other * -1

    def __rsub__(self, other: Any) -> "_Affine":
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


def _compute_coefficients(cell: Cell, projected: Tensor) -> _Affine:
    """Return the cell's new state as an affine function of the old one, from `projected` (..., gates * hidden)."""
    gates = projected.chunk(cell.gates, -1)
    zeros = torch.zeros_like(gates[0])
    return cell(gates, lambda *_: zeros, [_Affine(zeros + 1, zeros)])[0]


@functools.cache
def is_affine(cell: Cell) -> bool:
    """Return whether `run_layer` supports `cell`: it has one state, no recurrent weights, and an affine step."""
    if len(cell.step.states) > 1 or cell.step.projections:
        return False
    try:
        return isinstance(_compute_coefficients(cell, torch.ones(1, cell.gates, device="cpu")), _Affine)
    except (TypeError, AttributeError):
        return False


def run_layer(
    cell: Cell, x: Tensor, lengths: Tensor, states: list[Tensor], directions: list[Weights]
) -> tuple[Tensor, list[Tensor]]:
    """Run `reference.run_layer` for an affine cell and at least one step."""
    valid_mask, dtype, results = make_token_mask(lengths, x)[..., None], states[0].dtype, []
    x, scan_dtype = x.where(valid_mask, 0), torch.promote_types(dtype, torch.float32)
    for index, weights in enumerate(directions):
        projected = F.linear(x, weights.weight_ih, weights.bias_ih).to(scan_dtype)
        step = _compute_coefficients(cell, projected.where(valid_mask, 0))  # a NaN at padding has no gradient
        results.append(linear_scan(step.a, step.b, states[0][index].to(scan_dtype), lengths, reverse=index == 1))
    outputs, final_states = zip(*results, strict=True)
    return torch.cat(outputs, -1).to(dtype), [torch.stack(final_states).to(dtype)]
