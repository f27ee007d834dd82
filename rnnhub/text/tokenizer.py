"""The base tokenizer, built on the `tokenizers` library.

All kinds share one pre-tokenizer, whose words are alphanumeric runs, and single punctuation marks, symbols and CJK
characters. "Paris." and "Paris ." therefore have the same ids, so a model trained on pre-tokenized corpora also handles
raw text.
"""

import collections
import dataclasses
import functools
import itertools
import json
import operator
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from rnnhub.text.bpe import learn_merges
from rnnhub.text.chunks import MAX_CHUNK_CHARACTERS, group_by_length, split_chunks
from rnnhub.text.threads import encode_with_thread_limit
from rnnhub.utils.errors import RnnhubError

TokenizerKind = Literal["word", "subword", "character"]
UNKNOWN_TOKEN, CONTINUATION = "[UNK]", "##"

_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WIDE_PUNCTUATION = "\u3001-\u303f\u30fb\u30fc\uff01-\uff65"
_LETTER = rf"[\p{{L}}\p{{N}}\p{{M}}&&[^{_CJK}]]"
_WORD = rf"{_LETTER}+|\S\p{{M}}*"
# Two letters that no orthography uses, with patterns for the ends of all-uppercase words and of other capitalized ones.
_CASE_MARKS = {
    "\ua71d": rf"\p{{Lu}}(?<!{_LETTER}.)[\p{{Lu}}\p{{N}}]++(?!{_LETTER})\K",
    "\ua71b": rf"\p{{Lu}}{_LETTER}*+(?<!\ua71d)\K",
}
_RESERVED = re.compile(r"\[\w+\]")  # BERT's [CLS] and [unused7], which pre-tokenized text never produces
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass
class WordEncoding:
    """A text's tokens, grouped into words. Offsets are computed lazily, since a tagger needs only a few."""

    ids: list[int]
    bounds: list[int]  # word i is ids[bounds[i] : bounds[i + 1]]
    text: str
    _encoding: tokenizers.Encoding

    @functools.cached_property
    def token_offsets(self) -> list[tuple[int, int]]:
        """Each token's (start, end) character offsets."""
        return self._encoding.offsets

    def get_word_offsets(self) -> list[tuple[int, int]]:
        """Return each word's (start, end) character offsets."""
        return [self.get_character_span(word, word + 1) for word in range(len(self.bounds) - 1)]

    def get_character_span(self, start_word: int, end_word: int) -> tuple[int, int]:
        """Return the character offsets of the words from `start_word` to `end_word`, exclusive."""
        get_offsets: Any = self._encoding.token_to_chars
        next_token = self.bounds[end_word]
        start, end = get_offsets(self.bounds[start_word])[0], get_offsets(next_token - 1)[1]
        if not self.text.isascii():
            # The offsets omit accents and Korean jamo that normalization removed or composed.
            limit = get_offsets(next_token)[0] if next_token < len(self.ids) else len(self.text)
            while end < limit and unicodedata.category(self.text[end])[0] in "LM":
                end += 1
        return start, end


class Tokenizer:
    """A word, subword or character tokenizer. `backend` is the wrapped `tokenizers.Tokenizer`."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.size: int = backend.get_vocab_size()

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            return cls(tokenizers.Tokenizer.from_str(text))
        except Exception as error:  # `tokenizers` raises plain Exception
            raise RnnhubError(f"tokenizer.json cannot be read: {error}.") from None

    def to_json(self) -> str:
        return self.backend.to_str()

    @functools.cached_property
    def tokens(self) -> list[str]:
        """The vocabulary, indexed by id."""
        return [self.backend.id_to_token(index) or "" for index in range(self.size)]

    @functools.cached_property
    def _has_default_preprocessing(self) -> bool:
        """False for a pretrained normalizer or pre-tokenizer, which may insert text, such as Llama's prefix."""
        steps: Any = self.backend.normalizer
        last = [None, *steps][-1] if hasattr(steps, "__len__") else steps
        return (type(last), type(self.backend.pre_tokenizer)) == (normalizers.BertNormalizer, pre_tokenizers.Split)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids. Long texts are chunked, since `tokenizers` takes hundreds of bytes per token."""
        if sum(map(len, texts)) <= MAX_CHUNK_CHARACTERS:
            return self._encode_unchunked(texts)
        rows: list[list[int]] = [[] for _ in texts]
        chunks = ((row, chunk) for row, text in zip(rows, texts, strict=True) for chunk in split_chunks(text))
        for group in group_by_length(chunks, lambda item: len(item[1])):
            for (row, _), ids in zip(group, self._encode_unchunked([chunk for _, chunk in group]), strict=True):
                row += map(self._interned_ids.__getitem__, ids)
        return rows

    def _encode_unchunked(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = encode_with_thread_limit(self.backend.encode_batch_fast, replace_surrogates(texts))
        return [encoding.ids for encoding in encodings]

    @functools.cached_property
    def _interned_ids(self) -> list[int]:
        """Shared integer objects, which take 8 bytes per token in a list instead of 40."""
        return list(range(max(self.backend.get_vocab().values()) + 1))

    def encode_with_offsets(self, texts: Sequence[str]) -> list[WordEncoding]:
        """Return each text's ids with their word boundaries and character offsets."""
        results = []
        encodings = encode_with_thread_limit(self.backend.encode_batch, replace_surrogates(texts))
        for text, encoding in zip(texts, encodings, strict=True):
            word_ids = encoding.word_ids
            bounds = list(itertools.compress(itertools.count(), map(operator.ne, [-1, *word_ids], [*word_ids, -2])))
            # Two words may share a character, as when "…" is normalized to "...".
            if not (self._has_default_preprocessing and text.isascii()):
                offsets = encoding.offsets
                bounds = [i for i in bounds if i in (0, len(offsets)) or offsets[i][0] >= offsets[i - 1][1]]
            results.append(WordEncoding(encoding.ids, bounds, text, encoding))
        return results

    @classmethod
    def train(
        cls, kind: TokenizerKind, texts: Iterable[str], size: int, lowercase: bool, pretrained_words: Sequence[str] = ()
    ) -> Self:
        """Train a tokenizer, deterministically.

        Args:
            kind: the token unit.
            texts: the training texts.
            size: the maximum number of words or subwords. Every character of `texts` is kept regardless.
            lowercase: whether to lowercase the input.
            pretrained_words: words that fill the remaining vocabulary of a word tokenizer.
        """
        backend = _build_backend(models.BPE(), _build_normalizer(lowercase))
        counts = count_words(backend, texts)
        if kind == "word":
            # Words seen once stay unknown, or the unknown token would never be trained.
            pretrained_set = set(pretrained_words)
            corpus_words = [word for word, count in counts.most_common() if count > 1 or word in pretrained_set]
            extra_words = [word for word in pretrained_words if _pre_tokenize(backend, word) == [word]]
            word_to_id = build_vocabulary([UNKNOWN_TOKEN, *corpus_words, *extra_words], size)
            backend.model = models.WordLevel(word_to_id, UNKNOWN_TOKEN)
            return cls(backend)
        vocabulary = [UNKNOWN_TOKEN, *_build_alphabet(counts)]
        merges: list[tuple[str, str]] = []
        if kind == "subword":
            # The trainer otherwise assigns random ids to the alphabet, and breaks ties by id.
            trainer_options = {"special_tokens": vocabulary, "continuing_subword_prefix": CONTINUATION}
            untrained = tokenizers.Tokenizer(models.BPE())
            vocabulary, merges = learn_merges(untrained, counts.elements(), size, **trainer_options)
        options = {"unk_token": UNKNOWN_TOKEN, "continuing_subword_prefix": CONTINUATION}
        backend.model = models.BPE(build_vocabulary(vocabulary), merges, **options)
        return cls(backend)

    @classmethod
    def from_pretrained_json(cls, text: str) -> Self:
        """Load another model's tokenizer.json with rnnhub's word splitting, and no special tokens or truncation."""
        source = cls.from_json(text).backend
        uses_bert_rules = isinstance(source.normalizer, normalizers.BertNormalizer)
        if uses_bert_rules:
            normalizer = _build_normalizer(source.normalizer.lowercase, source.normalizer.strip_accents)
        else:
            normalizer = normalizers.Sequence([_build_normalizer(False), *filter(None, [source.normalizer])])
        backend = _build_backend(source.model, normalizer)
        if isinstance(source.pre_tokenizer, pre_tokenizers.ByteLevel):
            source.pre_tokenizer.add_prefix_space = True  # encode each word as if it were mid-sentence
        if source.pre_tokenizer and not uses_bert_rules:
            backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, source.pre_tokenizer])
        return cls(backend)

    def prune_vocabulary(self, texts: Iterable[str], size: int) -> Self:
        """Return this WordPiece tokenizer with at most `size` tokens.

        Single ASCII characters come first, then the most frequent tokens in `texts`, then the others by id, which
        approximates frequency.
        """
        spec, token_counts = json.loads(self.to_json()), collections.Counter[int]()
        model = spec["model"]
        if model["type"] != "WordPiece":
            raise RnnhubError("model.pretrained_tokens needs embeddings with a WordPiece tokenizer, such as BERT's.")
        for word, count in count_words(self.backend, texts).items():
            for token in self.backend.model.tokenize(word):
                token_counts[token.id] += count

        def get_sort_key(index: int) -> tuple[bool, int, bool]:
            token = self.tokens[index]
            is_ascii_character = token.isascii() and len(token.removeprefix(CONTINUATION)) == 1
            is_required = is_ascii_character or token == model["unk_token"]
            return not is_required, -token_counts[index], bool(_RESERVED.fullmatch(token))

        kept_ids = sorted(sorted(range(self.size), key=get_sort_key)[:size])
        model["vocab"] = build_vocabulary(self.tokens[index] for index in kept_ids)
        return self.from_json(json.dumps(spec))

    def with_case_marks(self) -> Self:
        """Return this lowercasing tokenizer with two suffix tokens, for all-uppercase and other capitalized words.

        "Japan", "JAPAN" and "japan" then share an embedding but remain distinguishable.
        """
        spec = json.loads(self.to_json())
        if spec["model"].get("continuing_subword_prefix") != CONTINUATION or _pre_tokenize(self.backend, "A") != ["a"]:
            raise RnnhubError("model.case_marks needs subwords in lower case: model.lowercase, or uncased embeddings.")
        spec["model"]["vocab"] = build_vocabulary([*self.tokens, *(CONTINUATION + mark for mark in _CASE_MARKS)])
        tokenizer = self.from_json(json.dumps(spec))
        case_steps = [normalizers.Replace(Regex(ending), mark) for mark, ending in _CASE_MARKS.items()]
        nfc_step, *other_steps = self.backend.normalizer
        tokenizer.backend.normalizer = normalizers.Sequence([nfc_step, *case_steps, *other_steps])
        return tokenizer

    def with_word_splitting(self, lowercase: bool) -> "Tokenizer":
        """Return this language model tokenizer with rnnhub's word splitting and unchanged ids.

        A language model is trained with spaces, so every word gets a leading space, except CJK characters and
        punctuation.
        """
        backend = _build_backend(self.backend.model, _build_normalizer(lowercase))
        if isinstance(backend.model, models.BPE):
            steps = [
                backend.pre_tokenizer,
                pre_tokenizers.Metaspace(" ", prepend_scheme="always", split=False),
                pre_tokenizers.Split(Regex(f" (?=[{_CJK}{_WIDE_PUNCTUATION}])"), "removed"),
            ]
            if isinstance(self.backend.decoder, decoders.ByteLevel):
                steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
            backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        return Tokenizer(backend)

    def extend_vocabulary(self, texts: Iterable[str]) -> Self:
        """Return a tokenizer with the new words of `texts` appended, or the new characters if it is not word-level."""
        spec = json.loads(self.to_json())
        model, counts = spec["model"], count_words(self.backend, texts)
        if model["type"] == "WordLevel":
            new_tokens = [word for word, count in counts.most_common() if count > 1]
        elif model.get("continuing_subword_prefix") == CONTINUATION:
            unknown_id = self.backend.token_to_id(model["unk_token"])
            words = (word for word in counts if any(t.id == unknown_id for t in self.backend.model.tokenize(word)))
            new_tokens = _build_alphabet(words)
        elif model["type"] == "BPE" and model["unk_token"] and not model["merges"]:  # a language model's characters
            new_tokens = sorted(set(" ".join(counts)))
        else:
            return self  # byte-level and SentencePiece vocabularies cover almost any text
        model["vocab"] = build_vocabulary([*self.tokens, *new_tokens])
        return self.from_json(json.dumps(spec))


def get_unique_words(texts: Iterable[str], lowercase: bool) -> set[str]:
    return set(count_words(_build_backend(models.BPE(), _build_normalizer(lowercase)), texts))


def _build_normalizer(lowercase: bool, strip_accents: bool | None = False) -> normalizers.Normalizer:
    """Build a normalizer that composes accents and straightens quotes."""
    cleaner = normalizers.BertNormalizer(handle_chinese_chars=False, strip_accents=strip_accents, lowercase=lowercase)
    quotes = normalizers.Replace(Regex("[‘’]"), "'"), normalizers.Replace(Regex("[“”]"), '"')
    return normalizers.Sequence([normalizers.NFC(), *quotes, cleaner])


def _build_backend(model: models.Model, normalizer: normalizers.Normalizer) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    return backend


def replace_surrogates(texts: Iterable[str]) -> list[str]:
    """Replace each lone surrogate, which `tokenizers` rejects, with one U+FFFD, so that offsets are unchanged."""
    return [text if text.isascii() else _SURROGATE.sub("\ufffd", text) for text in texts]


def _pre_tokenize(backend: tokenizers.Tokenizer, text: str) -> list[str]:
    text = backend.normalizer.normalize_str(text)
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]


def count_words(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> collections.Counter[str]:
    """Count the pre-tokenized words. None spans a space, so each distinct space-separated field is split once."""
    chunks = itertools.chain.from_iterable(map(split_chunks, texts))
    fields = collections.Counter(itertools.chain.from_iterable(chunk.split(" ") for chunk in chunks))
    counts: collections.Counter[str] = collections.Counter()
    for field, count in zip(replace_surrogates(fields), fields.values(), strict=True):
        for word in _pre_tokenize(backend, field):
            counts[word] += count
    return counts


def _build_alphabet(words: Iterable[str]) -> list[str]:
    """Return the characters of `words`, and the continuation form of those in multi-character words."""
    letters: set[str] = set()
    for word in words:
        letters.update(word, (CONTINUATION + letter for letter in word if len(word) > 1))
    return sorted(letters)


def build_vocabulary(tokens: Iterable[str], limit: int | None = None) -> dict[str, int]:
    """Assign consecutive ids to the first `limit` distinct tokens."""
    return {token: index for index, token in enumerate(itertools.islice(dict.fromkeys(tokens), limit))}
