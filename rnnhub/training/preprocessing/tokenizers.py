"""The cached tokenizer of a model: trained on the data, extended for it, or loaded with pretrained embeddings.

The cache key covers this module's imports, so it imports no model code at run time.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rnnhub.data.formats.word_vectors import project_on_principal_components, read_embedding_table, read_word_vectors
from rnnhub.hub.download import download_file
from rnnhub.hub.manifest import TOKENIZER_NAME, WEIGHTS_NAME
from rnnhub.text.tokenizer import Tokenizer, get_unique_words
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import expand_user_path, is_hub_id

if TYPE_CHECKING:
    from rnnhub.models.pretrained import PreTrainedModel
    from rnnhub.training.datamodule import TaskDataModule

logger = logging.getLogger(__name__)

_TABLE_FILE = "table.npy"
_Tokenizer = TypeVar("_Tokenizer", bound=Tokenizer)


def get_cached_tokenizer(
    tokenizer_class: type[_Tokenizer], data: "TaskDataModule", key: tuple, build: Callable[[], Tokenizer]
) -> _Tokenizer:
    """Return the result of `build`, cached under `key` and the training split."""

    def write_entry(directory: Path) -> None:
        (directory / TOKENIZER_NAME).write_text(build().to_json(), "utf-8")

    directory = data.get_cache_entry("train", key, write_entry)
    return tokenizer_class.from_json((directory / TOKENIZER_NAME).read_text("utf-8"))


def train_tokenizer(model_class: type["PreTrainedModel"], config: Any, data: "TaskDataModule") -> Any:
    """Return an instance of `model_class.tokenizer_class`, trained on the training split."""
    tokenizer_class = model_class.tokenizer_class

    def run_training() -> Tokenizer:
        return tokenizer_class.train(config.tokenizer, data.iter_tokenizer_texts(), config.vocab_size, config.lowercase)

    key = config.tokenizer, config.vocab_size, config.lowercase
    return get_cached_tokenizer(tokenizer_class, data, key, run_training)


def extend_tokenizer(model: "PreTrainedModel", data: "TaskDataModule") -> Tokenizer:
    """Return the model's tokenizer with the tokens that the training split needs appended."""
    key = "extended", model.tokenizer.to_json()
    return get_cached_tokenizer(
        model.tokenizer_class, data, key, lambda: model.tokenizer.extend_vocabulary(data.iter_tokenizer_texts())
    )


def prune_tokenizer(tokenizer: Tokenizer, max_tokens: int, data: "TaskDataModule") -> Tokenizer:
    """Return `tokenizer` with at most `max_tokens` tokens, preferring those of the training split."""
    key = "pruned", tokenizer.to_json(), max_tokens
    return get_cached_tokenizer(
        Tokenizer, data, key, lambda: tokenizer.prune_vocabulary(data.iter_tokenizer_texts(), max_tokens)
    )


def load_pretrained_embeddings(config: Any, data: "TaskDataModule") -> tuple[Any, Tokenizer, np.ndarray]:
    """Load the source that `config.embeddings` names.

    Returns:
        `config` with a local path reduced to its name, the tokenizer, and the table (tokens, any width).
    """
    source = config.embeddings
    path = None if is_hub_id(source) else expand_user_path(source)
    if path and not path.exists():
        raise RnnhubError(f"model.embeddings: no such file or directory: {source}")

    def write_entry(directory: Path) -> None:
        logger.info("Starting the embeddings from %s.", source)
        if path and path.is_file():
            tokenizer, table = _read_word_embeddings(path, config, data)
        else:
            tokenizer, table = _read_transformer_embeddings(source, path)
        np.save(directory / _TABLE_FILE, table)
        (directory / TOKENIZER_NAME).write_text(tokenizer.to_json(), "utf-8")

    settings = config.model_dump(include={"tokenizer", "vocab_size", "lowercase", "embeddings"})
    files = [] if path is None else [path] if path.is_file() else sorted(path.iterdir())
    versions = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, files)]
    directory = data.get_cache_entry("train", (settings, versions), write_entry)
    tokenizer = Tokenizer.from_json((directory / TOKENIZER_NAME).read_text("utf-8"))
    public_config = config.replace(embeddings=path.absolute().name) if path else config
    return public_config, tokenizer, np.load(directory / _TABLE_FILE)


def _read_transformer_embeddings(source: str, directory: Path | None) -> tuple[Tokenizer, np.ndarray]:
    tokenizer_path, weights_path = (
        directory / name if directory else download_file(source, name) for name in (TOKENIZER_NAME, WEIGHTS_NAME)
    )
    if not tokenizer_path.is_file():
        raise RnnhubError(f"model.embeddings: {source} has no {TOKENIZER_NAME}.")
    tokenizer = Tokenizer.from_pretrained_json(tokenizer_path.read_text("utf-8"))
    if len(table := read_embedding_table(weights_path)) < tokenizer.size:
        raise RnnhubError(f"model.embeddings: {source} has {tokenizer.size} tokens, but only {len(table)} vectors.")
    return tokenizer, project_on_principal_components(table[: tokenizer.size])


def _read_word_embeddings(path: Path, config: Any, data: "TaskDataModule") -> tuple[Tokenizer, np.ndarray]:
    """Read a word vector file. Training words that it lacks get random vectors."""
    words = get_unique_words(data.iter_tokenizer_texts(), config.lowercase)
    vectors = read_word_vectors(path, config.vocab_size, words | {word.lower() for word in words}, config.lowercase)
    tokenizer = Tokenizer.train("word", data.iter_tokenizer_texts(), config.vocab_size, config.lowercase, list(vectors))
    rotated = dict(zip(vectors, project_on_principal_components(np.stack(list(vectors.values()))), strict=True))
    table = np.random.default_rng(0).standard_normal((tokenizer.size, len(next(iter(vectors.values())))), np.float32)
    for index, token in enumerate(tokenizer.tokens):
        table[index] = rotated.get(token, rotated.get(token.lower(), table[index]))  # many files are all lowercase
    return tokenizer, table
