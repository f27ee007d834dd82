"""The character vocabulary and transcript normalization of a speech recognizer."""

import functools
from collections.abc import Iterable
from typing import Self

import tokenizers
from tokenizers import Regex, decoders, models, normalizers

from rnnhub.text.sentences import is_chinese
from rnnhub.text.tokenizer import Tokenizer, build_vocabulary, replace_surrogates

BLANK = "<blank>"  # the CTC blank, with id 0

_PUNCTUATION = r"[\p{P}&&[^'%&#@]]|(?<![\p{L}\p{M}])'(?![\p{L}])"  # keeps signs that are spoken or part of a word


class TranscriptTokenizer(Tokenizer):
    @classmethod
    def from_transcripts(cls, texts: Iterable[str], lowercase: bool, punctuation: bool) -> Self:
        backend = tokenizers.Tokenizer(models.BPE(build_vocabulary([BLANK]), []))
        steps: list[normalizers.Normalizer] = [normalizers.Lowercase()] if lowercase else []
        steps += [normalizers.NFC(), normalizers.Replace("’", "'")]
        steps += [] if punctuation else [normalizers.Replace(Regex(_PUNCTUATION), " ")]
        # Chinese has no spaces, so remove those that replaced its punctuation.
        steps += [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Replace(Regex(r"(?<=\p{Han}) (?=\p{Han})"), "")]
        backend.normalizer, backend.decoder = normalizers.Sequence([*steps, normalizers.Strip()]), decoders.Fuse()
        return cls(backend).extend_vocabulary(texts)

    def extend_vocabulary(self, texts: Iterable[str]) -> Self:
        """Append the new characters of `texts`, and a space unless they are Chinese, since clips may be joined."""
        characters = set[str]()
        for text in texts:
            characters.update(self.normalize_text(text))
        if not is_chinese("".join(characters)):
            characters.add(" ")
        backend = tokenizers.Tokenizer.from_str(self.to_json())
        backend.model = models.BPE(build_vocabulary([*self.tokens, *sorted(characters)]), [])
        return type(self)(backend)

    def normalize_text(self, text: str) -> str:
        """Return `text` in the model's case and punctuation, keeping out-of-vocabulary characters."""
        return self.backend.normalizer.normalize_str(*replace_surrogates([text]))

    @functools.cached_property
    def token_to_id(self) -> dict[str, int]:
        return build_vocabulary(self.tokens)
