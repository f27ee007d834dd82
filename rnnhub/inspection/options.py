"""Validation and seeding for the inspection functions."""

import contextlib
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import torch

from rnnhub.utils.errors import RnnhubError


def check_range(name: str, value: Any, minimum: int, maximum: int) -> None:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise RnnhubError(f"{name} must be an integer from {minimum} to {maximum:,}; got {value!r}.")


@contextlib.contextmanager
def seeded_rng(seed: int) -> Iterator[None]:
    """Seed torch's generator with `seed`, and restore its state on exit."""
    check_range("seed", seed, 0, 2**32 - 1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
