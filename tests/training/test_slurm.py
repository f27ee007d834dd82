"""Training inside SLURM allocations and job steps, with a mock srun and real gloo ranks."""

import os
import shlex
import signal
import sys
from unittest import mock

import pytest
import torch

import rnnhub
from rnnhub.utils.resources import get_bundled_directory
from rnnhub.workflows.launchers import (
    SrunEnvironment,
    create_environment_plugins,
    detect_process_layout,
    divide_threads,
)
from tests.helpers import make_data_module, make_quiet_trainer, make_tiny_module, run_cli, write_tagging_data
from tests.kernels.parity import use_threads
from tests.processes import (
    FAULTY_COMMAND,
    assert_same_weights,
    assert_succeeded,
    find_free_port,
    posix_only,
    run_process,
    write_recipe,
)
from tests.training import srun
from tests.training.srun import create_allocation_variables, create_batch_variables, create_task_variables

pytestmark = posix_only
SRUN = sys.executable, srun.__file__
SRUN_SCRIPT = f'exec {shlex.join(SRUN)} "$@"'
BATCH_SCRIPT = get_bundled_directory("recipes") / "clusters" / "slurm.sbatch"
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
TORCHRUN |= {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0"}


@pytest.fixture
def set_variables(monkeypatch):
    def update_environment(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return update_environment


@pytest.fixture
def train_arguments(tmp_path):
    recipe = write_recipe(tmp_path, "tagging", write_tagging_data(tmp_path, 40), **{"trainer.max_epochs": 1})
    return "train", *recipe, "trainer.accelerator=cpu", "--out", tmp_path / "out"


def install_scripts(directory, **scripts):
    directory.mkdir()
    for name, body in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)
    return f"{directory}:/usr/bin:/bin"


@pytest.mark.parametrize(
    "variables",
    [
        create_batch_variables(4),
        create_batch_variables(4, 2) | {"SLURM_NTASKS_PER_NODE": "2"},
        create_allocation_variables(4, job_name="interactive"),
        create_batch_variables(4) | create_task_variables(1),
        create_allocation_variables(4, job_name="zsh") | create_task_variables(4) | {"SLURM_PTY_PORT": "40000"},
    ],
    ids=["sbatch", "sbatch on two nodes", "salloc", "single-task step", "srun --pty"],
)
def test_train_uses_one_device_in_larger_allocation(tmp_path, set_variables, train_arguments, variables):
    set_variables(variables)
    result = run_cli(*train_arguments)
    assert result.status == 0, result.err
    assert rnnhub.from_pretrained(tmp_path / "out").config.labels == ("LOC", "PER")


@pytest.mark.parametrize(
    ("variables", "setting", "message"),
    [
        (create_batch_variables(2, 2), "num_nodes=2", "requires a launcher"),
        (create_task_variables(4), "devices=1", "srun, which started 4 process(es) on each of 1 node(s)"),
        (create_task_variables(2, 2), "devices=2", "with --ntasks-per-node"),
        (create_task_variables(4, 2) | {"SLURM_STEP_TASKS_PER_NODE": "3,1"}, "devices=2", "unequal numbers of tasks"),
        (create_task_variables(2, 2) | TORCHRUN, "devices=1", "torchrun, which started 2 process(es) on each of 2"),
    ],
)
def test_train_rejects_mismatched_layout(tmp_path, set_variables, train_arguments, variables, setting, message):
    set_variables(create_batch_variables(4, 2) | variables)
    result = run_cli(*train_arguments, f"trainer.{setting}")
    assert result.status == 1
    assert message in result.err
    assert not (tmp_path / "out").exists()


def test_srun_environment_describes_step_not_allocation(set_variables, monkeypatch):
    allocation = create_allocation_variables(12, 3, "bash") | {"SLURM_NODELIST": "gpu[07-09]", "MASTER_ADDR": ""}
    set_variables(allocation | create_task_variables(4, 2, rank=3) | {"SLURM_STEP_NODELIST": "gpu[08-09]"})
    monkeypatch.delenv("MASTER_ADDR")
    (environment,) = create_environment_plugins()
    assert isinstance(environment, SrunEnvironment)
    assert (environment.world_size(), environment.global_rank(), environment.local_rank()) == (4, 3, 1)
    assert (environment.main_address, detect_process_layout()) == ("gpu08", ("srun", 2, 2))


def test_batch_script_passes_cpus_per_task_to_srun(tmp_path):
    path = install_scripts(tmp_path / "bin", srun=SRUN_SCRIPT, rnnhub='echo "$SLURM_CPUS_PER_TASK"')
    variables = create_batch_variables(2, 2) | {"SLURM_NTASKS_PER_NODE": 1, "SLURM_CPUS_PER_TASK": 4}
    result = run_process("env", f"PATH={path}", "bash", BATCH_SCRIPT, **variables)
    assert assert_succeeded(result).stdout.split() == ["4", "4"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "command", "settings"),
    [
        (create_batch_variables(1), ["rnnhub"], ["trainer.devices=2"]),
        (create_allocation_variables(2, job_name="interactive"), [*SRUN, "rnnhub"], []),
        (create_batch_variables(1), [*SRUN, "torchrun", "--nproc-per-node=2", "--master-port={}", "-m", "rnnhub"], []),
    ],
    ids=["sbatch without srun", "srun in salloc", "torchrun under srun"],
)
def test_train_runs_two_ranks(tmp_path, train_arguments, variables, command, settings):
    port = find_free_port()
    command = [part.replace("{}", str(port)) for part in command]
    assert_succeeded(run_process(*command, *train_arguments, *settings, MASTER_PORT=port, **variables))
    assert "2 x 1 CPU thread" in (tmp_path / "out/README.md").read_text("utf-8")


@pytest.mark.slow
def test_batch_script_saves_requeues_and_resumes(tmp_path):
    rnnhub_script = f'exec {shlex.join(map(str, FAULTY_COMMAND))} "$@"'
    path = install_scripts(tmp_path / "bin", srun=SRUN_SCRIPT, rnnhub=rnnhub_script, scontrol='echo "scontrol $*"')
    recipe = write_recipe(tmp_path, "tagging", write_tagging_data(tmp_path, 100), checkpoint_seconds=1000)
    variables = create_batch_variables(2, 2) | {"SLURM_NTASKS_PER_NODE": 1, "ACCELERATOR": "cpu"}

    def submit_job(output_name, fault="none -1"):
        command = "env", f"PATH={path}", "bash", BATCH_SCRIPT, *recipe, "--out", tmp_path / output_name
        return run_process(*command, MASTER_PORT=find_free_port(), FAULT=fault, **variables)

    timed_out = submit_job("requeued", "SIGUSR1 5")
    assert (timed_out.returncode, timed_out.stdout) == (128 + signal.SIGUSR1, "scontrol requeue 7\n")
    preempted = submit_job("requeued", "SIGTERM 20")
    assert (preempted.returncode, preempted.stdout) == (128 + signal.SIGTERM, "")
    assert "Resuming" in assert_succeeded(submit_job("requeued")).stderr
    assert_succeeded(submit_job("uninterrupted"))
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "requeued")


def test_module_rejects_stock_trainer_with_missing_ranks(tmp_path, set_variables):
    set_variables(create_batch_variables(1))
    module, trainer = make_tiny_module("tagging"), make_quiet_trainer(devices=2)
    module.trainer, trainer.datamodule = trainer, make_data_module("tagging", write_tagging_data(tmp_path, 20))
    with pytest.raises(rnnhub.RnnhubError, match=r"devices=2 and num_nodes=1, but the world size is 1"):
        module.setup("fit")


@pytest.mark.parametrize(("variables", "expected"), [({}, 3), ({"OMP_NUM_THREADS": "7"}, 7)])
def test_divide_threads_shares_the_thread_count_among_ranks(variables, expected):
    with mock.patch.dict(os.environ, variables, clear=True), use_threads(7):
        divide_threads(2)
        assert (torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]) == (expected, str(expected))
