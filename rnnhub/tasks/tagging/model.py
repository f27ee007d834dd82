"""A recurrent tagger with a CRF or a softmax, and an optional intent classifier.

It tags the tokenizer's words, and a corpus word such as "U.S." may consist of several. It thus always learns spans:
BIOES for entities, and a B- and an I- form of each plain tag.
"""

from typing import ClassVar, Self

import numpy as np
import pydantic
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.transfer import get_device_constant
from rnnhub.models.backbone import HiddenStates, ResizableAxes
from rnnhub.models.encoder import TextEncoder
from rnnhub.models.labeled import LabeledConfig, LabeledModel
from rnnhub.nn.crf import CRF
from rnnhub.nn.linear import Linear
from rnnhub.tasks.tagging.intents import IntentHead
from rnnhub.tasks.tagging.preprocessing import get_inner_scheme, list_tags
from rnnhub.text.schemes import Scheme, Span, to_spans
from rnnhub.text.tokenizer import Tokenizer
from rnnhub.utils.errors import RnnhubError

MAX_TAGS = 4096  # a CRF's time and memory are quadratic in the number of tags
CONTINUATION_PENALTY = 1e4  # excludes a tag but keeps the loss finite


class TaggingConfig(LabeledConfig):
    inferred_fields: ClassVar[set[str]] = {"labels", "intents"}
    intents: tuple[str, ...] = Field((), description="The intent names, inferred from the training data.")
    crf: bool = Field(
        True, description="Train a CRF instead of a per-word softmax; both decode only valid tag sequences."
    )
    feed_back_tags: bool = Field(False, description="Use the tag distribution as the Jordan cell's memory.")
    split_lines: bool = Field(
        True, description="End spans at line breaks and tabs; disabled if over 10% of a label's spans cross one."
    )
    scheme: Scheme = Field("BIO", description="The tag scheme of the training data and of `pipeline.tag`.")

    @pydantic.model_validator(mode="after")
    def _check_tag_feedback(self) -> Self:
        if self.feed_back_tags and (self.cell != "jordan" or self.residual):
            raise ValueError("feed_back_tags needs the jordan cell, without residual blocks")
        return self


class TaggingModel(LabeledModel):
    task, hub_task, config_class = "tagging", "token-classification", TaggingConfig

    def __init__(self, config: TaggingConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.has_plain_tags = config.scheme == "plain"
        self.inner_scheme, self.tags = get_inner_scheme(config), list_tags(config)
        if len(self.tags) > MAX_TAGS:
            raise RnnhubError(
                f"{len(config.labels):,} labels need {len(self.tags):,} tags, and the limit is {MAX_TAGS:,}."
            )
        if config.feed_back_tags:
            config = config.replace(readout_size=len(self.tags))
        self.encoder = TextEncoder(config, tokenizer.size)
        self.head = None if config.feed_back_tags else Linear(self.encoder.output_size, len(self.tags))
        self.crf = CRF(self.tags, learn_transitions=config.crf)
        continues_span = np.array([tag.startswith(("I-", "E-")) or tag in ("I", "E") for tag in self.tags], np.float32)
        self._continuation_penalties = torch.from_numpy(CONTINUATION_PENALTY * continues_span)  # never on "meta"
        self.intent = None
        if config.intents:
            self.intent = IntentHead(self.encoder.output_size, len(config.intents), len(self.tags))

    def forward(
        self, ids: Tensor, lengths: Tensor, bounds: Tensor, *, output_hidden_states: bool = False
    ) -> Tensor | tuple[Tensor, HiddenStates]:
        """Compute each word's emission scores.

        Args:
            ids: (batch, time)
            lengths: (batch,)
            bounds: (batch, words + 1); word i consists of the tokens `bounds[i]:bounds[i + 1]`.
            output_hidden_states: also return the encoder's hidden states.

        Returns:
            The emissions (batch, words, tags) and, if requested, each encoder layer's output (batch, time, size).
        """
        if not output_hidden_states:
            return self.compute_joint_scores(ids, lengths, bounds)[0]
        output, _, hidden_states = self.encoder(ids, lengths, output_hidden_states=True)
        return self._apply_heads(output, lengths, bounds)[0], hidden_states

    def compute_joint_scores(self, ids: Tensor, lengths: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor | None]:
        """Compute the emissions of `forward`, and the intent logits (batch, intents) if the model has intents."""
        return self._apply_heads(self.encoder(ids, lengths)[0], lengths, bounds)

    def _apply_heads(self, output: Tensor, lengths: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor | None]:
        scores = self._apply_cell_readout(output) if self.head is None else self.head(output)
        # The forward direction has seen the whole word at its last token, and the backward one at its first.
        ends = torch.stack([bounds[:, :-1], bounds[:, 1:] - 1]).clamp(0, output.shape[1] - 1)
        indices = ends[..., None].expand(-1, -1, -1, len(self.tags))
        emissions = scores.float().expand(2, -1, -1, -1).gather(2, indices).mean(0)
        if self.intent is None:
            return emissions, None
        logits, tag_bias = self.intent(output, lengths)
        return emissions + tag_bias[:, None], logits

    def _apply_cell_readout(self, output: Tensor) -> Tensor:
        """Compute the Jordan cell's readout logits, summed over directions."""
        directions: list = self.encoder.backbone.top_layer.get_weights(self.config.num_layers - 1)
        halves = zip(output.chunk(len(directions), dim=-1), directions, strict=True)
        return torch.stack([F.linear(half, w.weight_readout, w.bias_readout) for half, w in halves]).sum(0)

    def forbid_continuation(self, emissions: Tensor, is_line_start: Tensor) -> Tensor:
        """Penalize the tags that continue a span at the first word of a line.

        Args:
            emissions: (batch, words, tags)
            is_line_start: (batch, words or more), of zeros and ones.
        """
        penalties = get_device_constant(self._continuation_penalties, emissions.device)
        return emissions - is_line_start[:, : emissions.shape[1], None] * penalties

    def compute_loss(self, emissions: Tensor, tags: Tensor, word_counts: Tensor) -> Tensor:
        """Sum the NLL of `tags` (batch, words or more) under `emissions` (batch, words, tags) over valid words."""
        tags = tags[:, : emissions.shape[1]]
        if self.config.crf:
            return self.crf.nll(emissions, tags, lengths=word_counts).sum()
        log_probs = emissions.log_softmax(-1).gather(2, tags[..., None])[..., 0]
        return -log_probs.where(make_token_mask(word_counts, log_probs), 0).sum()

    def decode(self, emissions: Tensor, word_counts: Tensor) -> tuple[Tensor, list[list[Span]]]:
        """Return the best valid tag sequences (batch, words) and their spans."""
        best_tags = self.crf.viterbi(emissions, lengths=word_counts)
        names, rows = self.tags, zip(best_tags.tolist(), word_counts.tolist(), strict=True)
        return best_tags, [to_spans([names[tag] for tag in row[:count]], self.inner_scheme) for row, count in rows]

    def describe_outputs(self) -> str:
        intents = f" Intents, which parse(text) gives with the slots: {', '.join(self.config.intents)}."
        return super().describe_outputs() + intents * bool(self.config.intents)

    def get_resizable_axes(self) -> ResizableAxes:
        rows = ["head.weight", "head.bias", "crf.start_transitions", "crf.end_transitions"]
        intents = list(self.config.intents)
        axes = {"crf.transitions": {0: self.tags, 1: self.tags}, "intent.tag_bias": {0: intents, 1: self.tags}}
        axes |= {f"intent.scorer.{name}": {0: intents} for name in ("weight", "bias")}
        if self.config.feed_back_tags:
            rows += [name for name in self.state_dict() if "_readout_" in name]
            axes |= {name: {1: self.tags} for name in self.state_dict() if "weight_hh_" in name}
        return super().get_resizable_axes() | axes | {name: {0: self.tags} for name in rows}
