"""Splitting a batch across threads, and calling a layer from several threads and processes."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from rnnhub.kernels.cpu import jobs
from rnnhub.kernels.cpu.rnn import layer_kernel
from rnnhub.nn import Recurrent
from rnnhub.utils.parallel import openmp
from tests.kernels import isolated
from tests.kernels.parity import (
    CELLS,
    assert_close,
    assert_matches_reference,
    compute_outputs_and_gradients,
    make_batch,
    use_threads,
)

MANY_LENGTHS = [9, 0, 4, 1, 12, 7] * 5


@pytest.fixture(params=["OpenMP", "Python"])
def thread_pool(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(openmp, "get_runtime", lambda: None)
    elif not openmp.get_runtime():
        pytest.skip("this build of torch has no GOMP_parallel")


def get_layer_kernel(layer, batch):
    """Return the `CPULayerKernel` that `layer` uses for `batch`."""
    return layer(batch.x, lengths=batch.lengths)[0].grad_fn.kernel


@pytest.mark.parametrize("thread_count", [1, 2, 3, 8])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_layer_shards_sequences_across_threads(thread_pool, thread_count, bidirectional):
    layer = Recurrent("lstm", 40, 50, bidirectional=bidirectional)
    batch = make_batch(layer, MANY_LENGTHS)
    with use_threads(thread_count):
        assert len(get_layer_kernel(layer, batch).shards) == -(-thread_count // (1 + bidirectional))
        actual = compute_outputs_and_gradients(layer, batch)
        with torch.no_grad():
            assert torch.equal(layer(batch.x, tuple(batch.states), lengths=MANY_LENGTHS)[0], actual["output"])
    assert_close(actual, compute_outputs_and_gradients(layer.double(), batch))


@pytest.mark.parametrize(
    ("thread_count", "bidirectional", "lengths", "worker_count"),
    [(2, False, [4], 1), (3, False, [3, 0, 5], 2), (8, True, [2, 4], 3), (8, False, [2, 1, 3] * 5, 3)],
)
def test_layer_splits_large_weights_across_workers(thread_pool, thread_count, bidirectional, lengths, worker_count):
    layer = Recurrent("gru-classic", 70, 230, bidirectional=bidirectional)
    batch = make_batch(layer, lengths)
    with use_threads(thread_count):
        assert get_layer_kernel(layer, batch).worker_count == worker_count
        actual = compute_outputs_and_gradients(layer, batch)
    assert_close(actual, compute_outputs_and_gradients(layer.double(), batch))


@pytest.mark.parametrize("large_weight_count", [0, layer_kernel.LARGE_WEIGHT_COUNT], ids=["workers", "shards"])
@pytest.mark.parametrize("cell", CELLS)
def test_threaded_layer_matches_reference_for_each_cell(cell, large_weight_count, monkeypatch):
    monkeypatch.setattr(jobs, "MIN_WORK_PER_THREAD", 1)
    monkeypatch.setattr(layer_kernel, "LARGE_WEIGHT_COUNT", large_weight_count)
    layer = Recurrent(cell, 70, 67, readout_size=130)
    with use_threads(3):
        assert_matches_reference(layer)


def test_backward_allows_new_thread_count():
    layer = Recurrent("lstm", 70, 200)
    batch = make_batch(layer, [3, 5])

    def run_layer(layer, x, state, lengths):
        with use_threads(4):
            return layer(x, state, lengths=lengths)

    with use_threads(1):
        assert_matches_reference(layer, batch, run=run_layer)


def test_checkpointing_rejects_changed_thread_count():
    layer = Recurrent("lstm", 40, 50)
    with use_threads(2):
        output, _ = torch.utils.checkpoint.checkpoint(layer, torch.randn(8, 9, 40), use_reentrant=False)
    with use_threads(1), pytest.raises(torch.utils.checkpoint.CheckpointError):
        output.sum().backward()


def test_concurrent_calls_match_sequential_calls(thread_pool):
    layer = Recurrent("lstm", 30, 200)
    batches = [make_batch(layer, lengths) for lengths in ([6], MANY_LENGTHS, [3, 4], [0, 9, 1])] * 3

    def run_training_and_inference(batch):
        with torch.no_grad():
            inferred, _ = layer(batch.x, lengths=batch.lengths)
        return compute_outputs_and_gradients(layer, batch) | {"inferred": inferred}

    with use_threads(2), ThreadPoolExecutor(4) as executor:
        concurrent_results = list(executor.map(run_training_and_inference, batches))
    for actual, batch in zip(concurrent_results, batches, strict=True):
        assert_close(actual, run_training_and_inference(batch))


def run_layer_in_forked_children():
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    layer, x = Recurrent("lstm", 40, 50), torch.randn(8, 9, 40)
    expected, _ = layer(x)

    def run_layer(rows):
        return layer(torch.stack(rows))[0]

    loader = DataLoader(
        x, batch_size=4, num_workers=2, collate_fn=run_layer, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(torch.cat(list(loader)), expected)
    # Unlike a DataLoader's worker, a plain child keeps its parent's number of threads.
    child = multiprocessing.get_context("fork").Process(
        target=lambda: torch.testing.assert_close(layer(x)[0], expected), daemon=True
    )
    child.start()
    child.join(60)
    print(child.exitcode)


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_layer_runs_in_forked_child_of_threaded_parent():
    assert isolated.run_isolated(run_layer_in_forked_children) == "0"


def run_layer_after_main_thread_exit():
    openmp.get_runtime = lambda: None
    torch.set_num_threads(2)
    layer, x = Recurrent("lstm", 40, 50), torch.randn(8, 9, 40)
    expected, _ = layer(x)

    def run_after_exit():
        threading.main_thread().join()
        print(torch.equal(layer(x)[0], expected))

    threading.Thread(target=run_after_exit).start()


def test_python_threads_run_after_main_thread_exit():
    assert isolated.run_isolated(run_layer_after_main_thread_exit) == "True"


def test_interrupted_caller_waits_for_workers():
    interrupted, finished = threading.Event(), []

    def run_job():
        if threading.current_thread() is caller:
            interrupted.set()
            raise KeyboardInterrupt
        interrupted.wait()
        finished.append(True)

    caller = threading.current_thread()
    with pytest.raises(KeyboardInterrupt):
        jobs._run_on_python_threads(run_job, 3)
    assert finished == [True, True]
