"""A run's checkpoint, written atomically and only at steps from which Lightning resumes exactly."""

import io
import math
import signal
import threading
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.serialization import config as serialization_config

from rnnhub.data.formats.files import summarize_error
from rnnhub.training.evaluation import MONITOR
from rnnhub.utils.atomic import write_atomically
from rnnhub.utils.checksums import find_corrupt_record
from rnnhub.utils.errors import RnnhubError, RunInterruptedError

# SLURM can be asked to send SIGUSR1 ahead of a time limit. Windows has no such signal.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
SYNC_INTERVAL_STEPS = 8  # ranks must agree on when to save, and the all-reduce synchronizes the GPU


class AtomicCheckpointIO(TorchCheckpointIO):
    """Atomic saving. Lightning stages files in the system's temporary directory, which may be on another disk."""

    error: OSError | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Store any error in `error` instead of raising it, because the waiting ranks must also be notified."""
        # `load_checkpoint` verifies the CRCs, which a program may have disabled globally.
        with serialization_config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
            torch.save(checkpoint, content := io.BytesIO())
        try:
            with write_atomically(Path(path)) as temporary_path:
                temporary_path.write_bytes(content.getbuffer())
        except OSError as error:
            self.error = error

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        try:
            if corrupt_record := find_corrupt_record(path):
                raise ValueError(f"its record {corrupt_record} is corrupt")
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # what a damaged archive raises depends on where the damage is
            raise RnnhubError(
                f"Cannot resume from {path}: {summarize_error(error)}. Delete it to start again."
            ) from None


class Checkpoints(lightning.Callback):
    """A callback that saves periodically and on a stop signal, and can restore the best validation weights at the end.

    Those weights are part of the checkpoint, so one file holds a consistent run whenever the process is killed.
    """

    def __init__(self, path: Path, interval_seconds: float, checkpoint_io: AtomicCheckpointIO, keep_best: bool) -> None:
        self.path, self.interval_seconds, self.keep_best = path, interval_seconds, keep_best
        self.checkpoint_io = checkpoint_io
        self.state: dict[str, Any] = {"best_score": -math.inf, "best_weights": None, "finished": False}
        self.signal = 0
        self.last_save_time = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        trainer.should_stop |= self.state["finished"]
        if threading.current_thread() is threading.main_thread():
            for signal_number in STOP_SIGNALS:  # Lightning restores the previous handlers after fitting
                signal.signal(signal_number, self._on_signal)

    def _on_signal(self, signal_number: int, frame: Any) -> None:
        if signal_number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = signal_number

    def on_validation_end(self, trainer: lightning.Trainer, module: Any) -> None:
        is_candidate = self.keep_best and not trainer.sanity_checking
        if is_candidate and (score := trainer.callback_metrics[MONITOR].item()) > self.state["best_score"]:
            frozen = {name for name, parameter in module.model.named_parameters() if not parameter.requires_grad}
            weights = {k: v.to("cpu", copy=True) for k, v in module.model.state_dict().items() if k not in frozen}
            self.state |= {"best_score": score, "best_weights": weights}

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # A checkpoint holds no half-accumulated gradients, and Lightning would skip a validation that was due.
        batch_count = batch_idx + 1
        interval_count = batch_count if trainer.check_val_every_n_epoch else trainer.fit_loop.total_batch_idx + 1
        is_validation_due = trainer.val_check_batch is None or interval_count % trainer.val_check_batch == 0
        is_resumable = not (
            batch_count % trainer.accumulate_grad_batches
            or batch_count >= trainer.num_training_batches
            or is_validation_due
        )
        if is_resumable and (trainer.world_size == 1 or trainer.global_step % SYNC_INTERVAL_STEPS == 0):
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self._save_if_due(trainer)

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self.state["finished"] = True
        self._save(trainer)

    def teardown(self, trainer: lightning.Trainer, module: Any, stage: str) -> None:
        """Restore the best weights. This runs after `on_fit_end`, where the module may still change its weights."""
        if self.state["best_weights"]:
            module.model.load_state_dict(module.model.state_dict() | self.state["best_weights"])

    def _save_if_due(self, trainer: lightning.Trainer) -> None:
        if trainer.should_stop:
            return  # the final checkpoint is next, and an earlier one would not record that the run has finished
        stop_signal, is_due = _all_reduce_max(
            trainer, self.signal, time.monotonic() - self.last_save_time >= self.interval_seconds
        )
        if stop_signal or is_due:
            self._save(trainer)
        if stop_signal:
            raise RunInterruptedError(
                f"Stopped at step {trainer.global_step}, and saved. The same command resumes.", stop_signal
            )

    def _save(self, trainer: lightning.Trainer) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)  # False keeps the optimizer and loop state
        error = self.checkpoint_io.error
        if any(_all_reduce_max(trainer, error is not None)):
            reason = f": {error.strerror}" if error else ""
            raise RnnhubError(
                f"Cannot write {self.path}{reason}. Any earlier checkpoint is intact; the same command resumes."
            )
        self.last_save_time = time.monotonic()


def _all_reduce_max(trainer: lightning.Trainer, *values: int) -> list[int]:
    """Return each value's maximum over the ranks."""
    if trainer.world_size == 1:
        return list(values)
    return trainer.strategy.reduce(
        torch.tensor(values, dtype=torch.int64, device=trainer.strategy.root_device), reduce_op="max"
    ).tolist()
