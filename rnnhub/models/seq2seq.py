"""An encoder-decoder model with one vocabulary and embedding table for the source, target and output layer."""

import abc
import functools
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
import pydantic
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from rnnhub.decoding.beam import BeamSearchConfig, Hypothesis, beam_search
from rnnhub.kernels.lengths import make_token_index
from rnnhub.models.backbone import Rate, ResizableAxes
from rnnhub.models.configuration import TextModelConfig
from rnnhub.models.decoder import Decoder, DecoderConfig, DecoderState
from rnnhub.models.encoder import TextEncoder, VocabSize
from rnnhub.models.lm_head import LMHeadModel
from rnnhub.nn.decode_step import compile_decode_step
from rnnhub.nn.linear import linear
from rnnhub.nn.output_loss import compute_output_loss, compute_token_losses, select_targets
from rnnhub.nn.regularizers import NormType
from rnnhub.text.reversible import SentenceTokenizer
from rnnhub.utils.errors import RnnhubError

# The output bias of a token that occurs in no training target. Training and beam search exclude such tokens from the
# output layer, which is faster and leaves the embeddings of source-only tokens to the encoder.
UNUSED_TOKEN_BIAS = -50.0

MaxLength = Annotated[int, Field(ge=8, le=1024)]


class Seq2SeqConfig(TextModelConfig, DecoderConfig, BeamSearchConfig):
    """The config of an encoder-decoder model."""

    vocab_size: VocabSize = Field(8000, description="The maximum number of tokens, shared by sources and targets.")
    locked_dropout: bool = Field(False, description="Use one dropout mask per sequence for all time steps.")
    norm: NormType | None = Field("layer", description="The normalization in each encoder layer: `batch` or `layer`.")
    tie_weights: bool = Field(True, description="Use the embedding table as the output layer's weight.")
    max_length: MaxLength = Field(128, description="The maximum length of a sentence in tokens.")
    label_smoothing: Rate = Field(0.1, description="The target probability mass that is spread over the vocabulary.")
    teacher_forcing: Annotated[float, Field(ge=0, le=1)] = Field(
        1.0,
        description="The probability that a decoder step receives the target token instead of its own prediction; "
        "below 1, each batch takes an extra step-by-step pass.",
    )

    @pydantic.model_validator(mode="after")
    def _check_tokenizer(self) -> Self:
        if self.embeddings:
            raise ValueError("a decoder cannot start from embeddings, because their tokenizer is not reversible")
        return self


class Seq2SeqModel(LMHeadModel, abc.ABC):
    """An encoder-decoder model. A sentence's ids end with the newline token, which is also the start token."""

    tokenizer_class = SentenceTokenizer
    tokenizer: SentenceTokenizer
    decoder: Decoder

    def __init__(self, config: Seq2SeqConfig, tokenizer: SentenceTokenizer) -> None:
        super().__init__(config, tokenizer)
        self.encoder = TextEncoder(config, tokenizer.size, is_tied=True)

    @abc.abstractmethod
    def encode(self, ids: Tensor, lengths: Tensor) -> DecoderState:
        """Encode `ids` (batch, source) of `lengths` (batch,) into the decoder's initial state."""

    def forward(self, ids: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
        """Compute the logits of each target position with teacher forcing.

        Args:
            ids: (batch, source)
            lengths: (batch,)
            targets: (batch, time)
            target_lengths: (batch,)

        Returns:
            (batch, time, vocabulary)
        """
        stream, _ = self._decode(self.encode(ids, lengths), targets, target_lengths)
        return linear(self._apply_readout(stream), *self._get_output_weights())

    def step(
        self, tokens: Tensor, state: DecoderState, output_weights: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, DecoderState]:
        """Decode one token per row, as a `decoding.sampling.Scorer`. `output_weights` restricts the vocabulary."""
        stream, state, _ = self.decoder(self.encoder.embed(tokens[:, None]), state)
        return linear(self._apply_readout(stream[:, 0]), *output_weights or self._get_output_weights()), state

    def run_beam_search(
        self, state: DecoderState, max_lengths: Sequence[int], config: BeamSearchConfig
    ) -> list[list[Hypothesis]]:
        """Return each source's hypotheses, best first, of at most its entry of `max_lengths` tokens."""
        vocabulary = self.get_target_vocabulary()
        tokens = vocabulary.numpy(force=True)
        get_weights = functools.cache(lambda: self._get_output_weights(vocabulary))
        compiled_step, state = compile_decode_step(self, lambda ids, state: self.step(ids, state, get_weights()), state)

        def score_tokens(indices: Tensor, state: Any) -> tuple[Tensor, Any]:
            return compiled_step(vocabulary.take(indices), state)

        end_index = np.flatnonzero(tokens == self.tokenizer.newline).item()
        banned_indices = np.flatnonzero(tokens == self.tokenizer.unknown_id).tolist()
        logits, state = score_tokens(vocabulary.new_full((len(max_lengths),), end_index), state)
        if not all(results := beam_search(score_tokens, logits, state, max_lengths, end_index, config, banned_indices)):
            raise RnnhubError("The model's scores are not finite. Try precision=float32, or a lower optim.lr.")
        return [[Hypothesis(tokens[indices].tolist(), score) for indices, score in beam] for beam in results]

    def decode_hypothesis(self, hypothesis: Hypothesis) -> str:
        return " ".join("".join(self.tokenizer.decode_pieces(hypothesis.tokens)).split())

    def get_target_vocabulary(self) -> Tensor:
        """Return the ids of the tokens that occur in some training target, in ascending order."""
        token_ids = np.flatnonzero(self.bias.float().numpy(force=True) != UNUSED_TOKEN_BIAS)
        return torch.from_numpy(token_ids).to(self.bias.device)

    def compute_token_nll(self, ids: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
        """Compute the negative log-likelihood of each valid target token, flattened, without gradients."""
        stream, _ = self._decode(self.encode(ids, lengths), targets, target_lengths)
        valid_index = make_token_index(target_lengths, targets)
        hidden = self._apply_readout(stream.flatten(0, 1)[valid_index])
        return compute_token_losses(hidden, *self._get_output_weights(), targets.flatten()[valid_index])

    def compute_loss(
        self, ids: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor, vocabulary: Tensor | None = None
    ) -> Tensor:
        """Compute the loss summed over target tokens. The sorted token ids `vocabulary` restrict the softmax."""
        state = self.encode(ids, lengths)
        inputs = targets if self.config.teacher_forcing == 1 else self._sample_decoder_inputs(state, targets)
        stream, _ = self._decode(state, inputs, target_lengths)
        classes = targets if vocabulary is None else torch.searchsorted(vocabulary, targets.contiguous())
        valid_index, classes = select_targets(classes, target_lengths)
        hidden = self._apply_readout(stream.flatten(0, 1)[valid_index])
        return compute_output_loss(hidden, *self._get_output_weights(vocabulary), classes, self.config.label_smoothing)

    @torch.no_grad()
    def _sample_decoder_inputs(self, state: DecoderState, targets: Tensor) -> Tensor:
        """Keep each target with probability `teacher_forcing`, and otherwise use the decoder's argmax."""
        inputs, tokens = targets.clone(), torch.full_like(targets[:, 0], self.tokenizer.newline)
        is_forced = torch.rand(targets.shape, device=targets.device) < self.config.teacher_forcing
        for time in range(targets.shape[1] - 1):
            logits, state = self.step(tokens, state)
            inputs[:, time] = tokens = targets[:, time].where(is_forced[:, time], logits.argmax(1))
        torch.clear_autocast_cache()  # otherwise the next pass would reuse casts that have no gradient
        return inputs

    def _decode(self, state: DecoderState, targets: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the decoder's residual stream and last queries, with the shifted `targets` as its input."""
        inputs = F.pad(targets[:, :-1], (1, 0), value=self.tokenizer.newline)
        stream, _, queries = self.decoder(self.encoder.embed(inputs), state, lengths)
        return stream, queries

    def _apply_readout(self, stream: Tensor) -> Tensor:
        return self.projection(self.decoder.apply_readout(stream))

    def get_resizable_axes(self) -> ResizableAxes:
        axes = super().get_resizable_axes()
        if self.encoder.embedding is None:
            axes |= self.decoder.get_token_axes("decoder", self.tokenizer.tokens)
        return axes
