"""Penn Treebank tokenization of raw text, which matches the leaves of the training trees."""

from tokenizers import Regex, pre_tokenizers

from rnnhub.data.formats.bracketed_trees import DetokenizedText
from rnnhub.text.lines import unwrap_lines
from rnnhub.text.sentences import sentence_spans, split_long_sentence
from rnnhub.text.tokenizer import replace_surrogates

MAX_SENTENCE_CHARACTERS = 1000  # bounds the parser's time, which can be quadratic in the number of words

_LETTER = r"[\p{L}\p{N}\p{M}&&[^\p{Han}\p{Hiragana}\p{Katakana}]]"
_CLITIC = rf"(?i:n['’]t|['’](?:s|re|ve|ll|d|m))(?!{_LETTER})"
_INFIX = rf"(?:[-/&'’]|\p{{Cf}}+)(?={_LETTER})|(?<=\d)[.,:](?=\d)"
_WORD = "|".join(
    [
        r"(?:\p{L}\.){2,}|(?:Mrs?|Ms|Dr|St|Jr|vs)\.",
        r"(?i:can(?=not\b))",
        rf"(?<={_LETTER}|{_LETTER} ){_CLITIC}",  # the text may be tokenized already
        rf"{_LETTER}(?:(?!{_CLITIC})(?:{_LETTER}|{_INFIX}))*",
        r"\.{2,}|-{2,}|[!?]+",
        r"[^\s\p{Cc}\p{Cf}](?:[\p{M}\x{1f3fb}-\x{1f3ff}]|\x{200d}\p{So})*",  # any other symbol, or a whole emoji
    ]
)
_SPLITTER = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)


def tokenize_sentences(text: str) -> list[DetokenizedText]:
    """Return each sentence as `text` with its words' offsets. A text without words gives one empty sentence."""
    sentences = []
    for start, end in sentence_spans(unwrap_lines(text)):
        for part in split_long_sentence(text[start:end], lambda part: len(part) <= MAX_SENTENCE_CHARACTERS):
            start = text.index(part, start)
            if words := _SPLITTER.pre_tokenize_str(*replace_surrogates([part])):
                sentences.append(DetokenizedText(text, [(start + first, start + last) for _, (first, last) in words]))
            start += len(part)
    return sentences or [DetokenizedText(text, [(0, 0)])]
