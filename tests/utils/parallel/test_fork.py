"""Pipelines in worker processes, after the parent has used its threads."""

import functools
import multiprocessing
import os
import pickle
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rnnhub
from tests import processes
from tests.kernels import isolated

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")]

TIMEOUT_SECONDS = 120
TEXTS = ["Angela Merkel visited Paris.", "It was a very good year for Siemens."]
NUMERIC_INPUTS = {
    "speech": [{"raw": np.sin(np.arange(16000) / period), "sampling_rate": 16000} for period in (5, 9)],
    "forecasting": 100 * np.sin(np.arange(400) / 20) ** 2,
}


def predict_with_seed(pipeline):
    torch.manual_seed(0)
    result = pipeline(NUMERIC_INPUTS.get(pipeline.model.task, TEXTS))
    return result.to_dict() if pipeline.model.task == "forecasting" else result


def run_in_forked_child(function):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(function()), daemon=True)
    child.start()
    try:
        return results.get(timeout=TIMEOUT_SECONDS)
    finally:
        child.kill()


def compare_each_task_with_forked_child():
    torch.set_num_threads(2)
    for name in {entry.task: entry.name for entry in rnnhub.list_models()}.values():
        pipeline = rnnhub.pipeline(name)
        expected = predict_with_seed(pipeline)
        np.testing.assert_equal(run_in_forked_child(functools.partial(predict_with_seed, pipeline)), expected, name)
        np.testing.assert_equal(predict_with_seed(pickle.loads(pickle.dumps(pipeline))), expected, name)


def test_pipeline_of_each_bundled_task_matches_parent_after_fork_and_pickling():
    isolated.run_isolated(compare_each_task_with_forked_child)


def compare_worker_pools_with_parent():
    torch.set_num_threads(2)
    pipeline = rnnhub.pipeline("sentiment-en")
    expected = [pipeline(text) for text in TEXTS]
    for start_method in ("fork", "spawn"):
        with multiprocessing.get_context(start_method).Pool(1, torch.set_num_threads, [2]) as pool:
            assert pool.map_async(pipeline, TEXTS).get(TIMEOUT_SECONDS) == expected

    loader = DataLoader(TEXTS, None, num_workers=2, collate_fn=pipeline, multiprocessing_context="fork")
    assert list(loader) == [[pytest.approx(result)] for [result] in expected]  # its workers have one thread


def test_pipeline_matches_parent_in_pool_and_data_loader():
    isolated.run_isolated(compare_worker_pools_with_parent)


MAP_IN_TWO_PROCESSES = """
import datasets, rnnhub, torch

torch.set_num_threads(2)
tagger = rnnhub.pipeline("ner-en")
texts = ["Angela Merkel visited Paris.", "Siemens had a good year."]
expected = [tagger(text) for text in texts]
dataset = datasets.Dataset.from_dict({"text": texts}).map(lambda row: {"entities": tagger(row["text"])}, num_proc=2)
print(list(dataset["entities"]) == expected)
"""


def test_pipeline_matches_parent_in_dataset_map():
    result = processes.assert_succeeded(processes.run_process(sys.executable, "-c", MAP_IN_TWO_PROCESSES))
    assert result.stdout == "True\n"
    assert "couldn't be hashed" not in result.stderr


def test_pipeline_fingerprint_depends_on_weights():
    from datasets.fingerprint import Hasher

    pipeline = rnnhub.pipeline("sentiment-en")
    fingerprint = Hasher.hash(pipeline)
    assert Hasher.hash(pipeline) == fingerprint
    next(pipeline.model.parameters()).data.add_(1)
    assert Hasher.hash(pipeline) != fingerprint


FORK_AFTER_PARALLEL_OPERATION = """
import {modules}, multiprocessing

def compute_sum():
    return torch.ones(10**6).sum().item(), torch.get_num_threads()

torch.set_num_threads(2)
print(compute_sum())
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(compute_sum).get(60))
print(compute_sum())
"""


@pytest.mark.parametrize("modules", ["torch, rnnhub", "rnnhub, torch"])
def test_fork_preserves_thread_count_in_either_import_order(modules):
    result = processes.run_process(sys.executable, "-c", FORK_AFTER_PARALLEL_OPERATION.format(modules=modules))
    assert processes.assert_succeeded(result).stdout == "(1000000.0, 2)\n" * 3


def fork_while_packed_weights_are_locked():
    torch.set_grad_enabled(False)
    layer, inputs = rnnhub.nn.Recurrent("lstm", 4, 5), torch.randn(2, 3, 4)
    expected = layer(inputs)[0].tolist()
    [packed_weights] = layer._packed[0].values()
    with packed_weights._lock:  # as if another thread were predicting
        assert run_in_forked_child(lambda: layer(inputs)[0].tolist()) == expected


def test_layer_runs_in_child_forked_during_prediction():
    isolated.run_isolated(fork_while_packed_weights_are_locked)


def fork_while_kernel_is_loading():
    from rnnhub.kernels.cpu import cache

    recurrent, inputs = rnnhub.nn.Recurrent("lstm", 4, 5), torch.randn(2, 3, 4)
    loading, forking, execute = threading.Event(), threading.Event(), cache.load_module

    def execute_after_fork_starts(*arguments):
        loading.set()
        forking.wait()
        return execute(*arguments)

    cache.load_module = execute_after_fork_starts
    os.register_at_fork(before=forking.set)
    threading.Thread(target=recurrent, args=[inputs]).start()
    assert loading.wait(TIMEOUT_SECONDS)
    assert run_in_forked_child(lambda: recurrent(inputs)[0].tolist()) == recurrent(inputs)[0].tolist()


def test_layer_runs_in_child_forked_during_compilation():
    isolated.run_isolated(fork_while_kernel_is_loading)
