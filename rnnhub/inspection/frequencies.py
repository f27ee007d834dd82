"""The rank-frequency distribution of a corpus's n-grams."""

import array
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnhub.data.formats.files import get_format
from rnnhub.data.formats.tables import TextSettings
from rnnhub.data.readers.text import read_texts
from rnnhub.data.sources import open_splits
from rnnhub.data.split_source import FileSource
from rnnhub.tasks import get_task
from rnnhub.text.ngrams import ZipfFit, count_ngrams, fit_zipf, get_ngram_tokens
from rnnhub.text.sentences import has_words, is_chinese
from rnnhub.text.tokenizer import Tokenizer, replace_surrogates
from rnnhub.utils.errors import RnnhubError
from rnnhub.workflows.evaluation_data import create_evaluation_datamodule, extract_data_settings

logger = logging.getLogger(__name__)

MAX_WORDS = 10_000_000
TAGGED_FORMATS = (".conll", ".conllu", ".bio", ".iob", ".bmes")  # read as plain text, their tags would count as words


class Ranking(NamedTuple):
    counts: np.ndarray  # of each n-gram, in descending order
    fit: ZipfFit | None  # None if too few n-grams recur
    examples: dict[int, str]  # the n-grams of rank 1, 10, 100 and so on


class Zipf(NamedTuple):
    title: str
    rankings: dict[int, Ranking]  # by n


def zipf(data: Any, settings: Mapping[str, Any] | None = None, *, task: str | None = None) -> Zipf:
    """Count the 1-, 2- and 3-grams of the training split's words, lowercased and without punctuation.

    Args:
        data: a data source.
        settings: how to read it, such as `{"data.text_column": "review"}`.
        task: the task that reads it, if it is neither plain text nor a table.

    Returns:
        The counts by rank and the Zipf fit for each n.
    """
    name, texts = _open_texts(data, extract_data_settings(settings, "inspect"), task)
    word_ids: dict[str, int] = {}
    words = _iter_words(texts)
    ids = array.array("q", (word_ids.setdefault(word, len(word_ids)) for word in itertools.islice(words, MAX_WORDS)))
    if len(ids) < 3:
        raise RnnhubError(f"{name} has {len(ids)} words, which is too few to count.")
    if next(words, None):
        logger.warning(f"Only the first {MAX_WORDS:,} words of {name} are counted.")
    levels, vocabulary, rankings = count_ngrams(np.asarray(ids), len(word_ids), 3), list(word_ids), {}
    for n, level in enumerate(levels, 1):
        order, examples = np.argsort(-level.counts, kind="stable"), {}
        for rank in (10**power for power in range(len(str(len(order))))):
            text = " ".join(vocabulary[token] for token in get_ngram_tokens(levels[:n], order[rank - 1]))
            examples[rank] = text.replace(" ", "") if is_chinese(text) else text
        rankings[n] = Ranking(level.counts[order], fit_zipf(level.counts), examples)
    return Zipf(f"Zipf's law in {name}: {len(ids):,} words", rankings)


def _open_texts(data: Any, settings: dict[str, Any], task: str | None) -> tuple[str, Iterable[str]]:
    if task is not None:
        if (task_entry := get_task(task)).load_class("Model").input_modality == "numbers":
            raise RnnhubError(f"The task {task} reads numbers, so its data has no words to count.")
        source = create_evaluation_datamodule(task_entry, data, settings)
        return source.get_split_name("train"), source.iter_tokenizer_texts()
    parts = open_splits(data, config=settings.pop("config", None))
    part = parts.get("train") or next(iter(parts.values()))
    if isinstance(part, FileSource) and get_format(part.paths[0]) in TAGGED_FORMATS:
        raise RnnhubError(f"{part.name} has tags beside its words. Name the task that reads it, with --task.")
    return part.name, (record.text for record in read_texts(part, TextSettings.parse(settings, "data")))


def _iter_words(texts: Iterable[str]) -> Iterator[str]:
    """Yield words as the tokenizers split them, so each Chinese character is one word."""
    backend = Tokenizer.train("word", [], 1, lowercase=True).backend

    @functools.lru_cache(2**17)
    def split_words(chunk: str) -> list[str]:
        pieces = backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(*replace_surrogates([chunk])))
        return [word for word, _ in pieces if has_words(word)]

    return (word for text in texts for chunk in text.split() for word in split_words(chunk))
