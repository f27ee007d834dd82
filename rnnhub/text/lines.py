"""Classification of line breaks: soft in hard-wrapped prose, and hard in lists, chats, signatures and tables.

A line break is soft if the next word would not fit on the line, and the surrounding lines are prose.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rnnhub.text.chunks import split_chunks
from rnnhub.text.sentences import CJK_CHARACTER, has_words, is_sentence_boundary

LINE_SEPARATORS = r"\n\r\v\f\x1c-\x1e\x85\u2028\u2029"  # those of `str.splitlines`, for a character class
INDENT = rf"[^\S{LINE_SEPARATORS}]"
# The marker of a list item, a heading or a quotation.
MARKER = rf"(?:[-*+–—]|>+|#{{1,6}}|\(?\d{{1,3}}[.)]|\(?[a-z]\)){INDENT}|[•◦▪‣]|（\d{{1,3}}）|\d{{1,3}}、(?!\d)"
# A line break or a tab, with the whitespace after it.
SEPARATOR = re.compile(rf"[\t{LINE_SEPARATORS}]\s*")

MIN_FILL_RATIO = 0.8  # of the wrap width; below 1 for proportional fonts and manual wrapping
WIDTH_CONTEXT_LINES = 2  # on each side; the widest of them estimates the wrap width
# Wrapped text has at least `MIN_WIDTH` columns, or `MIN_WORD_COUNT` words per line.
MIN_WIDTH, MIN_WORD_COUNT = 17, 3
MIN_UNPUNCTUATED_WIDTH = 28  # narrower list items have similar lengths by chance
MIN_PROSE_WIDTH = 40  # narrower lines need more evidence of wrapping than a final period
MAX_NAME_WORDS = 7
# A long text is analyzed in chunks, since each line takes hundreds of bytes.
MAX_CHUNK_CHARACTERS = 2**20
_CHUNK_BOUNDARIES = [re.compile(pattern) for pattern in (r"\n\r?\n", r"[.!?。]\r?\n", r"\n")]

_TIMESTAMP = r"[\[(]?(?:\d{1,4}[./-]\d\d?[./-]\d{1,4},? )?\d{1,2}:\d\d[\]):\s]"
_SPEAKER = re.compile(
    _TIMESTAMP + r"|<?[^\s>]+> |@|(?:[A-Z][\w.'-]* ){0,2}[\w.'-]+(?: ?[\[(][^\])]{1,30}[\])])?: |\w{1,4}："
)
_SYMBOL = r"[\u2190-\u21ff\u25a0-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff]"  # an arrow, a shape or an emoji
_LIST_MARKER = re.compile(rf"{MARKER}|[|>]|\d+\. |-[^\W\d]|{_SYMBOL}")
_CLAUSE_BREAK = re.compile("[,;:] ")
_FINAL_PUNCTUATION = re.compile(r"[.!?…:。！？：][\s\"'”’“»«)\]）」』]*$")
_FINAL_ABBREVIATION = re.compile(r"\b(?:(?i:inc|corp|co|ltd|llc|plc|jr|sr|esq|ph\.d)|(?:[A-Z]\.)+[A-Z])\.$")
_INNER_PUNCTUATION = re.compile("[,.;!?，。；！？、]")
_NAME_PARTICLES = {"of", "and", "the", "for", "und", "de", "del", "der", "da", "di", "du", "la", "van", "von", "bin"}
# No list item or message ends in one of these.
_FUNCTION_WORDS = {"the", "a", "of", "and", "or", "by", "from", "der", "die", "den", "dem", "des", "und", "von", "im"}


class _Line(NamedTuple):
    raw: str  # with its indent and its line break
    content: str
    width: int  # in columns


def unwrap_lines(text: str, *, keep_sentence_ends: bool = False) -> str:
    """Replace each soft line break, and the whitespace around it, with as many spaces. Offsets are unchanged.

    Args:
        keep_sentence_ends: keep the soft line breaks that lie between two sentences.
    """
    if not SEPARATOR.search(text):
        return text
    chunks = split_chunks(text, MAX_CHUNK_CHARACTERS, _CHUNK_BOUNDARIES)
    return "".join(_unwrap_chunk(chunk, keep_sentence_ends) for chunk in chunks)


def _unwrap_chunk(text: str, keep_sentence_ends: bool) -> str:
    parts: list[str] = []
    for run in _group_full_lines(text):
        is_soft = [False, *_find_soft_breaks(run, keep_sentence_ends), False]
        for line, (after_soft, before_soft) in zip(run, itertools.pairwise(is_soft), strict=True):
            raw = line.raw.lstrip().rjust(len(line.raw)) if after_soft else line.raw
            parts.append(raw.rstrip().ljust(len(raw)) if before_soft else raw)
    return "".join(parts)


def _group_full_lines(text: str) -> Iterator[list[_Line]]:
    """Partition the lines into runs in which every line but the last could have been wrapped."""
    lines = (_Line(raw, raw.strip(), _get_width(raw.rstrip())) for raw in text.splitlines(keepends=True))
    for may_wrap, group in itertools.groupby(lines, lambda line: bool(line.content) and "\t" not in line.content):
        paragraph, start = list(group), 0
        for index in range(1, len(paragraph)):
            context = paragraph[max(0, index - 1 - WIDTH_CONTEXT_LINES) : index + WIDTH_CONTEXT_LINES]
            if not (may_wrap and _could_wrap(paragraph[index - 1], paragraph[index], context)):
                yield paragraph[start:index]
                start = index
        yield paragraph[start:]


def _could_wrap(line: _Line, next_line: _Line, context: Sequence[_Line]) -> bool:
    if line.raw[-1] == "\u2029" or line.content.startswith(("# ", "##")):  # a paragraph separator, or a heading
        return False
    # A horizontal rule has no words. Chinese may wrap just before its final punctuation.
    if not (has_words(line.content) and (has_words(next_line.content) or next_line.content[0] in "。！？”")):
        return False
    if _LIST_MARKER.match(next_line.content):
        return False
    # A single speaker-like prefix in the middle of a sentence is a false positive.
    if _SPEAKER.match(next_line.content) and (
        _FINAL_PUNCTUATION.search(line.content[-20:]) or sum(bool(_SPEAKER.match(each.content)) for each in context) > 1
    ):
        return False
    wrap_width = max(each.width for each in context)
    if wrap_width < MIN_WIDTH and len(line.content.split()) < MIN_WORD_COUNT:
        return False
    return _get_filled_width(line, next_line) > MIN_FILL_RATIO * wrap_width


def _find_soft_breaks(run: Sequence[_Line], keep_sentence_ends: bool) -> list[bool]:
    """Return whether each line break in `run` is soft."""
    # Lines that contain only names, after a sentence or a salutation, are a signature.
    last = next((index for index in reversed(range(len(run))) if _is_running_text(run[index].content)), -1)
    prose = run if last >= 0 and run[last].content[-1] not in ",.!?" else run[: last + 2]
    boundaries = [is_sentence_boundary(a.content, b.content) for a, b in itertools.pairwise(prose)]
    if all(boundaries) or not _is_prose(prose, boundaries.count(False)):
        return [False] * (len(run) - 1)
    return [not (keep_sentence_ends and boundary) for boundary in boundaries] + [False] * (len(run) - len(prose))


def _is_prose(run: Sequence[_Line], wrap_count: int) -> bool:
    """Return whether `run` is prose, which ends in punctuation and has line breaks inside phrases, unlike a list.

    Args:
        wrap_count: the number of line breaks in `run` that do not lie between two sentences.
    """
    if _LIST_MARKER.match(run[0].content) and run[1].raw[0].isspace():  # a hanging indent
        return True
    pairs, wrap_width = list(itertools.pairwise(run)), max(line.width for line in run)
    phrase_count = sum(_splits_phrase(a.content, b.content) for a, b in pairs)
    is_greedy_fill = all(_get_filled_width(a, b) > wrap_width for a, b in pairs)
    is_wide, ending = wrap_width >= MIN_PROSE_WIDTH, run[-1].content[-20:]
    # The period of "Inc." or "Jr." also ends a signature or a list.
    if _FINAL_PUNCTUATION.search(ending) and (is_wide or phrase_count or not _FINAL_ABBREVIATION.search(ending)):
        max_unconfirmed_wraps = (
            2 if is_wide or CJK_CHARACTER.search(ending) else 1
        )  # only spaced text has a phrase_count
        return wrap_count <= max_unconfirmed_wraps or 4 * phrase_count >= wrap_count or is_greedy_fill
    splits_phrases = 2 * phrase_count > wrap_count and not _is_lowercase(run[0].content.split(maxsplit=1)[0])
    has_clauses = phrase_count > 0 or any(_INNER_PUNCTUATION.search(line.content) for line in run[:-1])
    is_long = wrap_count >= 4 and wrap_width >= MIN_UNPUNCTUATED_WIDTH
    return is_greedy_fill and (splits_phrases or (is_long and has_clauses))


def _splits_phrase(content: str, next_content: str) -> bool:
    return _is_lowercase(next_content.split(maxsplit=1)[0]) or content.rsplit(maxsplit=1)[-1] in _FUNCTION_WORDS


def _get_filled_width(line: _Line, next_line: _Line) -> int:
    """Return the width of `line` with the first word of `next_line` appended."""
    next_word = CJK_CHARACTER.split(next_line.content.split(maxsplit=1)[0], maxsplit=1)[0]
    return line.width + 1 + (len(next_word) or 2)


def _is_running_text(content: str) -> bool:
    """Return whether `content` is more than a name or a number. Caseless text is assumed to be."""
    words = content.split(maxsplit=MAX_NAME_WORDS)
    if len(words) > MAX_NAME_WORDS or (len(words) > MIN_WORD_COUNT and _CLAUSE_BREAK.search(content)):
        return True
    if content == content.upper() or CJK_CHARACTER.search(content):
        return any(map(str.isalpha, content))
    has_common_word = any(_is_lowercase(word) and word not in _NAME_PARTICLES for word in words)
    return has_common_word or words[0] in _FUNCTION_WORDS


def _is_lowercase(word: str) -> bool:
    """Return whether `word` is an ordinary lowercase word, which excludes email addresses and URLs."""
    return word.islower() and re.sub("['’-]", "", word.strip('.,;:!?"“”()')).isalpha()


def _get_width(line: str) -> int:
    """Return the display width of `line`, in which a CJK character takes two columns."""
    return len(line) if line.isascii() else len(line) + CJK_CHARACTER.subn("", line)[1]
