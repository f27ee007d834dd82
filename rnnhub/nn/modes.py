"""Temporary evaluation mode, for predicting with a model that may be training."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

from torch import nn

from rnnhub.utils.torch_internals import list_modules

_mode_locks: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # a lock's owner may not exist in the child process
    os.register_at_fork(after_in_child=_mode_locks.clear)


def get_mode_lock(model: nn.Module) -> threading.RLock:
    """Return the lock under which no other thread's `evaluation_mode` has changed the `training` flags."""
    return _mode_locks.get(model) or _mode_locks.setdefault(model, threading.RLock())


@contextlib.contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Clear each submodule's `training` flag, and restore it on exit. Yield `list_modules(model)`.

    Threads run one at a time if a flag has to change, and concurrently if `model` is already in evaluation mode.
    """
    modules = list_modules(model)
    with get_mode_lock(model):
        if training_modules := [module for module in modules if module.training]:
            try:
                set_training(training_modules, False)
                yield modules
            finally:
                set_training(training_modules, True)
            return
    yield modules


def set_training(modules: list[nn.Module], training: bool) -> None:
    """Set the `training` flag of `modules`, without recursing as `nn.Module.train` does."""
    for module in modules:
        module.training = training
