"""Classification of every node of a parse tree with a recursive network."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.trees.data import TreeDataModule as TreeDataModule
    from rnnhub.tasks.trees.module import TreeModule as TreeModule

register_task(Task("trees", "Tree", base_tasks=("language_modeling", "embedding")))
