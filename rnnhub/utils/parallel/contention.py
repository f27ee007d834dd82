"""Disabling of spin-waiting while this process's threads compete for CPUs.

An idle libgomp thread spins for milliseconds. That minimises latency on free CPUs, but on shared ones it keeps the
awaited thread from running. The spin count is read from the environment when torch is imported, and has no setter.
However, libgomp reduces it to 100 iterations while it manages more threads than there are CPUs (see GOMP_SPINCOUNT in
its manual), so an extra, sleeping team disables spinning for as long as it exists.

The thread count never changes, so results do not depend on the load.
"""

import contextlib
import ctypes
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from rnnhub.utils.parallel import openmp, quota

TASK_DIRECTORY = Path("/proc/self/task")
MIN_INTERVAL_SECONDS = 0.02  # between samples
MAX_SAMPLING_OVERHEAD = 0.005  # as a fraction of the time; this lengthens the interval if there are many threads
MAX_WAIT_FRACTION = 0.25
MAX_BACKOFF_INTERVALS = 256


class ThreadTimes(NamedTuple):
    """A thread's cumulative seconds on a CPU, and in the kernel's run queue."""

    running: float = 0.0
    waiting: float = 0.0


def read_thread_times() -> dict[str, ThreadTimes]:
    """Return the times of this process's threads by thread ID. Only Linux reports any."""
    times = {}
    for directory in TASK_DIRECTORY.glob("*"):
        with contextlib.suppress(OSError, ValueError):  # the thread has exited, or the kernel has no statistics
            running, waiting, _ = (directory / "schedstat").read_bytes().split()
            times[directory.name] = ThreadTimes(int(running) / 1e9, int(waiting) / 1e9)
    return times


def compute_wait_fraction(before: dict[str, ThreadTimes], after: dict[str, ThreadTimes]) -> float | None:
    """Return the longest wait for a CPU between two samples, as a fraction of the longest runnable time.

    It is the maximum that matters, as one delayed thread stalls its whole team. None means too little activity to tell.
    """
    pairs = [(before.get(thread_id, ThreadTimes()), times) for thread_id, times in after.items()]
    runnable_seconds = max((sum(end) - sum(start) for start, end in pairs), default=0.0)
    if runnable_seconds < MIN_INTERVAL_SECONDS / 2:
        return None
    return max(end.waiting - start.waiting for start, end in pairs) / runnable_seconds


class _ExtraTeam(threading.Thread):
    """A thread that keeps a team of `size` sleeping OpenMP threads for `seconds`, or until `stop_event` is set."""

    def __init__(self, runtime: ctypes.CDLL, size: int, seconds: float) -> None:
        super().__init__(name="rnnhub-backoff", daemon=True)
        self.runtime, self.size, self.seconds, self.stop_event = runtime, size, seconds, threading.Event()

    def run(self) -> None:
        self.runtime.GOMP_parallel(self.runtime.omp_get_thread_num, None, self.size, 0)  # a no-op
        self.stop_event.wait(self.seconds)
        openmp.release_thread_pool()


def disable_spinning(seconds: float) -> None:
    """Reduce libgomp's spin count for `seconds`, unless the user has configured it. Returns immediately."""
    runtime = openmp.get_runtime()
    if not runtime or "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ:
        return
    team_size = max(openmp.INITIAL_CPU_COUNT, len(os.sched_getaffinity(0))) + 1
    # libgomp exits the process if it cannot start a thread. The margin is for the other processes in the cgroup.
    if quota.read_spare_thread_count() >= 2 * team_size:
        with contextlib.suppress(RuntimeError):  # no thread can start, as during interpreter shutdown
            _ExtraTeam(runtime, team_size, seconds).start()


def restore_spinning() -> None:
    """End any backoff. A forked child would inherit the extra team's thread count permanently, and never spin."""
    for thread in threading.enumerate():
        if isinstance(thread, _ExtraTeam) and thread.is_alive():
            thread.stop_event.set()
            thread.join()
    monitor.reset_state()


class ContentionMonitor:
    """Disables spinning with exponential backoff, so a brief disturbance costs little and so does lasting contention.

    Samples are taken only while spinning is enabled, as a backoff hides the contention that caused it. Concurrent
    callers need no lock: a race at worst repeats a sample.
    """

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._previous_times: dict[str, ThreadTimes] | None = None
        self._next_sample_time = self._backoff_end_time = 0.0
        self._backoff_intervals = 1

    def is_contended(self) -> bool:
        return time.monotonic() < self._backoff_end_time

    def sample_if_due(self) -> None:
        if (now := time.monotonic()) < self._next_sample_time:
            return
        start_cpu_time = time.thread_time()
        previous_times, times = self._previous_times, read_thread_times()
        interval = max(MIN_INTERVAL_SECONDS, (time.thread_time() - start_cpu_time) / MAX_SAMPLING_OVERHEAD)
        self._next_sample_time = now + interval
        if previous_times is None:
            self._previous_times = times
        elif (wait_fraction := compute_wait_fraction(previous_times, times)) is None:
            return  # the next sample covers this interval too
        elif wait_fraction <= MAX_WAIT_FRACTION:
            self._previous_times, self._backoff_intervals = times, max(1, self._backoff_intervals // 2)
        else:
            self._previous_times = None
            self._backoff_intervals = min(MAX_BACKOFF_INTERVALS, 4 * self._backoff_intervals)
            self._next_sample_time = self._backoff_end_time = now + self._backoff_intervals * interval
            disable_spinning(self._backoff_intervals * interval)


monitor = ContentionMonitor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=restore_spinning, after_in_child=monitor.reset_state)
