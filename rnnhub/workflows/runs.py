"""A run's output directory: a model directory, with the run's own files in a subdirectory."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from rnnhub.data.split_source import hash_files
from rnnhub.hub.directory import check_replaceable, find_replaceable_files, write_model_files
from rnnhub.hub.manifest import CARD_NAME, MODEL_FILE_NAMES, TOKENIZER_NAME, WEIGHTS_NAME, Manifest, read_model_file
from rnnhub.training.publishing import CardSettings
from rnnhub.utils.atomic import write_atomically
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.temporary import TEMPORARY_PREFIX, create_temporary_directory
from rnnhub.workflows.identity import RunIdentity

STATE_DIRECTORY = "rnnhub-run"
_STALE_TEMPORARY_FILES = ".*.????????.draft"  # left by an earlier version if it was killed while saving
# The files in `STATE_DIRECTORY`. The stamp is removed first, as other ranks may be reading the directory.
_RUN_FILES = (
    *("run.json", "done.json", "last.ckpt", "learning-curve.svg", "wandb-id", "wandb"),
    *("logs/version_*/metrics.csv", "logs/version_*/hparams.yaml", _STALE_TEMPORARY_FILES),
)


class RunDirectory:
    """The state of an output directory. The constructor only reads, so all ranks agree; only rank 0 writes."""

    def __init__(self, out: Path, identity: RunIdentity, overwrite: bool) -> None:
        self.output_directory, self.state_directory, self.identity = out, out / STATE_DIRECTORY, identity
        self.checkpoint_path = self.state_directory / "last.ckpt"
        self._stamp_path, self._done_path = self.state_directory / "run.json", self.state_directory / "done.json"
        if out.exists() and not out.is_dir():
            raise RnnhubError(f"--out must be a directory, but {out} is a file.")
        self._published, stamp = _read_json(self._done_path), _read_json(self._stamp_path)
        self._initial_stamp = stamp
        change = stamp and identity.describe_change(stamp)
        # An unfinished run resumes even with --overwrite, or the command that started it could never resume it.
        self.is_resumed = bool(stamp) and not change and not (overwrite and self._published)
        if self.is_resumed or overwrite:
            return
        if change and (self.checkpoint_path.exists() or self._hash_model_files()):
            raise RnnhubError(f"{out} holds a different run: {change}. Choose another --out, or add --overwrite.")
        entries = [entry for entry in out.glob("*") if not entry.name.startswith(TEMPORARY_PREFIX)]
        if not stamp and (
            {entry.name for entry in entries} - {STATE_DIRECTORY, ".DS_Store"} or self.checkpoint_path.exists()
        ):
            raise RnnhubError(f"{out} is not empty. Choose another --out, or add --overwrite to replace its model.")

    def _hash_model_files(self) -> dict[str, str]:
        return {
            name: hash_files([(name, self.output_directory / name)])
            for name in MODEL_FILE_NAMES
            if (self.output_directory / name).is_file()
        }

    def is_finished(self, card: CardSettings) -> bool:
        """Return whether the saved model is complete and has this `card`. Raise if saving again would lose edits."""
        if not self.is_resumed or not self._published:
            return False
        hashes, expected_hashes = self._hash_model_files(), self._published["files"]
        # Settings that were added since the run finished are compared with their defaults.
        published_card = CardSettings().model_dump(mode="json") | self._published["card"]
        has_all_files = hashes.keys() >= expected_hashes.keys()
        if has_all_files and published_card == card.model_dump(mode="json") and self._matches_checksums():
            return True
        for name, expected_hash in expected_hashes.items():
            if hashes.get(name, expected_hash) != expected_hash:
                raise RnnhubError(
                    f"{self.output_directory / name} has been edited or corrupted since the run finished. "
                    "Move it away, and the same command writes it again."
                )
        return False

    def _matches_checksums(self) -> bool:
        manifest = Manifest.read(self.output_directory)
        return all(
            manifest.verify_checksum(name, read_model_file(self.output_directory, name)) for name in manifest.data_files
        )

    def check_output(self, has_tokenizer: bool) -> None:
        """Raise before training if saving the model would replace a file that rnnhub did not write."""
        names = [name for name in MODEL_FILE_NAMES if has_tokenizer or name != TOKENIZER_NAME]
        check_replaceable(self.output_directory, names, self._find_replaceable_files())

    def _find_replaceable_files(self) -> set[str]:
        """Find rnnhub's own files. A finished run's hashes identify them without a config, and detect card edits."""
        names, expected_hashes = find_replaceable_files(self.output_directory), self._published.get("files", {})
        unchanged = {name for name, _ in self._hash_model_files().items() & expected_hashes.items()}
        # If the weights changed too, a later save_pretrained may have written both.
        if WEIGHTS_NAME in unchanged and CARD_NAME not in unchanged:
            names.discard(CARD_NAME)
        return names | unchanged

    @contextlib.contextmanager
    def stage_model(self) -> Iterator[Path]:
        """Yield a directory to save the model in. On exit, its files replace rnnhub's own in `out`."""
        with create_temporary_directory(self.state_directory) as temporary_directory:
            # The card takes the directory's name.
            yield (directory := temporary_directory / Path(os.path.normpath(self.output_directory.absolute())).name)
            contents = {path.name: path.read_bytes() for path in directory.iterdir()}
            write_model_files(self.output_directory, contents, self._find_replaceable_files())

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory and write the stamp. Only an earlier run's state files are removed, not its model."""
        with contextlib.ExitStack() as stack:
            try:
                self.state_directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.state_directory / "lock", blocking=False))
                # The constructor's decision was made without the lock, and preparing the data may have taken hours.
                if (_read_json(self._stamp_path), _read_json(self._done_path)) != (
                    self._initial_stamp,
                    self._published,
                ):
                    raise RnnhubError(f"Another run has written to {self.output_directory} since this one started.")
                self._remove_run_files([_STALE_TEMPORARY_FILES] if self.is_resumed else _RUN_FILES)
                _write_json(self._stamp_path, self.identity.values)
            except filelock.Timeout:
                raise RnnhubError(f"Another run is writing to {self.output_directory}.") from None
            except OSError as error:
                raise RnnhubError(f"Cannot write to {self.output_directory}: {error.strerror}.") from None
            yield

    def _remove_run_files(self, patterns: Iterable[str]) -> None:
        for path in [path for pattern in patterns for path in self.state_directory.glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        for directory in list(self.state_directory.glob("logs/version_*")):
            with contextlib.suppress(OSError):  # it is not empty
                directory.rmdir()

    def mark_finished(self, card: CardSettings) -> None:
        replaceable_files = find_replaceable_files(self.output_directory)
        hashes = {name: file_hash for name, file_hash in self._hash_model_files().items() if name in replaceable_files}
        _write_json(self._done_path, {"card": card.model_dump(mode="json"), "files": hashes})


def _read_json(path: Path) -> dict[str, Any]:
    """Return an empty dict if the file is missing or corrupt, so that the directory matches no run."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(values, indent=2), "utf-8")
