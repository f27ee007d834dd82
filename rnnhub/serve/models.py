"""The served models. All are resolved at startup, so a name in a request is only ever a dict key."""

import functools
from collections.abc import Iterable
from pathlib import Path

from rnnhub.hub.resolve import ModelName, get_public_name, read_model_entry
from rnnhub.serve.cards import read_card
from rnnhub.serve.worker import Worker
from rnnhub.tasks import TASKS
from rnnhub.tasks.base.handler import Handler
from rnnhub.tasks.base.pipeline import Device, Record
from rnnhub.utils.errors import RnnhubError
from rnnhub.workflows.load import list_models, pipeline, resolve_task_and_directory


class ServedModel:
    def __init__(self, model: ModelName, device: Device) -> None:
        task, self._directory = resolve_task_and_directory(model)
        self.entry = read_model_entry(_get_served_name(model), self._directory)
        self.card = read_card(model, self._directory)
        self.handler_class: type[Handler] = task.load_class("Handler")
        self.worker, self._device = Worker(), device
        self._handler: Handler | None = None

    def load_handler(self) -> Handler:
        if self._handler is None:
            self._handler = self.handler_class(pipeline(self._directory, device=self._device))
        return self._handler

    async def get_handler(self) -> Handler:
        """Return the handler, which is loaded on first use in the worker thread."""
        if self._handler is None:
            self.worker.check_capacity(0)
        return self._handler or await self.worker.run_function(self.load_handler)

    @functools.cached_property
    def metadata(self) -> Record:
        """The public description of the model, which contains no local path."""
        entry, about = self.entry, self.entry.about
        plain_metrics = TASKS[entry.task].plain_metrics
        return {
            "name": entry.name,
            "task": entry.task,
            "languages": entry.languages,
            "size": entry.size,
            **about.model_dump(include={"summary", "license", "terms"}),
            "scores": [score.model_dump() | {"shown": score.format_value(plain_metrics)} for score in about.scores],
        }


def resolve_served_models(named: Iterable[ModelName], device: Device = None) -> dict[str, ServedModel]:
    """Return the `named` models, loaded, and then the bundled models with other names."""
    models: dict[str, ServedModel] = {}
    for model in dict.fromkeys(named):
        served = ServedModel(model, device)
        if models.setdefault(name := served.entry.name, served) is not served:
            raise RnnhubError(f"Two models would be served as {name!r}. Rename one directory, or link to it.")
        served.load_handler()
    bundled = [entry.name for task in TASKS for entry in list_models(task)]
    models |= {name: ServedModel(name, device) for name in bundled if name not in models}
    next(iter(models.values())).load_handler()  # so that an invalid device is reported at startup
    return models


def _get_served_name(model: ModelName) -> str:
    return name if (name := get_public_name(model)) != ".." else Path(model).resolve().name
