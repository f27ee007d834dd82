"""Distillation reproduces and resumes an earlier release's run. The files in format_1/ are never generated again."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch

import rnnhub
from rnnhub.training.module import TaskModule
from tests.processes import assert_same_weights

FIXTURES = Path(__file__).parent / "format_1"
INPUTS = Path(__file__).parents[2] / "hub" / "format_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())
RECIPE = {
    "teacher": str(INPUTS / "tagger"),
    "logger": "none",
    "model": {"embedding_size": 8, "hidden_size": 4, "num_layers": 1, "storage": "float32"},
    "data": {"source": INPUTS / "runs" / "sentences.conll", "batch_size": 16},
    "distill": {"copies": 2},
    "optim": {"lr": 0.03, "warmup_steps": 0, "embedding_lr_scale": 0},
    "trainer": {"max_epochs": 2, "accelerator": "cpu"},
}
INTERRUPTED_STEP = 7
TOLERANCE = 5e-3  # the teacher's outputs are cached in float16, and their rounding depends on the CPU


@pytest.fixture
def losses(monkeypatch):
    values, training_step = [], TaskModule.training_step

    def record_loss(self, *args):
        values.append((loss := training_step(self, *args)).item())
        return loss

    monkeypatch.setattr(TaskModule, "training_step", record_loss)
    return values


def test_distill_reproduces_earlier_losses_and_cache_entries(tmp_path, losses):
    rnnhub.train(RECIPE, tmp_path / "out")
    assert losses == pytest.approx(EXPECTED["losses"], rel=TOLERANCE)
    entries = sorted((tmp_path / "cache" / "teacher").glob("*/"))
    assert [entry.name for entry in entries] == EXPECTED["cache_keys"]  # which hash the passages and their order
    assert {path.stem for entry in entries for path in entry.glob("*.values")} == {"places", "scores", "hints"}


def test_distill_resumes_earlier_checkpoint(tmp_path, losses, caplog):
    caplog.set_level(logging.INFO, "rnnhub")
    run_directory = shutil.copytree(FIXTURES / "interrupted", tmp_path / "out" / "rnnhub-run")
    rnnhub.train(RECIPE, tmp_path / "out")
    assert "Resuming" in caplog.text
    assert losses == pytest.approx(EXPECTED["losses"][INTERRUPTED_STEP:], rel=TOLERANCE)
    assert_same_weights(tmp_path / "out", FIXTURES / "finished", TOLERANCE)
    earlier, current = (torch.load(directory / "last.ckpt") for directory in (FIXTURES / "interrupted", run_directory))
    assert list(current["state_dict"]) == list(earlier["state_dict"])
