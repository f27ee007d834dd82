"""The base classes of every model's config."""

from typing import ClassVar

from pydantic import Field

from rnnhub.hub.serialization import StorageDtype
from rnnhub.models.encoder import EncoderConfig
from rnnhub.utils.settings import Settings


class PretrainedConfig(Settings):
    """The fields that every model's config has."""

    inferred_fields: ClassVar[set[str]] = set()  # inferred from the data; a recipe cannot set them
    storage: StorageDtype = Field(
        "float32", description="The dtype of saved matrices: `float16`, or `int8` with per-row scales for large ones."
    )


class TextModelConfig(PretrainedConfig, EncoderConfig):
    """The config of a model with a text encoder."""


class EncoderOnlyConfig(TextModelConfig):
    """The config of a text model that generates no text, so its tokenizer need not be reversible."""

    case_marks: bool = Field(
        False, description="With lowercase subwords, append a marker token to each word that had capital letters."
    )
