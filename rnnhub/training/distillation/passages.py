"""Splitting text into passages, detecting held-out text in them, and augmenting them."""

import collections
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F

from rnnhub.data.corpora.splitting import normalize_for_matching
from rnnhub.text.schemes import Span
from rnnhub.text.sentences import CJK_CHARACTER, join_sentences, sentence_spans
from rnnhub.text.tokenizer import Tokenizer

PASSAGE_SENTENCE_COUNTS = (1, 1, 1, 1, 1, 2, 2, 3)  # sampled uniformly
MIN_SUBSTRING_LETTERS = 30  # a shorter sentence may occur inside another by coincidence
SWAP_PROBABILITY, MASK_PROBABILITY, CROP_PROBABILITY, ENTITY_SWAP_PROBABILITY = 0.12, 0.03, 0.25, 0.75
NEIGHBOR_COUNT, NEIGHBOR_SEARCH_WIDTH = 16, 256
MASK = "\u2370"  # absent from almost every vocabulary, so both models encode it as an unknown word
_WORD_START_MARKER = re.compile("^[\u0120\u2581 ](?=.)")  # of byte-level and SentencePiece tokens
_WORD = re.compile(rf"{CJK_CHARACTER.pattern}|(?:(?!{CJK_CHARACTER.pattern})[^\W_])+")


def split_passages(text: str) -> Iterator[str]:
    """Split `text` into passages of one to three sentences."""
    sentences, rng = iter(_split_sentences(text)), random.Random(text[:100])
    while passage := list(itertools.islice(sentences, rng.choice(PASSAGE_SENTENCE_COUNTS))):
        yield join_sentences(passage)


def _split_sentences(text: str) -> list[str]:
    return [text[start:end] for start, end in sentence_spans(text)]


class HeldOutIndex:
    """An index of validation and test texts. It contains a passage that repeats one of them, or one of their sentences.

    Case, whitespace and punctuation are ignored. A sentence of `MIN_SUBSTRING_LETTERS` also matches as a substring.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        self.sentences = {
            normalize_for_matching(piece) for text in texts for piece in (text, *_split_sentences(text))
        } - {""}
        self.sentences_by_prefix = collections.defaultdict[str, list[str]](list)
        for sentence in self.sentences:
            if len(sentence) >= MIN_SUBSTRING_LETTERS:
                self.sentences_by_prefix[sentence[:MIN_SUBSTRING_LETTERS]].append(sentence)

    def __contains__(self, passage: str) -> bool:
        words = _WORD.findall(passage.casefold())
        joined = "".join(words)
        if joined in self.sentences or not self.sentences.isdisjoint(
            map(normalize_for_matching, _split_sentences(passage))
        ):
            return True
        return any(
            joined.startswith(sentence, start)
            for start in itertools.accumulate(map(len, words), initial=0)
            for sentence in self.sentences_by_prefix.get(joined[start : start + MIN_SUBSTRING_LETTERS], ())
        )

    def remove_matches(self, text: str) -> str:
        """Return `text` without its held-out sentences."""
        if text not in self:
            return text
        return join_sentences(sentence for sentence in _split_sentences(text) if sentence not in self)


def find_word_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the id of each token that is a whole word."""
    stripped_tokens = (_WORD_START_MARKER.sub("", token) for token in tokenizer.tokens)
    candidates = {token_id: word for token_id, word in enumerate(stripped_tokens) if word.isalpha()}
    encodings = zip(candidates.items(), tokenizer.encode_batch(list(candidates.values())), strict=True)
    return {word: token_id for (token_id, word), ids in encodings if ids[:1] == [token_id]}


def find_nearest_words(tokenizer: Tokenizer, embeddings: torch.Tensor) -> dict[str, list[str]]:
    """Return each word's nearest neighbors. They include antonyms, which teach the student the effect of one word."""
    word_ids = find_word_tokens(tokenizer)
    words, vectors = list(word_ids), F.normalize(embeddings[list(word_ids.values()), :NEIGHBOR_SEARCH_WIDTH])
    count = min(NEIGHBOR_COUNT + 1, len(words))
    nearest = (row[1:] for block in vectors.split(1024) for row in (block @ vectors.T).topk(count).indices.tolist())
    return {word: [words[index] for index in row] for word, row in zip(words, nearest, strict=True) if row}


class PassageAugmenter:
    """Random word swaps, masks and crops. They may change a passage's meaning, since the teacher labels the result."""

    def __init__(self, neighbors: Mapping[str, list[str]], entities: Mapping[str, Sequence[str]], seed: str) -> None:
        self.neighbors, self.entities, self.rng = neighbors, entities, random.Random(seed)

    def augment_passage(self, text: str, spans: Sequence[Span]) -> str:
        """Return a random variant of `text`, whose entities have the character offsets `spans`."""
        pieces, offset = [], 0
        for start, end, label in spans:
            is_swapped = self.rng.random() < ENTITY_SWAP_PROBABILITY
            entity = self.rng.choice(self.entities[label]) if is_swapped else text[start:end]
            pieces += [_WORD.sub(self._replace_word, text[offset:start]), entity.upper() if text.isupper() else entity]
            offset = end
        variant = "".join([*pieces, _WORD.sub(self._replace_word, text[offset:])])
        return self._crop_passage(variant) if self.rng.random() < CROP_PROBABILITY and not spans else variant

    def _replace_word(self, match: re.Match[str]) -> str:
        word, draw = match[0], self.rng.random()
        if draw < MASK_PROBABILITY:
            return MASK
        neighbors = self.neighbors.get(word) or self.neighbors.get(word.lower())
        if draw < MASK_PROBABILITY + SWAP_PROBABILITY and neighbors:
            neighbor = self.rng.choice(neighbors)
            return neighbor.upper() if word.isupper() else neighbor.capitalize() if word.istitle() else neighbor.lower()
        return word

    def _crop_passage(self, text: str) -> str:
        if len(words := list(_WORD.finditer(text))) < 2:
            return text
        word_count = self.rng.randint(1, len(words) - 1)
        first = self.rng.randint(0, len(words) - word_count)
        return text[words[first].start() : words[first + word_count - 1].end()]
