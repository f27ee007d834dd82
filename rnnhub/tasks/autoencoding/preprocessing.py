"""Splitting of texts that are too long for an autoencoder, in training and prediction alike."""

from collections.abc import Sequence

from rnnhub.text.reversible import SentenceTokenizer
from rnnhub.text.sentences import split_long_sentence, split_sentences


def split_texts(tokenizer: SentenceTokenizer, texts: Sequence[str], max_length: int) -> list[list[str]]:
    """Return each text whole if it has at most `max_length` tokens, and else as sentences. A blank text gives none."""

    def is_short_enough(text: str) -> bool:
        return len(tokenizer.encode_sentences([text])[0]) <= max_length

    def split_text(text: str) -> list[str]:
        return [piece for sentence in split_sentences(text) for piece in split_long_sentence(sentence, is_short_enough)]

    normalized = [" ".join(text.split()) for text in texts]
    return [
        [text] if text and len(ids) <= max_length else split_text(text)
        for text, ids in zip(normalized, tokenizer.encode_sentences(normalized), strict=True)
    ]
