"""Training and saving replace only the files that rnnhub wrote."""

import os
import shutil
import signal
from unittest import mock

import pytest

import rnnhub
from rnnhub.hub.manifest import CARD_NAME, CONFIG_NAME, MODEL_FILE_NAMES, TOKENIZER_NAME
from rnnhub.training.module import TaskModule
from rnnhub.utils.errors import RunInterruptedError
from rnnhub.workflows.runs import RunDirectory
from rnnhub.workflows.tracking import ExperimentTracker
from tests.helpers import TASK_DATA, get_tiny_model_directory, get_tiny_settings
from tests.processes import posix_only

USER_CONTENT = '{"mine": true}'


@pytest.fixture
def output_directory(tmp_path):
    (directory := tmp_path / "out").mkdir()
    return directory


def run_training(output_directory, task="classification", overwrite=False, **settings):
    recipe = {"task": task, "data": {"source": TASK_DATA[task](output_directory.parent, 30, 0)}}
    settings = get_tiny_settings(task) | {"trainer.max_epochs": 2} | settings
    return rnnhub.train(recipe, output_directory, settings, overwrite=overwrite)


def expect_overwrite_error(name):
    return pytest.raises(rnnhub.RnnhubError, match=f"{name} was not written by rnnhub")


@pytest.mark.parametrize("name", MODEL_FILE_NAMES)
def test_overwrite_refuses_user_file_before_training(output_directory, name):
    (output_directory / name).write_text(USER_CONTENT)
    with expect_overwrite_error(name):
        run_training(output_directory, overwrite=True)
    assert [path.read_text() for path in output_directory.iterdir()] == [USER_CONTENT]


@posix_only
@pytest.mark.parametrize("name", [CARD_NAME, CONFIG_NAME])
def test_resume_refuses_user_file(output_directory, monkeypatch, name):
    with monkeypatch.context() as patch, pytest.raises(RunInterruptedError):
        patch.setattr(TaskModule, "on_train_epoch_start", lambda _: os.kill(os.getpid(), signal.SIGTERM))
        run_training(output_directory)
    (output_directory / name).write_text(USER_CONTENT)
    with expect_overwrite_error(name):
        run_training(output_directory)
    assert (output_directory / name).read_text() == USER_CONTENT


def test_train_keeps_file_created_during_training(output_directory, monkeypatch):
    card = output_directory / CARD_NAME
    with monkeypatch.context() as patch, expect_overwrite_error(CARD_NAME):
        patch.setattr(TaskModule, "on_train_epoch_start", lambda _: card.write_text(USER_CONTENT))
        run_training(output_directory)
    assert card.read_text() == USER_CONTENT
    card.unlink()
    assert run_training(output_directory).task == "classification"


@posix_only
def test_overwrite_keeps_user_files_in_run_directory(output_directory, tmp_path):
    run_training(output_directory)
    run_directory = output_directory / "rnnhub-run"
    user_files = [run_directory / "best.ckpt", run_directory / "logs" / "notes.txt", tmp_path / "shared" / "notes.txt"]
    (tmp_path / "shared").mkdir()
    (run_directory / "wandb").symlink_to(tmp_path / "shared")
    for path in user_files:
        path.write_text(USER_CONTENT)
    run_training(output_directory, overwrite=True)
    assert [path.read_text() for path in user_files] == [USER_CONTENT] * 3
    assert [path.name for path in run_directory.glob("logs/*/")] == ["version_0"]


def test_model_without_tokenizer_keeps_user_tokenizer(output_directory):
    (output_directory / TOKENIZER_NAME).write_text(USER_CONTENT)
    run_training(output_directory, "signals", overwrite=True)
    run_training(output_directory, "signals", **{"card.summary": "Second."})
    rnnhub.from_pretrained(output_directory).save_pretrained(output_directory)
    assert (output_directory / TOKENIZER_NAME).read_text() == USER_CONTENT


def test_wandb_artifact_excludes_user_tokenizer(output_directory, monkeypatch):
    client_run = mock.Mock()
    monkeypatch.setattr(ExperimentTracker, "start", lambda tracking, _: setattr(tracking, "wandb", client_run))
    monkeypatch.setenv("WANDB_DATA_DIR", str(output_directory.parent / "wandb-data"))
    monkeypatch.setenv("WANDB_CACHE_DIR", str(output_directory.parent / "wandb-cache"))
    (output_directory / TOKENIZER_NAME).write_text(USER_CONTENT)
    run_training(output_directory, "signals", overwrite=True)
    (artifact,) = client_run.log_artifact.call_args.args
    assert set(artifact.manifest.entries) == {"README.md", "config.json", "model.safetensors"}


def test_train_keeps_run_that_finished_during_its_preparation(output_directory, monkeypatch):
    def finish_other_run(*_, **__):
        monkeypatch.undo()
        run_training(output_directory, seed=1)

    monkeypatch.setattr(RunDirectory, "check_output", finish_other_run)
    with pytest.raises(rnnhub.RnnhubError, match="Another run has written to"):
        run_training(output_directory, seed=2)
    assert "seed: 1\n" in (output_directory / CARD_NAME).read_text("utf-8")


@pytest.mark.parametrize("name", MODEL_FILE_NAMES)
def test_finished_run_restores_deleted_file(output_directory, name):
    run_training(output_directory)
    (output_directory / name).unlink()
    run_training(output_directory)
    assert all((output_directory / name).is_file() for name in MODEL_FILE_NAMES)


def test_save_pretrained_keeps_edited_card(tmp_path):
    directory = shutil.copytree(get_tiny_model_directory("classification"), tmp_path / "model")
    model, card = rnnhub.from_pretrained(directory), directory / CARD_NAME
    card.write_bytes(card.read_bytes().replace(b"\n", b"\r\n"))  # as git checks it out on Windows
    model.save_pretrained(directory)
    card.write_bytes(edited := card.read_bytes() + b"My notes.\n")
    with expect_overwrite_error(CARD_NAME):
        model.save_pretrained(directory)
    assert card.read_bytes() == edited
    model.save_pretrained(directory, overwrite=True)
    assert card.read_bytes() != edited


@posix_only
def test_save_pretrained_keeps_dangling_symlink(output_directory):
    (output_directory / CARD_NAME).symlink_to("unmounted/notes.md")
    with expect_overwrite_error(CARD_NAME):
        rnnhub.from_pretrained(get_tiny_model_directory("classification")).save_pretrained(
            output_directory, overwrite=True
        )
    assert (output_directory / CARD_NAME).is_symlink()
