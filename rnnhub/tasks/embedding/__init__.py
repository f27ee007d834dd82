"""Text embeddings."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.embedding.data import EmbeddingDataModule as EmbeddingDataModule
    from rnnhub.tasks.embedding.module import EmbeddingModule as EmbeddingModule

register_task(
    Task("embedding", "Embedding", aliases=("feature-extraction",), teacher_task="feature-extraction", is_general=True)
)
