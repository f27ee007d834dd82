"""Checks and workarounds for multi-process training."""

import atexit
import functools
import time

import lightning

from rnnhub.utils.errors import RnnhubError


def check_world_size(trainer: lightning.Trainer) -> None:
    """Raise if ranks are missing. In a SLURM job, a stock Trainer starts none and trusts `SLURM_NTASKS`."""
    if trainer.world_size != trainer.num_devices * trainer.num_nodes:
        raise RnnhubError(
            f"The Trainer has devices={trainer.num_devices} and num_nodes={trainer.num_nodes}, but the world size is "
            f"{trainer.world_size}. Start the script with srun --ntasks-per-node={trainer.num_devices}, or pass "
            "plugins=[LightningEnvironment()] so that Lightning starts the processes."
        )


@functools.cache
def delay_exit() -> None:
    """Sleep at exit, because Gloo's threads need the interpreter to free a collective's tensors after it returns.

    If the interpreter is already shutting down, a finished rank aborts. Those threads cannot be joined, and they
    outlive `destroy_process_group`.
    """
    atexit.register(time.sleep, 0.5)
