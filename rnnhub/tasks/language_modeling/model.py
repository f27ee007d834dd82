"""A recurrent language model, with tied weights (Press and Wolf 2017)."""

from typing import ClassVar, Self

import pydantic
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from rnnhub.kernels.lengths import make_token_index, make_token_mask
from rnnhub.kernels.transfer import to_device
from rnnhub.models.backbone import Rate
from rnnhub.models.configuration import TextModelConfig
from rnnhub.models.encoder import TextEncoder
from rnnhub.models.lm_head import LMHeadModel
from rnnhub.nn.linear import linear
from rnnhub.nn.output_loss import compute_output_loss, compute_token_losses, select_targets
from rnnhub.nn.stack import State
from rnnhub.tasks import TASKS
from rnnhub.tasks.language_modeling.ngram import NgramModel
from rnnhub.text.reversible import ReversibleTokenizer


class LanguageModelingConfig(TextModelConfig):
    """The config of a recurrent language model."""

    bidirectional: bool = Field(False, description="Must be false, because a language model is causal.")
    tie_weights: bool = Field(
        True, description="Use the embedding table as the output layer, after a projection if `hidden_size` differs."
    )
    activation_penalty: NonNegativeFloat = Field(
        0.0, description="The loss weight of the last layer's mean squared output, after dropout."
    )
    temporal_penalty: NonNegativeFloat = Field(
        0.0, description="The loss weight of the mean squared difference between consecutive outputs, before dropout."
    )
    label_smoothing: Rate = Field(0.0, description="The target probability mass that is spread over the vocabulary.")

    @pydantic.model_validator(mode="after")
    def _check_causality(self) -> Self:
        if self.bidirectional or self.norm == "batch":
            raise ValueError("bidirectional layers and batch norm would leak future tokens to a language model")
        if self.embeddings:
            raise ValueError("a language model cannot start from embeddings, because their tokenizer is not reversible")
        return self


class LanguageModelingModel(LMHeadModel):
    task, hub_task, config_class = "language_modeling", "text-generation", LanguageModelingConfig
    plain_metrics = TASKS[task].plain_metrics
    task_description = "language modeling"
    tokenizer_class = ReversibleTokenizer
    variants: ClassVar = {"ngram": NgramModel}
    tokenizer: ReversibleTokenizer

    def __init__(self, config: LanguageModelingConfig, tokenizer: ReversibleTokenizer) -> None:
        super().__init__(config, tokenizer)
        self.encoder = TextEncoder(config, tokenizer.size)
        self._add_output_layer(config.hidden_size)
        if (table := self.encoder.embedding) is not None and not table.weight.is_meta:
            # In a tied output layer, entries of unit variance would give huge initial logits.
            nn.init.normal_(table.weight, std=table.embedding_dim**-0.5)

    def forward(self, ids: Tensor, lengths: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Compute the next-token logits at every position.

        Args:
            ids: (batch, time)
            lengths: (batch,)
            state: the state that an earlier call returned; zeros if None.

        Returns:
            The logits (batch, time, vocabulary) and the final state.
        """
        output, state = self.encoder(ids, lengths, state)
        return linear(*self._get_output_operands(output)).float(), state

    def compute_next_logits(self, ids: Tensor, lengths: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Compute `forward` for only each row's last token: (batch, vocabulary)."""
        output, state = self.encoder(ids, lengths, state)
        last = output[torch.arange(len(ids), device=ids.device), to_device(lengths, ids.device) - 1]
        return linear(*self._get_output_operands(last)).float(), state

    def step(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Decode one token per row, as a `decoding.sampling.Scorer`.

        Args:
            tokens: (batch,)
            state: the state that an earlier call returned; zeros if None.

        Returns:
            The next-token logits (batch, vocabulary) and the new state.
        """
        output, state = self.encoder.backbone(self.encoder.embed(tokens[:, None]), None, state)
        return linear(*self._get_output_operands(output[:, 0])).float(), state

    def compute_token_nll(
        self, ids: Tensor, lengths: Tensor, targets: Tensor, state: State | None = None
    ) -> tuple[Tensor, State]:
        """Compute each target's negative log-likelihood (batch, time), with zeros at padding and no gradient."""
        output, state = self.encoder(ids, lengths, state)
        valid_index = make_token_index(lengths, ids)
        operands = self._get_output_operands(output.flatten(0, 1)[valid_index])
        losses = compute_token_losses(*operands, targets.flatten()[valid_index])
        padded = losses.new_zeros(ids.shape)
        padded.view(-1)[valid_index] = losses
        return padded, state

    def compute_loss(
        self, ids: Tensor, lengths: Tensor, targets: Tensor, state: State | None = None
    ) -> tuple[Tensor, State]:
        """Sum the loss over `targets` (batch, time), with the activation penalties of Merity et al. 2018."""
        config, (valid_index, targets) = self.config, select_targets(targets, lengths)
        output, state = self.encoder.backbone(self.encoder.embed(ids), lengths, state)
        dropped = self.encoder.apply_dropout(output).flatten(0, 1)[valid_index]
        loss = compute_output_loss(*self._get_output_operands(dropped), targets, config.label_smoothing)
        if config.activation_penalty:
            loss = loss + config.activation_penalty * dropped.float().square().mean(1).sum()
        if config.temporal_penalty:
            differences = output.float().diff(dim=1).square().mean(2)
            loss = loss + config.temporal_penalty * differences.where(make_token_mask(lengths, ids)[:, 1:], 0).sum()
        return loss, state

    def _get_output_operands(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output layer's input, weight and bias."""
        return self.projection(output), *self._get_output_weights()
