"""Resolution of a model name to a directory: bundled, local or on the Hugging Face Hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from rnnhub.hub.download import download_file
from rnnhub.hub.manifest import CONFIG_NAME, MODEL_FILE_NAMES, Manifest, ModelCardData, read_model_file
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error
from rnnhub.utils.paths import expand_user_path, is_hub_id
from rnnhub.utils.resources import get_bundled_directory

ModelName = str | os.PathLike[str]


@dataclass(frozen=True)
class ResolvedModel:
    """A model name with its directory. It is a valid `ModelName`: its path is the directory, its string the name.

    Passing it on avoids resolving a Hub id twice, which costs a request and may yield another commit.
    """

    name: ModelName
    directory: Path

    def __fspath__(self) -> str:
        return str(self.directory)

    def __str__(self) -> str:
        return str(self.name)


@dataclass(frozen=True)
class ModelEntry:
    """A model's name, task, size and card data, which are readable without its weights."""

    name: str
    task: str
    size: int  # bytes
    about: ModelCardData

    @property
    def language(self) -> str | tuple[str, ...] | None:
        """The card's language code, or several codes for a translation model."""
        return self.about.language or None

    @property
    def languages(self) -> tuple[str, ...]:
        language = self.language or ()
        return (language,) if isinstance(language, str) else language

    @property
    def scores(self) -> dict[str, float]:
        """The scores by "<dataset> <split> <metric>", with the primary one first."""
        return {score.name: score.value for score in self.about.scores}


def read_model_entry(name: str, directory: Path) -> ModelEntry:
    manifest = Manifest.read(directory)
    size = sum(path.stat().st_size for file_name in MODEL_FILE_NAMES if (path := directory / file_name).exists())
    return ModelEntry(name, manifest.task, size, manifest.about)


def list_bundled_models() -> dict[str, Path]:
    config_paths = sorted(get_bundled_directory("model_cards").glob(f"*/{CONFIG_NAME}"))
    return {path.parent.name: path.parent for path in config_paths}


def resolve_model_directory(name: ModelName) -> Path:
    """Return the directory of a model, and download it first if it is on the Hub.

    Args:
        name: A bundled model's name, a local directory, or "owner/repo[@revision]". A bundled name takes precedence
            over a directory of the same name, which "./name" selects.
    """
    if not isinstance(name, str | os.PathLike):
        raise RnnhubError(f"A model must be a name or a directory, not a {type(name).__name__}.")
    models = list_bundled_models()
    if isinstance(name, str) and name in models:
        return models[name]
    if str(name) and (directory := expand_user_path(name)).is_dir():
        return directory
    if isinstance(name, str) and is_hub_id(name):
        return _download_model(name)
    if isinstance(name, str) and re.fullmatch(r"[\w-]*", name):
        raise make_unknown_name_error(
            "model", name, models, "A model can also be a directory, or owner/repo on the Hugging Face Hub."
        )
    raise RnnhubError(f"No such model directory: {name}")


def _download_model(hub_id: str) -> Path:
    directory = download_file(hub_id, CONFIG_NAME).parent
    manifest = Manifest.from_json(read_model_file(directory, CONFIG_NAME), hub_id)  # rejects other libraries' models
    pinned_id = f"{hub_id.partition('@')[0]}@{directory.name}"  # a snapshot directory is named after its commit
    for file_name in manifest.data_files:
        content = download_file(pinned_id, file_name).read_bytes()
        if not manifest.verify_checksum(file_name, content):  # huggingface_hub does not verify its cache
            download_file(pinned_id, file_name, force=True)
    return directory


def get_public_name(name: ModelName) -> str:
    """Return the name to show on a model card, which must not contain a local path."""
    return str(name) if is_hub_id(str(name)) else Path(name).absolute().name
