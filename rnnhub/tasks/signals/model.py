"""A recurrent classifier or regressor for (time, columns) arrays."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from rnnhub.data.timeseries.scaling import FeatureStatistics
from rnnhub.kernels.lengths import Lengths, make_token_mask, resolve_lengths
from rnnhub.models.backbone import Backbone, ResizableAxes, Size
from rnnhub.models.numeric import NumericConfig, NumericModel
from rnnhub.nn.hierarchy import Hierarchy, fixed_segments
from rnnhub.nn.missing_values import RegressionLoss, fill_missing_values
from rnnhub.nn.pooling import Pooling, PoolingType
from rnnhub.nn.regularizers import apply_dropout
from rnnhub.tasks import TASKS
from rnnhub.utils.errors import RnnhubError


class SignalsConfig(NumericConfig):
    """The config of a classifier or regressor of numeric sequences."""

    inferred_fields: ClassVar[set[str]] = {"columns", "labels", "targets"}
    labels: tuple[str, ...] = Field((), description="The label names, inferred from the training data.")
    targets: tuple[FeatureStatistics, ...] = Field((), description="Each regression target's name and statistics.")

    pooling: PoolingType = Field("max", description="The pooling over steps: `last`, `max`, `mean` or `attention`.")
    segments: Size | None = Field(
        None, description="The number of steps per segment of a hierarchical model, for very long sequences."
    )
    sequence_pooling: PoolingType = Field("attention", description="The pooling over segments.")
    loss: RegressionLoss = Field("mse", description="The regression loss: `mse` or `mae`.")


class SignalsModel(NumericModel):
    task, hub_task, config_class = "signals", "other", SignalsConfig
    plain_metrics = TASKS[task].plain_metrics
    task_description = "sequences of numbers"
    example = "sequence.csv"

    def __init__(self, config: SignalsConfig, tokenizer: Any = None) -> None:
        if bool(config.labels) == bool(config.targets):
            raise RnnhubError("A model needs either labels or targets.")
        super().__init__(config)
        self.output_names = list(config.labels) or [target.name for target in config.targets]
        # Missingness may be informative, so columns with missing training values get an indicator feature.
        self.missing_flag_columns = [index for index, column in enumerate(config.columns) if column.gaps]
        input_size = len(self.column_names) + len(self.missing_flag_columns)
        self.rnn = Backbone.from_config(config, input_size)
        self.pooling = Pooling(config.pooling, self.rnn.output_size, config.bidirectional)
        self.hierarchy = Hierarchy(self.rnn.top_layer, config.sequence_pooling) if config.segments else None
        self.head = nn.Linear(self.rnn.output_size, len(self.output_names))

    def forward(self, values: Tensor, lengths: Lengths = None) -> Tensor:
        """Classify or regress each sequence.

        Args:
            values: (batch, time, columns), standardized, with NaN for missing values.
            lengths: (batch,)

        Returns:
            Logits (batch, labels), or standardized predictions (batch, targets).
        """
        lengths = resolve_lengths(values, lengths)
        x = values
        if not values.is_cpu or values.isnan().any():  # padding must not fill a leading NaN
            x = fill_missing_values(values.where(make_token_mask(lengths, values)[..., None], torch.nan))
        if self.missing_flag_columns:
            x = torch.cat([x, *(values[..., index, None].isnan() for index in self.missing_flag_columns)], 2)
        if self.hierarchy is not None:
            pooled = self.hierarchy(self.rnn, self.pooling, x, fixed_segments(lengths, self.config.segments))
            return self.head(pooled).float()
        pooled = self.pooling(self.rnn(x, lengths=lengths)[0], lengths)
        return self.head(apply_dropout(pooled, self.config.dropout, self.training)).float()

    def get_resizable_axes(self) -> ResizableAxes:
        flag_names = [f"{self.column_names[index]} is missing" for index in self.missing_flag_columns]
        axes = self.rnn.get_input_axes("rnn", self.column_names + flag_names)
        return axes | {name: {0: self.output_names} for name in ("head.weight", "head.bias")}

    def describe_outputs(self) -> str:
        heading = "Labels" if self.config.labels else "Targets"
        return f"{super().describe_outputs()} {heading}: {', '.join(self.output_names)}."
