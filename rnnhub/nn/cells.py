"""The equations of the built-in cells, and the cell registry.

A cell is a pure function `(x, r, *states)`. `x[k]` is the input's projection for gate k, and `r[k]` the first state's.
The reference loop, the fused kernels and their backward passes are all derived from it.
"""

import copyreg
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.kernels.compiler.cell import Cell, Projections, Weights
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error

ENTRY_POINTS = "rnnhub.cells"
_CELLS: dict[str, Cell] = {}
_BUILT_IN: set[str] = set()  # filled at the end of this module

Gates = tuple[Tensor, ...]


def register_cell(
    name: str, gates: int, initialise: Callable[[Weights], object] | None = None
) -> Callable[[Callable[..., Any]], Cell]:
    """Return a decorator that registers a cell's function, so that `name` is valid wherever a cell is expected.

    Args:
        name: the cell's name, which saved models store. It must not be that of a built-in cell.
        gates: the number of input projections in `x`, each (batch, hidden_size).
        initialise: an optional function that modifies one direction's newly initialized `Weights` in place.

    Returns:
        A decorator that takes `function(x, r, *states)` and returns its `Cell`.
    """

    def register(function: Callable[..., Any]) -> Cell:
        if name in _BUILT_IN:
            raise RnnhubError(f"{name!r} is a built-in cell, which saved models rely on; choose another name.")
        cell = Cell(name, function, gates, initialise)
        if _BUILT_IN:  # a user's mistake is reported where the cell is defined
            cell.check_function()
        _CELLS[name] = cell
        return cell

    return register


def find_cell(name: str) -> Cell:
    """Return the cell registered as `name`, loading it from an entry point if necessary."""
    if name not in _CELLS:
        from importlib.metadata import entry_points

        installed = entry_points(group=ENTRY_POINTS)
        for entry in installed.select(name=name):
            try:
                entry.load()
            except (ImportError, AttributeError) as error:
                raise RnnhubError(f"The cell {name!r} cannot be loaded from {entry.value!r}: {error}.") from error
        if name not in _CELLS:
            hint = f"Other cells come from register_cell, or from a package with a {ENTRY_POINTS!r} entry point."
            raise make_unknown_name_error("cell", name, {*_CELLS, *installed.names} - {name}, hint)
    return _CELLS[name]


copyreg.pickle(Cell, lambda cell: (find_cell, (cell.name,)))  # a pickle holds only the name


def list_cells() -> list[str]:
    """Return the names of the registered cells."""
    return list(_CELLS)


@register_cell("elman", gates=1)
def elman(x: Gates, r: Projections, h: Tensor) -> Tensor:
    return (x[0] + r[0]).tanh()


@register_cell("elman-relu", gates=1)
def elman_relu(x: Gates, r: Projections, h: Tensor) -> Tensor:
    return (x[0] + r[0]).relu()


def _initialize_identity(weights: Weights) -> None:
    """Initialize as in Le et al. 2015: the state is copied unchanged, so gradients neither vanish nor explode."""
    assert weights.weight_hh is not None
    torch.nn.init.eye_(weights.weight_hh)
    torch.nn.init.normal_(weights.weight_ih, std=0.001)
    for bias in (weights.bias_ih, weights.bias_hh):
        if bias is not None:
            torch.nn.init.zeros_(bias)


irnn = register_cell("irnn", gates=1, initialise=_initialize_identity)(elman_relu.function)


@register_cell("jordan", gates=1)
def jordan(x: Gates, r: Projections, h: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The Jordan cell, whose recurrent state is the distribution `y` read out of `h`, not `h` itself."""
    h = (x[0] + r(0, y)).tanh()
    return h, r.readout(h).softmax(-1)


@register_cell("lstm", gates=4)
def lstm(x: Gates, r: Projections, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    input_gate, forget_gate, candidate, output_gate = (a + b for a, b in zip(x, r, strict=True))
    c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * c.tanh(), c


@register_cell("gru", gates=3)
def gru(x: Gates, r: Projections, h: Tensor) -> Tensor:
    """PyTorch's and cuDNN's form: the reset gate multiplies the result of the recurrent product."""
    reset_gate, update_gate = (x[0] + r[0]).sigmoid(), (x[1] + r[1]).sigmoid()
    return (1 - update_gate) * (x[2] + reset_gate * r[2]).tanh() + update_gate * h


@register_cell("gru-classic", gates=3)
def gru_classic(x: Gates, r: Projections, h: Tensor) -> Tensor:
    """The textbook form: the reset gate multiplies the state before the product."""
    reset_gate, update_gate = (x[0] + r[0]).sigmoid(), (x[1] + r[1]).sigmoid()
    return (1 - update_gate) * h + update_gate * (x[2] + r(2, reset_gate * h)).tanh()


@register_cell("mingru", gates=2)
def mingru(x: Gates, r: Projections, h: Tensor) -> Tensor:
    """Feng et al. 2024: the gates depend only on the input, so there are no recurrent weights."""
    update_gate = x[0].sigmoid()
    return (1 - update_gate) * h + update_gate * x[1]


@register_cell("slstm", gates=4)
def slstm(x: Gates, r: Projections, h: Tensor, c: Tensor, n: Tensor, m: Tensor) -> tuple[Tensor, ...]:
    """Beck et al. 2024, with one head: an exponential input gate, a normalizer `n`, and their log scale `m`."""
    log_input_gate, forget_gate, candidate, output_gate = (a + b for a, b in zip(x, r, strict=True))
    # While `n` is 0, the forget gate must not set the scale, or the input gate could underflow and give 0 / 0.
    log_forget_gate = torch.where(n > 0, F.logsigmoid(forget_gate) + m, log_input_gate)
    m = torch.maximum(log_forget_gate, log_input_gate)
    forget_gate, input_gate = (log_forget_gate - m).exp(), (log_input_gate - m).exp()
    c, n = forget_gate * c + input_gate * candidate.tanh(), forget_gate * n + input_gate
    return output_gate.sigmoid() * c / n, c, n, m


_BUILT_IN.update(_CELLS)
