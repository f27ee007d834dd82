"""The base classes of models with numeric inputs, which have no tokenizer."""

from typing import Any, ClassVar

from pydantic import Field

from rnnhub.data.timeseries.scaling import FeatureStatistics
from rnnhub.models.backbone import BackboneConfig, Rate, ResizableAxes, Size
from rnnhub.models.configuration import PretrainedConfig
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.utils.errors import RnnhubError


class NumericConfig(PretrainedConfig, BackboneConfig):
    inferred_fields: ClassVar[set[str]] = {"columns"}
    columns: tuple[FeatureStatistics, ...] = Field((), description="Each input column's name and training statistics.")
    hidden_size: Size = Field(64, description="The number of hidden units per direction.")
    dropout: Rate = Field(0.1, description="The dropout probability between layers and before the output layer.")
    locked_dropout: bool = Field(False, description="Use one dropout mask per sequence for all time steps.")


class NumericModel(PreTrainedModel):
    tokenizer_class = None
    input_modality = "numbers"

    def __init__(self, config: Any, tokenizer: Any = None) -> None:
        if not config.columns:
            raise RnnhubError("A model needs at least one column.")
        super().__init__(config, tokenizer)
        self.column_names = [column.name for column in config.columns]

    def get_resizable_axes(self) -> ResizableAxes:
        return {}

    def describe_outputs(self) -> str:
        return f"Columns: {', '.join(self.column_names)}."
