"""Tokenizers whose ids decode back to text, for generative models.

A line break is always a separate token.
"""

import codecs
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Self

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from rnnhub.text.bpe import learn_merges
from rnnhub.text.chunks import split_chunks
from rnnhub.text.tokenizer import Tokenizer, TokenizerKind, build_vocabulary, count_words, replace_surrogates

NEWLINE, UNKNOWN = "\n", "<unk>"

# A byte-level vocabulary represents a printable byte as itself, and the others as the code points from 256 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}


class ReversibleTokenizer(Tokenizer):
    isolated: ClassVar[str | Regex] = NEWLINE  # the pattern that BPE never merges with adjacent text

    @functools.cached_property
    def kind(self) -> TokenizerKind:
        if isinstance(self.backend.model, models.WordLevel):
            return "word"
        return "subword" if isinstance(self.backend.decoder, decoders.ByteLevel) else "character"

    @functools.cached_property
    def newline(self) -> int:
        return self.encode_batch([NEWLINE])[0][0]

    @functools.cached_property
    def unknown_id(self) -> int:
        return self.tokens.index(UNKNOWN)

    def decode_pieces(self, ids: Iterable[int], prefix: str = "") -> Iterator[str]:
        """Yield the text that each token appends to `prefix`: "" while a character's bytes are incomplete."""
        # tokenizers' DecodeStream cannot be flushed, so it would drop a final U+FFFD and any text held back with it.
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for index in ids:
            piece = self.tokens[index]
            if self.kind == "subword":
                piece = decoder.decode(bytes(_BYTES[symbol] for symbol in piece))
            elif self.kind == "word" and piece != NEWLINE and prefix[-1:].strip():
                piece = f" {piece}"
            yield (prefix := piece)

    @classmethod
    def train(
        cls, kind: TokenizerKind, texts: Iterable[str], size: int, lowercase: bool, pretrained_words: Sequence[str] = ()
    ) -> Self:
        """Train deterministically. Every character or byte is in the vocabulary, regardless of `size`."""
        backend = tokenizers.Tokenizer(models.BPE())
        casing = [normalizers.Lowercase()] if lowercase else []
        backend.normalizer = normalizers.Sequence([*casing, normalizers.NFC()])
        if kind == "word":
            backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n|\S+"), "removed", invert=True)
            counts = count_words(backend, texts)
            # Words that occur once stay unknown so that the unknown token is trained, unless the text already has it.
            words = [word for word, count in counts.most_common() if count > 1 or UNKNOWN in counts]
            backend.model = models.WordLevel(
                build_vocabulary([UNKNOWN, NEWLINE, *words, *pretrained_words], size), UNKNOWN
            )
        elif kind == "character":
            backend.model = models.BPE(
                build_vocabulary([UNKNOWN, NEWLINE, *_collect_characters(backend, texts)]), [], unk_token=UNKNOWN
            )
            backend.decoder = decoders.Fuse()
        else:
            _train_subwords(backend, texts, size, cls.isolated)
        return cls(backend)

    def extend_vocabulary(self, texts: Iterable[str]) -> Self:
        """Add the new words or characters of `texts`. A byte-level vocabulary already covers any text."""
        if self.kind != "character":
            return super().extend_vocabulary(texts) if self.kind == "word" else self
        spec = json.loads(self.to_json())
        spec["model"]["vocab"] = build_vocabulary([*self.tokens, *_collect_characters(self.backend, texts)])
        return self.from_json(json.dumps(spec))


class SentenceTokenizer(ReversibleTokenizer):
    """A multilingual sentence tokenizer. Han characters stay separate: a small corpus has too few of most words."""

    isolated = Regex(r"\n|\p{Han}")

    def encode_sentences(self, texts: Iterable[str]) -> list[list[int]]:
        """Return each text's ids, ending with the line break token, which occurs nowhere else."""
        return [[*ids, self.newline] for ids in self.encode_batch([*map(_normalize_sentence, texts)])]

    @classmethod
    def train(
        cls, kind: TokenizerKind, texts: Iterable[str], size: int, lowercase: bool, pretrained_words: Sequence[str] = ()
    ) -> Self:
        return super().train(kind, map(_normalize_sentence, texts), size, lowercase, pretrained_words)


def _normalize_sentence(text: str) -> str:
    """Put one space before each word, so that the first word has the same tokens as in any other position."""
    return " " + " ".join(text.split())


def _collect_characters(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> list[str]:
    characters = set[str]()
    for chunk in itertools.chain.from_iterable(map(split_chunks, texts)):
        characters.update(backend.normalizer.normalize_str(*replace_surrogates([chunk])))
    return sorted(characters)


def _train_subwords(backend: tokenizers.Tokenizer, texts: Iterable[str], size: int, isolated: str | Regex) -> None:
    """Train byte-level BPE. A literal "<unk>" in the corpus becomes one token, so that generation can ban it."""
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(isolated, "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    # Like any word it absorbs the preceding space; otherwise a separate space token would always predict it.
    backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Replace(f" {UNKNOWN}", UNKNOWN)])
    backend.add_tokens([AddedToken(UNKNOWN, normalized=True)])
    backend_copy = tokenizers.Tokenizer.from_str(backend.to_str())
    texts = (replace_surrogates([text])[0] for text in texts)
    tokens, merges = learn_merges(backend_copy, texts, size - 1, initial_alphabet=sorted(_BYTES))
    backend.model = models.BPE(build_vocabulary([UNKNOWN, *tokens]), merges)
