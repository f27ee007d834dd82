"""The stack of sequence layers inside every model: plain, or in pre-norm residual blocks."""

import abc
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor, nn

from rnnhub.kernels.lengths import Lengths, make_token_mask, resolve_lengths
from rnnhub.nn.convolution import DepthwiseConvolution
from rnnhub.nn.linear import Linear
from rnnhub.nn.recurrent import NormPosition, Recurrent, RecurrentStack
from rnnhub.nn.regularizers import NormType, apply_dropout
from rnnhub.nn.stack import BlockCallback, LayerStack, State, unpack_state
from rnnhub.utils.settings import Settings

Size = Annotated[int, Field(ge=1, le=65_536)]
Rate = Annotated[float, Field(ge=0, lt=1)]
LayerCount = Annotated[int, Field(ge=1, le=256)]
HiddenStates = tuple[Tensor, ...]  # each block's output, (batch, time, output_size)
# {parameter name: {dimension: the token, label or column at each index}}
ResizableAxes = dict[str, dict[int, list[str]]]


class BackboneConfig(Settings):
    """The architecture and regularization of a `Backbone`."""

    cell: str = Field("lstm", description="The name of a built-in or registered cell.")
    hidden_size: Size = Field(128, description="The number of hidden units per direction.")
    num_layers: LayerCount = Field(1, description="The number of stacked layers.")
    bidirectional: bool = Field(True, description="Run every layer both forward and backward in time.")
    readout_size: Size | None = Field(None, description="The size of the Jordan cell's memory; `hidden_size` if null.")
    residual: bool = Field(
        False,
        description="Put each layer in a pre-norm residual block, whose layer normalization replaces `norm`.",
    )
    conv_kernel_size: Annotated[int, Field(ge=2, le=64)] | None = Field(
        None,
        description="The width in steps of a depthwise convolution before each residual block's layer; "
        "causal unless `bidirectional`.",
    )
    ffn_size: Size | None = Field(
        None, description="The number of hidden units of a ReLU feed-forward layer at the end of each residual block."
    )

    dropout: Rate = Field(0.3, description="The dropout probability after the embeddings and after each layer.")
    locked_dropout: bool = Field(True, description="Use one dropout mask per sequence for all time steps.")
    weight_dropout: Rate = Field(0.0, description="The dropout probability on the recurrent weights.")
    norm: NormType | None = Field(None, description="The normalization in each layer: `batch` or `layer`.")
    norm_position: NormPosition = Field("output", description="Apply `norm` to each layer's `input` or `output`.")

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if not self.residual and (self.conv_kernel_size or self.ffn_size):
            raise ValueError("conv_kernel_size and ffn_size require model.residual=true")
        if self.residual and self.norm == "batch":
            raise ValueError("residual blocks use layer normalization, so model.norm cannot be batch")
        return self

    def describe_blocks(self) -> str:
        """Return the block settings that differ from their defaults, each after a comma."""
        settings = self.model_dump(include={"residual", "conv_kernel_size", "ffn_size"}, exclude_defaults=True)
        return "".join(f", {key}" if value is True else f", {key} {value}" for key, value in settings.items())


_LAYER_FIELDS = {"cell", "hidden_size", "bidirectional", "readout_size", "dropout", "locked_dropout", "weight_dropout"}


def build_layer(config: BackboneConfig, input_size: int) -> Recurrent:
    """Build the sequence layer of one residual block.

    A block uses only `layer(x, state, lengths=lengths) -> output, state`, and the attributes `output_size`,
    `state_sizes` and `state_names`. Each state tensor is (directions, batch, size).
    """
    return Recurrent(input_size=input_size, **config.model_dump(include=_LAYER_FIELDS))


class Backbone(LayerStack):
    """The interface through which tasks, export, inspection and decoding use a stack of layers."""

    @staticmethod
    def from_config(config: BackboneConfig, input_size: int) -> "Backbone":
        """Build the backbone that `config` describes, for inputs of `input_size` features."""
        return ResidualBackbone(config, input_size) if config.residual else PlainBackbone(config, input_size)

    def forward(
        self,
        x: Tensor,
        lengths: Lengths = None,
        state: State | None = None,
        *,
        output_hidden_states: bool = False,
        after_block: BlockCallback | None = None,
    ) -> tuple[Tensor, State] | tuple[Tensor, State, HiddenStates]:
        """Run every block over a padded batch.

        Args:
            x: (batch, time, input_size). Padding may hold any value.
            lengths: (batch,); every sequence has `time` steps if None.
            state: the state that an earlier call returned; zeros if None.
            output_hidden_states: also return each block's output.
            after_block: transforms the output of each block, such as by attention.

        Returns:
            The output (batch, time, output_size), with zeros at padding; the final state, a tensor or a tuple of
            tensors (num_layers * directions, batch, size); and, if requested, the hidden states, which end with the
            output.
        """
        states = self._prepare_states(x, state)
        if not output_hidden_states:
            return self._run_blocks(x, lengths, states, after_block)
        block_outputs: list[Tensor] = []

        def collect_output(index: int, output: Tensor) -> Tensor:
            block_outputs.append(after_block(index, output) if after_block else output)
            return block_outputs[-1]

        output, state = self._run_blocks(x, lengths, states, collect_output)
        return output, state, (*(_zero_padding(hidden, lengths) for hidden in block_outputs[:-1]), output)

    def get_input_axes(self, prefix: str, feature_names: list[str]) -> ResizableAxes:
        """Return the axes that correspond to input features, for a backbone stored under the name `prefix`."""
        return {f"{prefix}.{name}": {1: feature_names} for name in self.get_input_weight_names()}

    @property
    @abc.abstractmethod
    def state_names(self) -> list[str]:
        """The name of each state tensor."""

    @property
    @abc.abstractmethod
    def top_layer(self) -> RecurrentStack:
        """The module that holds the last recurrent layer."""

    @abc.abstractmethod
    def get_input_weight_names(self) -> list[str]:
        """Return the names of the parameters whose columns correspond to input features."""


class PlainBackbone(RecurrentStack, Backbone):
    """Layers without residual connections, whose parameters have the names of `torch.nn.LSTM`'s."""

    def __init__(self, config: BackboneConfig, input_size: int) -> None:
        arguments = config.model_dump(include={*_LAYER_FIELDS, "num_layers", "norm", "norm_position"})
        super().__init__(input_size=input_size, **arguments)

    @property
    def top_layer(self) -> RecurrentStack:
        return self


class ResidualBackbone(Backbone):
    """Pre-norm residual blocks: `x += layer(convolution(norm(x)))`, then `x += feedforward(x)`.

    The layers are the submodules "0", "1" and so on. The residual stream has `directions * hidden_size` features.

    Args:
        input_mode: how the input starts the residual stream: through a linear "projection", unchanged ("identity"),
            or as the normalized output of the "first_layer", which then has no residual connection.
        norms: one norm per block and optionally one for the output, if the parent module registers them under its
            own name. Without an output norm, the output is the residual stream, whose padding is unspecified.
    """

    norms: nn.ModuleList

    def __init__(
        self,
        config: BackboneConfig,
        input_size: int,
        input_mode: Literal["projection", "identity", "first_layer"] = "projection",
        norms: nn.ModuleList | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.input_mode = input_size, input_mode
        self.num_layers, self.bidirectional = config.num_layers, config.bidirectional
        self.dropout, self.locked_dropout = config.dropout, config.locked_dropout
        self.output_size = size = config.hidden_size * (1 + config.bidirectional)
        blocks = range(config.num_layers)
        for index in blocks:
            is_input_layer = index == 0 and input_mode == "first_layer"
            self.add_module(str(index), build_layer(config, input_size if is_input_layer else size))
        if norms is None:
            self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(config.num_layers + 1))
        else:
            vars(self)["norms"] = norms  # setattr would register the parameters a second time
        self.projection = Linear(input_size, size) if input_mode == "projection" else None
        self.state_sizes = list(self.top_layer.state_sizes)
        self.convolutions = self.feedforwards = None
        if kernel_size := config.conv_kernel_size:
            convolutions = [DepthwiseConvolution(size, kernel_size, config.bidirectional) for _ in blocks]
            self.convolutions = nn.ModuleList(convolutions)
            self.state_sizes.append(convolutions[0].state_size)
        if ffn_size := config.ffn_size:
            self.feedforwards = nn.ModuleList(build_feedforward(size, ffn_size) for _ in blocks)

    def get_layer(self, index: int) -> Recurrent:
        """Return the sequence layer of block `index`."""
        return getattr(self, str(index))

    @property
    def top_layer(self) -> RecurrentStack:
        return self.get_layer(self.num_layers - 1)

    @property
    def input_weight(self) -> Tensor:
        return self.get_layer(0).input_weight if self.projection is None else self.projection.weight

    @property
    def state_names(self) -> list[str]:
        return self.top_layer.state_names + ["conv"] * (self.convolutions is not None)

    @property
    def stateful_depth(self) -> int:
        return self.num_layers * (1 if self.convolutions is None else 2)

    def get_input_weight_names(self) -> list[str]:
        if self.projection is None:
            return [f"0.{name}" for name in self.get_layer(0).get_input_weight_names()]
        return ["projection.weight"]

    def _run_blocks(
        self, x: Tensor, lengths: Lengths, states: list[Tensor], after_block: BlockCallback | None = None
    ) -> tuple[Tensor, State]:
        if self.projection is not None:  # under autocast, the residual stream keeps the weights' precision
            x = self.projection(_zero_padding(x, lengths)).to(self.projection.weight.dtype)
        x, state = super()._run_blocks(x, lengths, states, after_block)
        if len(self.norms) > self.num_layers:
            x = _zero_padding(self.norms[-1](x), lengths)
        return x, state

    def _run_block(self, index: int, x: Tensor, lengths: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        layer, norm = self.get_layer(index), self.norms[index]
        if index == 0 and self.input_mode == "first_layer":
            output, state = layer(x, states, lengths=lengths)
            return norm(output.to(layer.input_weight.dtype)), unpack_state(state)
        layer_input, conv_states = norm(x), []
        if self.convolutions is not None:
            layer_input, conv_state = self.convolutions[index](layer_input, lengths, states[-1])
            states, conv_states = states[:-1], [conv_state]
        output, state = layer(layer_input, states, lengths=lengths)
        x = x + apply_dropout(output, self.dropout, self.training, self.locked_dropout)
        if self.feedforwards is not None:
            x = x + apply_dropout(self.feedforwards[index](x), self.dropout, self.training, self.locked_dropout)
        return x, unpack_state(state) + conv_states


def build_feedforward(size: int, hidden_size: int) -> nn.Sequential:
    """Build a pre-norm feed-forward layer that maps `size` features to `size`."""
    return nn.Sequential(nn.LayerNorm(size), Linear(size, hidden_size), nn.ReLU(), Linear(hidden_size, size))


def _zero_padding(x: Tensor, lengths: Lengths) -> Tensor:
    return x if lengths is None else x.where(make_token_mask(resolve_lengths(x, lengths), x)[..., None], 0)
