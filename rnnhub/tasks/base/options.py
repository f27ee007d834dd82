"""Call options that several tasks share."""

import contextlib
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from rnnhub.decoding.beam import BeamSearchConfig
from rnnhub.utils.settings import Settings


def _parse_top_k(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Replace the errors of the union's members with one message."""
    with contextlib.suppress(ValidationError):
        return validate(value)
    raise ValueError("top_k must be a positive integer, or None for all labels")


TopK = Annotated[PositiveInt | Literal["default"] | None, WrapValidator(_parse_top_k)]
Strings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
]


class TransformersOptions(Settings):
    """The batching arguments of transformers' pipelines, which are accepted so that existing calls work."""

    batch_size: int | None = Field(None, description="No effect; rnnhub.pipeline takes the batch size.")
    max_length: int | None = Field(None, description="No effect: texts are never truncated.")
    padding: bool | str = Field(False, description="No effect: a result does not depend on padding.")
    truncation: bool | str | None = Field(None, description="No effect: texts are never truncated.")


class LabelOptions(Settings):
    top_k: TopK = Field(
        "default",
        description="Return this many labels per input, best first; null returns all, `default` the predicted ones.",
    )


class VectorOptions(Settings):
    normalize: bool = Field(False, description="No effect: vectors always have unit length, or are zero.")


class BeamSearchOptions(Settings):
    num_beams: int | None = Field(
        None, ge=1, le=1024, description="The beam width; 1 is greedy search, and null is the model's setting."
    )
    length_penalty: float | None = Field(
        None, ge=0, le=10, description="The exponent of the length that divides a score; null is the model's setting."
    )
    max_new_tokens: int | None = Field(None, ge=1, description="The maximum number of output tokens per sentence.")

    def build_search_config(self, model_config: BeamSearchConfig) -> BeamSearchConfig:
        """Return these options with each None replaced by the value in `model_config`."""
        return BeamSearchConfig.model_construct(
            num_beams=self.num_beams or model_config.num_beams,
            length_penalty=model_config.length_penalty if self.length_penalty is None else self.length_penalty,
        )
