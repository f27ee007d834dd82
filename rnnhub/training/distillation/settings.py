"""A recipe's `distill` section."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationInfo, field_validator

from rnnhub.utils.settings import Settings

Copies = Annotated[float, Field(gt=0, le=1000)]


class DistillSettings(Settings):
    """The transfer text, the loss weights and the comparison of a distillation run."""

    loss_fields: ClassVar[set[str]] = {"temperature", "hint_weight", "gold_weight"}  # affect nothing that is cached

    copies: Copies | None = Field(
        None,
        description="Copies of the text, augmented above 1; if null, 1 to 20, to reach 2.5 million characters.",
    )
    texts: dict[str, Copies] = Field(
        default_factory=dict,
        description="Additional sources of text, whose labels are ignored: one, a list, or `{source: copies}`.",
    )
    sentences: bool = Field(False, description="Whether to split texts into passages of one to three sentences.")
    recased_copies: Annotated[float, Field(ge=0, le=1)] = Field(
        0.15,
        description="Fraction of passages repeated in lower or upper case, for a case-sensitive student.",
    )
    compare: tuple[str, ...] = Field((), description="Additional sources on which to compare student and teacher.")
    gold: bool = Field(True, description="Whether to read the data's gold labels.")
    gold_weight: NonNegativeFloat = Field(0.5, description="Weight of the task's loss on gold labels.")
    hint_weight: NonNegativeFloat = Field(0.5, description="Weight of the loss on the teacher's hidden states.")
    temperature: PositiveFloat = Field(2.0, description="Softmax temperature of the soft targets; an encoder has none.")

    @field_validator("texts", "compare", mode="before")
    @classmethod
    def _normalize_sources(cls, value: object, info: ValidationInfo) -> object:
        value = [value] if isinstance(value, str | Path) else value
        if not isinstance(value, list | tuple):
            return value
        return dict.fromkeys(map(str, value), 1) if info.field_name == "texts" else [*map(str, value)]
