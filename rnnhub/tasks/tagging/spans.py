"""Conversions of spans between character offsets, a corpus's words and the tokenizer's words."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from rnnhub.text.schemes import Span

Offsets = Sequence[tuple[int, int]]


def to_character_spans(spans: Iterable[Span], offsets: Offsets) -> list[Span]:
    return [Span(offsets[start][0], offsets[end - 1][1], label) for start, end, label in spans]


def to_word_spans(spans: Iterable[Span], offsets: Offsets) -> list[Span]:
    """Convert sorted character spans to the words that they overlap. A shared word belongs to the first span."""
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
    word_spans, next_word = [], 0
    for start, end, label in spans:
        first, last = max(next_word, bisect.bisect_right(ends, start)), bisect.bisect_left(starts, end)
        if first < last:
            word_spans.append(Span(first, last, label))
            next_word = last
    return word_spans


def slice_spans(spans: Sequence[Span], start: int, end: int) -> list[Span]:
    """Return the sorted `spans` that overlap the range, relative to `start` and not clipped to the range."""
    first = bisect.bisect_right(spans, start, key=lambda span: span.end) if start else 0
    last = bisect.bisect_left(spans, end, key=lambda span: span.start)
    return [Span(span.start - start, span.end - start, span.label) for span in spans[first:last]]


def split_spans(spans: Iterable[Span], indices: Sequence[int]) -> list[Span]:
    """Split each span before the sorted `indices` that lie inside it."""
    parts = []
    for start, end, label in spans:
        inner = indices[bisect.bisect_right(indices, start) : bisect.bisect_left(indices, end)]
        parts += [Span(*bounds, label) for bounds in itertools.pairwise([start, *inner, end])]
    return parts


def realign_spans(spans: Sequence[Span], units: Offsets, words: Offsets, plain: bool) -> list[Span]:
    """Convert spans of the tokenizer's words (`units`) to spans of `words`; with `plain` tags, one for each word."""
    spans = to_character_spans(spans, units)
    if not plain or not spans:
        return to_word_spans(spans, words)
    ends = [span.end for span in spans]
    containing = (spans[min(bisect.bisect_right(ends, start), len(spans) - 1)] for start, _ in words)
    return [Span(index, index + 1, span.label) for index, span in enumerate(containing)]
