"""Drop-in replacements for `torch.nn.RNN`, `GRU` and `LSTM` that run on rnnhub's kernels."""

import os
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rnnhub.kernels import dispatch
from rnnhub.kernels.compiler.cell import Cell, Projections, Weights
from rnnhub.kernels.lengths import resolve_lengths
from rnnhub.nn import cells
from rnnhub.nn.linear import linear
from rnnhub.utils.torch_internals import assert_at_runtime, is_torch_compiling

State = Tensor | tuple[Tensor, Tensor]


def _step_projected_lstm(
    x: cells.Gates, r: Projections, unprojected: Tensor, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run an LSTM step with `proj_size` (Sak et al. 2014). `h` is second, as the first state must be hidden-sized."""
    unprojected, c = cells.lstm.function(x, [r(gate, h) for gate in range(4)], h, c)
    return unprojected, r.readout(unprojected), c


_PROJECTED_LSTM = Cell("projected-lstm", _step_projected_lstm, gates=4)
_CELLS = {"RNN_TANH": cells.elman, "RNN_RELU": cells.elman_relu, "GRU": cells.gru, "LSTM": cells.lstm}


def _should_use_torch_operator(data: Tensor) -> bool:
    """Return whether to run torch's own RNN operator on `data`, instead of `dispatch.run_layer`."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return True  # the reference loop would be unrolled, for one sequence length
    if torch.compiler.is_compiling() or os.environ.get("RNNHUB_BACKEND", "") not in ("", "auto"):
        return False
    return not data.is_cpu or data.element_size() > 4  # cuDNN runs all layers in one call, and no kernel takes float64


class _TorchLayer(nn.RNNBase):
    """The shared base class. It does not derive from `nn.RNN`, `nn.GRU` or `nn.LSTM`, which `torch.compile` rejects."""

    torch_class: ClassVar[type[nn.RNNBase]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._weight_caches: list[dict] = [{} for _ in range(self.num_layers)]

    def forward(self, input: Tensor | PackedSequence, hx: State | None = None) -> tuple[Tensor | PackedSequence, State]:
        """Run all layers over `input`.

        Args:
            input: (time, batch, input_size), or (batch, time, input_size) with `batch_first`; an unbatched
                (time, input_size); or a `PackedSequence`.
            hx: the initial state (num_layers * directions, batch, size), without the batch axis for unbatched input;
                for an LSTM, the pair `(h, c)`. Zeros if None.

        Returns:
            The output in the layout of `input`, with directions * (proj_size or hidden_size) features, and the final
            state in the layout of `hx`.
        """
        if _should_use_torch_operator(input.data if isinstance(input, PackedSequence) else input):
            return self.torch_class.forward(self, input, hx)
        states = None if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            output, states = self._run_packed(input, states)
        elif input.dim() == 2:
            output, states = self._run_layers(input[None], None, states and [state[:, None] for state in states])
            output, states = output[0], [state[:, 0] for state in states]
        elif input.dim() != 3:
            raise ValueError(f"{type(self).__name__}: input must have 2 or 3 dimensions; got {input.dim()}.")
        elif self.batch_first:
            output, states = self._run_layers(input, None, states)
        else:
            output, states = self._run_layers(input.transpose(0, 1), None, states)
            output = output.transpose(0, 1).contiguous()
        return output, (states[0], states[1]) if self.mode == "LSTM" else states[0]

    def _run_packed(self, packed: PackedSequence, states: list[Tensor] | None) -> tuple[PackedSequence, list[Tensor]]:
        """Scatter the tokens into a padded batch in the original order, so that states need no permutation."""
        data, batch_sizes, sorted_indices, unsorted_indices = packed
        if data.dim() != 2:
            raise RuntimeError(f"The data of a PackedSequence must have 2 dimensions; got {data.dim()}.")
        batch_size = cast("int", batch_sizes[0].item()) if sorted_indices is None else sorted_indices.shape[0]
        if states and is_torch_compiling():
            assert_at_runtime(batch_size == states[0].shape[1])
        max_length, token_count = batch_sizes.shape[0], data.shape[0]
        steps = torch.repeat_interleave(batch_sizes, output_size=token_count)
        rows = torch.arange(token_count, device="cpu") - (batch_sizes.cumsum(0) - batch_sizes)[steps]
        rows = rows if sorted_indices is None else sorted_indices.cpu()[rows]
        lengths = rows.new_zeros(batch_size).index_add(0, rows, torch.ones_like(rows))
        token_index = (rows * max_length + steps).to(data.device)
        padded = data.new_zeros(batch_size * max_length, data.shape[1]).index_copy(0, token_index, data)
        output, states = self._run_layers(padded.view(batch_size, max_length, data.shape[1]), lengths, states)
        data = output.flatten(0, 1).index_select(0, token_index)
        return PackedSequence(data, batch_sizes, sorted_indices, unsorted_indices), states

    def _run_layers(
        self, x: Tensor, lengths: Tensor | None, states: list[Tensor] | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the output (batch, time, features) and the final states, for `x` (batch, time, input_size)."""
        layers = [self._get_weights(layer) for layer in range(self.num_layers)]
        states = self._check_inputs(x, states, layers[0][0].weight_ih)
        lengths, direction_count, final_states = resolve_lengths(x, lengths), len(layers[0]), []
        cell = _PROJECTED_LSTM if self.proj_size else _CELLS[self.mode]
        for layer, (directions, cache) in enumerate(zip(layers, self._weight_caches, strict=True)):
            if layer and self.dropout:
                x = F.dropout(x, self.dropout, self.training)
            initial = [state[layer * direction_count : (layer + 1) * direction_count] for state in states]
            if self.proj_size:
                initial = [torch.zeros_like(initial[1]), *initial]
            x, final = dispatch.run_layer("auto", cell, x, lengths, initial, directions, cache)
            if self.proj_size:
                halves = zip(x.chunk(direction_count, 2), directions, strict=True)
                x, final = torch.cat([linear(half, weights.weight_readout) for half, weights in halves], 2), final[1:]
            final_states.append(final)
        return x, [torch.cat(state) for state in zip(*final_states, strict=True)]

    def _get_weights(self, layer: int) -> list[Weights]:
        """Return each direction's weights, read as attributes so that pruning and parametrizations apply."""
        directions = []
        for suffix in (f"_l{layer}", f"_l{layer}_reverse")[: 1 + self.bidirectional]:
            weight_ih, weight_hh = getattr(self, "weight_ih" + suffix), getattr(self, "weight_hh" + suffix)
            bias_ih, bias_hh = (getattr(self, name + suffix) if self.bias else None for name in ("bias_ih", "bias_hh"))
            weight_hr = getattr(self, "weight_hr" + suffix) if self.proj_size else None
            # The Triton kernels take either all biases or none.
            bias_hr = weight_ih.new_zeros(self.proj_size) if self.proj_size and self.bias else None
            directions.append(Weights(weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, bias_hr))
        return directions

    def _check_inputs(self, x: Tensor, states: list[Tensor] | None, weight: Tensor) -> list[Tensor]:
        """Return the initial states. Invalid inputs raise the exception types that torch.nn raises."""
        if x.shape[2] != self.input_size:
            raise RuntimeError(f"input.size(-1) must equal input_size={self.input_size}; got {x.shape[2]}.")
        sizes = [self.proj_size or self.hidden_size] + [self.hidden_size] * (self.mode == "LSTM")
        shapes = [(self.num_layers * (1 + self.bidirectional), x.shape[0], size) for size in sizes]
        if states is None:
            states = [weight.new_zeros(shape) for shape in shapes]
        elif (actual_shapes := [tuple(state.shape) for state in states]) != shapes:
            raise RuntimeError(f"hx must have the (layers, batch, size) shapes {shapes}; got {actual_shapes}.")
        for tensor in (x, *states):
            if tensor.device != weight.device:
                raise RuntimeError(f"input and hx must be on the weights' device {weight.device}; got {tensor.device}.")
            if tensor.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
                error_class = ValueError if tensor is x else RuntimeError
                raise error_class(f"input and hx must have the weights' dtype {weight.dtype}; got {tensor.dtype}.")
        return states

    def __getstate__(self) -> dict[str, Any]:
        """Leave the packed weights out of copies and pickles."""
        return super().__getstate__() | {"_weight_caches": [{} for _ in self._weight_caches]}


class RNN(_TorchLayer):
    """An Elman RNN with the constructor, call and state dict of `torch.nn.RNN`."""

    torch_class = nn.RNN

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu'; got {nonlinearity!r}.")
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(f"RNN_{nonlinearity.upper()}", input_size, hidden_size, *options, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity


class GRU(_TorchLayer):
    """A GRU with the constructor, call and state dict of `torch.nn.GRU`."""

    torch_class = nn.GRU

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *options, device=device, dtype=dtype)


class LSTM(_TorchLayer):
    """An LSTM with the constructor, call and state dict of `torch.nn.LSTM`."""

    torch_class = nn.LSTM
    # `nn.LSTM.forward` calls these for its pair of states.
    get_expected_cell_size = nn.LSTM.get_expected_cell_size
    check_forward_args = nn.LSTM.check_forward_args  # type: ignore[assignment]
    permute_hidden = nn.LSTM.permute_hidden  # type: ignore[assignment]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__("LSTM", input_size, hidden_size, *options, device=device, dtype=dtype)
