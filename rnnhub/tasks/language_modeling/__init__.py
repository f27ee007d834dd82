"""Next-token prediction: text generation and scoring."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.language_modeling.data import LanguageModelingDataModule as LanguageModelingDataModule
    from rnnhub.tasks.language_modeling.module import LanguageModelingModule as LanguageModelingModule

register_task(
    Task(
        "language_modeling",
        "LanguageModeling",
        aliases=("text-generation",),
        plain_metrics=("perplexity", "word_perplexity", "bits_per_character"),
    )
)
