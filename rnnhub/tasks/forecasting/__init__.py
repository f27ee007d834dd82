"""Time series forecasting with prediction intervals."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.forecasting.data import ForecastingDataModule as ForecastingDataModule
    from rnnhub.tasks.forecasting.module import ForecastingModule as ForecastingModule

# Coverage is a rate, but is displayed among the errors.
register_task(
    Task(
        "forecasting",
        "Forecasting",
        aliases=("time-series-forecasting",),
        plain_metrics=("mse", "mae", "naive_mse", "naive_mae", "coverage_90"),
    )
)
