"""The progress messages of a training run."""

import logging
from typing import Any

import lightning

logger = logging.getLogger(__name__)


class ValidationLogger(lightning.Callback):
    """A logger of one line per validation, which unlike a progress bar is readable in a cluster's log file."""

    def on_validation_end(self, trainer: lightning.Trainer, module: Any) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking:
            metrics = trainer.callback_metrics
            names = [name for name in [*module.get_primary_metrics(), "loss"] if f"val_{name}" in metrics]
            scores = ", ".join(f"{name} {metrics[f'val_{name}']:.4f}" for name in names)
            logger.info("Epoch %d, step %d: validation %s", trainer.current_epoch + 1, trainer.global_step, scores)
