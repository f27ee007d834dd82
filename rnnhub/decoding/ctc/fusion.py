"""Shallow fusion: incremental language model scores for a text that grows by one character at a time.

Speech has no case, so the probabilities of a character's or word's case variants are summed, and the language model
continues from the most probable variant.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rnnhub.decoding.ctc.alphabet import Alphabet
from rnnhub.decoding.ctc.contexts import Context, ContextCache
from rnnhub.text.reversible import ReversibleTokenizer

# Nats per letter of an incomplete word, which would otherwise cost nothing. The word's real score replaces it.
LETTER_PENALTY = 1.5
MIN_CASE_FRACTION = 0.02  # a case variant is scored if this fraction of the subwords has that case


@dataclasses.dataclass(slots=True)
class Prefix:
    """The language model's state for one hypothesis."""

    context: Context
    log_prob: float = 0.0  # of the tokens in `context`
    word: str = ""  # the unscored letters after `context`
    completed: "Prefix | None" = None  # the cached result of `Fusion.complete_prefixes`


class Fusion(Protocol):
    def score_symbols(self, cache: ContextCache, prefixes: Sequence[Prefix], needs_space: Sequence[bool]) -> np.ndarray:
        """Return each next symbol's score, (prefixes, symbols). The space may be NaN where `needs_space` is false."""

    def extend_prefix(self, cache: ContextCache, prefix: Prefix, symbol: int) -> Prefix:
        """Append a symbol that `score_symbols` has scored."""

    def complete_prefixes(self, cache: ContextCache, prefixes: Sequence[Prefix]) -> list[Prefix]:
        """Return the prefixes with every letter scored and no trailing space."""


def create_fusion(tokenizer: ReversibleTokenizer, alphabet: Alphabet) -> Fusion:
    if tokenizer.kind == "character":
        return CharacterFusion(tokenizer, alphabet)
    return WordFusion(tokenizer, alphabet) if tokenizer.kind == "word" else SubwordFusion(tokenizer, alphabet)


class CharacterFusion:
    """Fusion that scores every symbol immediately."""

    def __init__(self, tokenizer: ReversibleTokenizer, alphabet: Alphabet) -> None:
        self.space = alphabet.space
        self.case_ids = np.full((len(alphabet), 3), tokenizer.unknown_id)  # the tokens of each symbol's case variants
        self.mask = np.full(self.case_ids.shape, -np.inf)  # additive; 0 for the entries in use
        token_to_id = {token: index for index, token in enumerate(tokenizer.tokens)}
        for index, symbol in enumerate(alphabet.symbols):
            variants = (symbol, symbol.lower(), symbol.upper())
            ids = sorted({token_to_id[variant] for variant in variants if variant in token_to_id})
            self.case_ids[index, : len(ids)], self.mask[index, : max(len(ids), 1)] = ids, 0

    def score_symbols(self, cache: ContextCache, prefixes: Sequence[Prefix], needs_space: Sequence[bool]) -> np.ndarray:
        cache.evaluate_contexts(prefix.context for prefix in prefixes)
        log_probs = np.stack([prefix.context.log_probs for prefix in prefixes])
        return np.logaddexp.reduce(log_probs[:, self.case_ids] + self.mask, 2)

    def extend_prefix(self, cache: ContextCache, prefix: Prefix, symbol: int) -> Prefix:
        log_probs = prefix.context.log_probs[self.case_ids[symbol]] + self.mask[symbol]
        context = cache.get_child(prefix.context, int(self.case_ids[symbol, log_probs.argmax()]))
        log_prob = prefix.log_prob + np.logaddexp.reduce(log_probs)
        return Prefix(context, log_prob, completed=prefix if symbol == self.space else None)

    def complete_prefixes(self, cache: ContextCache, prefixes: Sequence[Prefix]) -> list[Prefix]:
        return [prefix.completed or prefix for prefix in prefixes]


class WordEndFusion:
    """Fusion that scores a word at the following space, or at any symbol if the alphabet has no space."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet

    def encode_variants(self, word: str, is_first: bool) -> tuple[list[list[int]], float]:
        """Return the tokens of each case variant of `word`, and a log-probability to add to each."""
        raise NotImplementedError

    def compute_penalties(self, word: str) -> tuple[float, np.ndarray | float]:
        """Return the incomplete `word`'s current penalty, and its penalty after each next symbol, (symbols,)."""
        raise NotImplementedError

    def score_symbols(self, cache: ContextCache, prefixes: Sequence[Prefix], needs_space: Sequence[bool]) -> np.ndarray:
        scores = np.empty((len(prefixes), len(self.alphabet)))
        separator = self.alphabet.separator
        pairs = zip(prefixes, needs_space, strict=True)
        self.complete_prefixes(cache, [prefix for prefix, ends_word in pairs if ends_word or not separator])
        for row, prefix in zip(scores, prefixes, strict=True):
            word_score = prefix.completed.log_prob - prefix.log_prob if prefix.completed else math.nan
            if separator:
                penalty, next_penalties = self.compute_penalties(prefix.word)
                row[:], row[self.alphabet.space] = penalty - next_penalties, penalty + word_score
            else:
                row[:] = word_score if prefix.word else 0
        return scores

    def extend_prefix(self, cache: ContextCache, prefix: Prefix, symbol: int) -> Prefix:
        if symbol == self.alphabet.space or not self.alphabet.separator:
            prefix = prefix.completed or prefix
        return Prefix(prefix.context, prefix.log_prob, prefix.word + self.alphabet.symbols[symbol].strip(" "))

    def complete_prefixes(self, cache: ContextCache, prefixes: Sequence[Prefix]) -> list[Prefix]:
        incomplete = [prefix for prefix in prefixes if prefix.word and not prefix.completed]
        groups: list[list[tuple[Prefix, list[int]]]] = []  # for each prefix, its case variants and their tokens
        for prefix in incomplete:
            encodings, offset = self.encode_variants(prefix.word, prefix.context is cache.start)
            groups.append([(Prefix(prefix.context, prefix.log_prob + offset), tokens) for tokens in encodings])
        active, index = [pair for group in groups for pair in group], 0
        while active := [(variant, tokens) for variant, tokens in active if index < len(tokens)]:
            cache.evaluate_contexts(variant.context for variant, _ in active)
            for variant, tokens in active:
                variant.log_prob += float(variant.context.log_probs[tokens[index]])
                variant.context = cache.get_child(variant.context, tokens[index])
            index += 1
        for prefix, group in zip(incomplete, groups, strict=True):
            best = max((variant for variant, _ in group), key=lambda variant: variant.log_prob)
            relative_total = sum(math.exp(variant.log_prob - best.log_prob) for variant, _ in group)
            prefix.completed = Prefix(best.context, best.log_prob + math.log(relative_total))
        return [prefix.completed or prefix for prefix in prefixes]


class WordFusion(WordEndFusion):
    """Word-level fusion. An unknown word scores as the unknown token followed by uniformly random letters."""

    def __init__(self, tokenizer: ReversibleTokenizer, alphabet: Alphabet) -> None:
        super().__init__(alphabet)
        self.unknown_id, self.uniform_penalty = tokenizer.unknown_id, math.log(max(len(alphabet.symbol_to_id), 2))
        self.variants: dict[str, list[list[int]]] = collections.defaultdict(list)
        self.next_letters: dict[str, set[str]] = collections.defaultdict(set)
        self.lowercase_symbols = [symbol.lower() for symbol in alphabet.symbols]
        for token, word in enumerate(map(str.lower, tokenizer.tokens)):
            self.variants[word].append([token])
            for length, letter in enumerate(word):
                self.next_letters[word[:length]].add(letter)

    def encode_variants(self, word: str, is_first: bool) -> tuple[list[list[int]], float]:
        variants = self.variants.get(word.lower())
        return (variants, 0.0) if variants else ([[self.unknown_id]], -self.uniform_penalty * (len(word) + 1))

    def compute_penalties(self, word: str) -> tuple[float, np.ndarray | float]:
        """Apply the unknown-word penalty as soon as no vocabulary word has this prefix."""
        word = word.lower()
        letters = self.next_letters.get(word, ())
        rate = LETTER_PENALTY if letters or word in self.variants else self.uniform_penalty
        next_rates = [LETTER_PENALTY if each in letters else self.uniform_penalty for each in self.lowercase_symbols]
        return rate * len(word), np.array(next_rates) * (len(word) + 1)


class SubwordFusion(WordEndFusion):
    """Subword-level fusion. Any word can be encoded, and a rare one is penalized by its many tokens."""

    def __init__(self, tokenizer: ReversibleTokenizer, alphabet: Alphabet) -> None:
        super().__init__(alphabet)
        self.encode = functools.lru_cache(1 << 14)(lambda text: tuple(tokenizer.encode_batch([text])[0]))
        pieces = ["".join(tokenizer.decode_pieces([token])).strip() for token in range(tokenizer.size)]
        pieces = [piece for piece in pieces if piece[1:].isalpha() and piece.lower() != piece.upper()]
        counts = {case: sum(case(p) == p for p in pieces) for case in (str.lower, str.capitalize, str.upper)}
        self.cases = [case for case, count in counts.items() if count >= MIN_CASE_FRACTION * len(pieces)] or [str.lower]

    def encode_variants(self, word: str, is_first: bool) -> tuple[list[list[int]], float]:
        separator = "" if is_first else self.alphabet.separator
        return [[*ids] for ids in dict.fromkeys(self.encode(separator + case(word)) for case in self.cases)], 0.0

    def compute_penalties(self, word: str) -> tuple[float, np.ndarray | float]:
        return LETTER_PENALTY * len(word), LETTER_PENALTY * (len(word) + 1)
