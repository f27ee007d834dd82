"""A recurrent decoder with optional attention.

No layer depends on a higher layer's output at the previous step. With known targets, each layer therefore processes the
whole sequence in one call, as in RNMT+ (Chen et al. 2018).
"""

from typing import Literal, NamedTuple, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from rnnhub.kernels.lengths import Lengths
from rnnhub.models.backbone import LayerCount, ResidualBackbone, ResizableAxes, Size, build_feedforward
from rnnhub.models.encoder import EncoderConfig
from rnnhub.nn.attention import Attention, AttentionMemory, AttentionType
from rnnhub.nn.regularizers import apply_dropout
from rnnhub.nn.stack import unpack_state


class DecoderConfig(EncoderConfig):
    """The decoder's sizes. It shares the encoder's cell, block structure and dropout probabilities."""

    decoder_size: Size | None = Field(None, description="The decoder's number of hidden units; `hidden_size` if null.")
    decoder_layers: LayerCount = Field(2, description="The number of decoder layers.")
    feedforward_size: Size | None = Field(
        None, description="The number of hidden units of a residual ReLU layer before the output layer."
    )

    @property
    def decoder_width(self) -> int:
        return self.decoder_size or self.hidden_size


class DecoderState(NamedTuple):
    """The decoder's state. A source may have several consecutive rows, such as beams, which share its memory."""

    backbone_state: tuple[Tensor, ...]  # each (layers, rows, size)
    summary: Tensor  # (sources, size)
    memories: list[AttentionMemory]  # one per layer; empty without attention

    def select(self, rows: Tensor, sources: Tensor | None = None) -> "DecoderState":
        """Return the state of `rows`: an equal number from each of `sources`, or from every source if it is None."""
        backbone_state = tuple(tensor.index_select(1, rows) for tensor in self.backbone_state)
        if sources is None:
            return self._replace(backbone_state=backbone_state)
        return DecoderState(backbone_state, self.summary[sources], [memory.select(sources) for memory in self.memories])


class Decoder(nn.Module):
    """A causal `ResidualBackbone` with attention after each block.

    A source's summary vector initializes every layer's first state tensor. It is also added to the residual stream at
    each step (Cho et al. 2014), so that it reaches cells whose memory is another state tensor.

    Args:
        concatenate_summary: also append the summary to each step's input.
    """

    def __init__(
        self,
        config: DecoderConfig,
        input_size: int,
        attention: AttentionType | Literal["none"] = "none",
        attention_heads: int = 1,
        concatenate_summary: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.concatenate_summary = config, concatenate_summary
        size, num_layers = config.decoder_width, config.decoder_layers
        norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(num_layers))
        self.rnns = ResidualBackbone(
            config.model_copy(update={"hidden_size": size, "num_layers": num_layers, "bidirectional": False}),
            input_size + size * concatenate_summary,
            "projection" if config.residual else "first_layer",
            norms,
        )
        self.rnn_norms = norms
        attention_types = [] if attention == "none" else [attention] * num_layers
        self.attentions = nn.ModuleList(Attention(name, size, attention_heads) for name in attention_types)
        self.attention_norms = nn.ModuleList(nn.LayerNorm(size) for _ in attention_types)
        self.feedforward = build_feedforward(size, config.feedforward_size) if config.feedforward_size else None
        self.output_norm = nn.LayerNorm(size)

    @property
    def backbone(self) -> ResidualBackbone:
        """The stack of layers. Saved weights name it `rnns`."""
        return self.rnns

    def build_state(self, summary: Tensor, *source: Tensor) -> DecoderState:
        """Build the initial state from `summary` (batch, size) and any arguments of `Attention.build_memory`."""
        summary = summary.to(self.output_norm.weight.dtype)
        hidden = summary.expand(self.rnns.num_layers, -1, -1)
        zeros = (hidden.new_zeros(*hidden.shape[:2], size) for size in self.rnns.state_sizes[1:])
        memories = [cast("Attention", attention).build_memory(*source) for attention in self.attentions]
        return DecoderState((hidden, *zeros), summary, memories)

    def forward(
        self, x: Tensor, state: DecoderState, lengths: Lengths = None
    ) -> tuple[Tensor, DecoderState, Tensor | None]:
        """Decode the input embeddings.

        Args:
            x: (rows, time, input_size)
            state: from `build_state` or an earlier call.
            lengths: (rows,)

        Returns:
            The residual stream (rows, time, size) for `apply_readout`, the new state, and the queries of the last
            attention layer, (sources, rows per source * time, size).
        """
        config, queries = self.config, None
        shape, source_count = (*x.shape[:2], config.decoder_width), state.summary.shape[0]
        # Attention treats a source's rows as additional queries.
        source_shape = (source_count, shape[0] // max(1, source_count) * shape[1], shape[2])

        def add_context(index: int, stream: Tensor) -> Tensor:
            nonlocal queries
            stream = stream.reshape(source_shape)
            if index == 0:
                stream = stream + state.summary[:, None]
                stream = apply_dropout(stream, config.dropout, self.training, config.locked_dropout)
            if state.memories:
                queries = self.attention_norms[index](stream)
                context = self.attentions[index](queries, state.memories[index])
                stream = stream + apply_dropout(context, config.dropout, self.training, config.locked_dropout)
            return stream.view(shape)

        if self.concatenate_summary:
            x = torch.cat([x, state.summary[:, None].expand(source_shape).reshape(shape)], 2)
        stream, backbone_state = self.rnns(x, lengths, state.backbone_state, after_block=add_context)
        return stream, state._replace(backbone_state=tuple(unpack_state(backbone_state))), queries

    def apply_readout(self, stream: Tensor) -> Tensor:
        """Map `stream` (tokens, size) to the output layer's input. It is separate from `forward` to skip padding."""
        if self.feedforward is not None:
            stream = stream + apply_dropout(self.feedforward(stream), self.config.dropout, self.training)
        return self.output_norm(stream)

    def get_token_axes(self, prefix: str, tokens: list[str]) -> ResizableAxes:
        """Return the axes that correspond to one-hot `tokens`, for a decoder stored under the name `prefix`."""
        summary_names = [f"summary {index}" for index in range(self.config.decoder_width * self.concatenate_summary)]
        return self.rnns.get_input_axes(f"{prefix}.rnns", tokens + summary_names)
