"""Speech recognition with CTC."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.speech.data import SpeechDataModule as SpeechDataModule
    from rnnhub.tasks.speech.module import SpeechModule as SpeechModule

register_task(Task("speech", "Speech", aliases=("automatic-speech-recognition",)))
