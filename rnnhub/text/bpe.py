"""Training of byte-pair encoding (BPE) merges."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import tokenizers

from rnnhub.text.chunks import split_chunks
from rnnhub.text.threads import initialize_thread_pool

# The trainer rewrites a whole word for each merge in it, so its time is quadratic in the length of a word.
MAX_WORD_CHARACTERS = 256
_LONG_WORD = re.compile(
    "|".join(rf"(?<!{pattern}){pattern}{{{MAX_WORD_CHARACTERS},}}" for pattern in (r"\w", r"[^\w\s]", r"\s"))
)


def learn_merges(
    backend: tokenizers.Tokenizer, texts: Iterable[str], vocab_size: int, **options: Any
) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the tokens by id and the merges in order. `backend` pre-tokenizes `texts`, and is modified."""
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=vocab_size, min_frequency=2, show_progress=False, **options)
    initialize_thread_pool()
    backend.train_from_iterator(_truncate_long_words(texts), trainer)
    trained = json.loads(backend.to_str())["model"]  # `tokenizers` exposes the merges only through JSON
    return sorted(trained["vocab"], key=trained["vocab"].get), [*map(tuple, trained["merges"])]


def _truncate_long_words(texts: Iterable[str]) -> Iterator[str]:
    """Yield `texts` in chunks, with each word truncated to `MAX_WORD_CHARACTERS`."""
    for text in texts:
        if len(text) <= MAX_WORD_CHARACTERS:
            yield text
        else:
            yield from split_chunks(_LONG_WORD.sub(lambda word: word[0][:MAX_WORD_CHARACTERS], text))
