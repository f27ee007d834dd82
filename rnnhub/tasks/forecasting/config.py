"""The config of a forecasting model."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from rnnhub.models.backbone import Size
from rnnhub.models.numeric import NumericConfig
from rnnhub.nn.missing_values import RegressionLoss

MAX_FORECAST_VALUES = 2**28  # in memory during one forecast


class ForecastingConfig(NumericConfig):
    """The window, horizon and network of a forecasting model."""

    inferred_fields: ClassVar[set[str]] = {"columns", "step_seconds"}
    bidirectional: ClassVar[bool] = False  # type: ignore[misc]
    step_seconds: PositiveFloat | None = Field(None, description="The training series' time step, in seconds.")

    kind: Literal["rnn", "linear", "mlp", "latent"] = Field(
        "rnn", description="The network: SegRNN (`rnn`), `linear`, `mlp`, or a `latent` autoregressive model."
    )
    window: Size = Field(96, description="The number of past steps in the input.")
    horizon: Annotated[int, Field(ge=1, le=4096)] = Field(12, description="The number of steps forecast at once.")
    centre: Literal["last", "mean", "none"] = Field(
        "last", description="The offset subtracted from a window and added to its forecast: `last`, `mean` or `none`."
    )
    joint: bool = Field(
        False, description="Model the columns jointly instead of separately; fine-tuning then needs the same columns."
    )
    loss: RegressionLoss = Field("mae", description="The loss, `mae` or `mse`; a latent model uses neither.")

    segment: Size = Field(12, description="The number of values per recurrent step, such as the season's length.")
    cell: str = Field("gru", description="The name of a built-in or registered cell, for `rnn` and `latent`.")
    latent_size: Size = Field(16, description="The size of a latent model's latent vector.")
    samples: Annotated[int, Field(ge=2, le=10_000)] = Field(
        100, description="The number of seeded sample paths in a latent model's forecast."
    )

    @model_validator(mode="after")
    def _check_value_count(self) -> Self:
        """Bound the memory: the weights need not grow with `window` or `samples`, so the file size does not."""
        if self.value_count > MAX_FORECAST_VALUES:
            raise ValueError(
                f"a forecast would hold {self.value_count:,} values, and the limit is {MAX_FORECAST_VALUES:,}; "
                "lower model.window, model.horizon or model.samples"
            )
        return self

    @property
    def width(self) -> int:
        """The number of columns in one input series."""
        return len(self.columns) if self.joint else 1

    @property
    def horizon_segments(self) -> int:
        return -(-self.horizon // self.segment)

    @property
    def value_count(self) -> int:
        """The approximate number of values that one forecast keeps in memory."""
        paths = self.samples * (self.horizon + self.hidden_size) if self.kind == "latent" else self.horizon
        return len(self.columns) * (self.window + paths)
