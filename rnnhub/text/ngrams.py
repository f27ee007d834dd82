"""N-gram counting, with add-alpha and modified Kneser-Ney smoothing (Chen and Goodman 1999).

Both give `P(token | context) = probability(context, token) + backoff_weight(context) * P'(token)`. For add-alpha, P' is
uniform. For Kneser-Ney, it is the estimate of the next lower order, and uniform below the unigrams.

The text is treated as circular, so every n-gram has a predecessor and a successor, and boundaries need no special case.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
MIN_ZIPF_COUNT = 5  # lower counts are dominated by sampling noise and discretization


class NgramCounts(NamedTuple):
    """The n-grams of one order. Every token of the vocabulary is a unigram, whether or not it occurs.

    A key is `context * vocab_size + token`, where `context` is the prefix's index among the n-grams of the next lower
    order. Keys are sorted, so each context's continuations are contiguous.
    """

    keys: np.ndarray
    counts: np.ndarray
    suffixes: np.ndarray  # the index of each n-gram without its first token, in the next lower order
    context_count: int  # the number of n-grams of that order


class SmoothedNgrams(NamedTuple):
    """The estimates of one order. The field names are the weight names in saved n-gram models."""

    keys: np.ndarray
    shares: np.ndarray  # the discounted probability of each key
    rests: np.ndarray  # the backoff weight of each context


class ZipfFit(NamedTuple):
    """The fit `count = scale * rank ** -exponent`, over the first `rank_count` ranks."""

    exponent: float
    scale: float
    rank_count: int


def count_ngrams(tokens: np.ndarray, vocab_size: int, order: int) -> list[NgramCounts]:
    """Count the n-grams of `tokens`, (length,), for each n from 1 to `order`."""
    indices = tokens.astype(np.int64)  # of the n-gram that ends at each token
    counts = np.bincount(tokens, minlength=vocab_size)
    levels = [NgramCounts(np.arange(vocab_size), counts, np.zeros(vocab_size, int), 1)]
    for _ in range(1, order):
        keys = np.roll(indices, 1) * vocab_size + tokens
        keys, next_indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
        suffixes = np.empty_like(keys)
        suffixes[next_indices], indices = indices, next_indices
        levels.append(NgramCounts(keys, counts, suffixes, len(levels[-1].keys)))
    return levels


def get_ngram_tokens(levels: list[NgramCounts], index: int) -> list[int]:
    """Return the tokens of the n-gram at `index` in the last of `levels`."""
    tokens: list[int] = []
    for level in reversed(levels):
        index, token = divmod(int(level.keys[index]), len(levels[0].keys))
        tokens.insert(0, token)
    return tokens


def fit_zipf(counts: np.ndarray) -> ZipfFit | None:
    """Fit Zipf's law by log-log least squares, or return None if fewer than ten counts reach `MIN_ZIPF_COUNT`.

    Each decade of ranks has equal weight. Otherwise the last, with nine tenths of the points, would dominate.
    """
    counts = np.sort(counts[counts >= MIN_ZIPF_COUNT])[::-1]
    if len(counts) < 10:
        return None
    ranks = np.arange(1, len(counts) + 1)
    slope, intercept = np.polyfit(np.log(ranks), np.log(counts), 1, w=ranks**-0.5)  # polyfit squares `w`
    return ZipfFit(float(-slope), float(np.exp(intercept)), len(counts))


def smooth_add_alpha(levels: list[NgramCounts], alpha: float) -> Iterator[SmoothedNgrams]:
    vocab_size = len(levels[0].keys)
    for keys, counts, _, context_count in levels:
        contexts = keys // vocab_size
        totals = np.bincount(contexts, counts, context_count) + alpha * vocab_size
        yield SmoothedNgrams(keys, counts / totals[contexts], alpha * vocab_size / totals)


def estimate_discounts(counts: np.ndarray) -> tuple[float, ...]:
    """Return the discounts for counts of 1, 2 and 3+, or `FALLBACK_DISCOUNTS` if any is undefined or not positive."""
    n = np.bincount(counts.clip(max=5), minlength=5).tolist()
    if 0 in n[1:4]:
        return FALLBACK_DISCOUNTS
    discounts = tuple(k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3))
    return discounts if min(discounts) > 0 else FALLBACK_DISCOUNTS


def smooth_kneser_ney(
    levels: list[NgramCounts], get_discounts: Callable[[np.ndarray], tuple[float, ...]] = estimate_discounts
) -> Iterator[SmoothedNgrams]:
    """Yield each order's estimates. Lower orders use continuation counts: the number of distinct preceding tokens."""
    vocab_size = len(levels[0].keys)
    for (keys, occurrences, _, context_count), higher_order in zip(levels, [*levels[1:], None], strict=True):
        counts = occurrences if higher_order is None else np.bincount(higher_order.suffixes, minlength=len(keys))
        contexts, discounts = keys // vocab_size, np.array([0, *get_discounts(counts)])[counts.clip(max=3)]
        totals = np.bincount(contexts, counts, context_count)
        discount_totals = np.bincount(contexts, discounts, context_count)
        backoff_weights = np.divide(discount_totals, totals, out=np.ones(context_count), where=totals > 0)
        yield SmoothedNgrams(keys, (counts - discounts) / totals[contexts], backoff_weights)
