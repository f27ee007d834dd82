"""Perplexity in units that are comparable across tokenizers."""

import collections
import math

from rnnhub.text.chunks import split_chunks
from rnnhub.text.sentences import CJK_CHARACTER

MAX_EXPONENT = 80  # beyond it the float32 that Lightning logs overflows, as it may for a very long word


def count_text_units(text: str) -> collections.Counter[str]:
    """Count the words and characters of a text and its final line break. Words are separated by whitespace.

    Each line break is a word too, and so is each Chinese or Japanese character.
    """
    word_count = sum(
        len(rest.split()) + count for rest, count in (CJK_CHARACTER.subn(" ", chunk) for chunk in split_chunks(text))
    )
    return collections.Counter(words=word_count + text.count("\n") + 1, characters=len(text) + 1)


def compute_perplexities(nats: float, tokens: int, words: int, characters: int) -> dict[str, float]:
    """Compute the metrics of a text whose negative log-likelihood is `nats`."""
    return {
        "perplexity": math.exp(min(nats / tokens, MAX_EXPONENT)),
        "word_perplexity": math.exp(min(nats / words, MAX_EXPONENT)),
        "bits_per_character": nats / characters / math.log(2),
    }
