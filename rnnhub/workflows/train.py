"""Training, fine-tuning and distillation, from a recipe to a model directory."""

import logging
import os
import signal
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from rnnhub.data.formats.files import summarize_error
from rnnhub.hub.resolve import ModelEntry, ModelName, read_model_entry, resolve_model_directory
from rnnhub.training.publishing import save_trained_model
from rnnhub.utils.errors import RnnhubError, RunInterruptedError
from rnnhub.utils.paths import expand_user_path
from rnnhub.workflows.identity import compute_identity, get_settings
from rnnhub.workflows.plan import RecipeName, TrainingPlan, build_plan
from rnnhub.workflows.runs import RunDirectory
from rnnhub.workflows.tracking import ExperimentTracker
from rnnhub.workflows.trainer import (
    build_trainer,
    make_trainer_error,
    should_select_on_validation,
    suppress_lightning_output,
)

logger = logging.getLogger(__name__)


def train(
    recipe: RecipeName,
    out: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> ModelEntry | None:
    """Train a model and save its best validation checkpoint. Repeating the call resumes an interrupted run.

    Args:
        recipe: a bundled recipe's name, a YAML file or a mapping. `data.source` may be a pandas data frame.
        out: the model directory to write.
        settings: overrides, such as `{"optim.lr": 1e-3}`.
        overwrite: whether to replace a finished or different run in `out`.

    Returns:
        The new model's entry, with its scores; None on ranks other than 0.
    """
    plan = build_plan(recipe, settings)
    run = RunDirectory(expand_user_path(out), compute_identity(plan), overwrite)
    if run.is_finished(plan.card):
        logger.info("%s is trained already. --overwrite trains it again.", out)
        return read_model_entry(str(out), run.output_directory)
    run.check_output(has_tokenizer=plan.module.model_class.tokenizer_class is not None)
    # Invalid data is thus reported once, before other ranks start and before `out` is modified.
    _encode_splits(plan, excluded_split="train" if plan.recipe.teacher else None)
    if plan.recipe.teacher:  # the transfer text is labeled later, by all ranks
        plan.data.validate_training_data(plan.module.model)
    tracker = ExperimentTracker(plan, run)
    with suppress_lightning_output():
        trainer = build_trainer(plan, run, tracker.loggers)
        if not trainer.is_global_zero:
            _fit_model(trainer, plan, run)
            return None
        with run.acquire_lock():
            tracker.start(get_settings(plan))
            entry = None
            try:
                _fit_model(trainer, plan, run)
                _save_model(trainer, plan, run)
                run.mark_finished(plan.card)
                entry = read_model_entry(str(out), run.output_directory)
            finally:
                tracker.finish(entry)
    return entry


def _save_model(trainer: lightning.Trainer, plan: TrainingPlan, run: RunDirectory) -> None:
    is_optimized = plan.module.requires_optimizer
    extras: dict[str, Any] = (
        {"trainer": {"max_epochs": trainer.max_epochs} | plan.recipe.trainer} if is_optimized else {}
    )
    if plan.recipe.teacher:
        extras |= {"teacher": plan.data.teacher.name, "distill": plan.data.get_public_settings()}
    with run.stage_model() as directory:
        save_trained_model(
            plan.module, plan.data, directory, plan.card, extras, is_optimized and should_select_on_validation(plan)
        )


def _fit_model(trainer: lightning.Trainer, plan: TrainingPlan, run: RunDirectory) -> None:
    if not plan.module.requires_optimizer:
        return  # `_encode_splits` has built the model, so no other rank is started
    is_resumed = run.is_resumed and run.checkpoint_path.exists()
    if is_resumed and trainer.is_global_zero:
        logger.info("Resuming from %s.", run.checkpoint_path)
    try:
        trainer.fit(plan.module, plan.data, ckpt_path=run.checkpoint_path if is_resumed else None)
    except SIGTERMException:  # received before the first step
        raise RunInterruptedError("Stopped. The same command resumes.", signal.SIGTERM) from None
    except OSError as error:
        reason = error.strerror or summarize_error(error)
        raise RnnhubError(f"Training stopped: {reason}. Any checkpoint is intact; the same command resumes.") from None
    except (MisconfigurationException, ValueError) as error:
        if not any(key in str(error) for key in plan.recipe.trainer):
            raise
        raise make_trainer_error(plan, error) from None  # some settings can be checked only against the data


def prepare(recipe: RecipeName, settings: Mapping[str, Any] | None = None) -> dict[str, int]:
    """Download and encode into the cache everything that `train` needs.

    Args:
        recipe, settings: as for `train`.

    Returns:
        Each split's number of examples.
    """
    return _encode_splits(build_plan(recipe, settings))


def _encode_splits(plan: TrainingPlan, excluded_split: str | None = None) -> dict[str, int]:
    plan.module.build_model(plan.data)
    splits = [split for split in plan.data.splits if split != "test" or split in plan.card.splits]
    return {split: len(plan.data.get_dataset(split, plan.module.model)) for split in splits if split != excluded_split}


def finetune(
    model: ModelName,
    data: Any,
    out: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> ModelEntry | None:
    """Fine-tune a pretrained model on data that may have new labels and tokens.

    Args:
        model: a bundled model's name, a model directory or a Hub id.
        data: a file, a directory, a corpus name, a Hub id, a `datasets` object or a pandas data frame.
        out, settings, overwrite: as for `train`.

    Returns:
        The new model's entry, with its scores; None on ranks other than 0.
    """
    return train({"base": _to_model_name(model), "data": {"source": data}}, out, settings, overwrite=overwrite)


def distill(
    teacher: ModelName,
    data: Any,
    out: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> ModelEntry | None:
    """Train a student on a teacher's outputs for `data`, and on any gold labels that `data` has.

    Args:
        teacher: a transformers or rnnhub model: a directory, a Hub id or a bundled model's name.
        data: as for `finetune`.
        out, settings, overwrite: as for `train`.

    Returns:
        The student's entry, whose `about.teacher` compares the two models; None on ranks other than 0.
    """
    return train({"teacher": _to_model_name(teacher), "data": {"source": data}}, out, settings, overwrite=overwrite)


def _to_model_name(model: ModelName) -> str:
    if isinstance(model, str):
        return model
    return os.path.join(os.curdir, resolve_model_directory(model))  # noqa: PTH118 (Path drops "./")
