"""CPU quotas, read from files laid out as in cgroups(7)."""

import os
import sys

import pytest
import torch

import rnnhub
from rnnhub.utils.parallel import quota
from tests.kernels import isolated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files, mount_root="/"):
        mounts = [
            "22 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw",
            f"30 22 0:26 {mount_root} {tmp_path}/v1 rw,nosuid shared:9 - cgroup cgroup rw,cpu,cpuacct",
            f"31 22 0:27 {mount_root} {tmp_path}/v2 rw - cgroup2 cgroup2 rw",
        ]
        for name, content in (files | {"cgroup": membership, "mountinfo": "\n".join(mounts)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(quota, "PROCESS_DIRECTORY", tmp_path)
    return write_files


def make_v1_files(directory, quota_microseconds):
    return {f"{directory}/cpu.cfs_quota_us": quota_microseconds, f"{directory}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "mount_root", "files", "expected"),
    [
        ("0::/", "/", {"v2/cpu.max": "150000 100000"}, 1.5),
        ("0::/", "/", {"v2/cpu.max": "max 100000"}, None),
        ("0::/a/b:c", "/", {"v2/a/b:c/cpu.max": "100000 50000"}, 2),
        ("0::/a/b", "/", {"v2/a/b/cpu.max": "400000 100000", "v2/a/cpu.max": "300000 100000"}, 3),
        ("0::/a", "/", {"v2/other/cpu.max": "100000 100000"}, None),
        ("0::/a", "/", {"v2/a/cpu.max": "", "v2/cpu.max": "100000 100000"}, 1),
        ("unparsable", "/", {"v2/cpu.max": "100000 100000"}, None),
        ("0::/a", "/other", {"v2/cpu.max": "100000 100000"}, None),
        ("4:cpu,cpuacct:/docker/1f\n3:cpuset:/\n0::/", "/docker/1f", make_v1_files("v1", 50000), 0.5),
        ("4:cpu,cpuacct:/a/b\n3:cpuset:/", "/", make_v1_files("v1/a/b", -1) | make_v1_files("v1/a", 200000), 2),
        ("4:cpu,cpuacct:/", "/", make_v1_files("v1", -1), None),
    ],
)
def test_read_cpu_quota_returns_lowest_applicable_quota(write_cgroups, membership, mount_root, files, expected):
    write_cgroups(membership, files, mount_root)
    assert quota.read_cpu_quota() == expected


@pytest.mark.parametrize(("parent_limit", "expected"), [(100, 40), ("max", float("inf"))])
def test_read_spare_thread_count_uses_lowest_remainder(write_cgroups, parent_limit, expected):
    files = {"v2/a/pids.max": "max", "v2/a/pids.current": 5, "v2/pids.max": parent_limit, "v2/pids.current": 60}
    write_cgroups("0::/a", files)
    assert quota.read_spare_thread_count() == expected


def test_read_cpu_quota_returns_none_without_procfs(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "PROCESS_DIRECTORY", tmp_path)
    assert quota.read_cpu_quota() is None


@pytest.mark.parametrize(
    ("cpu_max", "variables", "thread_count", "expected"),
    [
        ("200000 100000", {}, 16, 2),
        ("250000 100000", {}, 8, 3),
        ("10000 100000", {}, 8, 1),
        ("1200000 100000", {}, 8, 8),
        ("max 100000", {}, 8, 8),
        ("200000 100000", {}, 6, 6),
        ("200000 100000", {"OMP_NUM_THREADS": "8"}, 8, 8),
        ("200000 100000", {"MKL_NUM_THREADS": "8"}, 8, 8),
    ],
)
def test_apply_cpu_quota_lowers_only_default_thread_count(
    write_cgroups, tmp_path, monkeypatch, cpu_max, variables, thread_count, expected
):
    """The machine has 8 cores and 16 logical CPUs."""
    topology = {f"cpu{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)}
    write_cgroups("0::/", {"v2/cpu.max": cpu_max} | topology)
    thread_counts = [thread_count]
    with monkeypatch.context() as patch:
        patch.setattr(quota, "CPU_DIRECTORY", tmp_path)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
        patch.setattr(os, "environ", variables)
        patch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
        patch.setattr(torch, "set_num_threads", thread_counts.append)
        quota.apply_cpu_quota.__wrapped__()
    assert thread_counts[-1] == expected


def load_model_under_quota():
    quota.read_cpu_quota = lambda: 1.0
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    rnnhub.from_pretrained("sentiment-en")
    print(torch.get_num_threads(), "OMP_NUM_THREADS" in os.environ)


def test_from_pretrained_applies_quota_without_changing_environment():
    assert isolated.run_isolated(load_model_under_quota) == "1 False"
