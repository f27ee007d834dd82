"""The segments of a text that a tagger encodes independently, the same in training, evaluation and prediction."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from rnnhub.text.chunks import group_by_length, split_chunks
from rnnhub.text.lines import SEPARATOR, unwrap_lines
from rnnhub.text.sentences import strip_span
from rnnhub.text.tokenizer import Tokenizer, WordEncoding

MAX_SEGMENT_CHARACTERS = 2**14
MAX_SEGMENT_SCORES = 2**23  # characters times tags
# Where an entity is least likely to be cut: after a sentence, between words in lower case, after a clause or a word.
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (r"[a-z]{4} ?[.!?][\"”’)]?\s|[。！？]", r" [a-z]+ (?=[a-z])", r"[,;] |[，；、]", r"\s")
]
_CONTROL_SEPARATORS = re.compile(r"[\v\f\x1c-\x1e\x85]")  # the normalizer deletes these, which would join two words


class Tagger(Protocol):
    """The attributes that a `TaggingModel` and its preprocessing context share."""

    @property
    def config(self) -> Any: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def tags(self) -> Sequence[str]: ...


class Segment(NamedTuple):
    text_index: int
    start: int  # the character offset in that text
    words: WordEncoding
    line_starts: list[int]  # the indices of the words that follow a hard line break or a tab


def split_segments(model: Tagger, texts: Iterable[tuple[str, bool]]) -> Iterator[list[Segment]]:
    """Yield the segments in order, in groups of bounded length. Each text has at least one, and they cover it.

    A segment is a line, a cell between tabs, or a paragraph of wrapped prose. An intent belongs to a whole text, so a
    model with intents reads all the lines as one segment, which then has `line_starts`.

    Args:
        model: the tagger whose config and tokenizer apply.
        texts: pairs of a text and whether it has a layout, which a text that was joined from words does not.
    """
    chunks = (
        (text_index, start, chunk, has_layout and model.config.split_lines and bool(model.config.intents))
        for text_index, (text, has_layout) in enumerate(texts)
        for start, chunk in _split_text(model, text, has_layout)
    )
    for group in group_by_length(chunks, lambda item: len(item[2])):
        chunk_texts = [_CONTROL_SEPARATORS.sub("\n", chunk) for _, _, chunk, _ in group]
        tokenized = model.tokenizer.encode_with_offsets(chunk_texts)
        yield [
            Segment(text_index, start, words, _find_line_starts(words) if has_lines else [])
            for (text_index, start, _, has_lines), words in zip(group, tokenized, strict=True)
        ]


def find_multiline_labels(text: str, spans: Iterable[tuple[int, int, str]]) -> list[str]:
    """Return the label of each character span that crosses a hard line break or a tab."""
    text = unwrap_lines(text)
    return [label for start, end, label in spans if SEPARATOR.search(text, *strip_span(text, start, end))]


def _split_text(model: Tagger, text: str, has_layout: bool) -> Iterator[tuple[int, str]]:
    """Yield each segment's offset and text."""
    ends: Iterable[int] = ()
    if has_layout and model.config.split_lines:
        text = unwrap_lines(text)
        if not model.config.intents:
            ends = (match.end() for match in SEPARATOR.finditer(text) if match.start() and match.end() < len(text))
    max_characters, start = min(MAX_SEGMENT_CHARACTERS, MAX_SEGMENT_SCORES // len(model.tags)), 0
    for end in itertools.chain(ends, [len(text)]):
        for chunk in split_chunks(text[start:end], max_characters, _BOUNDARIES):
            yield start, chunk
            start += len(chunk)


def _find_line_starts(words: WordEncoding) -> list[int]:
    if not SEPARATOR.search(words.text):
        return []
    gaps = enumerate(itertools.pairwise(words.get_word_offsets()), 1)
    return [index for index, ((_, end), (start, _)) in gaps if SEPARATOR.search(words.text, end, start)]
