"""Classification and regression of numeric sequences."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.signals.data import SignalsDataModule as SignalsDataModule
    from rnnhub.tasks.signals.module import SignalsModule as SignalsModule

register_task(
    Task(
        "signals",
        "Signals",
        aliases=("time-series-classification",),
        plain_metrics=("mse", "mae", "naive_mse", "naive_mae"),
    )
)
