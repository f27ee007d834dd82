"""The base classes of text models that predict labels."""

from typing import Any, ClassVar

from pydantic import Field

from rnnhub.models.configuration import EncoderOnlyConfig
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.text.tokenizer import Tokenizer
from rnnhub.utils.errors import RnnhubError


class LabeledConfig(EncoderOnlyConfig):
    inferred_fields: ClassVar[set[str]] = {"labels"}
    labels: tuple[str, ...] = Field((), description="The label names, inferred from the training data.")


class LabeledModel(PreTrainedModel):
    def __init__(self, config: Any, tokenizer: Tokenizer) -> None:
        if not config.labels:
            raise RnnhubError("A model needs at least one label.")
        super().__init__(config, tokenizer)

    def describe_outputs(self) -> str:
        return f"Labels: {', '.join(self.config.labels)}."
