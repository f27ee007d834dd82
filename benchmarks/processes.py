"""Measurements in a new process. This imports little, as a child's peak memory starts from its parent's."""

import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from rnnhub.utils.cache import get_cache_directory


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # resident, at the peak


def run_in_new_process(function: Callable[..., Any], *arguments: object, **variables: str) -> Any:
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, variables), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *arguments).result()


def run_rnnhub(*arguments: object, output: Path, **variables: str) -> Cost:
    """Measure a whole command, including its start-up."""
    return run_in_new_process(
        _measure_command, [sys.executable, "-m", "rnnhub", *map(str, arguments)], output, **variables
    )


def _measure_command(command: list[str], output: Path) -> Cost:
    with output.open("wb") as file:
        start = time.perf_counter()
        subprocess.run(command, stdout=file, check=True)
    return Cost(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)


def create_kernel_only_cache(directory: Path) -> dict[str, str]:
    """Return the environment variables for a cache with compiled kernels and no data."""
    directory.mkdir()
    (directory / "kernels").symlink_to(get_cache_directory("kernels"))
    return {"RNNHUB_CACHE": str(directory)}
