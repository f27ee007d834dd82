"""Transcripts: timed symbols grouped into words."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rnnhub.decoding.ctc.alphabet import Alphabet

Span = Sequence[int]  # symbol, start frame, exclusive end frame


class Word(NamedTuple):
    text: str
    start: int  # frame index from the start of the recording
    end: int  # exclusive


class Transcript(NamedTuple):
    text: str
    words: list[Word]
    score: float | None = None  # the objective of a finished beam search or an alignment


class TranscriptBuilder:
    """An accumulator of finalized spans."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet
        self.words: list[Word] = []
        self.pending_letters: list[Span] = []

    def append_spans(self, spans: Iterable[Span]) -> None:
        self.words += self._extract_words(self.pending_letters, spans)

    def build_transcript(self, tail: Iterable[Span] = (), score: float | None = None) -> Transcript:
        """Return the transcript of the appended spans followed by `tail`, without storing `tail`."""
        words = self.words + self._extract_words([*self.pending_letters], [*tail, (self.alphabet.space, 0, 0)])
        return Transcript(self.alphabet.separator.join([word.text for word in words]), words, score)

    def _extract_words(self, letters: list[Span], spans: Iterable[Span]) -> list[Word]:
        """Return the words that `spans` complete. `letters` holds the incomplete word, and is updated in place."""
        alphabet, words = self.alphabet, []
        for span in spans:
            if span[0] not in (alphabet.space, alphabet.blank):
                letters.append(span)
            if letters and (span[0] == alphabet.space or not alphabet.separator):
                text = "".join([alphabet.symbols[letter[0]] for letter in letters])
                words.append(Word(text, letters[0][1], letters[-1][2]))
                letters.clear()
        return words


def find_runs(path: np.ndarray, first_frame: int = 0) -> list[list[int]]:
    """Return the span of each run of equal symbols in `path`, (frames,), including blanks."""
    bounds = np.flatnonzero(np.diff(path, prepend=-1, append=-1))
    return np.stack([path[bounds[:-1]], bounds[:-1] + first_frame, bounds[1:] + first_frame], 1).tolist()
