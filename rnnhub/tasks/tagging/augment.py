"""Data augmentation for tagging, for robustness to text that differs from a corpus's edited sentences."""

import collections
import itertools
import random
import re
from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import Field

from rnnhub.data.readers.tagging import SpannedText
from rnnhub.utils.settings import Settings

Copies = Annotated[float, Field(ge=0, le=10)]
Pieces = list[tuple[str, str | None]]
PASSAGE_SENTENCES = (2, 6)
SWAP_CHUNK_SIZE = 50_000  # rows, which bounds the memory
COMMA_PROBABILITY = 0.08  # at each space
_CONTRACTION = re.compile(r"(?<=[a-z]) (?=(s|t|d|m|ll|re|ve)\b)")


class AugmentSettings(Settings):
    """The number of augmented copies of each kind per training row; 0.1 copies one row in ten."""

    upper_case_copies: Copies = Field(0.0, description="Copies per row in upper case, as in headlines.")
    lower_case_copies: Copies = Field(0.0, description="Copies per row in lower case, as in chat.")
    passage_copies: Copies = Field(
        0.0, description="Passages of two to six consecutive rows per row, for a model that will read paragraphs."
    )
    swapped_copies: Copies = Field(
        0.0, description="Copies per row in which each span has the text of another with the same label and intent."
    )
    punctuated_copies: Copies = Field(
        0.0, description="Copies per row of English transcripts with final punctuation, commas and apostrophes added."
    )


def generate_text_variants(rows: Iterable[SpannedText], settings: AugmentSettings, seed: int) -> Iterator[SpannedText]:
    generator = random.Random(seed)
    recent_rows: collections.deque[SpannedText] = collections.deque(maxlen=PASSAGE_SENTENCES[1])

    for row in rows:
        pieces = _split_at_spans(row)
        recent_rows.append(row)
        for change_case, copies in (str.upper, settings.upper_case_copies), (str.lower, settings.lower_case_copies):
            for _ in _sample_copy_range(copies, generator):
                yield _join_pieces(row, [(change_case(text), label) for text, label in pieces])
        for _ in _sample_copy_range(settings.passage_copies, generator):
            passage = list(recent_rows)[-generator.randint(*PASSAGE_SENTENCES) :]
            joined = [piece for sentence in passage for piece in (*_split_at_spans(sentence), (" ", None))]
            yield _join_pieces(row, joined)._replace(intent=None)  # its sentences had different intents


def generate_swapped_copies(rows: Iterable[SpannedText], settings: AugmentSettings, seed: int) -> Iterator[SpannedText]:
    """Yield copies in which each span has the text of another with the same label, from a row with the same intent."""
    generator, rows = random.Random(seed), iter(rows)
    while settings.swapped_copies and (chunk := list(itertools.islice(rows, SWAP_CHUNK_SIZE))):
        values = collections.defaultdict[tuple[str | None, str], list[str]](list)
        for row in chunk:
            for start, end, label in row.spans:
                values[row.intent, label].append(row.text[start:end])
        for row in chunk:
            for _ in _sample_copy_range(settings.swapped_copies, generator) if row.spans else ():
                pieces = [
                    (text if label is None else generator.choice(values[row.intent, label]), label)
                    for text, label in _split_at_spans(row)
                ]
                yield _join_pieces(row, pieces)


def generate_punctuated_copies(
    rows: Iterable[SpannedText], settings: AugmentSettings, seed: int
) -> Iterator[SpannedText]:
    """Yield copies with what English transcripts lack: final punctuation, some commas, and "what's" for "what s"."""
    generator = random.Random(seed)

    def add_punctuation(text: str) -> str:
        return re.sub(
            " ", lambda _: ", " if generator.random() < COMMA_PROBABILITY else " ", _CONTRACTION.sub("'", text)
        )

    for row in rows if settings.punctuated_copies else ():
        for _ in _sample_copy_range(settings.punctuated_copies, generator):
            pieces = [(add_punctuation(text), label) for text, label in _split_at_spans(row)]
            yield _join_pieces(row, [*pieces, (generator.choice(".?!"), None)])


def _sample_copy_range(copies: float, generator: random.Random) -> range:
    return range(int(copies + generator.random()))


def _split_at_spans(row: SpannedText) -> Pieces:
    """Split the text at the span boundaries. The pieces between spans have the label None."""
    boundaries = [0, *(edge for start, end, _ in row.spans for edge in (start, end)), len(row.text)]
    labels = [None, *(value for *_, label in row.spans for value in (label, None))]
    return [
        (row.text[start:end], label) for (start, end), label in zip(itertools.pairwise(boundaries), labels, strict=True)
    ]


def _join_pieces(row: SpannedText, pieces: Pieces) -> SpannedText:
    ends = itertools.accumulate(len(text) for text, _ in pieces)
    spans = [
        (end - len(text), end, label) for end, (text, label) in zip(ends, pieces, strict=True) if label is not None
    ]
    return row._replace(text="".join(text for text, _ in pieces), spans=spans)
