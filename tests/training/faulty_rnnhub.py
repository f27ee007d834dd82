"""The `rnnhub` command, with a fault at one training step: FAULT="KIND STEP [RANK]" in the environment."""

import os
import resource
import signal
from pathlib import Path

from rnnhub import cli
from rnnhub.training.module import TaskModule

FAULT_TYPE, STEP, *RANK = os.environ.get("FAULT", "none -1").split()
training_step, write_bytes = TaskModule.training_step, Path.write_bytes


def write_half_and_kill(path, content):
    write_bytes(path, bytes(content)[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)


def run_step_with_fault(self, batch, batch_idx):
    loss = training_step(self, batch, batch_idx)
    if self.global_step != int(STEP) or (RANK and self.global_rank != int(RANK[0])):
        return loss
    if FAULT_TYPE == "nan":
        return loss * float("nan")
    if FAULT_TYPE == "torn-write":
        Path.write_bytes = write_half_and_kill
    elif FAULT_TYPE == "full-disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    else:
        os.kill(os.getpid(), getattr(signal, FAULT_TYPE))
    return loss


TaskModule.training_step = run_step_with_fault
cli.main()
