"""Detecting CPU contention, and what changes while it lasts. benchmarks/contention.py measures the throughput."""

import os
import threading
import time
from pathlib import Path

import pytest
import torch

import rnnhub
from rnnhub.kernels.cpu import jobs
from rnnhub.utils.parallel import contention
from rnnhub.utils.parallel.contention import ThreadTimes
from tests.kernels import isolated
from tests.kernels.parity import compute_outputs_and_gradients, make_batch, use_threads
from tests.utils.parallel.test_fork import run_in_forked_child

requires_schedstat = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's schedstat")


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class SimulatedProcess:
    """The clock and scheduler counters of a busy process, whose second thread waits for `wait_fraction` of the time."""

    def __init__(self, monkeypatch):
        self.now = self.wait_seconds = 0.0
        self.backoff_seconds = []
        self.monitor = contention.ContentionMonitor()
        monkeypatch.setattr(contention, "time", self)
        monkeypatch.setattr(contention, "read_thread_times", self.read_thread_times)
        monkeypatch.setattr(contention, "disable_spinning", self.backoff_seconds.append)

    def monotonic(self):
        return self.now

    def thread_time(self):
        return 0.0

    def read_thread_times(self):
        return {"1": ThreadTimes(self.now, 0), "2": ThreadTimes(self.now - self.wait_seconds, self.wait_seconds)}

    def run_kernels(self, milliseconds, wait_fraction):
        """Return the fraction of the time that the monitor reports as contended."""
        contended_count = 0
        for _ in range(milliseconds):
            self.now += 0.001
            self.wait_seconds += 0.001 * wait_fraction
            self.monitor.sample_if_due()
            contended_count += self.monitor.is_contended()
        return contended_count / milliseconds


def test_monitor_ignores_background_noise(monkeypatch):
    process = SimulatedProcess(monkeypatch)
    assert process.run_kernels(5000, 0.1) == 0
    assert process.backoff_seconds == []


def test_monitor_backs_off_during_contention_and_recovers(monkeypatch):
    process = SimulatedProcess(monkeypatch)
    assert process.run_kernels(10_000, 0.5) > 0.97
    assert process.backoff_seconds == pytest.approx([0.08, 0.32, 1.28, 5.12, 5.12])
    process.run_kernels(5200, 0)
    assert process.run_kernels(1000, 0) == 0

    process.run_kernels(20, 1)
    process.run_kernels(20, 0)
    assert process.backoff_seconds[-1] == pytest.approx(0.08)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ({"1": ThreadTimes(6, 1), "2": ThreadTimes(3.5, 3.5)}, 0.5),
        ({"1": ThreadTimes(6, 1), "3": ThreadTimes(0, 0.25)}, 0.25),
        ({"1": ThreadTimes(5, 1.001)}, None),
        ({}, None),
    ],
    ids=["one thread delayed", "thread replaced", "idle", "no counters"],
)
def test_compute_wait_fraction_uses_most_delayed_thread(after, expected):
    assert contention.compute_wait_fraction({"1": ThreadTimes(5, 1), "2": ThreadTimes(3, 3)}, after) == expected


def run_two_threads_on_one_cpu():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(2)
    layer, inputs = rnnhub.nn.Recurrent("lstm", 40, 50), torch.randn(8, 9, 40)

    def run_layer_and_check():
        layer(inputs)
        return contention.monitor.is_contended()

    wait_until(run_layer_and_check)


@requires_schedstat
def test_monitor_detects_real_contention_in_kernel_calls():
    isolated.run_isolated(run_two_threads_on_one_cpu)


def start_spinning_worker():
    """With an infinite spin count, an idle worker sleeps only if spinning has been disabled."""
    os.environ.pop("OMP_WAIT_POLICY", None)
    os.environ.pop("GOMP_SPINCOUNT", None)  # libgomp has read it
    torch.set_num_threads(2)
    existing_threads = set(contention.TASK_DIRECTORY.iterdir())
    torch.ones(10**6).sum()
    [worker] = set(contention.TASK_DIRECTORY.iterdir()) - existing_threads
    return worker


def read_state_after_operation(worker):
    torch.ones(10**6).sum()
    time.sleep(0.05)
    return (worker / "stat").read_text().rpartition(")")[2].split()[0]


def observe_idle_worker():
    worker = start_spinning_worker()
    existing_threads = set(contention.TASK_DIRECTORY.iterdir())
    assert read_state_after_operation(worker) == "R"
    contention.disable_spinning(1.0)
    wait_until(lambda: read_state_after_operation(worker) == "S")
    wait_until(lambda: set(contention.TASK_DIRECTORY.iterdir()) == existing_threads)
    assert read_state_after_operation(worker) == "R"


def observe_worker_after_pinning():
    worker = start_spinning_worker()
    cpu_ids = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpu_ids)])
    existing_count = len(list(contention.TASK_DIRECTORY.iterdir()))
    contention.disable_spinning(600)
    wait_until(lambda: len(list(contention.TASK_DIRECTORY.iterdir())) > existing_count + len(cpu_ids))
    wait_until(lambda: read_state_after_operation(worker) == "S")


def observe_worker_of_child_forked_during_backoff():
    worker = start_spinning_worker()
    contention.disable_spinning(600)
    wait_until(lambda: read_state_after_operation(worker) == "S")
    assert run_in_forked_child(lambda: read_state_after_operation(start_spinning_worker())) == "R"


@requires_schedstat
@pytest.mark.parametrize(
    "scenario", [observe_idle_worker, observe_worker_after_pinning, observe_worker_of_child_forked_during_backoff]
)
def test_disable_spinning_puts_idle_workers_to_sleep_temporarily(scenario):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("libgomp does not spin on one CPU")
    isolated.run_isolated(scenario, GOMP_SPINCOUNT="infinite")


def test_disable_spinning_respects_thread_limit(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setattr(contention.quota, "read_spare_thread_count", lambda: 1)
    existing_threads = set(threading.enumerate())
    contention.disable_spinning(1.0)
    assert set(threading.enumerate()) <= existing_threads


def test_read_thread_times_skips_unparsable_statistics(tmp_path, monkeypatch):
    for thread_id, content in {"1": "2000000000 500000000 7\n", "2": ""}.items():
        (tmp_path / thread_id).mkdir()
        (tmp_path / thread_id / "schedstat").write_text(content)
    monkeypatch.setattr(contention, "TASK_DIRECTORY", tmp_path)
    assert contention.read_thread_times() == {"1": ThreadTimes(2, 0.5)}


@pytest.mark.parametrize(("name", "value"), [("OMP_WAIT_POLICY", "active"), ("GOMP_SPINCOUNT", "1000")])
def test_disable_spinning_respects_configured_wait_policy(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    existing_threads = set(threading.enumerate())
    contention.disable_spinning(1.0)
    assert set(threading.enumerate()) <= existing_threads


@pytest.mark.parametrize("min_work", [1, 10**12], ids=["parallel", "serial"])
@pytest.mark.parametrize("lengths", [[4], [9, 0, 4, 1, 12, 7] * 5], ids=["helpers", "shards"])
def test_layer_results_do_not_depend_on_contention(monkeypatch, lengths, min_work):
    monkeypatch.setattr(jobs, "MIN_CONTENDED_WORK_PER_THREAD", min_work)
    layer = rnnhub.nn.Recurrent("lstm", 70, 230, bidirectional=True)
    batch = make_batch(layer, lengths)
    with use_threads(4):
        monkeypatch.setattr(contention.monitor, "is_contended", lambda: False)
        expected = compute_outputs_and_gradients(layer, batch)
        monkeypatch.setattr(contention.monitor, "is_contended", lambda: True)
        torch.testing.assert_close(compute_outputs_and_gradients(layer, batch), expected, rtol=0, atol=0)


def test_generated_text_does_not_depend_on_contention(monkeypatch):
    generator = rnnhub.pipeline("lm-en")
    with use_threads(2):
        monkeypatch.setattr(contention.monitor, "is_contended", lambda: False)
        expected = generator("The city is", max_new_tokens=8, do_sample=False)
        monkeypatch.setattr(contention.monitor, "is_contended", lambda: True)
        assert generator("The city is", max_new_tokens=8, do_sample=False) == expected
