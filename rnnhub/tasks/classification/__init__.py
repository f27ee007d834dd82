"""Single-label and multi-label text classification."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.classification.data import ClassificationDataModule as ClassificationDataModule
    from rnnhub.tasks.classification.module import ClassificationModule as ClassificationModule

register_task(
    Task(
        "classification",
        "Classification",
        aliases=("text-classification", "sentiment-analysis"),
        base_tasks=("language_modeling", "embedding"),
        annotation="labels",
        teacher_task="text-classification",
    )
)
