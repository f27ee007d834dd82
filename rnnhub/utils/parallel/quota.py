"""The cgroup limits on CPU time and thread count, which torch and OpenMP ignore (as with `docker run --cpus`)."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

PROCESS_DIRECTORY = Path("/proc/self")
CPU_DIRECTORY = Path("/sys/devices/system/cpu")


@functools.cache
def apply_cpu_quota() -> None:
    """Lower torch's thread count to the quota, rounded up, unless the user has set it. Runs once in each process."""
    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return
    quota, thread_count = read_cpu_quota(), torch.get_num_threads()
    if quota and math.ceil(quota) < thread_count and thread_count in _read_default_thread_counts():
        torch.set_num_threads(math.ceil(quota))


def read_cpu_quota() -> float | None:
    """Return the lowest quota, in CPUs, of this process's cgroup and its ancestors, or None if there is none."""
    limits = [*_read_limits("cpu", "cpu.max"), *_read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]  # v2, v1
    return min((quota / period for quota, period in limits if quota > 0), default=None)


def read_spare_thread_count() -> float:
    """Return how many more threads this process's cgroup and its ancestors allow, which is infinite by default."""
    return min((limit - count for limit, count in _read_limits("pids", "pids.max", "pids.current")), default=math.inf)


def _read_limits(controller: str, *file_names: str) -> Iterator[tuple[int, int]]:
    """Yield the two integers in `file_names` for each cgroup that has them. A cgroup without a limit states "max"."""
    with contextlib.suppress(OSError, ValueError):  # only Linux has cgroups, and sandboxes emulate them partially
        for directory in _find_cgroup_directories(controller):
            with contextlib.suppress(OSError, ValueError):
                first, second = b" ".join((directory / name).read_bytes() for name in file_names).split()
                yield int(first), int(second)


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the mounted directories of this process's cgroup and its ancestors. See cgroups(7) and proc(5)."""
    cgroup_paths = {}  # by file system type
    for line in _read_process_lines("cgroup"):
        hierarchy_id, controllers, path = line.split(":", 2)
        if hierarchy_id == "0" or controller in controllers.split(","):
            cgroup_paths["cgroup2" if hierarchy_id == "0" else "cgroup"] = PurePosixPath(path)
    for line in _read_process_lines("mountinfo"):
        mount_fields, _, file_system_fields = line.partition(" - ")
        mount_root, mount_point = mount_fields.split(" ")[3:5]
        cgroup_path = cgroup_paths.get(file_system_fields.split(" ")[0])
        if cgroup_path and cgroup_path.is_relative_to(mount_root):
            relative_path = cgroup_path.relative_to(mount_root)
            yield from (Path(mount_point, path) for path in (relative_path, *relative_path.parents))


def _read_process_lines(file_name: str) -> list[str]:
    return [os.fsdecode(line) for line in (PROCESS_DIRECTORY / file_name).read_bytes().splitlines()]


def _read_default_thread_counts() -> set[int]:
    """Return the logical and physical core counts, one of which is torch's default, depending on its build.

    Torch does not record whether `set_num_threads` was called, so any other count is taken to be the user's.
    """
    cpu_ids = os.sched_getaffinity(0)
    counts = {len(cpu_ids)}
    with contextlib.suppress(OSError):
        counts.add(len({(CPU_DIRECTORY / f"cpu{i}/topology/thread_siblings_list").read_bytes() for i in cpu_ids}))
    return counts
