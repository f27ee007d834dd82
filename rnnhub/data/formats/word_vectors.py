"""Pretrained token vectors: a transformer's embedding table, or a GloVe or word2vec text file."""

import re
from pathlib import Path

import numpy as np
import safetensors

from rnnhub.data.formats.files import format_line_location, read_lines, summarize_error
from rnnhub.utils.errors import RnnhubError

_TABLE_NAMES = ("word_embeddings", "embed_tokens", "tok_embeddings", "wte", "shared")


def read_embedding_table(weights_path: Path) -> np.ndarray:
    """Return the (tokens, dimension) token embeddings in a transformer's safetensors file."""
    try:
        with safetensors.safe_open(weights_path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                if name.removesuffix(".weight").rpartition(".")[2] in _TABLE_NAMES:
                    return file.get_tensor(name).float().numpy()
    except (OSError, safetensors.SafetensorError) as error:
        raise RnnhubError(f"model.embeddings: cannot read {weights_path}: {summarize_error(error)}.") from None
    raise RnnhubError(f"model.embeddings: {weights_path} has no table of token embeddings.")


def read_word_vectors(path: Path, limit: int, required_words: set[str], lowercase: bool) -> dict[str, np.ndarray]:
    """Return the vectors of the file's first `limit` words, which are its most frequent, and of `required_words`."""
    vectors: dict[str, np.ndarray] = {}
    dimension = 0
    for line_number, line in read_lines(path):
        word, *values = [field for field in line.replace("\t", " ").split(" ") if field] or [""]
        if not word or (not dimension and len(values) == 1 and (word + values[0]).isdigit()):
            continue  # word2vec's header gives the table's shape
        if not (dimension := dimension or len(values)):
            raise RnnhubError(f"{format_line_location(path, line_number)} is not a word followed by numbers.")
        word = word.lower() if lowercase else word
        # GloVe has a few entries with spaces, which no tokenizer produces.
        is_phrase = len(values) > dimension and not re.fullmatch(r"-?\d[\d.eE+-]*", values[-dimension - 1])
        if word in vectors or is_phrase or (len(vectors) >= limit and word not in required_words):
            continue
        try:
            vectors[word] = np.asarray_chkfinite(values, np.float32).reshape(dimension)
        except ValueError:
            raise RnnhubError(
                f"{format_line_location(path, line_number)} is not a word followed by {dimension} numbers."
            ) from None
    if not dimension:
        raise RnnhubError(f"{path} holds no word vectors.")
    return vectors


def project_on_principal_components(table: np.ndarray) -> np.ndarray:
    """Project the (tokens, dimension) `table` on its principal axes, by descending variance, at unit mean variance."""
    centered = table - table.mean(0)
    # A row's norm mostly reflects its token's frequency, which a transformer normalizes away too.
    centered /= np.linalg.norm(centered, axis=1, keepdims=True) + 1e-12
    _, axes = np.linalg.eigh((centered.T @ centered).astype(np.float64))
    axes = axes[:, ::-1]
    axes = axes * np.sign(axes[np.abs(axes).argmax(0), range(axes.shape[1])])  # the sign is otherwise LAPACK's choice
    rotated = centered @ axes.astype(np.float32)
    return rotated / (rotated.std() + 1e-12)
