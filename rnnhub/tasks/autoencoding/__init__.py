"""Encoding of a text as one vector, and reconstruction from that vector."""

from typing import TYPE_CHECKING

from rnnhub.tasks.registry import Task, register_task

if TYPE_CHECKING:
    from rnnhub.tasks.autoencoding.data import AutoencodingDataModule as AutoencodingDataModule
    from rnnhub.tasks.autoencoding.module import AutoencodingModule as AutoencodingModule

register_task(Task("autoencoding", "Autoencoding", plain_metrics=("bleu", "chrf")))
