"""Every task trains on a GPU: with a stock Trainer, and through `rnnhub train` with resume and over NCCL."""

import os
import re
import signal
import warnings
from unittest import mock

import lightning
import pytest
import torch

import rnnhub
from rnnhub.tasks import TASKS
from rnnhub.training.module import TaskModule
from tests.helpers import (
    TASK_DATA,
    get_tiny_model_directory,
    make_data_module,
    make_quiet_trainer,
    make_tiny_module,
    run_cli,
)
from tests.processes import assert_same_weights, assert_succeeded, find_free_port, run_process, write_recipe
from tests.training.test_devices import VARIANTS

pytestmark = pytest.mark.usefixtures("backend")
GRAPH_TASKS = [name for name, task in TASKS.items() if task.load_class("Module").graph_columns]
RECIPES = [*((task, {}) for task in TASKS), *((task, {"optim.cuda_graphs": True}) for task in GRAPH_TASKS)]
REPLAY = torch.cuda.CUDAGraph.replay
# torch's CTC loss synchronizes in both passes while it copies the lengths to the GPU.
CTC_SYNCHRONIZATIONS = re.compile(r"torch/(nn/functional|autograd/graph)\.py")


class SynchronizationWarnings(lightning.Callback):
    """A callback that makes torch warn of each host synchronization after an epoch's first step."""

    def on_train_batch_end(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("default" if trainer.is_last_batch else "warn")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("task", "settings"), [*((task, {}) for task in TASKS), *VARIANTS], ids=str)
def test_stock_trainer_learns_without_host_synchronization(tmp_path, task, settings):
    module, data = make_tiny_module(task, **settings), make_data_module(task, TASK_DATA[task](tmp_path, 120, 0))
    module.build_model(data)
    initial_loss = module.score(data, "train")["loss"]
    trainer = make_quiet_trainer(
        accelerator="cuda",
        devices=1,
        precision="bf16-mixed",
        max_epochs=6,
        num_sanity_val_steps=0,
        log_every_n_steps=10**6,
        callbacks=[SynchronizationWarnings()],
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, data)
    locations = {f"{item.filename}:{item.lineno}" for item in caught if "called a synchron" in str(item.message)}
    assert [
        location for location in locations if not (task == "speech" and CTC_SYNCHRONIZATIONS.search(location))
    ] == []
    assert module.score(data, "train")["loss"] < 0.8 * initial_loss


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        *((task, {}) for task in GRAPH_TASKS),
        ("tagging", {"crf": False, "cell": "jordan", "feed_back_tags": True}),
        ("classification", {"pooling": "attention", "class_weights": "balanced", "norm": "layer"}),
        ("language_modeling", {"cell": "gru", "temporal_penalty": 1.0, "activation_penalty": 1.0}),
        ("translation", {"attention": "additive"}),
    ],
    ids=str,
)
def test_cuda_graphs_train_to_the_eager_weights(tmp_path, task, settings):
    source, weights = TASK_DATA[task](tmp_path, 120, 0), []
    for cuda_graphs in (False, True):
        torch.manual_seed(0)
        module = make_tiny_module(task, cuda_graphs=cuda_graphs, optimizer="sgd", **settings)
        trainer = make_quiet_trainer(accelerator="cuda", devices=1, max_epochs=2, accumulate_grad_batches=2)
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=REPLAY) as replay:
            trainer.fit(module, make_data_module(task, source))
        assert replay.call_count == 2 * trainer.num_training_batches * cuda_graphs
        weights.append(module.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("task", "settings"), RECIPES, ids=str)
def test_train_command_resumes_in_bfloat16(tmp_path, monkeypatch, task, settings):
    arguments = ("train", *write_recipe(tmp_path, task, TASK_DATA[task](tmp_path, 100, 0), **settings), "--out")
    training_step, autocast_dtypes = TaskModule.training_step, set()

    def interrupt_step(self, *args):
        autocast_dtypes.add(torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None)
        if self.global_step == 15:
            os.kill(os.getpid(), signal.SIGTERM)
        return training_step(self, *args)

    assert (result := run_cli(*arguments, tmp_path / "uninterrupted")).status == 0, result.err
    monkeypatch.setattr(TaskModule, "training_step", interrupt_step)
    assert run_cli(*arguments, tmp_path / "resumed").status == 128 + signal.SIGTERM
    assert (result := run_cli(*arguments, tmp_path / "resumed")).status == 0, result.err
    assert "Resuming" in result.err
    assert autocast_dtypes == {torch.bfloat16}
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.parametrize(("task", "settings"), RECIPES, ids=str)
def test_train_command_runs_ddp_over_nccl(tmp_path, task, settings):
    settings = settings | {"trainer.strategy": "ddp", "trainer.devices": min(2, torch.cuda.device_count())}
    recipe = write_recipe(tmp_path, task, TASK_DATA[task](tmp_path, 100, 0), **settings)
    command = ("python", "-m", "rnnhub", "train", *recipe, "--out", tmp_path / "out")
    result = assert_succeeded(
        run_process(*command, NCCL_DEBUG="VERSION", NCCL_SOCKET_IFNAME="lo", MASTER_PORT=find_free_port())
    )
    assert "NCCL version" in result.stdout + result.stderr
    assert rnnhub.from_pretrained(tmp_path / "out").task == task


@pytest.mark.parametrize("task", ["tagging", "classification", "embedding"])
def test_distill_trains_on_the_gpu(tmp_path, task):
    rnnhub.distill(
        get_tiny_model_directory(task), TASK_DATA[task](tmp_path, 100, 1), tmp_path / "out", {"trainer.max_epochs": 2}
    )
    assert rnnhub.from_pretrained(tmp_path / "out").task == task


def test_finetune_trains_a_bundled_model_on_the_gpu(tmp_path):
    entry = rnnhub.finetune("base-en", TASK_DATA["classification"](tmp_path, 300, 0), tmp_path / "out")
    assert entry.about.scores[0].value > 0.9
