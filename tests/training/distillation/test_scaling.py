"""Labeling is sharded over the ranks, and the transfer text is not held in memory."""

import re
import sys
import tracemalloc

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import example, given

from rnnhub.data.loading.holdout import hash_text
from rnnhub.training.distillation import cache
from rnnhub.training.distillation.passages import HeldOutIndex
from rnnhub.training.distillation.settings import DistillSettings
from rnnhub.training.distillation.teacher import ForwardOutput
from rnnhub.training.distillation.text_store import TextStore, shuffle_texts
from rnnhub.training.distillation.transfer_text import TransferText
from rnnhub.workflows.teachers import load_teacher
from tests.helpers import get_tiny_model_directory, run_cli, write_lines
from tests.processes import assert_same_weights, assert_succeeded, find_free_port, posix_only, run_process
from tests.training.distillation.teachers import QUICK_SETTINGS, make_texts

SMALL_CHUNK_SCRIPT = """
import os
from rnnhub import cli
from rnnhub.training.distillation import cache

def write_chunk(self, texts, directory, write=cache.TeacherCache._write_chunk):
    with open("chunks.log", "a") as log:
        print(os.environ.get("LOCAL_RANK"), file=log)
    write(self, texts, directory)

cache.CHUNK_CHARACTERS, cache.TeacherCache._write_chunk = 100, write_chunk
cli.main()
"""


@given(st.lists(st.text("aA \0\ud800上", max_size=3)))
@example([])
def test_text_store_matches_dict(texts):
    expected = [text for text in dict.fromkeys(texts) if text]
    store = TextStore(iter(texts))
    assert (list(store), len(store)) == (expected, len(expected))
    assert all(text in store for text in expected)
    assert "b" not in store

    first_by_hash = {hash_text(text, 1): text.strip() for text in reversed(texts) if text.strip()}
    assert list(shuffle_texts(texts, 1)) == [text for _, text in sorted(first_by_hash.items())]


def test_label_shard_partitions_chunks(monkeypatch):
    monkeypatch.setattr(cache, "CHUNK_CHARACTERS", 100)
    texts = [f"{index} {text}" for index, text in enumerate(make_texts("classification", 40))]
    groups, teacher = [texts[:25], texts[25:]], load_teacher(str(get_tiny_model_directory("classification")))[1]
    teacher_cache, iter_outputs, shards = cache.TeacherCache(teacher, texts[:5]), teacher.iter_outputs, []
    monkeypatch.setattr(teacher, "iter_outputs", lambda chunk: shards[-1].extend(chunk) or iter_outputs(chunk))
    for rank in range(3):
        shards.append([])
        teacher_cache.label_shard(groups, "the text", rank, 3)
    assert [output.text for output in teacher_cache.iter_outputs(groups, "the text")] == texts
    assert sorted(text for shard in shards for text in shard) == sorted(texts)
    assert min(map(len, shards)) >= 8


def test_transfer_text_streams_passages(monkeypatch):
    """Long passages, a one-token teacher and no held-out text make 15 MB quick to process."""
    teacher, passage_count, passage_length = (
        load_teacher(str(get_tiny_model_directory("classification")))[1],
        150,
        100_000,
    )
    output = ForwardOutput(torch.tensor([[0, passage_length]]), torch.zeros(1, 3), torch.ones(1, 4))
    monkeypatch.setattr(teacher, "iter_outputs", lambda texts: enumerate([output] * len(texts)))
    monkeypatch.setattr(HeldOutIndex, "__contains__", lambda *_: False)
    texts = (f"{index} we saw the old".ljust(passage_length, "-") for index in range(passage_count))
    tracemalloc.start()
    try:
        transfer_text = TransferText([texts], HeldOutIndex([]), DistillSettings(copies=1.02), 0)
        teacher_cache = cache.TeacherCache(teacher, transfer_text.sample_passages())
        groups = [*transfer_text.originals, *transfer_text.build_augmentations(teacher_cache, lambda _: ())]
        output_count = sum(1 for _ in teacher_cache.iter_outputs(groups, "the text"))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert output_count > passage_count
    assert peak_bytes < passage_count * passage_length / 4


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["lightning", pytest.param("torchrun", marks=pytest.mark.exhaustive)])
def test_distill_shards_labeling_over_ranks(tmp_path, monkeypatch, launcher):
    monkeypatch.setattr(cache, "CHUNK_CHARACTERS", 100)
    settings = QUICK_SETTINGS | {"optim.optimizer": "sgd", "model.storage": "float32", "trainer.accelerator": "cpu"}
    settings |= {"data.batch_size": 256, "data.validation_fraction": 0, "model.embeddings": "null"}
    del settings["trainer.max_epochs"]  # the default depends on the labeled text's size
    source = write_lines(tmp_path / "a.txt", make_texts("classification", 100))
    command = [
        "distill",
        get_tiny_model_directory("classification"),
        source,
        *(f"{key}={value}" for key, value in settings.items()),
    ]
    assert run_cli(*command, "--out", tmp_path / "one").status == 0

    (rank_cache := tmp_path / "rank-cache").mkdir()
    (rank_cache / "kernels").symlink_to(cache.get_cache_directory("kernels"))  # avoids compiling them again
    (script := tmp_path / "main.py").write_text(SMALL_CHUNK_SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={find_free_port()}"]
    prefix = torchrun if launcher == "torchrun" else []
    arguments = [*prefix, script, *command, "trainer.devices=2", "--out", tmp_path / "two"]
    result = assert_succeeded(run_process(sys.executable, *arguments, cwd=tmp_path, RNNHUB_CACHE=rank_cache))
    assert {*re.findall(r"labeling the text \(shard (\d) of 2\)", result.stderr)} == {"1", "2"}
    ranks = (tmp_path / "chunks.log").read_text().split()
    assert set(ranks) == {"0", "1"}
    assert len(ranks) == len(list((tmp_path / "cache" / "teacher").glob("*/hints.values")))  # no chunk is labeled twice
    assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=1e-4)
