"""Token classification: named entities, slots and parts of speech."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.tagging.data import TaggingDataModule as TaggingDataModule
    from rnnhub.tasks.tagging.module import TaggingModule as TaggingModule

register_task(
    Task(
        "tagging",
        "Tagging",
        aliases=("token-classification", "ner"),
        base_tasks=("language_modeling", "embedding"),
        annotation="tags",
        teacher_task="token-classification",
    )
)
