"""Configuration of a Trainer for the processes that torchrun or srun has started.

Lightning assumes that srun started one process for each device whenever `SLURM_NTASKS` is set. That variable describes
the allocation, and sbatch and salloc set it too. Only srun sets the `SLURM_STEP_*` variables.
"""

import os
import signal
from typing import NamedTuple

import lightning
import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from rnnhub.utils.errors import RnnhubError


class ProcessLayout(NamedTuple):
    launcher: str
    devices: int  # processes on each node
    num_nodes: int


class SrunEnvironment(SLURMEnvironment):
    """A job step with several tasks, each of which is a rank."""

    def __init__(self) -> None:
        # The base constructor rejects --ntasks. Its requeue handler is off because the batch script requeues the job.
        self.auto_requeue, self.requeue_signal = False, signal.SIGUSR1

    @staticmethod
    def detect() -> bool:
        # Under `srun --pty`, only task 0 has a terminal, so the other tasks never run the user's command.
        return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and "SLURM_PTY_PORT" not in os.environ

    @property
    def main_address(self) -> str:
        first_node = self.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        return os.environ.setdefault("MASTER_ADDR", first_node)

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Skip the base class's comparison with the allocation; `check_process_layout` compares with the step."""


def create_environment_plugins() -> list[ClusterEnvironment]:
    """Create the cluster environment, or none where Lightning detects it: outside SLURM, and under torchrun."""
    if "SLURM_JOB_ID" not in os.environ or TorchElasticEnvironment.detect():
        return []
    return [SrunEnvironment() if SrunEnvironment.detect() else LightningEnvironment()]


def detect_process_layout() -> ProcessLayout | None:
    """Return the launcher's process layout, or None if Lightning must start the other ranks."""
    if TorchElasticEnvironment.detect():
        local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        return ProcessLayout("torchrun", local_size, int(os.environ["WORLD_SIZE"]) // local_size)
    if not SrunEnvironment.detect():
        return None
    if "," in (task_counts := os.environ["SLURM_STEP_TASKS_PER_NODE"]):  # equal counts are abbreviated, as in 8(x2)
        raise RnnhubError(f"srun started unequal numbers of tasks on its nodes: {task_counts}. Set --ntasks-per-node.")
    node_count = int(os.environ["SLURM_STEP_NUM_NODES"])
    return ProcessLayout("srun", int(os.environ["SLURM_STEP_NUM_TASKS"]) // node_count, node_count)


def divide_threads(rank_count: int) -> None:
    """Divide torch's threads among the ranks that Lightning will start. Its own division ignores a CPU quota."""
    if rank_count > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(thread_count := max(1, torch.get_num_threads() // rank_count))
        os.environ["OMP_NUM_THREADS"] = str(thread_count)


def check_process_layout(trainer: lightning.Trainer, layout: ProcessLayout | None) -> None:
    """Reject settings under which ranks would train independently, or wait for a process that never starts."""
    if layout and (trainer.num_devices, trainer.num_nodes) != (layout.devices, layout.num_nodes):
        option = {"srun": "--ntasks-per-node", "torchrun": "--nproc-per-node"}[layout.launcher]
        raise RnnhubError(
            f"trainer.devices={trainer.num_devices} and trainer.num_nodes={trainer.num_nodes} do not match "
            f"{layout.launcher}, which started {layout.devices} process(es) on each of {layout.num_nodes} node(s). "
            f"Omit both settings, or start one process for each device with {option}."
        )
    if not layout and trainer.num_nodes > 1 and "SLURM_JOB_ID" in os.environ and "NODE_RANK" not in os.environ:
        raise RnnhubError(
            f"trainer.num_nodes={trainer.num_nodes} requires a launcher, but this is the job's only process. Start the "
            f"command with srun --nodes={trainer.num_nodes} --ntasks-per-node={trainer.num_devices}."
        )
