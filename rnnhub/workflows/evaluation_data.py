"""DataModules for commands that do not train."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rnnhub.tasks import Task
from rnnhub.utils.errors import RnnhubError

if TYPE_CHECKING:  # inspection uses this module, and imports Lightning only when it reads data
    from rnnhub.training.datamodule import TaskDataModule


def extract_data_settings(settings: Mapping[str, Any] | None, command: str) -> dict[str, Any]:
    """Return `settings` without their "data." prefix, and reject the keys of any other section."""
    for key in settings or {}:
        if not key.startswith("data.") or key == "data.source":
            raise RnnhubError(f"{key} does not apply to {command}, which takes only settings for reading the data.")
    return {key.removeprefix("data."): value for key, value in (settings or {}).items()}


def create_evaluation_datamodule(task: Task, data: Any, settings: dict[str, Any]) -> "TaskDataModule":
    """Create the task's DataModule without a validation holdout."""
    return task.load_class("DataModule")(data, **settings | {"validation_fraction": 0})
