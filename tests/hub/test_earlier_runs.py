"""Runs that an earlier release started still resume. The files in format_1/runs/ are never generated again."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch

import rnnhub
from rnnhub.workflows.identity import compute_identity
from rnnhub.workflows.plan import build_plan
from tests.helpers import TASK_DATA, edit_json
from tests.processes import assert_same_weights

FIXTURES = Path(__file__).parent / "format_1" / "runs"
DEFAULT_STAMPS = json.loads((FIXTURES / "default_stamps.json").read_bytes())  # without the data's fingerprint
DERIVED_STAMPS = json.loads((FIXTURES / "derived_stamps.json").read_bytes())


@pytest.fixture
def restore_run(tmp_path, monkeypatch, caplog):
    """The fixtures are stored without the directory rnnhub-run, which git ignores."""
    monkeypatch.chdir(FIXTURES)
    caplog.set_level(logging.INFO, "rnnhub")

    def restore(name):
        output_directory = shutil.copytree(FIXTURES / name, tmp_path / name)
        (run_directory := output_directory / "rnnhub-run").mkdir()
        for path in output_directory.iterdir():
            if path.name in ("run.json", "done.json", "last.ckpt"):
                path.rename(run_directory / path.name)
        return output_directory

    return restore


def test_interrupted_run_resumes(restore_run, caplog):
    output_directory = restore_run("interrupted")  # after step 7 of 15
    (temporary_file := output_directory / "rnnhub-run" / ".last.ckpt.0123abcd.draft").touch()
    rnnhub.train("recipe.yaml", output_directory)
    assert "Resuming" in caplog.text
    assert torch.load(output_directory / "rnnhub-run" / "last.ckpt")["global_step"] == 15
    assert_same_weights(output_directory, FIXTURES / "finished", tolerance=1e-3)  # rounding depends on the CPU
    assert not temporary_file.exists()


def test_finished_run_matches_when_new_settings_have_defaults(restore_run, caplog):
    output_directory = restore_run("finished")
    for key in ("model.dropout", "data.sheet", "optim.momentum"):  # as if these had been added since
        edit_json(output_directory / "rnnhub-run" / "run.json", lambda stamp, key=key: stamp.pop(key))
    edit_json(output_directory / "rnnhub-run" / "done.json", lambda done: done["card"].pop("limits"))
    rnnhub.train("recipe.yaml", output_directory, {"optim.momentum": 0.9})
    assert "trained already" in caplog.text
    for key, value in {"optim.momentum": 0.5, "trainer.max_steps": 3}.items():
        with pytest.raises(rnnhub.RnnhubError, match=f"different run: {key}"):
            rnnhub.train("recipe.yaml", output_directory, {key: value})


def test_overwrite_replaces_finished_run_unless_card_was_edited(restore_run):
    output_directory, settings = restore_run("finished"), {"trainer.max_epochs": 1}
    card = output_directory / "README.md"
    original = card.read_bytes()
    card.write_bytes(original + b"My notes.\n")
    with pytest.raises(rnnhub.RnnhubError, match="README.md was not written by rnnhub or has been edited"):
        rnnhub.train("recipe.yaml", output_directory, settings, overwrite=True)
    card.write_bytes(original)
    rnnhub.train("recipe.yaml", output_directory, settings, overwrite=True)
    assert "max_epochs: 1" in card.read_text("utf-8")


def test_save_pretrained_replaces_earlier_model_directory(tmp_path):
    directory = shutil.copytree(FIXTURES.parent / "tagger", tmp_path / "model")
    rnnhub.from_pretrained(FIXTURES / "finished").save_pretrained(directory)
    assert_same_weights(directory, FIXTURES / "finished")


@pytest.mark.parametrize("task", DEFAULT_STAMPS)
def test_default_settings_match_earlier_stamp(tmp_path, task):
    identity = compute_identity(build_plan({"task": task, "data": {"source": TASK_DATA[task](tmp_path, 20, 0)}}))
    fingerprints = {key: value for key, value in identity.values.items() if key.endswith(" data")}
    assert identity.describe_change(DEFAULT_STAMPS[task] | fingerprints) is None


@pytest.mark.parametrize("role", DERIVED_STAMPS)
def test_finetuning_and_distillation_match_earlier_stamp(role):
    job = build_plan({role: str(FIXTURES.parent / "tagger"), "data": {"source": FIXTURES / "sentences.conll"}})
    assert compute_identity(job).describe_change(DERIVED_STAMPS[role]) is None
