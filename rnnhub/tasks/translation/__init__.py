"""Translation with an encoder-decoder model."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.translation.data import TranslationDataModule as TranslationDataModule
    from rnnhub.tasks.translation.module import TranslationModule as TranslationModule

register_task(Task("translation", "Translation", aliases=("text2text-generation",), plain_metrics=("bleu", "chrf")))
