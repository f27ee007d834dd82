"""A recurrent text classifier."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, Field, PositiveFloat, field_validator, model_validator
from torch import Tensor, nn

from rnnhub.models.backbone import Backbone, HiddenStates, ResizableAxes
from rnnhub.models.encoder import TextEncoder
from rnnhub.models.labeled import LabeledConfig, LabeledModel
from rnnhub.models.windowed_hierarchy import WindowedHierarchy
from rnnhub.nn.hierarchy import Hierarchy, fixed_segments
from rnnhub.nn.pooling import Pooling, PoolingType
from rnnhub.nn.windows import compute_attention, encode_and_pool, needs_windows
from rnnhub.tasks.classification.segments import Segments, encode_texts
from rnnhub.text.tokenizer import Tokenizer
from rnnhub.utils.errors import RnnhubError

LabelName = Annotated[str, BeforeValidator(str)]  # YAML reads the labels 0 and 1 as numbers


class ClassificationConfig(LabeledConfig):
    pooling: PoolingType = Field("max", description="The pooling over tokens: `last`, `max`, `mean` or `attention`.")
    segments: Segments = Field(
        None, description="The segments of a hierarchical encoder: `sentences` or a number of tokens; flat if null."
    )
    document_pooling: PoolingType = Field("attention", description="The pooling over segments.")
    multi_label: bool = Field(
        False, description="Score each label independently; enabled if a training row has zero or several labels."
    )
    class_weights: Literal["balanced"] | dict[LabelName, PositiveFloat] | None = Field(
        None, description="Each label's weight in the loss: `balanced`, or a mapping such as `{urgent: 5}`."
    )

    @field_validator("segments", mode="before")
    @classmethod
    def _check_segments(cls, value: Any) -> Any:
        if value not in (None, "sentences") and not (type(value) is int and 0 < value < 2**31):
            raise ValueError("it must be sentences, a positive number of tokens, or null for a flat encoder")
        return value

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if self.segments is None and self.document_pooling != "attention":
            raise ValueError("model.document_pooling needs model.segments; a flat encoder has only model.pooling")
        return self


class ClassificationModel(LabeledModel):
    task, hub_task, config_class = "classification", "text-classification", ClassificationConfig
    temperature: Tensor

    def __init__(self, config: ClassificationConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.encoder = TextEncoder(config, tokenizer.size)
        self.pooling = Pooling(config.pooling, self.encoder.output_size, config.bidirectional)
        top_layer = self.encoder.backbone.top_layer
        self.hierarchy = Hierarchy(top_layer, config.document_pooling) if config.segments else None
        self.head = nn.Linear(self.encoder.output_size, len(config.labels))
        self.register_buffer("temperature", torch.ones(()))  # calibrated on the validation split

    def encode(self, texts: Sequence[str]) -> list[dict[str, list[int]]]:
        """Return each text's "ids" and, if the segments are sentences, its "segment_lengths"."""
        return encode_texts(self.tokenizer, texts, self.config.segments)

    def forward(
        self, ids: Tensor, lengths: Tensor, segment_lengths: Tensor | None = None, *, output_hidden_states: bool = False
    ) -> Tensor | tuple[Tensor, HiddenStates]:
        """Compute the uncalibrated logits.

        Args:
            ids: (batch, time)
            lengths: (batch,)
            segment_lengths: (batch, sentences), padded with zeros; required if the segments are sentences.
            output_hidden_states: also return the hidden states of a flat encoder.

        Returns:
            The logits (batch, labels) and, if requested, each encoder layer's output (batch, time, size).
        """
        if output_hidden_states:
            if self.hierarchy is not None:
                raise RnnhubError("output_hidden_states requires a flat encoder; set model.segments to null.")
            output, _, hidden_states = self.encoder(ids, lengths, output_hidden_states=True)
            return self.head(self.pooling(output, lengths)).float(), hidden_states
        if self.hierarchy is None:
            return self.head(encode_and_pool(self.encoder, self.encoder.backbone, self.pooling, ids, lengths)).float()
        if needs_windows(ids):
            return self.head(self._map_rows(WindowedHierarchy.pool, ids, lengths, segment_lengths)).float()
        return self.head(self.hierarchy(*self._get_hierarchy_inputs(ids, lengths, segment_lengths))).float()

    def compute_token_attention(self, ids: Tensor, lengths: Tensor, segment_lengths: Tensor | None = None) -> Tensor:
        """Compute each token's attention weight (batch, time). Every pooling must be attention."""
        if self.hierarchy is None:
            return compute_attention(self.encoder, self.encoder.backbone, self.pooling, ids, lengths)
        if needs_windows(ids):
            return self._map_rows(WindowedHierarchy.compute_step_attention, ids, lengths, segment_lengths)
        return self.hierarchy.compute_step_attention(*self._get_hierarchy_inputs(ids, lengths, segment_lengths))

    def segment_attention(self, ids: Tensor, lengths: Tensor, segment_lengths: Tensor | None = None) -> Tensor:
        """Compute each segment's attention weight (batch, segments), in a hierarchical model."""
        assert self.hierarchy is not None
        if needs_windows(ids):
            return self._map_rows(WindowedHierarchy.compute_segment_attention, ids, lengths, segment_lengths)
        return self.hierarchy.segment_attention(*self._get_hierarchy_inputs(ids, lengths, segment_lengths))

    def _get_hierarchy_inputs(
        self, ids: Tensor, lengths: Tensor, segment_lengths: Tensor | None
    ) -> tuple[Backbone, Pooling, Tensor, Tensor]:
        segment_lengths = self._get_segment_lengths(lengths, segment_lengths)
        return self.encoder.backbone, self.pooling, self.encoder.embed(ids), segment_lengths

    def _map_rows(
        self,
        method: Callable[[WindowedHierarchy], Tensor],
        ids: Tensor,
        lengths: Tensor,
        segment_lengths: Tensor | None,
    ) -> Tensor:
        assert self.hierarchy is not None
        rows = zip(ids, self._get_segment_lengths(lengths, segment_lengths).cpu(), strict=True)
        hierarchies = (WindowedHierarchy(self.hierarchy, self.encoder, self.pooling, *row) for row in rows)
        return torch.stack([method(hierarchy) for hierarchy in hierarchies])

    def _get_segment_lengths(self, lengths: Tensor, segment_lengths: Tensor | None) -> Tensor:
        if self.config.segments != "sentences":
            return fixed_segments(lengths, self.config.segments)
        if segment_lengths is None:
            raise RnnhubError("This model reads sentences, so it needs the segment_lengths that model.encode gives.")
        return segment_lengths

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Compute the calibrated probabilities (batch, labels)."""
        logits = logits / self.temperature
        return logits.sigmoid() if self.config.multi_label else logits.softmax(-1)

    def describe_architecture(self) -> str:
        if (segments := self.config.segments) is None:
            return super().describe_architecture()
        unit = segments if segments == "sentences" else f"segments of {segments} tokens"
        layers, _, parameters = super().describe_architecture().rpartition("; ")
        return f"{layers}, and one more layer over the {unit}; {parameters}"

    def get_resizable_axes(self) -> ResizableAxes:
        label_axes = {name: {0: list(self.config.labels)} for name in ("head.weight", "head.bias")}
        return super().get_resizable_axes() | label_axes
