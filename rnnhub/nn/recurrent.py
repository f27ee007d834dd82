"""Recurrent layers of any cell and depth, unidirectional or bidirectional, on ragged batches."""

import inspect
from typing import Any, Literal, Self, TypeVar, get_args

import torch
from torch import Tensor, nn

from rnnhub.kernels import cudnn, dispatch
from rnnhub.kernels.compiler.cell import Cell, Weights
from rnnhub.kernels.dispatch import Backend
from rnnhub.kernels.lengths import Lengths
from rnnhub.nn.cells import find_cell
from rnnhub.nn.decode_step import trace_as_primitive
from rnnhub.nn.regularizers import NormType, SequenceNorm, apply_dropout, check_rate, sample_dropout
from rnnhub.nn.stack import LayerStack
from rnnhub.nn.stack import State as State
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error
from rnnhub.utils.torch_internals import get_own_parameters

NormPosition = Literal["input", "output"]
_Module = TypeVar("_Module", bound=nn.Module)

run_layer = trace_as_primitive(dispatch.run_layer)


class RecurrentStack(LayerStack):
    """Stacked layers of one cell, with parameters and states named and laid out as in `torch.nn.LSTM`.

    Subclasses define `forward`. `Recurrent` documents the arguments.
    """

    def __init__(
        self,
        cell: str | Cell,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        bias: bool = True,
        batch_first: bool = True,
        readout_size: int | None = None,
        dropout: float = 0.0,
        locked_dropout: bool = False,
        weight_dropout: float = 0.0,
        norm: NormType | None = None,
        norm_position: NormPosition = "output",
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.cell = cell if isinstance(cell, Cell) else find_cell(cell)
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.readout_size = hidden_size if readout_size is None else readout_size
        self.bidirectional, self.bias, self.batch_first, self.backend = bool(bidirectional), bias, batch_first, backend
        self.dropout, self.locked_dropout, self.weight_dropout = dropout, locked_dropout, weight_dropout
        self.norm, self.norm_position = norm, norm_position
        self._check_arguments()

        suffixes = ("", "_reverse") if bidirectional else ("",)
        self.output_size = hidden_size * len(suffixes)
        sizes: dict[Any, int] = {"hidden": hidden_size, "readout": self.readout_size}
        self.state_sizes = [sizes[state.width] for state in self.cell.step.states]
        self.norms = nn.ModuleList()
        self._weight_names: list[list[list[Any]]] = []  # indexed by layer, direction and field of `Weights`
        for layer in range(num_layers):
            in_features = self.output_size if layer else input_size
            shapes = self.cell.get_weight_shapes(in_features, sizes)
            self._weight_names.append([self._register_weights(shapes, f"_l{layer}{suffix}") for suffix in suffixes])
            if norm:
                self.norms.append(SequenceNorm(norm, in_features if norm_position == "input" else self.output_size))
        self._packed: list[dict] = [{} for _ in range(num_layers)]  # each layer's cache of packed weights
        if not self.input_weight.is_meta:
            self.reset_parameters()

    def _register_weights(self, shapes: dict[str, tuple[int, int]], suffix: str) -> list[str | None]:
        """Register one direction's parameters. Return their names in `Weights` order, with None for absent ones."""
        shape_by_name: dict[str, tuple[int, ...]] = {f"weight_{matrix}": shape for matrix, shape in shapes.items()}
        shape_by_name |= {f"bias_{matrix}": shape[:1] for matrix, shape in shapes.items() if self.bias}
        for name in filter(shape_by_name.__contains__, Weights._fields):
            self.register_parameter(name + suffix, nn.Parameter(torch.empty(shape_by_name[name])))
        return [name + suffix if name in shape_by_name else None for name in Weights._fields]

    def _check_arguments(self) -> None:
        for name in ("input_size", "hidden_size", "num_layers", "readout_size"):
            if not hasattr(value := getattr(self, name), "__index__") or value < 1:
                raise RnnhubError(f"{name} must be a positive integer; got {value!r}.")
        for name in ("dropout", "weight_dropout"):
            check_rate(name, getattr(self, name))
        for name, choices in {"norm": NormType, "norm_position": NormPosition, "backend": Backend}.items():
            if (value := getattr(self, name)) not in get_args(choices) and (name, value) != ("norm", None):
                raise make_unknown_name_error(name, value, get_args(choices))

    @property
    def input_weight(self) -> Tensor:
        return self.weight_ih_l0  # type: ignore[return-value]

    @property
    def state_names(self) -> list[str]:
        """The names of the cell function's state arguments, such as `h` and `c`."""
        return list(inspect.signature(self.cell.function).parameters)[2:]

    def get_input_weight_names(self) -> list[str]:
        """Return the names of the parameters whose columns correspond to input features."""
        return [Weights._make(names).weight_ih for names in self._weight_names[0]]  # type: ignore[misc]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialize the weights as torch.nn does, then apply the cell's own initializer."""
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        if self.cell.initialise:
            for layer in range(self.num_layers):
                for weights in self.get_weights(layer):
                    self.cell.initialise(weights)

    def get_weights(self, layer: int) -> list[Weights]:
        """Return the parameters of `layer`, one entry per direction."""
        parameters = get_own_parameters(self)  # getattr is slower; only pruned or parametrized weights need it
        return [
            Weights._make(
                [name and (parameters[name] if name in parameters else getattr(self, name)) for name in names]
            )
            for names in self._weight_names[layer]
        ]

    def _run_block(self, index: int, x: Tensor, lengths: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if index:
            x = apply_dropout(x, self.dropout, self.training, self.locked_dropout)
        if self.norm and self.norm_position == "input":
            x = self.norms[index](x, lengths)
        x, states = self._run_layer(index, x, lengths, states)
        if self.norm and self.norm_position == "output":
            x = self.norms[index](x, lengths)
        return x, states

    def _run_layer(self, layer: int, x: Tensor, lengths: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        directions, drops_weights = self.get_weights(layer), self.training and self.weight_dropout > 0
        if drops_weights:
            directions = [
                w if w.weight_hh is None else w._replace(weight_hh=sample_dropout(w.weight_hh, self.weight_dropout))
                for w in directions
            ]
        weight_cache = None if drops_weights else self._packed[layer]
        return run_layer(self.backend, self.cell, x, lengths, states, directions, weight_cache)

    def to_torch(self) -> nn.RNNBase:
        """Return a copy as a torch.nn module, which has neither locked dropout nor weight dropout."""
        if self.cell.name not in cudnn.MODES or self.norm:
            raise RnnhubError(f"torch.nn has only the cells {', '.join(cudnn.MODES)}, and no normalization.")
        class_name, _, activation = cudnn.MODES[self.cell.name].partition("_")
        arguments = _get_torch_arguments(self) | ({"nonlinearity": activation.lower()} if activation else {})
        module = getattr(nn, class_name)(self.input_size, self.hidden_size, device="meta", **arguments)
        return _copy_weights(self, module)

    def extra_repr(self) -> str:
        sizes = f"{self.cell.name!r}, {self.input_size}, {self.hidden_size}"
        layout = "" if self.batch_first else ", batch_first=False"
        return f"{sizes}, num_layers={self.num_layers}, bidirectional={self.bidirectional}{layout}"

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the packed weights from copies and pickles."""
        return super().__getstate__() | {"_packed": [{} for _ in self._packed]}


class Recurrent(RecurrentStack):
    """A multi-layer RNN of any cell. Parameters and states are named and laid out as in `torch.nn.LSTM`.

    Args:
        cell: a cell's name, or the return value of `register_cell`.
        input_size: the number of input features.
        hidden_size: the number of output features per direction.
        num_layers: the number of stacked layers.
        bidirectional: also run every layer backward in time, and concatenate both outputs.
        bias: whether the layers have bias parameters.
        batch_first: if False, the input and the output are (time, batch, features). The state's layout is the same.
        readout_size: the size of a cell's readout, such as the Jordan cell's distribution; `hidden_size` if None.
        dropout: the dropout probability on the input of every layer but the first.
        locked_dropout: use one `dropout` mask per sequence for all time steps.
        weight_dropout: the dropout probability on the recurrent weights, with one mask per call.
        norm: "batch" or "layer" normalization in every layer.
        norm_position: whether `norm` applies to a layer's "input" or "output".
        backend: "reference" selects the plain PyTorch loop instead of the kernels, and "triton" the CUDA kernels.
    """

    def forward(self, x: Tensor, state: State | None = None, *, lengths: Lengths = None) -> tuple[Tensor, State]:
        """Run the layers over a padded batch.

        Args:
            x: (batch, time, input_size). With `batch_first=False`, time comes first here and in the output.
            state: (num_layers * directions, batch, size), or a tuple of those for a cell with several; zeros if None.
            lengths: (batch,), each from 0 to time, as a list or a tensor on any device.

        Returns:
            The output, (batch, time, directions * hidden_size) with zeros at padding, and the state after each
            sequence's last valid step.
        """
        states = self._prepare_states(x, state)
        if self.batch_first:
            return self._run_blocks(x, lengths, states)
        output, state = self._run_blocks(x.transpose(0, 1), lengths, states)
        return output.transpose(0, 1).contiguous(), state

    @classmethod
    def from_torch(cls, module: nn.RNNBase) -> Self:
        """Return a copy of an `nn.RNN`, `nn.LSTM` or `nn.GRU` that computes the same function, in the same layout."""
        if not isinstance(module, nn.RNNBase) or module.proj_size:
            raise RnnhubError("from_torch takes an nn.RNN, nn.GRU or nn.LSTM without proj_size.")
        name = next(name for name, mode in cudnn.MODES.items() if mode == module.mode)
        with torch.device("meta"):
            layer = cls(name, module.input_size, module.hidden_size, **_get_torch_arguments(module))
        return _copy_weights(module, layer)


def _get_torch_arguments(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(module, name) for name in ("num_layers", "bidirectional", "bias", "batch_first", "dropout")}


def _copy_weights(source: nn.Module, target: _Module) -> _Module:
    if unexpected := source.state_dict().keys() - target.state_dict().keys():
        raise RnnhubError(
            f"Cannot convert a module with the extra tensor {min(unexpected)}. Remove any pruning or parametrization "
            "first, with torch.nn.utils.prune.remove or torch.nn.utils.parametrize.remove_parametrizations."
        )
    target.load_state_dict({name: tensor.clone() for name, tensor in source.state_dict().items()}, assign=True)
    for name, parameter in source.named_parameters():
        target.get_parameter(name).requires_grad_(parameter.requires_grad)
    return target.train(source.training)
