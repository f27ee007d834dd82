"""The text encoder that every text task shares: embeddings and a backbone."""

from typing import Annotated, Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from rnnhub.models.backbone import Backbone, BackboneConfig, HiddenStates, Rate, ResizableAxes, Size
from rnnhub.nn.embedding import Embedding
from rnnhub.nn.regularizers import apply_dropout
from rnnhub.nn.stack import State
from rnnhub.text.tokenizer import TokenizerKind

VocabSize = Annotated[int, Field(ge=2)]


class EncoderConfig(BackboneConfig):
    """The tokenizer, embeddings and backbone of a `TextEncoder`."""

    tokenizer: TokenizerKind = Field(
        "subword", description="The tokenizer to train on the training split: `word`, `subword` (BPE) or `character`."
    )
    vocab_size: VocabSize = Field(
        16_000, description="The maximum number of words or subwords; every character of the training text is kept."
    )
    lowercase: bool = Field(False, description="Lowercase the text before tokenizing it.")
    embeddings: str | None = Field(
        None, description="Pretrained embeddings to start from: a word vector file, or a BERT-like model."
    )
    pretrained_tokens: Annotated[int, Field(ge=256)] | None = Field(
        None, description="The number of a BERT-like model's tokens to keep, those of the training data first."
    )
    embedding_size: Size | Literal["one-hot"] = Field(128, description="The size of a token's embedding, or `one-hot`.")
    embedding_dropout: Rate = Field(0.05, description="The probability of zeroing a token's embedding for one batch.")


class TextEncoder(nn.Module):
    """Token ids to contextual vectors.

    Args:
        is_tied: the embedding table is also an output layer, so it stores unit-norm vectors and scales them on lookup.
    """

    def __init__(self, config: EncoderConfig, vocab_size: int, is_tied: bool = False) -> None:
        super().__init__()
        self.config, size = config, config.embedding_size
        self.embedding = None if size == "one-hot" else Embedding(vocab_size, size, config.embedding_dropout)
        self.scale = self.embedding.embedding_dim**0.5 if is_tied and self.embedding else 1.0
        if is_tied and self.embedding and not self.embedding.weight.is_meta:
            self.embedding.weight.data /= self.scale
        self.rnn = Backbone.from_config(config, vocab_size if size == "one-hot" else size)
        self.input_size, self.output_size = self.rnn.input_size, self.rnn.output_size

    @property
    def backbone(self) -> Backbone:
        """The stack of layers. Saved weights name it `rnn`."""
        return self.rnn

    def forward(
        self, ids: Tensor, lengths: Tensor, state: State | None = None, *, output_hidden_states: bool = False
    ) -> tuple[Tensor, State] | tuple[Tensor, State, HiddenStates]:
        """Encode a padded batch.

        Args:
            ids: (batch, time)
            lengths: (batch,)
            state: the state that an earlier call returned; zeros if None.
            output_hidden_states: also return each layer's output.

        Returns:
            As `Backbone.forward`, with dropout applied to the output, which is also the last hidden state.
        """
        output, state, *optional = self.rnn(self.embed(ids), lengths, state, output_hidden_states=output_hidden_states)
        output = self.apply_dropout(output)
        return (output, state, (*optional[0][:-1], output)) if output_hidden_states else (output, state)

    def embed(self, ids: Tensor) -> Tensor:
        """Map `ids` (batch, time) to embeddings (batch, time, input_size), with dropout applied."""
        if self.embedding is None:
            return F.one_hot(ids, self.input_size).to(self.rnn.input_weight.dtype)
        vectors = self.embedding(ids)
        return self.apply_dropout(vectors if self.scale == 1 else vectors * self.scale)

    def apply_dropout(self, x: Tensor) -> Tensor:
        return apply_dropout(x, self.config.dropout, self.training, self.config.locked_dropout)

    def get_token_vectors(self) -> Tensor:
        """Return the embedding table or, for one-hot inputs, the transposed input weight: (vocab_size, size)."""
        return self.rnn.input_weight.T if self.embedding is None else self.embedding.weight

    def get_token_axes(self, prefix: str, tokens: list[str]) -> ResizableAxes:
        """Return the axes that correspond to `tokens`, for an encoder stored under the name `prefix`."""
        if self.embedding is None:
            return self.rnn.get_input_axes(f"{prefix}.rnn", tokens)
        return {f"{prefix}.embedding.weight": {0: tokens}}
