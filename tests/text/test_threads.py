"""The tokenizers library respects torch's thread count."""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch

from rnnhub.text.threads import encode_with_thread_limit, initialize_thread_pool
from rnnhub.text.tokenizer import Tokenizer
from tests.kernels import isolated


def count_threads():
    return len([*Path("/proc/self/task").iterdir()])


def print_started_thread_count():
    os.environ.pop("RAYON_NUM_THREADS", None)
    os.environ.pop("TOKENIZERS_PARALLELISM", None)
    torch.set_num_threads(1)
    before, texts = count_threads(), ["the cat sat"] * 100
    Tokenizer.train("subword", texts, 50, False).encode_with_offsets(texts)
    print(count_threads() - before, "RAYON_NUM_THREADS" in os.environ)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_thread_pool_size_matches_torch():
    assert isolated.run_isolated(print_started_thread_count) == "1 False"


@pytest.mark.parametrize(("change", "batches"), [(0, [["a", "b"]]), (1, [["a", "b"]]), (-1, [["a"], ["b"]])])
def test_encode_with_thread_limit_avoids_batching_on_oversized_pool(monkeypatch, change, batches):
    threads, received_batches = initialize_thread_pool() + change, []
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert encode_with_thread_limit(lambda texts: received_batches.append(texts) or texts, ["a", "b"]) == ["a", "b"]
    assert received_batches == batches


def tokenize_in_forked_child():
    torch.set_num_threads(2)
    texts = ["the cat sat"] * 100

    def train_and_encode():
        return Tokenizer.train("subword", texts, 50, False).encode_batch(texts)

    expected, context = train_and_encode(), multiprocessing.get_context("fork")
    results = context.Queue()
    context.Process(target=lambda: results.put(train_and_encode()), daemon=True).start()
    print(results.get(timeout=60) == expected, os.environ["TOKENIZERS_PARALLELISM"])


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_tokenizer_runs_in_forked_child_with_parallelism_enabled():
    assert isolated.run_isolated(tokenize_in_forked_child, TOKENIZERS_PARALLELISM="true") == "True true"
