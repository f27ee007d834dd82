"""Calls into torch's OpenMP runtime. Importing this module does not import torch."""

import ctypes
import functools
import os
import sys

# libgomp counts the CPUs once, when it is loaded, so a later change of the affinity mask does not affect it.
INITIAL_CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def get_runtime() -> ctypes.CDLL | None:
    """Return torch's OpenMP runtime, or None if torch is not imported or lacks GNU's interface (as on Windows)."""
    library_path = getattr(sys.modules.get("torch._C"), "__file__", None)
    return _load_runtime(library_path) if library_path else None


@functools.cache
def _load_runtime(library_path: str) -> ctypes.CDLL | None:
    runtime = ctypes.CDLL(library_path)  # symbol lookup includes the library's dependencies
    if not hasattr(runtime, "GOMP_parallel"):
        return None
    runtime.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    runtime.GOMP_parallel.restype = None
    return runtime


def release_thread_pool() -> None:
    """Join the calling thread's OpenMP workers. Its next parallel region starts new ones.

    This must run before a fork: the child inherits libgomp's pool without its threads, and would wait for them forever.
    """
    if pause_resources := getattr(get_runtime(), "omp_pause_resource_all", None):
        pause_resources(1)  # omp_pause_soft, which preserves the thread count
