"""Parallel execution of a compiled function over a list of jobs.

A job is a NamedTuple of integers and addresses, which kernels do not validate. Python code that builds one must take
the address of a caller's tensor through `get_address`, and keep every array alive until the call returns.
"""

import array
import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, get_type_hints

import torch
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.core.datamodel import default_manager

from rnnhub.kernels.cpu.cache import import_source
from rnnhub.kernels.cpu.simd import (
    INT64,
    FloatPointer,
    IntPointer,
    Pointer,
    define_intrinsic,
    int_pointer,
    jit,
)
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.parallel import openmp
from rnnhub.utils.parallel.contention import monitor
from rnnhub.utils.torch_internals import is_lazy

__all__ = [
    "FLOAT_BYTES",
    "FloatPointer",
    "IntPointer",
    "Kernel",
    "choose_thread_count",
    "choose_worker_count",
    "get_address",
    "make_record_type",
    "pack_records",
]

FLOAT_BYTES = 4  # bytes

# Waking another thread costs about as much as this many multiplications.
MIN_WORK_PER_THREAD = 200_000
# The same while spinning is disabled: waking a thread then takes a system call and a context switch.
MIN_CONTENDED_WORK_PER_THREAD = 10_000_000

_WORKER_TEMPLATE = """\
from numba import cfunc, types

from rnnhub.kernels.cpu.jobs import fetch_and_increment
from rnnhub.kernels.cpu.simd import int_pointer
from {module} import {name} as kernel

run_job, cast_to_jobs = kernel.body, kernel.cast_to_jobs


@cfunc(types.void(int_pointer), cache=True, error_model="numpy")
def run_queue(queue):
    jobs = cast_to_jobs(queue + 2)
    job_index = fetch_and_increment(queue)
    while job_index < queue[1]:
        run_job(jobs[job_index])
        job_index = fetch_and_increment(queue)
"""


def make_record_type(record: type) -> types.BaseTuple:
    """Return Numba's type for a NamedTuple whose fields are `int` or annotated with a pointer type."""
    hints = get_type_hints(record, include_extras=True).values()
    return types.BaseTuple.from_types([types.int64 if hint is int else hint.__metadata__[0] for hint in hints], record)


def pack_records(records: Sequence[Sequence[int]]) -> array.array:
    """Pack records of integers and addresses into the int64 array that compiled code reads."""
    return array.array("q", [*itertools.chain(*records)])  # a list is read twice as fast as an iterator


def get_address(tensor: torch.Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """Return the address of `tensor`, after checking that it is a contiguous CPU array of `shape` and `dtype`."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise RnnhubError(
            f"Expected a contiguous {dtype} tensor of shape {shape} on the CPU; "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
        )
    size, available_bytes = tensor.nbytes, tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
    if size and (available_bytes < size or is_lazy(tensor)):
        raise RnnhubError(
            f"The values of a tensor of shape {shape} are not in memory; its storage may have been freed."
        )
    return tensor.data_ptr()


def choose_thread_count(multiply_count: int) -> int:
    """Return how many threads to partition `multiply_count` multiplications for, at most `torch.get_num_threads()`."""
    return max(1, min(torch.get_num_threads(), multiply_count // MIN_WORK_PER_THREAD))


def choose_worker_count(multiply_count: int) -> int:
    """Return how many threads should execute jobs of `multiply_count` multiplications, under the current load.

    Only `choose_thread_count` may decide how work is split into jobs, since the split affects rounding.
    """
    if monitor.is_contended() and multiply_count < MIN_CONTENDED_WORK_PER_THREAD * torch.get_num_threads():
        return 1
    return choose_thread_count(multiply_count)


@define_intrinsic(types.int64(int_pointer))
def fetch_and_increment(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", counter, INT64(1), "monotonic")


class Kernel:
    """A decorator for a module-level `def body(job: SomeJob)`, compiled or loaded from the cache on first use."""

    def __init__(self, body: Callable[[Any], None]) -> None:
        self.source = _WORKER_TEMPLATE.format(module=body.__module__, name=body.__name__)
        self.body = jit(body)
        jobs = Pointer(make_record_type(get_type_hints(body)["job"]))
        pointer = default_manager[jobs].get_value_type()
        self.cast_to_jobs = define_intrinsic(jobs(int_pointer))(lambda builder, start: builder.bitcast(start, pointer))

    def __call__(self, jobs: Sequence[Sequence[int]], thread_count: int) -> None:
        """Run `jobs` from a shared queue on up to `thread_count` threads, with the GIL released."""
        worker, queue = _load_worker(self.source), pack_records([(0, len(jobs)), *jobs])
        start = ctypes.byref(ctypes.c_int64.from_buffer(queue))  # keeps the queue alive for a thread that starts late
        thread_count = min(thread_count, len(jobs))
        if torch.get_num_threads() > 1:
            monitor.sample_if_due()
        if thread_count <= 1:
            worker.ctypes(start)
        elif runtime := openmp.get_runtime():  # any other pool would compete with torch's spinning threads
            # A team size other than torch's would make OpenMP stop and restart threads.
            runtime.GOMP_parallel(worker.address, start, torch.get_num_threads(), 0)
        else:
            _run_on_python_threads(functools.partial(worker.ctypes, start), thread_count)


@functools.cache  # a cached_property holds a lock in Python 3.11, which a forked child could inherit
def _load_worker(source: str) -> CFunc:
    return import_source(source).run_queue


@functools.cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return one pool per process: a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="rnnhub")


def _run_on_python_threads(run_queue: Callable[[], None], thread_count: int) -> None:
    futures = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, for example after the main thread exits
            for _ in range(thread_count - 1):
                futures.append(_get_thread_pool(os.getpid()).submit(run_queue))
        run_queue()
        wait(futures)
    except BaseException:
        wait(futures)  # even after Ctrl-C: the caller frees the memory that the threads are using
        raise
