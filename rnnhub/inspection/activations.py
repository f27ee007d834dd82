"""A cell's gate and state activations at each step, located in the cell's traced graph."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.inspection.capture import capture_layers, load_model_copy
from rnnhub.inspection.options import check_range
from rnnhub.kernels import reference
from rnnhub.kernels.compiler.cell import Cell
from rnnhub.kernels.compiler.trace import Value, find_ancestors
from rnnhub.nn.recurrent import Recurrent
from rnnhub.utils.errors import RnnhubError

_FOUR_GATES = ("input gate", "forget gate", "candidate", "output gate")
GATE_NAMES = {
    "lstm": _FOUR_GATES,
    "slstm": _FOUR_GATES,
    "gru": ("reset gate", "keep gate", "candidate"),
    "gru-classic": ("reset gate", "update gate", "candidate"),
    "mingru": ("update gate", "candidate"),
}
ACTIVATIONS = ("sigmoid", "tanh", "exp", "relu")
# The graph operations whose torch equivalents have another name or signature.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    ">": lambda a, b: (a > b).to(a.dtype),
    ">=": lambda a, b: (a >= b).to(a.dtype),
    "where": lambda condition, a, b: a.where(condition != 0, b),
    "softplus": F.softplus,
    "sum": lambda a: a.sum(-1, keepdim=True),
    "mean": lambda a: a.mean(-1, keepdim=True),
    "max": lambda a: a.amax(-1, keepdim=True),
}


Series = dict[str, np.ndarray]  # each (time, units)


class Activations(NamedTuple):
    title: str
    tokens: list[str] | None  # one per step, if the layer's steps are tokens
    gates: Series
    states: Series  # by argument name; the first is the output
    starts: list[int]  # the steps at which the state is reset, such as at each sentence to translate


def gates(model: Any, input: Any, *, layer: int = 1, backward: bool = False) -> Activations:
    """Record one layer's gates and states.

    Args:
        model: a model's name or directory, or a loaded model.
        input: one input of the model's pipeline.
        layer: the encoder layer, counted from 1.
        backward: record the backward direction. Time stays in the input's order.

    Returns:
        The activations, each (time, units).
    """
    model, name = load_model_copy(model)
    layers = capture_layers(model, name, input)
    check_range(f"For {name}, layer", layer, 1, len(layers))
    rnn, call = layers[layer - 1]
    if backward and not rnn.bidirectional:
        raise RnnhubError(f"Layer {layer} of {name} has no backward direction.")
    runs = zip(*(compute_activations(rnn, row, backward) for row in call.rows), strict=True)
    gates, states = ({key: np.concatenate([row[key] for row in kind]) for key in kind[0]} for kind in runs)
    direction = (", backward" if backward else ", forward") * rnn.bidirectional
    title = f"Inside {name}: {rnn.cell.name}, layer {layer} of {len(layers)}{direction}"
    return Activations(title, call.tokens, gates, states, call.starts)


@torch.no_grad()
def compute_activations(rnn: Recurrent, x: Tensor, backward: bool = False) -> tuple[Series, Series]:
    """Return the gates and states of the first layer for `x` (time, input_size), from a zero state."""
    cell, x = _InstrumentedCell(rnn.cell.name, rnn.cell.function, rnn.cell.gates), x.flip(0) if backward else x
    states = [x.new_zeros(1, 1, size) for size in rnn.state_sizes]
    reference.run_layer(cell, x[None], torch.tensor([len(x)]), states, [rnn.get_weights(0)[backward]])
    steps = cell.steps[::-1] if backward else cell.steps

    def collect_series(named_values: Iterable[tuple[str, Value]]) -> Series:
        return {name: torch.cat([step[value] for step in steps]).numpy() for name, value in named_values}

    named_states = zip(rnn.state_names, cell.step.new_states, strict=False)
    return collect_series(_iter_named_gates(cell)), collect_series(named_states)


@dataclasses.dataclass(frozen=True, eq=False)
class _InstrumentedCell(Cell):
    """A cell that also evaluates and stores every value of its graph at each step."""

    steps: list[dict[Value, Tensor]] = dataclasses.field(default_factory=list)

    def __call__(self, x: Any, project: Callable[[int, Any], Any], states: Any) -> list[Any]:
        if isinstance(states[0], Tensor):
            values: dict[Value, Tensor] = {}
            for value in self.graph:
                operands = [values[arg] for arg in value.args]
                if value.op in ("input", "state"):
                    values[value] = (x if value.op == "input" else states)[value.detail]
                elif value.op == "constant":
                    values[value] = states[0].new_tensor(value.detail)
                elif value.op == "project":
                    values[value] = project(value.detail, *operands)
                else:
                    values[value] = (_OPERATIONS.get(value.op) or getattr(torch, value.op))(*operands)
            self.steps.append(values)
        return super().__call__(x, project, states)

    @functools.cached_property
    def graph(self) -> list[Value]:
        return find_ancestors(self.step.new_states)


def _iter_named_gates(cell: _InstrumentedCell) -> Iterator[tuple[str, Value]]:
    """Yield each gate's name and value, except for a gate that is unused or is itself a state."""
    step, names = cell.step, GATE_NAMES.get(cell.name)
    for index, start in enumerate(step.inputs):
        if start in cell.graph and (gate := _find_gate(cell, start)) not in step.new_states:
            kind = _get_operation_name(gate) if _get_operation_name(gate) in ACTIVATIONS else "before any activation"
            yield names[index] if names else f"gate {index} ({kind})", gate


def _find_gate(cell: _InstrumentedCell, start: Value) -> Value:
    """Return the activation nearest to the gate input `start`, without passing through a new state.

    If there is none, return that input, plus the state's projection if the cell adds the two.
    """
    queue = [start]
    for value in queue:
        if _get_operation_name(value) in ACTIVATIONS:
            return value
        if value not in cell.step.new_states:
            queue += [user for user in cell.graph if value in user.args and user not in queue]
    parts = {start, cell.step.projections.get(start.detail)}
    return next((value for value in queue if value.op == "+" and set(value.args) == parts), start)


def _get_operation_name(value: Value) -> str:
    """Return the operation's name, with "relu" for the traced form where(0 >= v, 0, v)."""
    if value.op == "where":
        condition, zero, positive = value.args
        if zero.op == "constant" and not zero.detail and (condition.op, condition.args) == (">=", (zero, positive)):
            return "relu"
    return value.op
