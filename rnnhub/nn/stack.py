"""The loop over a stack of stateful layers, shared by `Recurrent` and every `Backbone`."""

import abc
from collections.abc import Callable

import torch
from torch import Tensor, nn

from rnnhub.kernels.lengths import Lengths, resolve_lengths
from rnnhub.utils.errors import RnnhubError

State = Tensor | tuple[Tensor, ...]  # each (num_layers * directions, batch, size)
BlockCallback = Callable[[int, Tensor], Tensor]  # maps a block's index and output to the next block's input


def unpack_state(state: State) -> list[Tensor]:
    """Return the tensors of `state` as a list."""
    return list(state) if isinstance(state, tuple | list) else [state]


class LayerStack(nn.Module, abc.ABC):
    """A sequence of blocks, each of which has one row per direction in every state tensor."""

    input_size: int
    output_size: int
    num_layers: int
    bidirectional: bool
    state_sizes: list[int]
    batch_first = True

    @property
    @abc.abstractmethod
    def input_weight(self) -> Tensor:
        """The matrix (rows, input_size) that multiplies the input. It has the stack's dtype and device."""

    @property
    def stateful_depth(self) -> int:
        """The number of consecutive operations that carry state along the time axis."""
        return self.num_layers

    @abc.abstractmethod
    def _run_block(self, index: int, x: Tensor, lengths: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return block `index`'s output (batch, time, output_size) and final states, each (directions, batch, size)."""

    def _run_blocks(
        self, x: Tensor, lengths: Lengths, states: list[Tensor], after_block: BlockCallback | None = None
    ) -> tuple[Tensor, State]:
        """Run every block on `x` (batch, time, size), from the `states` that `_prepare_states` returned."""
        lengths = resolve_lengths(x, lengths)
        directions, final_states = 1 + self.bidirectional, []
        for index in range(self.num_layers):
            rows = slice(index * directions, (index + 1) * directions)
            initial = states if self.num_layers == 1 else [tensor[rows] for tensor in states]
            x, final = self._run_block(index, x, lengths, initial)
            final_states.append(final)
            if after_block:
                x = after_block(index, x)
        if self.num_layers > 1:
            final = [torch.cat(layers) for layers in zip(*final_states, strict=True)]
        return x, final[0] if len(final) == 1 else tuple(final)

    def _prepare_states(self, x: Tensor, state: State | None) -> list[Tensor]:
        """Validate `x` and `state`, and return the initial state tensors, which are zeros if `state` is None."""
        if not isinstance(x, Tensor) or x.dim() != 3 or x.shape[2] != self.input_size:
            axes = "batch, time" if self.batch_first else "time, batch"
            raise RnnhubError(
                f"The input must be a tensor of shape ({axes}, {self.input_size}); got {_describe_shape(x)}."
            )
        weight, batch_size = self.input_weight, x.shape[0 if self.batch_first else 1]
        shapes = [(self.num_layers * (1 + self.bidirectional), batch_size, size) for size in self.state_sizes]
        if state is None:
            zeros = {size: weight.new_zeros(*shapes[0][:2], size) for size in set(self.state_sizes)}
            states = [zeros[size] for size in self.state_sizes]
        else:
            states = unpack_state(state)
            if (actual := [_describe_shape(tensor) for tensor in states]) != shapes:
                raise RnnhubError(f"state must be {len(shapes)} tensor(s) of shape {shapes}; got {actual}.")
        for tensor in (x,) if state is None else (x, *states):
            is_castable = tensor.dtype == weight.dtype or (
                tensor.is_floating_point() and torch.is_autocast_enabled(x.device.type)
            )
            if tensor.device != weight.device or not is_castable:
                raise RnnhubError(
                    f"The layer is {weight.dtype} on {weight.device}, but got {tensor.dtype} on {tensor.device}."
                )
        return states


def _describe_shape(value: object) -> tuple[int, ...] | str:
    return tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
