"""The `Cell` type, and the tracing of its function into the graph of one step."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from rnnhub.kernels.compiler.trace import Graph, Value, Width, find_ancestors
from rnnhub.utils.errors import RnnhubError

READOUT = -1  # used in place of a gate index


class Weights(NamedTuple):
    """The parameters of one direction of one layer, named and shaped as in torch.nn. Unused ones are None."""

    weight_ih: Tensor  # (gates * hidden, input)
    weight_hh: Tensor | None  # (recurrent gates * hidden, hidden or readout)
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_readout: Tensor | None  # (readout, hidden)
    bias_readout: Tensor | None

    @property
    def readout_size(self) -> int:
        """The readout size, or 0 if the cell has no readout."""
        return 0 if self.weight_readout is None else len(self.weight_readout)


@dataclass(frozen=True)
class Projections:
    """The argument `r` of a cell's function, which applies the recurrent weights and biases."""

    project: Callable[[int, Any], Any]
    first_state: Any
    gates: int

    def __getitem__(self, gate: int | slice) -> Any:
        """Project the first state with the weights of `gate`."""
        selected = range(self.gates)[gate]
        return [self[k] for k in selected] if isinstance(selected, range) else self.project(selected, self.first_state)

    def __iter__(self) -> Iterator[Any]:
        return (self[gate] for gate in range(self.gates))

    def __call__(self, gate: int, value: Any) -> Any:
        """Project `value` with the weights of `gate`."""
        return self.project(range(self.gates)[gate], value)

    def readout(self, value: Any) -> Any:
        """Project a hidden-sized `value` to the layer's `readout_size`, with the readout weights."""
        return self.project(READOUT, value)


class StepGraph(NamedTuple):
    """The graph of one step."""

    inputs: list[Value]  # one for each gate
    states: list[Value]
    new_states: list[Value]
    projections: dict[int, Value]  # by gate index, in order; only those that the new states depend on


# A `torch.library` operator cannot take a Python object, so it takes the cell's `key`.
CELLS_BY_KEY: "weakref.WeakValueDictionary[int, Cell]" = weakref.WeakValueDictionary()
_keys = itertools.count()


@dataclass(frozen=True, eq=False)
class Cell:
    """A recurrent cell.

    Args:
        name: the name in the cell registry.
        function: `function(x, r, *states)` returns the new states, of which the first is also the output.
        gates: the number of input projections in `x`.
        initialise: an optional function that modifies one direction's newly initialized weights in place.
    """

    name: str
    function: Callable[..., Any]
    gates: int
    initialise: Callable[[Weights], object] | None = None
    key: int = field(default_factory=_keys.__next__, init=False, repr=False)

    def __post_init__(self) -> None:
        CELLS_BY_KEY[self.key] = self

    def __call__(self, x: Any, project: Callable[[int, Any], Any], states: Any) -> list[Any]:
        new_states = self.function(tuple(x), Projections(project, states[0], self.gates), *states)
        return list(new_states) if isinstance(new_states, tuple | list) else [new_states]

    def __deepcopy__(self, _: dict) -> Self:
        return self

    @functools.cached_property
    def step(self) -> StepGraph:
        with self._wrap_errors():
            arguments = inspect.signature(self.function).parameters.values()
            state_count = (
                sum(
                    argument.default is argument.empty and argument.kind < argument.VAR_POSITIONAL
                    for argument in arguments
                )
                - 2
            )
            if state_count < 1 or self.gates < 1:
                raise RnnhubError("gates must be at least 1, and the function must take x, r and at least one state")
            widths: list[Width | None] = [None] * state_count
            for _ in range(state_count):  # a width may need to propagate through every state
                widths = [state.width for state in self._trace_step(widths).new_states]
            return self._trace_step([width or "hidden" for width in widths])

    def check_function(self) -> None:
        """Trace the function and run it on tensors, so that no cell works on one backend and fails on another."""
        step, sizes = self.step, {"hidden": 3, "readout": 2}

        def make_row(width: Any) -> Tensor:
            return torch.ones(1, sizes[width], device="cpu", requires_grad=True)

        def project(gate: int, value: Tensor) -> Tensor:
            return make_row(step.projections[gate].width if gate in step.projections else "hidden")

        with self._wrap_errors():
            self([make_row("hidden") for _ in step.inputs], project, [make_row(state.width) for state in step.states])

    @contextlib.contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the function is the user's, and may raise anything
            cause = " ".join(str(error).split()).rstrip(".")
            raise RnnhubError(f"The cell {self.name!r} cannot be compiled: {cause}.") from error

    @functools.cached_property
    def recurrent_gates(self) -> list[int]:
        """The indices of the gates that have rows in `weight_hh`."""
        return [gate for gate in self.step.projections if gate != READOUT]

    def get_weight_shapes(self, input_size: int, sizes: dict[Width | None, int]) -> dict[str, tuple[int, int]]:
        """Return the shapes of the cell's weight matrices, keyed by "ih", "hh" and "readout"."""
        shapes = {"ih": (self.gates * sizes["hidden"], input_size)}
        for gate, projection in self.step.projections.items():
            count, name = (1, "readout") if gate == READOUT else (len(self.recurrent_gates), "hh")
            shapes[name] = (count * sizes[projection.width], sizes[projection.args[0].width])
        return shapes

    def _trace_step(self, widths: list[Width | None]) -> StepGraph:
        graph = Graph()
        inputs = [graph.add_node("input", detail=gate, width="hidden") for gate in range(self.gates)]
        states = [graph.add_node("state", detail=index, width=width) for index, width in enumerate(widths)]

        def project(gate: int, value: Any) -> Value:
            if not _is_full_row(value):
                raise RnnhubError("r(gate, value): value must have shape (batch, size) and must not be a comparison")
            return graph.add_node("project", value, detail=gate, width="readout" if gate == READOUT else "hidden")

        new_states = self(inputs, project, states)
        graph.is_tracing = False
        if len(new_states) != len(states) or not all(map(_is_full_row, new_states)):
            raise RnnhubError(f"it must return {len(states)} state(s), each a float value of shape (batch, size)")
        if any(value.op == "+" and all(arg.is_mask for arg in value.args) for value in graph.values.values()):
            raise RnnhubError("it adds two comparisons, which in torch means 'or'; multiply one by 1.0 first")
        if new_states[0].width == "readout":
            raise RnnhubError("its first state, the output, must be hidden-sized")
        used_projections = [value for value in find_ancestors(new_states) if value.op == "project"]
        projections = {value.detail: value for value in sorted(used_projections, key=lambda value: value.detail)}
        if len(projections) < len(used_projections):
            raise RnnhubError("it projects two different values with the same weights")
        if len({value.args[0].width for value in used_projections if value.detail != READOUT} - {None}) > 1:
            raise RnnhubError("the values passed to r(gate, value) differ in size")
        return StepGraph(inputs, states, new_states, projections)


def _is_full_row(value: Any) -> bool:
    return isinstance(value, Value) and not value.is_single_column and not value.is_mask
