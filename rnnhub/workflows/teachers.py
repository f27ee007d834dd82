"""Loading of a teacher by name."""

import json

from rnnhub.hub.download import download_file
from rnnhub.hub.manifest import CONFIG_NAME, read_model_file
from rnnhub.hub.resolve import resolve_model_directory
from rnnhub.tasks import TASKS, Task
from rnnhub.training.distillation.teacher import Teacher
from rnnhub.training.distillation.transformer import TransformerTeacher
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import is_hub_id
from rnnhub.workflows.load import pipeline, resolve_task_and_directory


def load_teacher(name: str) -> tuple[Task, Teacher]:
    """Return the task and the teacher for an rnnhub or transformers model."""
    directory = download_file(name, CONFIG_NAME).parent if is_hub_id(name) else resolve_model_directory(name)
    try:
        is_rnnhub_model = "format_version" in json.loads(read_model_file(directory, CONFIG_NAME))
    except (ValueError, TypeError):
        raise RnnhubError(f"{name} has a corrupt {CONFIG_NAME}.") from None
    if not is_rnnhub_model:
        teacher = TransformerTeacher(name, directory)
        return next(task for task in TASKS.values() if task.teacher_task == teacher.hub_task), teacher
    task, directory = resolve_task_and_directory(name)  # downloads the remaining files
    return task, task.load_student_class().teacher_class(name, directory, pipeline(directory))
