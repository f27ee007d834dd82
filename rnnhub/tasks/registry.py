"""The registry through which workflows, commands and the server find a task's classes."""

import importlib
from dataclasses import dataclass
from typing import Any

from rnnhub.utils.errors import RnnhubError, make_unknown_name_error

# The suffix of each class name, and the module in the task's directory that defines the class.
ROLES = {"Model": "model", "DataModule": "data", "Module": "module", "Pipeline": "pipeline", "Handler": "handler"}


@dataclass(frozen=True)
class Task:
    """A task's metadata. Its classes are imported on first use, so that prediction never imports training.

    Attributes:
        name: the name of its directory in `rnnhub/tasks`, which recipes and model directories store.
        class_prefix: the start of its class names, as in `TaggingModel`.
        aliases: transformers' names for the task.
        base_tasks: the other tasks whose pretrained encoders it can fine-tune.
        annotation: the annotation type of its training data, as `data.readers.annotation` detects it.
        teacher_task: the Hub's pipeline tag of its teachers, if it supports distillation.
        is_general: whether fine-tuning one of its models selects the task from the data's annotation type.
        plain_metrics: the metrics that are displayed unscaled. Any other is a rate, displayed as a percentage.
    """

    name: str
    class_prefix: str
    aliases: tuple[str, ...] = ()
    base_tasks: tuple[str, ...] = ()
    annotation: str | None = None
    teacher_task: str | None = None
    is_general: bool = False
    plain_metrics: tuple[str, ...] = ()

    def load_class(self, role: str) -> type[Any]:
        """Import and return the task's class for `role`, a key of `ROLES`."""
        return getattr(importlib.import_module(f"rnnhub.tasks.{self.name}.{ROLES[role]}"), self.class_prefix + role)

    def load_student_class(self) -> type[Any]:
        """Import and return the task's class for distillation."""
        if not self.teacher_task:
            names = ", ".join(task.name for task in TASKS.values() if task.teacher_task)
            raise RnnhubError(f"A model for {self.name} cannot be distilled. The tasks that can are {names}.")
        return getattr(importlib.import_module(f"rnnhub.tasks.{self.name}.student"), f"{self.class_prefix}Student")


TASKS: dict[str, Task] = {}


def register_task(task: Task) -> None:
    """Add `task` to `TASKS`. Each task's `__init__.py` calls this."""
    TASKS[task.name] = task


def get_task(name: str) -> Task:
    """Return the task called `name`, or raise an error that suggests the closest name."""
    if name not in TASKS:
        raise make_unknown_name_error("task", name, TASKS)
    return TASKS[name]
