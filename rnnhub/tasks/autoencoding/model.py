"""A sequence autoencoder (Dai and Le 2015), whose decoder is conditioned on a single vector."""

from collections.abc import Sequence
from typing import Annotated

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from rnnhub.models.backbone import LayerCount, Rate, Size
from rnnhub.models.decoder import Decoder, DecoderState
from rnnhub.models.encoder import VocabSize
from rnnhub.models.seq2seq import MaxLength, Seq2SeqConfig, Seq2SeqModel
from rnnhub.nn.linear import Linear
from rnnhub.nn.pooling import Pooling, PoolingType
from rnnhub.tasks import TASKS
from rnnhub.tasks.autoencoding.noise import NoiseConfig, corrupt_tokens
from rnnhub.tasks.autoencoding.preprocessing import split_texts
from rnnhub.text.reversible import SentenceTokenizer


class AutoencodingConfig(Seq2SeqConfig, NoiseConfig):
    """The config of a sequence autoencoder."""

    vector_size: Annotated[Size, Field(ge=2)] | None = Field(
        None, description="The size of a text's vector; the decoder's size if null."
    )
    pooling: PoolingType = Field("last", description="The pooling over tokens: `last`, `max`, `mean` or `attention`.")
    cell: str = Field("gru", description="The name of a built-in or registered cell.")
    vocab_size: VocabSize = Field(4000, description="The maximum number of words or subwords.")
    decoder_layers: LayerCount = Field(1, description="The number of decoder layers.")
    dropout: Rate = Field(0.1, description="The dropout probability after the embeddings and after each layer.")
    embedding_dropout: Rate = Field(0.0, description="The probability of zeroing a token's embedding for one batch.")
    label_smoothing: Rate = Field(0.0, description="The target probability mass that is spread over the vocabulary.")
    max_length: MaxLength = Field(64, description="The maximum length in tokens; a longer text is split.")

    @property
    def vector_width(self) -> int:
        return self.vector_size or self.decoder_width


class AutoencodingModel(Seq2SeqModel):
    task, hub_task, config_class = "autoencoding", "feature-extraction", AutoencodingConfig
    plain_metrics = TASKS[task].plain_metrics

    def __init__(self, config: AutoencodingConfig, tokenizer: SentenceTokenizer) -> None:
        super().__init__(config, tokenizer)
        encoder, size = self.encoder, config.decoder_width
        self.pooling = Pooling(config.pooling, encoder.output_size, config.bidirectional)
        self.bottleneck = Linear(encoder.output_size, config.vector_width)
        self.bridge = Linear(config.vector_width, size)
        self.decoder = Decoder(config, encoder.input_size, concatenate_summary=True)
        self._add_output_layer(size)
        if not self.bias.is_meta:
            for layer in (self.bottleneck, self.bridge):  # a product of two random matrices is ill-conditioned
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def compute_vectors(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """Encode `ids` (batch, time) into unit vectors (batch, vector_size). In training, `ids` is corrupted."""
        if self.training:
            ids, lengths = corrupt_tokens(ids, lengths, self.config, self.tokenizer.unknown_id)
        output, _ = self.encoder(ids, lengths)
        return F.normalize(self.bottleneck(self.pooling(output, lengths)).to(self.bias.dtype))

    def start_decoder(self, vectors: Tensor) -> DecoderState:
        """Build the decoder's initial state from unit `vectors` (batch, vector_size)."""
        return self.decoder.build_state(self.bridge(vectors * self.config.vector_width**0.5).tanh())

    def encode(self, ids: Tensor, lengths: Tensor) -> DecoderState:
        return self.start_decoder(self.compute_vectors(ids, lengths))

    def split_texts(self, texts: Sequence[str]) -> list[list[str]]:
        """Split each text into pieces of at most `max_length` tokens."""
        return split_texts(self.tokenizer, texts, self.config.max_length)

    def describe_outputs(self) -> str:
        config = self.config
        return (
            f"A text becomes a vector of {config.vector_width} numbers. "
            f"Decoder: {config.decoder_layers} x {config.decoder_width}, with a beam of {config.num_beams}. "
            f"{super().describe_outputs()}"
        )
