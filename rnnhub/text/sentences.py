"""Rule-based sentence splitting and joining, for English, German and Chinese."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

Span = tuple[int, int]  # character offsets; the end is exclusive

MAX_SENTENCE_CHARACTERS = 2**14  # a longer sentence is halved without first being tokenized

_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
CJK_CHARACTER = re.compile(f"[{_HAN}\u3000-\u30ff\uff00-\uff65]")  # with kana, and full-width punctuation
_HAN_OR_KANA = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_CHINESE = re.compile(f"[{_HAN}]")

_CLOSING_MARKS, _OPENING_MARKS = "\"'”’“‘»«)]）」』》", "\"'“‘„‚»«([（「『《¿¡"
_END_PUNCTUATION = re.compile(rf"[.!?…。！？]+(?:[”’)\]）」』》]|[\"'“‘»«](?=\s|$|[{re.escape(_CLOSING_MARKS)}]))* ?")
_LAST_WORD = re.compile(r"(?:(\w+) )?[^\w\s]*([\w.'’]*)$")

# Abbreviations that precede a name, noun or number. After others, such as "etc.", a capital does start a sentence.
_ABBREVIATIONS = {
    *("mr", "mrs", "ms", "dr", "prof", "st", "mt", "gov", "sen", "rev", "capt", "col", "lt", "sgt", "vs", "cf"),
    *("approx", "hr", "hrn", "fr", "frl", "dipl", "ing", "nr", "str", "abb", "abs", "bd", "kap", "tel", "mio", "mrd"),
    *("bzw", "ca", "vgl", "ggf", "evtl", "inkl", "zzgl", "sog", "bspw", "geb", "dt", "engl"),
}
_BEFORE_NUMBERS = {
    *("No", "no", "Fig", "fig", "Vol", "vol", "pp", "Art"),
    *("Jan", "Feb", "Mar", "Apr", "Aug", "Sep", "Sept", "Oct", "Okt", "Nov", "Dec", "Dez"),
}
# A German ordinal is a number with a period, and is recognized by the preceding or following word.
_BEFORE_ORDINALS = re.compile(
    r"[aiu]m|vom|zu[mr]|beim|ins|d(?:e[rnms]|ie|as)|(?:[mds]?ein|ihr|unser|eur|jed)(?:e[rnms]?)?", re.IGNORECASE
)
_AFTER_ORDINALS = re.compile(
    r"(?:Januar|Februar|März|April|Mai|Ju[nl]i|August|September|Oktober|November|Dezember|Jahrhunderts?)\b"
)
_SPLIT_POINTS = [re.compile(pattern) for pattern in (r"[;:] |[；：]", r"[,–—] |[，、]", " ")]  # in order of preference

_LINE_BREAK = r"[\n\r\v\f\u2028\u2029]|<(?i:br)\s*/?>"
# In text whose <br /> tags were stripped, paragraphs are concatenated without a space.
_RUN_ON = r"""(?<=[a-z\d)"'!?]{2})(?<!Mrs)([.!?]\)?)("?)(?=[A-Z][a-z]|[AI][ '])"""
_PARAGRAPH_END = re.compile(f"{_LINE_BREAK}|{_RUN_ON}")


def sentence_spans(text: str) -> list[Span]:
    """Find the sentences of a text.

    Args:
        text: any number of paragraphs.

    Returns:
        Each sentence's (start, end) character offsets. Only whitespace and <br /> tags lie between them.
    """
    spans = []
    for start, end in find_paragraph_spans(text):
        indices = [index for index in range(start, end) if not text[index].isspace()]
        sizes = (len(sentence) - sentence.count(" ") for sentence in split_sentences(text[start:end]))
        bounds = itertools.accumulate(sizes, initial=0)
        spans += [(indices[first], indices[last - 1] + 1) for first, last in itertools.pairwise(bounds)]
    return spans


def find_paragraph_spans(text: str) -> list[Span]:
    """Return the non-blank paragraphs, which end at a line break, a <br /> tag or a run-on sentence boundary."""
    bounds, quote_count, scanned_end = [0], 0, 0
    for match in _PARAGRAPH_END.finditer(text):
        quote_count, scanned_end = quote_count + text.count('"', scanned_end, match.start()), match.start()
        # A straight quote after the period closes a quotation if one is open, and otherwise opens the next paragraph.
        bounds += [match.end() if quote_count % 2 else match.end(1)] * 2 if match[1] else match.span()
    spans = (strip_span(text, *span) for span in zip(bounds[::2], [*bounds[1::2], len(text)], strict=True))
    return [(start, end) for start, end in spans if start < end]


def strip_span(text: str, start: int, end: int) -> Span:
    """Return the span without leading and trailing whitespace."""
    content = text[start:end].lstrip()
    return (start := end - len(content)), start + len(content.rstrip())


def split_sentences(line: str) -> list[str]:
    """Split `line` into sentences, collapsing whitespace and preserving all other characters."""
    line, start, sentences = " ".join(line.split()), 0, []
    for ending in _END_PUNCTUATION.finditer(line):
        before = line[max(start, ending.start() - 40) : ending.start()]
        after = line[ending.end() : ending.end() + 20]
        if _ends_sentence(before, ending[0], after, cased=not line[start].islower()):
            # Without spaces, parity determines whether a straight quote closes this sentence or opens the next.
            has_adjacent_quote = after[:1] == '"' and ending[0][-1] != " "
            end = ending.end() + (has_adjacent_quote and line.count('"', start, ending.end()) % 2)
            sentences.append(line[start:end].strip())
            start = end
    return [*sentences, line[start:]] if line[start:] else sentences


def is_sentence_boundary(before: str, after: str) -> bool:
    """Return whether a sentence ends between two whitespace-separated texts."""
    tail = " ".join(before[-60:].split())
    ending = next((match for match in _END_PUNCTUATION.finditer(tail) if match.end() == len(tail)), None)
    return ending is not None and _ends_sentence(tail[: ending.start()], f"{ending[0]} ", after[:20], cased=False)


def _ends_sentence(before: str, ending: str, after: str, cased: bool) -> bool:
    """Return whether the punctuation `ending` ends a sentence. If `cased`, the next must not start in lowercase."""
    if not has_words(before):
        return False
    if re.search("[。！？]", ending) or (ending[0] in "!?" and CJK_CHARACTER.match(after)):
        return True
    if ending.strip() == "." and _CHINESE.match(before[-1]) and _CHINESE.match(after):
        return True
    after = after.lstrip(_OPENING_MARKS)
    if not ending.endswith(" ") or not after[:1].isalnum() or (cased and after[0].islower()):
        return False
    if ending != ". ":
        return True
    previous, word = _LAST_WORD.search(before).groups("")  # type: ignore[union-attr]
    if word.isdigit():
        ordinal = before == word or _BEFORE_ORDINALS.fullmatch(previous) or _AFTER_ORDINALS.match(after)
        return len(word) > 3 or not ordinal
    is_initials = re.fullmatch(r"(?:[^\W\d]\.)*[^\W\d]", word) and word != "I" and not CJK_CHARACTER.match(word)
    is_continued = word in _BEFORE_NUMBERS if after[0].isdigit() else word in ("etc", "usw") and after[0].islower()
    return not (is_initials or is_continued or word.lower() in _ABBREVIATIONS)


def split_long_sentence(sentence: str, fits: Callable[[str], bool]) -> Iterator[str]:
    """Halve `sentence` until each part `fits`, at a clause boundary near the middle, or else between words."""
    if len(sentence) < 2 or (len(sentence) <= MAX_SENTENCE_CHARACTERS and fits(sentence)):
        yield sentence
        return
    quarter, middle = len(sentence) // 4, len(sentence) // 2
    indices = ([match.end() for match in pattern.finditer(sentence, quarter, 3 * quarter)] for pattern in _SPLIT_POINTS)
    split_index = min(next(filter(None, indices), [middle]), key=lambda index: abs(index - middle))
    for half in filter(None, (sentence[:split_index].strip(), sentence[split_index:].strip())):
        yield from split_long_sentence(half, fits)


def join_sentences(sentences: Iterable[str]) -> str:
    """Join `sentences` with spaces, except after a CJK character."""
    spaced = (
        text if CJK_CHARACTER.match(text.rstrip(_CLOSING_MARKS)[-1:]) else f"{text} " for text in sentences if text
    )
    return "".join(spaced).rstrip()


def join_words(words: Sequence[str]) -> tuple[str, list[Span]]:
    """Return the joined text and each word's offsets in it. Single-character CJK words are joined without spaces."""
    separator = "" if all(len(word) <= 1 for word in words) and any(map(_HAN_OR_KANA.match, words)) else " "
    starts = itertools.accumulate((len(word) + len(separator) for word in words), initial=0)
    return separator.join(words), [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def is_chinese(text: str) -> bool:
    """Return whether over a third of the letters are Chinese. The threshold is low, as Latin names are long."""
    return 3 * len(_CHINESE.findall(text)) > sum(map(str.isalpha, text))
