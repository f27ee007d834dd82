"""Validation of a recipe, and construction of its module and DataModule."""

import difflib
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

import lightning
import pydantic

from rnnhub.data.readers.annotation import AnnotationProbe
from rnnhub.data.sources import open_splits
from rnnhub.hub.resolve import ResolvedModel, get_public_name
from rnnhub.tasks import TASKS, Task, get_task
from rnnhub.training.distillation.data import DistillationDataModule
from rnnhub.training.distillation.settings import DistillSettings
from rnnhub.training.distillation.teacher import Teacher
from rnnhub.training.optim import OptimSettings
from rnnhub.training.publishing import CardSettings
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings
from rnnhub.workflows.load import resolve_task_and_directory
from rnnhub.workflows.recipes import SECTIONS, Recipe, apply_overrides, read_recipe
from rnnhub.workflows.teachers import load_teacher

RecipeName = str | os.PathLike[str] | Mapping[str, Any]
LIMIT_KEYS = ("max_epochs", "max_steps")
_SOURCE_KEYS = ("source", "validation", "test")
# A run may resume with other values of these: they select hardware and logging, and do not affect the result.
HARDWARE_KEYS = {"accelerator", "devices", "num_nodes", "strategy", "enable_progress_bar", "log_every_n_steps"}

# Trainer arguments that take objects, or that the run directory determines.
_EXCLUDED_TRAINER_KEYS = {
    "return",
    "logger",
    "callbacks",
    "plugins",
    "default_root_dir",
    "enable_checkpointing",
    "model_registry",
}
_COUNT_OR_FRACTION = pydantic.StrictInt | pydantic.StrictFloat | None  # strict: 1 is one batch, and 1.0 is all of them
_TRAINER_TYPES: dict[str, Any] = {
    key: _COUNT_OR_FRACTION if key.endswith("_batches") else annotation
    for key, annotation in get_type_hints(lightning.Trainer.__init__).items()
    if key not in _EXCLUDED_TRAINER_KEYS
} | {
    "accumulate_grad_batches": pydantic.PositiveInt,
    "check_val_every_n_epoch": pydantic.PositiveInt | None,
    # Not a duration, on which the ranks' clocks would disagree.
    "val_check_interval": Annotated[_COUNT_OR_FRACTION, pydantic.Field(gt=0)],
}

# Lightning checks few of its arguments: it would treat the string "no" as true, and fail on "ten" during the run.
_TrainerSettings = pydantic.create_model(
    "TrainerSettings",
    __base__=Settings,
    __cls_kwargs__={"arbitrary_types_allowed": True},
    **{key: (annotation, None) for key, annotation in _TRAINER_TYPES.items()},  # type: ignore[call-overload]
)


@dataclass(frozen=True)
class TrainingPlan:
    """A validated recipe, with the objects that `train` runs."""

    recipe: Recipe
    module: Any
    data: Any
    card: CardSettings
    base: ResolvedModel | None = None


def build_plan(recipe: RecipeName, overrides: Mapping[str, Any] | None = None) -> TrainingPlan:
    """Validate every setting and build the run's objects, without writing any file."""
    values = apply_overrides(read_recipe(recipe), overrides or {})
    teacher = functools.cache(lambda: load_teacher(str(values["teacher"])))
    base = ResolvedModel(name, resolve_task_and_directory(name)[1]) if (name := str(values.get("base") or "")) else None
    task = _resolve_task(values, base, teacher)
    check_keys(task, values)
    parsed = Recipe.parse(values | {"task": task.name})
    trainer = _TrainerSettings.parse(parsed.trainer, "trainer")
    parsed = parsed.model_copy(update={"trainer": {key: getattr(trainer, key) for key in parsed.trainer}})
    if zero_limits := [key for key in LIMIT_KEYS if parsed.trainer.get(key) == 0]:
        raise RnnhubError(f"trainer.{zero_limits[0]}=0 would save an untrained model.")
    if parsed.data.get("source") is None:
        raise RnnhubError("The setting data.source is required: a file, a directory, a corpus name or a Hub dataset.")
    lightning.seed_everything(parsed.seed, verbose=False)
    settings, data_settings = parsed.model | parsed.optim, {"seed": parsed.seed} | parsed.data
    card = CardSettings.parse(parsed.card, "card")
    if parsed.teacher:
        student = task.load_student_class()
        module = student(**student.default_settings | {"embeddings": get_public_name(parsed.teacher)} | settings)
        distill = DistillSettings.parse(parsed.distill, "distill")
        data = DistillationDataModule(
            module, task.annotation, lambda: _check_teacher_task(task, *teacher()), distill, **data_settings
        )
        return TrainingPlan(parsed, module, data, card)
    if parsed.distill:
        raise RnnhubError(f"distill.{min(parsed.distill)} applies only to a recipe with a teacher.")
    module_class = task.load_class("Module")
    module = module_class.from_pretrained(base, **settings) if base else module_class(**settings)
    if not module.requires_optimizer and (unused_keys := parsed.trainer.keys() - HARDWARE_KEYS):
        raise RnnhubError(f"trainer.{min(unused_keys)} does not apply to this model, which takes no training steps.")
    return TrainingPlan(parsed, module, task.load_class("DataModule")(**data_settings), card, base)


def _resolve_task(
    values: Mapping[str, Any], base: ResolvedModel | None, teacher: Callable[[], tuple[Task, Teacher]]
) -> Task:
    requested = get_task(str(values["task"])) if "task" in values else None
    if values.get("teacher"):
        if base:
            raise RnnhubError("A recipe has a base or a teacher, not both: a student uses its teacher's tokenizer.")
        return requested or teacher()[0]
    if base:
        base_task = resolve_task_and_directory(base)[0]
        task = requested or (
            _infer_task_from_data(base_task, values.get("data")) if base_task.is_general else base_task
        )
        if base_task.name not in (task.name, *task.base_tasks):
            raise RnnhubError(f"{base} is a model for {base_task.name}, not for {task.name}.")
        return task
    if requested is None:
        raise RnnhubError(f"The setting task is required: one of {', '.join(TASKS)}.")
    return requested


def _infer_task_from_data(general_task: Task, settings: Any) -> Task:
    """Return the task that matches the data's annotation type, or `general_task` if none does."""
    if not isinstance(settings, Mapping) or settings.get("source") is None:
        return general_task  # the missing source is reported later
    source = next(iter(open_splits(settings["source"], config=settings.get("config")).values()))
    if (annotation_type := AnnotationProbe(source, settings).annotation_type) is None:
        raise RnnhubError(
            f"{source.name} has no column of labels, tags or vectors under a standard name. Set data.label_column for "
            "a classifier, data.tag_column for a tagger, or data.vector_column for an encoder."
        )
    return next((task for task in TASKS.values() if task.annotation == annotation_type), general_task)


def _check_teacher_task(task: Task, teacher_task: Task, teacher: Teacher) -> Teacher:
    if teacher_task != task:
        raise RnnhubError(f"{teacher.name} is a teacher for {teacher_task.name}, not for {task.name}.")
    return teacher


def check_keys(task: Task, values: Mapping[str, Any]) -> None:
    """Reject an unknown key, and suggest the most similar valid key of any section."""
    model = task.load_class("Model")
    configs = [model_class.config_class for model_class in (model, *model.variants.values())]
    sections = {
        "model": {name for config in configs for name in config.model_fields.keys() - config.inferred_fields},
        "data": {*task.load_class("DataModule").settings_class.model_fields, *_SOURCE_KEYS},
        "distill": set(DistillSettings.model_fields),
        "optim": set(OptimSettings.model_fields),
        "trainer": set(_TRAINER_TYPES),
        "card": set(CardSettings.model_fields),
    }
    valid = {f"{section}.{name}" for section, names in sections.items() for name in names} | set(Recipe.model_fields)
    section_keys = [f"{s}.{name}" for s in SECTIONS if isinstance(values.get(s), Mapping) for name in values[s]]
    for key in map(str, [*values, *section_keys]):
        if key not in valid:
            suggestion = max(sorted(valid), key=functools.partial(_compute_similarity, key))
            raise RnnhubError(f"Unknown setting {key!r}. Did you mean {suggestion!r}?")


def _compute_similarity(key: str, candidate: str) -> float:
    (section, _, name), (candidate_section, _, candidate_name) = key.rpartition("."), candidate.rpartition(".")
    bonus = 0.2 * (name in candidate_name.split("_")) + 0.1 * (candidate_section == section)
    return difflib.SequenceMatcher(None, name, candidate_name).ratio() + bonus
