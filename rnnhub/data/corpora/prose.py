"""Encyclopedia articles and film reviews as one corpus of detokenized text."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from rnnhub.data.corpora.splitting import SPLITS, assign_split, hash_text, join_lines, read_corpus_lines
from rnnhub.text.sentences import find_paragraph_spans, split_sentences

Document = list[str]  # its paragraphs

_OPENERS, _CLOSERS = set("([“‘„¡¿$£€¥₹₤#−"), re.compile(r"[.,;:!?%)\]”’°′″…]|\.{2,}|'\w.*")
_NEVER_POSSESSIVE = {"as", "has", "his", "is", "its", "says", "this", "was"}
_SPACED_WITHIN_WORDS = [
    re.compile(pattern)
    for pattern in (
        r" ?@([-,.])@ ?",
        r" ([—/⁄]) ",
        r"(?<=[\d>]) (–) (?=\d|<unk>)",
        r"(?<=\d)(:) (?=\d\d\b)",
        r"(?<=\b[A-Z]) (&) (?=[A-Z]\b)",
        r"(’) (?=(?:s|t|d|m|re|ve|ll)\b)",
        r"(°) (?=[CFNSEW]\b)",
    )
]
_WINDOWS_PUNCTUATION = {code: bytes([code]).decode("cp1252", "ignore") for code in range(0x80, 0xA0)}


def prepare_english_prose(wikitext: Path, imdb: Path) -> dict[str, str]:
    reviews = sorted(read_corpus_lines(imdb, "train.txt"), key=hash_text)
    files = {}
    for split in SPLITS:
        articles = list(_split_articles(read_corpus_lines(wikitext, f"{split}.txt")))
        split_reviews = [split_review_paragraphs(review) for review in reviews if assign_split(review, 17) == split]
        files[f"{split}.txt"] = join_lines(itertools.chain.from_iterable(interleave_documents(articles, split_reviews)))
    return files


def prepare_wikipedia_sentences(wikitext: Path) -> dict[str, str]:
    files = {}
    for split in SPLITS:
        paragraphs = (
            detokenize_wikitext(line)
            for line in read_corpus_lines(wikitext, f"{split}.txt")
            if not line.startswith(" = ")
        )
        sentences = itertools.chain.from_iterable(map(split_sentences, paragraphs))
        files[f"{split}.txt"] = join_lines(sentence for sentence in sentences if "<unk>" not in sentence)
    return files


def interleave_documents(*sources: list[Document]) -> list[Document]:
    """Merge the sources, keeping each one's order and spreading it evenly by character count."""
    positioned = []
    for documents in sources:
        ends = list(itertools.accumulate(sum(map(len, document)) for document in documents))
        positioned += [(start / ends[-1], document) for start, document in zip([0, *ends], documents, strict=False)]
    return [document for _, document in sorted(positioned, key=lambda pair: pair[0])]


def split_review_paragraphs(review: str) -> Document:
    review = review.translate(_WINDOWS_PUNCTUATION)
    return [" ".join(review[start:end].split()) for start, end in find_paragraph_spans(review)]


def detokenize_wikitext(line: str) -> str:
    """Undo WikiText's tokenization of a line as far as possible, and remove a heading's markup."""
    words = re.sub(r"^ (= )+(.*?)( =)+ $", r"\2", line).replace("\ufeff", "").replace(" . . .", " ...").split()
    text, omits_space, open_quotes = "", True, set[str]()
    for index, word in enumerate(words):
        is_opener, is_closer = word in _OPENERS, bool(_CLOSERS.fullmatch(word))
        if word in ('"', "'"):
            is_opener = word not in open_quotes and _is_opening_quote(words, index)
            is_closer = not is_opener
            open_quotes = open_quotes | {word} if is_opener else open_quotes - {word}
        text += word if omits_space or is_closer else f" {word}"
        omits_space = is_opener
    for pattern in _SPACED_WITHIN_WORDS:
        text = pattern.sub(r"\1", text)
    return text


def _is_opening_quote(words: list[str], index: int) -> bool:
    if index + 1 == len(words) or words[index + 1] in ".,;:)":
        return False
    if words[index] == '"' or index == 0:
        return True
    is_possessive = words[index - 1].endswith("s") and words[index - 1] not in _NEVER_POSSESSIVE
    return not is_possessive and "'" in words[index + 1 :]


def _split_articles(lines: list[str]) -> Iterator[Document]:
    """Split at titles, which a blank line follows, unlike the table fragments that look like titles."""
    title_indices = [
        i for i, pair in enumerate(itertools.pairwise(lines)) if re.fullmatch(r" = [^=].* = \n ?", "\n".join(pair))
    ]
    for start, end in itertools.pairwise([0, *title_indices, len(lines)]):
        if paragraphs := [text for line in lines[start:end] if (text := detokenize_wikitext(line))]:
            yield paragraphs
