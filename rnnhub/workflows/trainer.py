"""The Lightning Trainer for a recipe."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, TQDMProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rnnhub.data.formats.files import summarize_error
from rnnhub.kernels.dispatch import is_cpu_bfloat16_supported
from rnnhub.training.callbacks.checkpoints import AtomicCheckpointIO, Checkpoints
from rnnhub.training.callbacks.progress import ValidationLogger
from rnnhub.training.evaluation import MONITOR
from rnnhub.utils.errors import RnnhubError
from rnnhub.workflows.launchers import (
    check_process_layout,
    create_environment_plugins,
    detect_process_layout,
    divide_threads,
)
from rnnhub.workflows.plan import LIMIT_KEYS, TrainingPlan
from rnnhub.workflows.runs import RunDirectory

# If the recipe sets no limit, a run takes about DEFAULT_STEPS steps, in at most MAX_EPOCHS epochs.
DEFAULT_STEPS, MAX_EPOCHS = 1500, 40
MIN_BFLOAT16_PARAMETERS = 500_000  # on a CPU, a smaller model spends too little time in matrix products to benefit
MIN_VALIDATION_ROWS = 100  # with fewer, the best validation score is mostly noise


def build_trainer(plan: TrainingPlan, run: RunDirectory, loggers: list[Any]) -> lightning.Trainer:
    layout = detect_process_layout()
    layout_defaults: dict[str, Any] = {"devices": layout.devices, "num_nodes": layout.num_nodes} if layout else {}
    options = _get_default_options(plan) | layout_defaults | plan.recipe.trainer
    options.setdefault("precision", select_precision(options["accelerator"], plan.module.model))
    if re.search("spawn|fork|notebook|fsdp|deepspeed", str(options.get("strategy"))):
        raise RnnhubError(f"trainer.strategy={options['strategy']} cannot run a recipe; leave it out, or use ddp.")
    checkpoint_io, selects_on_validation = AtomicCheckpointIO(), should_select_on_validation(plan)
    callbacks = [
        ValidationLogger(),
        Checkpoints(run.checkpoint_path, plan.recipe.checkpoint_seconds, checkpoint_io, selects_on_validation),
    ]
    if options["enable_progress_bar"]:
        callbacks.append(TQDMProgressBar(refresh_rate=10))
    if plan.module.optim.patience and selects_on_validation:
        patience = plan.module.optim.patience
        callbacks.append(EarlyStopping(MONITOR, patience=patience, mode="max", check_on_train_epoch_end=False))
    try:
        trainer = lightning.Trainer(
            logger=loggers or False,
            callbacks=callbacks,
            plugins=[checkpoint_io, *create_environment_plugins()],
            default_root_dir=run.state_directory,
            enable_checkpointing=False,
            **options,
        )
    except (MisconfigurationException, TypeError, ValueError, RuntimeError, ImportError) as error:
        raise make_trainer_error(plan, error) from None
    check_process_layout(trainer, layout)
    if not layout:
        divide_threads(trainer.num_devices)
    if plan.recipe.teacher and trainer.world_size > 1:
        # Counting the batches labels the transfer text, which is sharded only once Lightning has started every rank.
        callback = LambdaCallback(setup=lambda *_, stage: _adjust_defaults(trainer, plan))
        trainer.callbacks.append(callback)  # type: ignore[attr-defined]
    else:
        _adjust_defaults(trainer, plan)
    return trainer


def should_select_on_validation(plan: TrainingPlan) -> bool:
    """Return whether validation may stop the run and select its checkpoint. A small split needs `optim.patience`."""
    if "validation" not in plan.data.splits:
        return False
    is_requested = bool(plan.recipe.optim.get("patience"))
    return is_requested or len(plan.data.get_dataset("validation", plan.module.model)) >= MIN_VALIDATION_ROWS


def make_trainer_error(plan: TrainingPlan, error: Exception) -> RnnhubError:
    options = ", ".join(f"trainer.{key}={value}" for key, value in plan.recipe.trainer.items())
    return RnnhubError(f"Lightning rejects {options}: {summarize_error(error)}.")


def _get_default_options(plan: TrainingPlan) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "accelerator": "cuda" if torch.cuda.is_available() else "cpu",  # Apple's GPU would run the slow reference loop
        "devices": 1,
        "enable_progress_bar": sys.stderr.isatty(),
        "enable_model_summary": False,
        "enable_autolog_hparams": False,  # the whole recipe is logged instead
        "num_sanity_val_steps": 0,
    }
    if plan.recipe.trainer.keys().isdisjoint(LIMIT_KEYS):
        defaults["max_epochs"] = MAX_EPOCHS
    return defaults


def _adjust_defaults(trainer: lightning.Trainer, plan: TrainingPlan) -> None:
    """Lower the defaults that depend on the number of batches per epoch."""
    batch_count = len(plan.data.create_loader("train", plan.module.model, training=True))
    if "log_every_n_steps" not in plan.recipe.trainer:
        trainer.log_every_n_steps = min(trainer.log_every_n_steps, batch_count)  # type: ignore[attr-defined]
    if plan.recipe.trainer.keys().isdisjoint(LIMIT_KEYS):
        epoch_count = max(plan.module.min_default_epochs, round(DEFAULT_STEPS / batch_count))
        trainer.fit_loop.max_epochs = min(trainer.max_epochs or MAX_EPOCHS, epoch_count)


def select_precision(accelerator: str, model: torch.nn.Module) -> str:
    if accelerator in ("cuda", "gpu", "auto") and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    is_large = sum(parameter.numel() for parameter in model.parameters()) >= MIN_BFLOAT16_PARAMETERS
    return "bf16-mixed" if accelerator in ("cpu", "auto") and is_large and is_cpu_bfloat16_supported() else "32-true"


@contextlib.contextmanager
def suppress_lightning_output() -> Iterator[None]:
    """Reserve stdout for results, and hide Lightning's tips, which concern a Trainer that the user did not create."""
    lightning_loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [lightning_logger.level for lightning_logger in lightning_loggers]
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.filterwarnings("ignore", module="lightning")
        try:
            for lightning_logger in lightning_loggers:
                lightning_logger.setLevel(logging.WARNING)
            yield
        finally:
            for lightning_logger, level in zip(lightning_loggers, levels, strict=True):
                lightning_logger.setLevel(level)
