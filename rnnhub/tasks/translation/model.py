"""An encoder-decoder translation model with optional attention."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import pydantic
import torch
from pydantic import Field
from torch import Tensor, nn

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.decoding.beam import BeamSearchConfig, Hypothesis
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.models.backbone import ResizableAxes, Size
from rnnhub.models.decoder import Decoder, DecoderState
from rnnhub.models.seq2seq import Seq2SeqConfig, Seq2SeqModel
from rnnhub.nn.attention import AttentionType
from rnnhub.nn.linear import Linear
from rnnhub.nn.pooling import Pooling
from rnnhub.nn.stack import unpack_state
from rnnhub.tasks import TASKS
from rnnhub.tasks.translation.casing import restore_case
from rnnhub.text.languages import get_language_code
from rnnhub.text.reversible import SentenceTokenizer

MAX_LENGTH_RATIO, EXTRA_TOKENS = 3, 10  # a translation has at most ratio * source tokens + extra tokens


class TranslationConfig(Seq2SeqConfig):
    """The config of a translation model."""

    inferred_fields: ClassVar[set[str]] = {"source_language", "target_language"}

    source_language: str | None = Field(None, description="The source language, inferred from the training data.")
    target_language: str | None = Field(None, description="The target language, inferred from the training data.")
    attention: AttentionType | Literal["none"] = Field(
        "general",
        description="The attention score: `general` (`Wq q . Wk k`), `dot` (`q . k`), "
        "`additive` (`v . tanh(Wq q + Wk k)`) or `none`.",
    )
    attention_heads: Size = Field(4, description="The number of attention heads; it must divide the decoder's size.")

    @pydantic.model_validator(mode="after")
    def _check_attention_heads(self) -> Self:
        if self.attention != "none" and self.decoder_width % self.attention_heads:
            raise ValueError(
                f"attention_heads={self.attention_heads} must divide the decoder's size, {self.decoder_width}"
            )
        return self


class TranslationModel(Seq2SeqModel):
    task, hub_task, config_class = "translation", "translation", TranslationConfig
    plain_metrics = TASKS[task].plain_metrics

    def __init__(self, config: TranslationConfig, tokenizer: SentenceTokenizer) -> None:
        super().__init__(config, tokenizer)
        size, input_size, output_size = config.decoder_width, self.encoder.input_size, self.encoder.output_size
        self.last, self.bridge = Pooling("last", output_size, config.bidirectional), Linear(output_size, size)
        # The memory includes each token's embedding, which helps with rare words (Nguyen and Chiang 2018).
        self.memory = None
        if config.attention != "none":
            self.memory = nn.Sequential(Linear(output_size + input_size, size), nn.LayerNorm(size))
        self.decoder = Decoder(config, input_size, config.attention, config.attention_heads)
        self._add_output_layer(size)

    def normalize_source(self, sentence: str) -> str:
        """Restore the usual case, in training and inference. Without a source language, case may be significant."""
        return restore_case(sentence, self.tokenizer) if self.config.source_language else sentence

    def encode(self, ids: Tensor, lengths: Tensor) -> DecoderState:
        vectors = self.encoder.embed(ids)
        output, state = self.encoder.backbone(vectors, lengths)
        output = self.encoder.apply_dropout(output)
        if self.memory is None:  # the summary is the decoder's only input, so it is normalized and dropped out
            return self.decoder.build_state(self.bridge(self.last(output, lengths)).tanh())
        last = unpack_state(state)[0][-1 - self.config.bidirectional :]
        summary = self.bridge(last.transpose(0, 1).flatten(1)).tanh()
        memory = self.memory(torch.cat([output, vectors], 2))
        return self.decoder.build_state(summary, memory, make_token_mask(lengths, ids))

    def search(
        self, sources: Sequence[Sequence[int]], settings: BeamSearchConfig, max_new_tokens: int = sys.maxsize
    ) -> list[list[Hypothesis]]:
        """Return each source's translations, best first."""
        ids, lengths = pad_sequences(sources)
        max_lengths = [min(max_new_tokens, MAX_LENGTH_RATIO * len(source) + EXTRA_TOKENS) for source in sources]
        return self.run_beam_search(self.encode(ids.to(self.bias.device), lengths), max_lengths, settings)

    def compute_attention(self, ids: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
        """Compute the last layer's attention weights, averaged over heads: (batch, time, source)."""
        state = self.encode(ids, lengths)
        _, queries = self._decode(state, targets, target_lengths)
        last: Any = self.decoder.attentions[-1]
        return last.compute_weights(queries, state.memories[-1]).float().mean(1)

    def get_resizable_axes(self) -> ResizableAxes:
        tokens, axes = self.tokenizer.tokens, super().get_resizable_axes()
        if self.encoder.embedding is None:
            states = [f"state {index}" for index in range(self.encoder.output_size)]
            axes["memory.0.weight"] = {1: states + tokens}
        return axes

    def get_languages(self) -> tuple[str, ...]:
        codes = map(get_language_code, (self.config.source_language, self.config.target_language))
        return tuple(dict.fromkeys(filter(None, codes)))

    def describe_outputs(self) -> str:
        config = self.config
        attention = "no attention" if config.attention == "none" else f"{config.attention} attention"
        decoder = f"Decoder: {config.decoder_layers} x {config.decoder_width}, with {attention}."
        if config.source_language and config.target_language:
            decoder = f"It translates from {config.source_language} to {config.target_language}. {decoder}"
        return f"{decoder} It searches with a beam of {config.num_beams}. {super().describe_outputs()}"
