"""Interleaved timing of several workloads."""

import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import numba
import torch

from rnnhub.kernels.cpu.simd import LANES, PROCESSOR


def measure_min_times(
    workloads: dict[Any, Callable[[], object]], seconds: float = 0.3, rounds: int = 3
) -> dict[Any, float]:
    """Return each workload's minimum time in seconds. They alternate, so that load changes affect all equally."""
    min_times = dict.fromkeys(workloads, float("inf"))
    for _ in range(rounds):
        for name, run in workloads.items():
            deadline = time.perf_counter() + seconds / rounds
            while True:
                start = time.perf_counter()
                run()
                min_times[name] = min(min_times[name], time.perf_counter() - start)
                if time.perf_counter() > deadline:
                    break
    return min_times


def summarize_ratios(ratios: list[float]) -> str:
    return f"geometric mean {statistics.geometric_mean(ratios):.1f}x, min {min(ratios):.1f}x, max {max(ratios):.1f}x"


def describe_machine() -> str:
    return (
        f"{PROCESSOR[1]} ({32 * LANES}-bit vectors), {torch.get_num_threads()} threads, {platform.system()}, "
        f"Python {platform.python_version()}, torch {torch.__version__}, numba {numba.__version__}"
    )
