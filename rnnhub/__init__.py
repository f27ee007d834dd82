"""Small, fast recurrent networks: pretrained models by name, recipes and Lightning training."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rnnhub.utils.errors import RnnhubError as RnnhubError
from rnnhub.utils.parallel.openmp import release_thread_pool

if TYPE_CHECKING:  # for editors and type checkers; at run time each name is imported on first use
    from rnnhub import inspection as inspection
    from rnnhub import nn as nn
    from rnnhub.tasks import *  # noqa: F403
    from rnnhub.workflows.evaluate import evaluate as evaluate
    from rnnhub.workflows.export import export as export
    from rnnhub.workflows.load import from_pretrained as from_pretrained
    from rnnhub.workflows.load import list_models as list_models
    from rnnhub.workflows.load import pipeline as pipeline
    from rnnhub.workflows.push import push as push
    from rnnhub.workflows.push import push_bundled as push_bundled
    from rnnhub.workflows.train import distill as distill
    from rnnhub.workflows.train import finetune as finetune
    from rnnhub.workflows.train import prepare as prepare
    from rnnhub.workflows.train import train as train

__version__ = "0.1.0.dev0"

if hasattr(os, "register_at_fork"):  # registered here, since a parent may use torch and load models only in its workers
    os.register_at_fork(before=release_thread_pool)

_SUBPACKAGES = ("nn", "inspection")
_WORKFLOWS = {
    **dict.fromkeys(["pipeline", "from_pretrained", "list_models"], "load"),
    **dict.fromkeys(["train", "finetune", "distill", "prepare"], "train"),
    **dict.fromkeys(["push", "push_bundled"], "push"),
    "evaluate": "evaluate",
    "export": "export",
}


def _list_task_classes() -> dict[str, Callable[[], type]]:
    """Return the loader of each task class, by class name."""
    registry = importlib.import_module("rnnhub.tasks.registry")
    return {
        task.class_prefix + role: functools.partial(task.load_class, role)
        for task in registry.TASKS.values()
        for role in registry.ROLES
    }


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"rnnhub.{name}")
    if name in _WORKFLOWS:
        return getattr(importlib.import_module(f"rnnhub.workflows.{_WORKFLOWS[name]}"), name)
    if load_class := _list_task_classes().get(name):
        return load_class()
    raise AttributeError(f"module 'rnnhub' has no attribute {name!r}")


def __dir__() -> list[str]:
    return ["RnnhubError", *_SUBPACKAGES, *_WORKFLOWS, *_list_task_classes()]
