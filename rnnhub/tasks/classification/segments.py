"""A classifier's tokenization: token ids and, for a hierarchical encoder, segment boundaries."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from rnnhub.text.lines import unwrap_lines
from rnnhub.text.sentences import Span, sentence_spans, strip_span
from rnnhub.text.tokenizer import Tokenizer, WordEncoding

Segments = Literal["sentences"] | int | None


def encode_texts(tokenizer: Tokenizer, texts: Sequence[str], segments: Segments) -> list[dict[str, list[int]]]:
    """Return each text's "ids" and, if `segments` is "sentences", its "segment_lengths"."""
    if segments != "sentences":
        return [{"ids": ids} for ids in tokenizer.encode_batch(texts)]
    documents = [[text[start:end] for start, end in sentence_spans(unwrap_lines(text))] for text in texts]
    encodings = iter(tokenizer.encode_batch([*itertools.chain.from_iterable(documents)]))
    rows = ([ids for ids in itertools.islice(encodings, len(sentences)) if ids] for sentences in documents)
    return [{"ids": [*itertools.chain(*row)], "segment_lengths": [*map(len, row)]} for row in rows]


class TokenAlignment(NamedTuple):
    """A text's tokens with their character offsets."""

    text: str
    encodings: list[tuple[int, WordEncoding]]  # the offset and encoding of each sentence, or of the whole text

    def iterate_words(self) -> Iterator[tuple[Span, slice]]:
        """Yield each word's character span and token slice."""
        token_offset = 0
        for offset, words in self.encodings:
            token_bounds = itertools.pairwise(words.bounds)
            for (start, end), (first, last) in zip(words.get_word_offsets(), token_bounds, strict=True):
                span = strip_span(self.text, offset + start, offset + end)  # a language model's tokens include spaces
                if span[0] < span[1]:
                    yield span, slice(token_offset + first, token_offset + last)
            token_offset += len(words.ids)

    def get_segment_spans(self, segments: Segments) -> list[Span]:
        if not isinstance(segments, int):
            return [(offset, offset + len(words.text)) for offset, words in self.encodings]
        starts = [start for _, words in self.encodings for start, _ in words.token_offsets[::segments]]
        return [strip_span(self.text, *span) for span in itertools.pairwise([*starts, len(self.text)])]


def align_tokens(tokenizer: Tokenizer, text: str, segments: Segments) -> TokenAlignment:
    """Return the tokens and segments of `encode_texts` with their offsets, which is slower."""
    spans = sentence_spans(unwrap_lines(text)) if segments == "sentences" else [(0, len(text))]
    encodings = tokenizer.encode_with_offsets([text[start:end] for start, end in spans])
    return TokenAlignment(text, [(span[0], words) for span, words in zip(spans, encodings, strict=True) if words.ids])
