"""Truecasing of uppercase sentences, which are rare in training data and tokenize into many rare tokens."""

import re

from rnnhub.text.reversible import SentenceTokenizer
from rnnhub.text.sentences import CJK_CHARACTER

_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)*")


def restore_case(sentence: str, tokenizer: SentenceTokenizer) -> str:
    """Give each word of an uppercase sentence the casing with the fewest tokens, which was the most frequent.

    Uppercase wins a tie, so nothing changes with a character tokenizer or one that was trained on uppercase text.
    """
    if not sentence.isupper() or CJK_CHARACTER.search(sentence):  # in Chinese text, uppercase is an acronym
        return sentence
    first_start = next((word.start() for word in _WORD.finditer(sentence)), 0)

    def recase_word(word: re.Match[str]) -> str:
        lowercase = [word[0].lower(), word[0].lower().replace("ss", "ß")]  # German uppercase has SS for ß
        variants = [word[0], *(lowercase if word.start() > first_start else []), *map(str.capitalize, lowercase)]
        costs = [(tokenizer.unknown_id in ids, len(ids)) for ids in tokenizer.encode_sentences(variants)]
        return variants[costs.index(min(costs))]

    return _WORD.sub(recase_word, sentence)
