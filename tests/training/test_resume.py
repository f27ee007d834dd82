"""After any interruption, repeating the command gives the weights of an uninterrupted run."""

import os
import signal

import pytest
import torch
from lightning import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from rnnhub.tasks import TASKS
from rnnhub.training.module import TaskModule
from tests.grids import sample_grid
from tests.helpers import TASK_DATA, make_data_module, make_quiet_trainer, make_tiny_module, run_cli
from tests.processes import FAULTY_COMMAND, assert_same_weights, assert_succeeded, posix_only, run_process, write_recipe

pytestmark = [pytest.mark.slow, posix_only]
exhaustive = pytest.mark.exhaustive


def load_checkpoint(output_directory):
    return torch.load(output_directory / "rnnhub-run" / "last.ckpt", weights_only=True)


def write_task_recipe(directory, task, **settings):
    return write_recipe(directory, task, TASK_DATA[task](directory, 100, 0), **settings)


@pytest.mark.parametrize(
    ("task", "fault", "rank_count"),
    [
        ("tagging", "SIGKILL 17", 1),
        ("classification", "torn-write 17", 1),
        pytest.param("language_modeling", "SIGKILL 17", 1, marks=exhaustive),
        pytest.param("classification", "SIGKILL 17", 1, marks=exhaustive),
        pytest.param("tagging", "torn-write 17", 1, marks=exhaustive),
        *(pytest.param(task, "SIGKILL 19 0", 2, marks=exhaustive) for task in TASKS),
        ("tagging", "SIGKILL 19 1", 2),
    ],
)
def test_killed_run_resumes_exactly(tmp_path, task, fault, rank_count):
    command = (*FAULTY_COMMAND, "train", *write_task_recipe(tmp_path, task), f"trainer.devices={rank_count}", "--out")
    assert_succeeded(run_process(*command, tmp_path / "whole"))
    assert run_process(*command, tmp_path / "killed", FAULT=fault).returncode != 0
    assert 12 < load_checkpoint(tmp_path / "killed")["global_step"] < 20  # inside the second of three epochs
    assert not (tmp_path / "killed" / "model.safetensors").exists()
    assert "Resuming" in assert_succeeded(run_process(*command, tmp_path / "killed")).stderr
    assert_same_weights(tmp_path / "whole", tmp_path / "killed")
    assert_same_last_weights(tmp_path / "whole", tmp_path / "killed")
    assert not list((tmp_path / "killed").rglob(".*"))


@exhaustive
def test_carried_states_resume_on_different_rank_count(tmp_path):
    """Dropout is disabled because its masks differ by rank."""
    no_dropout = {f"model.{name}": 0 for name in ("dropout", "embedding_dropout", "weight_dropout")}
    command = (
        *FAULTY_COMMAND,
        "train",
        *write_task_recipe(tmp_path, "language_modeling", **no_dropout),
        "optim.optimizer=sgd",
        "optim.lr=0.3",
        "--out",
    )
    assert_succeeded(run_process(*command, tmp_path / "whole"))
    assert run_process(*command, tmp_path / "moved", "trainer.devices=3", FAULT="SIGTERM 15 0").returncode != 0
    assert load_checkpoint(tmp_path / "moved")["global_step"] == 16
    assert "Resuming" in assert_succeeded(run_process(*command, tmp_path / "moved", "trainer.devices=2")).stderr
    assert_same_weights(tmp_path / "whole", tmp_path / "moved", tolerance=2e-5)


def assert_same_last_weights(first, second):
    """The saved model is the best one, which may precede the interruption; the checkpoint has the last."""
    states = [load_checkpoint(output_directory)["state_dict"] for output_directory in (first, second)]
    torch.testing.assert_close(*({k: v for k, v in s.items() if k != "_extra_state"} for s in states), rtol=0, atol=0)


@pytest.mark.parametrize("task", sample_grid(TASKS, "tagging", "language_modeling"))
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"trainer.accumulate_grad_batches": 2, "trainer.val_check_interval": 0.5},
        {"optim.average_from_epoch": 2, "trainer.val_check_interval": 0.5},
        {"trainer.limit_train_batches": 5, "trainer.check_val_every_n_epoch": 2},
        {"trainer.max_epochs": -1, "trainer.max_steps": 16, "data.validation_fraction": 0},
        {"trainer.max_epochs": 30, "optim.patience": 1, "optim.lr": 0.5},
    ],
)
def test_run_interrupted_at_every_step_resumes_exactly(tmp_path, monkeypatch, task, settings):
    arguments = ("train", *write_recipe(tmp_path, task, TASK_DATA[task](tmp_path, 50, 0), **settings), "--out")
    assert run_cli(*arguments, tmp_path / "whole").status == 0
    training_step = TaskModule.training_step

    def interrupt_step(self, *args):
        os.kill(os.getpid(), signal.SIGTERM)
        return training_step(self, *args)

    monkeypatch.setattr(TaskModule, "training_step", interrupt_step)
    statuses = []
    while len(statuses) < 100 and (status := run_cli(*arguments, tmp_path / "stopped").status):
        statuses.append(status)
    assert set(statuses) == {128 + signal.SIGTERM}
    assert 5 < len(statuses) < 100
    assert_same_weights(tmp_path / "whole", tmp_path / "stopped")
    assert_same_last_weights(tmp_path / "whole", tmp_path / "stopped")


@pytest.mark.parametrize(
    ("name", "rank_count"),
    [("SIGINT", 1), pytest.param("SIGTERM", 1, marks=exhaustive), ("SIGTERM", 2)],
)
def test_signal_saves_checkpoint_before_exit(tmp_path, name, rank_count):
    recipe = write_task_recipe(tmp_path, "tagging", **{"checkpoint_seconds": 1000, "trainer.devices": rank_count})
    result = run_process(
        *FAULTY_COMMAND, "train", *recipe, "--out", tmp_path / "out", FAULT=f"{name} 15 {rank_count - 1}"
    )
    assert result.returncode == 128 + getattr(signal, name)
    assert result.stderr.splitlines()[-1] == "rnnhub: Stopped at step 16, and saved. The same command resumes."
    assert load_checkpoint(tmp_path / "out")["global_step"] == 16


@pytest.mark.parametrize("rank_count", [1, pytest.param(2, marks=exhaustive)])
@pytest.mark.parametrize(("fault", "message"), [("nan", "loss became NaN"), ("full-disk", "Cannot write")])
def test_failure_keeps_last_valid_checkpoint(tmp_path, fault, message, rank_count):
    command = (
        *FAULTY_COMMAND,
        "train",
        *write_task_recipe(tmp_path, "tagging"),
        f"trainer.devices={rank_count}",
        "--out",
        tmp_path / "out",
    )
    result = run_process(*command, FAULT=f"{fault} 17 {rank_count - 1 if fault == 'nan' else 0}")
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    saved = load_checkpoint(tmp_path / "out")
    assert 16 <= saved["global_step"] <= 17
    assert all(tensor.isfinite().all() for tensor in saved["state_dict"].values())
    assert run_cli(*command[2:], "trainer.devices=1").status == 0


def test_rerun_rejects_changes_and_keeps_finished_run(tmp_path):
    arguments, output_directory = (
        ("train", *write_task_recipe(tmp_path, "classification"), "--out", tmp_path / "out"),
        tmp_path / "out",
    )
    assert run_cli(*arguments).status == 0
    before = {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()}

    rerun = run_cli(*arguments, "optim.weight_decay=0.01", "trainer.devices=1")  # a default, and hardware
    assert rerun.status == 0
    assert "trained already" in rerun.err
    changed = run_cli(*arguments, "optim.lr=0.5")
    assert changed.status == 1
    assert "optim.lr was 0.03 and is now 0.5" in changed.err
    TASK_DATA["classification"](tmp_path, 101, 0)
    assert "the train data has changed" in run_cli(*arguments).err
    assert {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()} == before

    assert run_cli(*arguments, "--overwrite").status == 0
    assert (output_directory / "model.safetensors").read_bytes() != before[output_directory / "model.safetensors"]


@pytest.mark.parametrize("task", TASKS)
def test_stock_trainer_resumes_exactly(tmp_path, task):
    source = TASK_DATA[task](tmp_path, 100, 0)

    def fit_module(seed, resume=None, **options):
        seed_everything(seed, verbose=False)
        module = make_tiny_module(task, dropout=0.3)
        make_quiet_trainer(max_epochs=3, **options).fit(module, make_data_module(task, source), ckpt_path=resume)
        return module.model.state_dict()

    checkpoint_callback = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    expected = fit_module(0, callbacks=[checkpoint_callback], enable_checkpointing=True)
    for step in (1, 6, 7, 11, 12):  # six steps an epoch
        torch.testing.assert_close(fit_module(1, tmp_path / f"step={step}.ckpt"), expected, rtol=0, atol=0)


def test_run_started_with_overwrite_resumes_with_same_command(tmp_path, monkeypatch):
    arguments = ("train", *write_task_recipe(tmp_path, "classification"), "--overwrite", "--out", tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(TaskModule, "on_train_epoch_start", lambda _: os.kill(os.getpid(), signal.SIGTERM))
        assert run_cli(*arguments).status == 128 + signal.SIGTERM
    assert "Resuming" in run_cli(*arguments).err
    rerun = run_cli(*arguments)
    assert "Epoch 1," in rerun.err
    assert "Resuming" not in rerun.err
