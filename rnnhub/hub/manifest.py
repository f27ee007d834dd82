"""The config.json of a model directory. Reading it does not import torch, so listing models is fast."""

import contextlib
import json
import stat
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from rnnhub.hub.comparison import TeacherComparison
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings

FORMAT_VERSION = 1
CONFIG_NAME, WEIGHTS_NAME, TOKENIZER_NAME, CARD_NAME = MODEL_FILE_NAMES = (
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "README.md",
)
MAX_TEXT_BYTES = 2**28  # for any file but the weights; a tokenizer with a million words needs a tenth of it

_SCIENTIFIC_NOTATION_THRESHOLD = 1e-4


def format_score(metric: str, value: float, plain_metrics: Collection[str]) -> str:
    """Format one of a task's `plain_metrics` unscaled, and any other metric, a rate, as a percentage."""
    if metric not in plain_metrics:
        return f"{100 * value:.2f}"
    if value >= 1e6 or 0 < value < _SCIENTIFIC_NOTATION_THRESHOLD:
        return f"{value:.2e}"
    return f"{value:.4f}" if value < 10 else f"{value:.2f}"


def round_score(value: float) -> float:
    """Round to four decimals, or to three significant digits where that would round a small value to zero."""
    return float(f"{value:.2e}") if abs(value) < _SCIENTIFIC_NOTATION_THRESHOLD else round(value, 4)


class Score(Settings):
    """The value of one metric on one split."""

    dataset: str = Field(description="The dataset's name.")
    split: str = Field(description="The split's name.")
    metric: str = Field(description="The metric's name.")
    value: float = Field(description="The metric's value; a rate is between 0 and 1.")
    rows: int = Field(description="The number of evaluated rows.")

    @property
    def name(self) -> str:
        return f"{self.dataset} {self.split} {self.metric}"

    def format_value(self, plain_metrics: Collection[str]) -> str:
        return format_score(self.metric, self.value, plain_metrics)


class ModelCardData(Settings):
    """The content of a model card in machine-readable form."""

    summary: str = Field("", description="A one-sentence description of the model.")
    language: str | tuple[str, ...] | None = Field(None, description="One language code, or several.")
    example: str = Field("", description="An example input.")
    limits: str = Field("", description="The model's known limitations.")
    license: str = Field("unknown", description="A Hugging Face license id.")
    terms: tuple[str, ...] = Field((), description="The terms of use of each corpus and model behind the weights.")
    base_model: str | None = Field(None, description="The model that this one was fine-tuned from.")
    scores: tuple[Score, ...] = Field((), description="The evaluation results, with the primary one first.")
    teacher: TeacherComparison | None = Field(None, description="A distilled model's comparison with its teacher.")

    @property
    def license_label(self) -> str:
        return {"other": "mixed or restricted", "unknown": "none stated"}.get(self.license, self.license)


class Manifest(Settings):
    """The content of config.json."""

    format_version: int = Field(FORMAT_VERSION, description="The version of the directory format.")
    task: str = Field(description="The task's name in the registry.")
    model: dict[str, Any] = Field(description="The model's config.")
    has_tokenizer: bool = Field(True, description="Whether the directory has a tokenizer.json.")
    about: ModelCardData = Field(ModelCardData(), description="The model card's data.")
    checksums: dict[str, str] = Field(default_factory=dict, description="The checksum of each data file, by name.")

    @property
    def data_files(self) -> tuple[str, ...]:
        """The names of the other files that loading requires."""
        return (WEIGHTS_NAME, TOKENIZER_NAME) if self.has_tokenizer else (WEIGHTS_NAME,)

    def with_checksums(self, contents: dict[str, bytes]) -> Self:
        return self.replace(checksums={name: _compute_checksum(content) for name, content in contents.items()})

    def verify_checksum(self, name: str, content: bytes) -> bool:
        """Detect what shape checks cannot: a flipped bit, or another run's tokenizer of the same size."""
        return name not in self.checksums or self.checksums[name] == _compute_checksum(content)

    @classmethod
    def from_json(cls, text: str | bytes, source: object) -> Self:
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RnnhubError(f"{source} has a damaged {CONFIG_NAME}: {error}.") from None
        version = values.get("format_version") if isinstance(values, dict) else None
        if not isinstance(version, int):
            raise RnnhubError(f"{source} is not an rnnhub model: its {CONFIG_NAME} has no format_version.")
        if version > FORMAT_VERSION:
            raise RnnhubError(
                f"{source} has format {version}, but this rnnhub reads up to {FORMAT_VERSION}. Upgrade it."
            )
        try:
            return cls.parse(values)
        except RnnhubError as error:
            raise RnnhubError(f"{source} has a damaged {CONFIG_NAME}: {error}") from None

    @classmethod
    def read(cls, directory: Path) -> Self:
        return cls.from_json(read_model_file(directory, CONFIG_NAME), directory)


def get_model_file(directory: Path, name: str) -> Path:
    """Return the path of a regular file of bounded size. Symlinks are followed, since the Hub's cache uses them."""
    with _translate_read_errors(directory, name):
        status = (directory / name).stat()
    if not stat.S_ISREG(status.st_mode):
        raise RnnhubError(f"{directory} is not a complete model directory: its {name} is not a file.")
    if name != WEIGHTS_NAME and status.st_size > MAX_TEXT_BYTES:
        raise RnnhubError(f"{directory} has a {name} of {status.st_size:,} bytes, and the limit is {MAX_TEXT_BYTES:,}.")
    return directory / name


def read_model_file(directory: Path, name: str) -> bytes:
    with _translate_read_errors(directory, name):
        return get_model_file(directory, name).read_bytes()


@contextlib.contextmanager
def _translate_read_errors(directory: Path, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RnnhubError(
            f"{directory} is not a complete model directory: cannot read {name} ({error.strerror})."
        ) from None


def _compute_checksum(content: bytes) -> str:
    return f"crc32:{zlib.crc32(content):08x}"
