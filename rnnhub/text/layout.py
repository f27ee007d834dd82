"""Segmentation of a text into sentences to translate, and layout and addresses to copy verbatim."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from rnnhub.text.lines import INDENT, LINE_SEPARATORS, MARKER, SEPARATOR, unwrap_lines
from rnnhub.text.sentences import CJK_CHARACTER, has_words, join_sentences, split_sentences

_LINE_PREFIX = re.compile(rf"(?:\A|\r\n|[{LINE_SEPARATORS}\t])(?:{INDENT}|{MARKER})*")
_WRAP_POINT = re.compile(rf" |(?<={CJK_CHARACTER.pattern})(?=\w)")

_URL = rf"(?<![A-Za-z])(?:(?:https?|ftp)://|www\.)(?:(?!{CJK_CHARACTER.pattern})\S)+"
_ATEXT = r"[A-Za-z\xc0-\u024f\d_+-]"  # a character of an email address, other than . and @
_EMAIL = rf"(?<!{_ATEXT})(?<!{_ATEXT}\.)(?:{_ATEXT}\.?)+@{_ATEXT}+(?:\.{_ATEXT}+)+"
_EMOJI = r"[\u2600-\u27bf\u2b50\U0001f000-\U0001faff]"
_VERBATIM = re.compile(rf"""([(<\["“„]?(?:{_URL}|{_EMAIL}|{_EMOJI})[^\w\s(\[“„「]*)""")
_INVISIBLE = re.compile(r"[\xad\u200b\u200e\u200f\u2060\ufeff]")  # these would split a word into rare tokens

_QUOTES = '"“”„»«「」'
_ENCLOSED = [re.compile(r"([(（]?)([^()（）]+)([)）]?)"), re.compile(f"([{_QUOTES}]?)([^{_QUOTES}]+)([{_QUOTES}]?)")]
_QUOTES_BY_LANGUAGE = {"en": '""', "de": "„“", "zh": "“”"}


class LineSegment(NamedTuple):
    """A sentence to translate, between two strings that are copied verbatim."""

    before: str
    sentence: str = ""  # empty if there is nothing to translate
    after: str = ""


def split_lines(text: str) -> Iterator[tuple[str, str]]:
    """Yield each line or tab-separated cell as (prefix, content). The prefix is its separator, indent and marker.

    A soft line break inside a sentence stays within its line; see `join_wrapped_line` and `restore_line_wraps`.
    """
    text = _INVISIBLE.sub("", text)
    prefixes = (match.span() for match in _LINE_PREFIX.finditer(unwrap_lines(text, keep_sentence_ends=True)))
    for (start, end), (next_start, _) in itertools.pairwise(itertools.chain(prefixes, [(len(text), len(text))])):
        yield text[start:end], text[end:next_start]


def join_wrapped_line(line: str) -> str:
    """Remove the soft line breaks from a line of `split_lines`."""
    return join_sentences(part.strip() for part in SEPARATOR.split(line))


def restore_line_wraps(translation: str, line: str) -> str:
    """Insert the soft line breaks of `line` between the words of `translation`, at similar relative offsets."""
    parts, start = list[str](), 0
    for wrap in SEPARATOR.finditer(line):
        point = _WRAP_POINT.search(translation, max(start + 1, len(translation) * wrap.start() // len(line)))
        end, next_start = point.span() if point else (len(translation), len(translation))
        parts += translation[start:end], wrap[0]
        start = next_start
    return "".join([*parts, translation[start:]])


def segment_line(line: str, language: str | None) -> Iterator[LineSegment]:
    """Split `line` into segments for translation into `language`.

    Without a `language`, the model may transform numbers or dates, so sentences of only digits are translated too.
    """
    for index, part in enumerate(_VERBATIM.split(line)):
        if index % 2:
            yield LineSegment(part)
            continue
        for sentence in split_sentences(part):
            is_translatable = any(map(str.isalpha, sentence)) if language else has_words(sentence)
            yield _strip_enclosure(sentence, language) if is_translatable else LineSegment(sentence)


def _strip_enclosure(sentence: str, language: str | None) -> LineSegment:
    """Separate the brackets and quotes that enclose `sentence`, or that continue into an adjacent one."""
    before = after = ""
    for pattern, quotes in zip(_ENCLOSED, [None, _QUOTES_BY_LANGUAGE.get(language or "")], strict=True):
        if match := pattern.fullmatch(sentence):
            opener, sentence, closer = match.groups()
            if quotes:
                opener, closer = opener and quotes[0], closer and quotes[1]
            before, after = before + opener, closer + after
    return LineSegment(before, sentence.strip(), after)
