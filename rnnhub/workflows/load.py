"""Models and pipelines by name."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnnhub.hub.manifest import Manifest
from rnnhub.hub.resolve import ModelEntry, ModelName, list_bundled_models, read_model_entry, resolve_model_directory
from rnnhub.tasks import TASKS, Task, get_task
from rnnhub.utils.errors import RnnhubError

if TYPE_CHECKING:  # listing models does not import torch
    from rnnhub.models.pretrained import PreTrainedModel
    from rnnhub.tasks.base.pipeline import Device, Pipeline


def list_models(task: str | None = None, language: str | None = None) -> list[ModelEntry]:
    """List the bundled models.

    Args:
        task: if given, list only this task's models.
        language: if given, list only the models for this language code.

    Returns:
        Each model's name, task, size and card data.
    """
    if task is not None:
        get_task(task)
    entries = [read_model_entry(name, directory) for name, directory in list_bundled_models().items()]
    return [entry for entry in entries if task in (None, entry.task) and language in (None, *entry.languages)]


def resolve_task_and_directory(model: ModelName) -> tuple[Task, Path]:
    """Return a model's task and local directory, downloading the model if necessary."""
    for task in TASKS.values():
        if model in (task.name, *task.aliases) and not Path(model).is_dir():
            names = ", ".join(entry.name for entry in list_models(task.name))
            raise RnnhubError(f"{model!r} is a task, not a model. Its models are: {names}.")
    directory = resolve_model_directory(model)
    return get_task(Manifest.read(directory).task), directory


def from_pretrained(model: ModelName) -> "PreTrainedModel":
    """Load a model.

    Args:
        model: a bundled name, a directory, or "owner/repo@revision" on the Hugging Face Hub.

    Returns:
        The task's `nn.Module`, on the CPU and in evaluation mode.
    """
    task, directory = resolve_task_and_directory(model)
    return task.load_class("Model").from_pretrained(directory)


def pipeline(
    model: "ModelName | PreTrainedModel", *, device: "Device" = None, batch_size: int = 256, precision: str = "float32"
) -> "Pipeline[Any]":
    """Create a callable from raw inputs to plain Python results.

    Args:
        model: an argument or a result of `from_pretrained`.
        device: if None, the model's device, which is the CPU for a name or a directory. On another device the pipeline
            uses a copy of the model.
        batch_size: the maximum number of inputs per batch. It does not change the results.
        precision: "float32"; "int8", which is the fastest on a CPU; or "bfloat16" or "float16", for autocast.

    Returns:
        The pipeline of the model's task.
    """
    loaded: Any = model
    if getattr(loaded, "task", None) not in TASKS:
        loaded = from_pretrained(loaded)
    return TASKS[loaded.task].load_class("Pipeline")(loaded, device, batch_size, precision)
