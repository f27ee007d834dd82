"""CoNLL and CoNLL-U files: one word per line, and an empty line after each sentence."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rnnhub.data.columns import (
    LABEL_COLUMNS,
    TAG_COLUMNS,
    TOKEN_COLUMNS,
    MissingValueError,
    find_column,
    find_matching_columns,
    warn_once,
)
from rnnhub.data.formats.conll_layout import ColumnLayout
from rnnhub.data.formats.files import format_line_location, get_format, read_lines
from rnnhub.data.formats.tables import TableSettings
from rnnhub.text.schemes import OUTSIDE, is_span_tag
from rnnhub.utils.errors import RnnhubError

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_NAMES = (*TOKEN_COLUMNS, "form", "text")
_TAG_NAMES = (*TAG_COLUMNS, *LABEL_COLUMNS, "upos")

# Outside CoNLL-U only these are comments: "#" and "#hashtag" are words.
_METADATA = re.compile(r"# ([\w.]+( \w+)? = |id \S{8}|new(doc|par)$)")
_CONLLU_NON_WORD = re.compile(r"\s*(#|\d+[-.]\d+\s)")  # in CoNLL-U: comments, ranges (1-2) and empty nodes (1.1)
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_WORD, _TABS = re.compile(r"\S+", re.ASCII), re.compile("\t+")
_SAMPLE_SENTENCE_COUNT, _MAX_TITLE_LINES = 20, 5


class TaggedWords(NamedTuple):
    location: str
    words: list[str]
    tags: list[str]
    intent: str | None = None


class _Line(NamedTuple):
    number: int
    fields: list[str]
    has_tabs: bool


def split_words(text: str) -> list[str]:
    """Split at ASCII whitespace only, since a no-break or ideographic space can be a word or part of one."""
    return _WORD.findall(text)


def read_conll(
    path: Path, settings: TableSettings, token_column: str | int | None, tag_column: str | int | None
) -> Iterator[TaggedWords]:
    """Yield the file's sentences. A column is a name, an index from 0, or None to infer it. A missing tag is ""."""
    is_conllu, header = _is_conllu(path, settings.encoding), settings.header
    start_line = header or 0
    if header is None and not is_conllu:
        sample = itertools.islice(_iter_sentences(path, settings, is_conllu, start_line), _SAMPLE_SENTENCE_COUNT)
        header, start_line = _find_start(list(itertools.chain(*sample)), path, token_column, tag_column)
    if (first_sentence := next(_iter_sentences(path, settings, is_conllu, start_line), None)) is None:
        return
    first_line = first_sentence[0]
    names: Sequence[str] = CONLLU_COLUMNS if is_conllu else first_line.fields if header else ()
    width, location = len(names or first_line.fields), format_line_location(path, first_line.number)
    if width == 1:
        raise MissingValueError(
            f"{location} needs a word and a tag, with a tab or a space between them. "
            "If it is a title, leave an empty line below it."
        )

    def read_sentences() -> Iterator[list[_Line]]:
        for sentence in _iter_sentences(path, settings, is_conllu, start_line):
            # Concatenated files repeat their header.
            if lines := [line for line in sentence if line.fields != names]:
                _check_widths(lines, width, "CoNLL-U" if is_conllu else f"line {first_line.number}", path)
                yield lines

    @functools.cache  # reads the whole file, so it runs only for a column with no setting and no default name
    def get_layout() -> ColumnLayout:
        return ColumnLayout(([line.fields for line in lines] for lines in read_sentences()), width, location)

    tag_index = _find_index(tag_column, names, _TAG_NAMES, width, "data.tag_column", location)
    word_index = _find_index(token_column, names, _WORD_NAMES, width, "data.token_column", location)
    if tag_index is None:
        tag_index = get_layout().choose_tag_column(word_index)
    if word_index is None:
        word_index = 1 - tag_index if width == 2 else get_layout().choose_word_column()
    if word_index == tag_index:
        raise RnnhubError(
            f"{location}: data.token_column and data.tag_column are both column {tag_index}. Set the other."
        )
    # In CoNLL-U, "_" is an unspecified value, except in the columns that list features, where it is the empty list.
    missing_tag = "_" if is_conllu and names[tag_index] not in ("feats", "misc") else ""
    for lines in read_sentences():
        words = [line.fields[word_index].strip(" ") or line.fields[word_index] for line in lines]
        tags = ["" if (tag := line.fields[tag_index].strip()) == missing_tag else tag for line in lines]
        yield TaggedWords(format_line_location(path, lines[0].number), words, tags)


def _check_widths(lines: list[_Line], width: int, reference: str, path: Path) -> None:
    for number, fields, _ in lines:
        if len(fields) != width:
            raise RnnhubError(
                f"{format_line_location(path, number)} has {len(fields)} columns, but {reference} has {width}. "
                "Every word needs a tag, and a word that contains a space needs tabs between the columns."
            )


def _find_start(
    lines: list[_Line], path: Path, token_column: str | int | None, tag_column: str | int | None
) -> tuple[int | None, int]:
    """Return the header's line number, if any, and the first line to read. Title lines may precede either."""
    body = lines[min(_MAX_TITLE_LINES, len(lines) // 2) :]
    titles = list(itertools.takewhile(lambda line: _is_title(line, body), lines[: len(lines) - len(body)]))
    for line in lines[: max(2, len(titles) + 1)]:
        if _is_header(line.fields, token_column, tag_column):
            return line.number, line.number
    if not titles:
        return None, 0
    last, start_line = titles[-1], lines[len(titles)].number
    if last.number + 1 == start_line and (last.has_tabs or len(last.fields) == 1):
        return None, 0  # a word of the next sentence, with an invalid or missing tag
    for line in titles:
        location = format_line_location(path, line.number)
        warn_once(f"Skipping {location}, a title. If it is data, set data.header=false.")
    return None, start_line


def _is_title(line: _Line, body: list[_Line]) -> bool:
    """Return whether `line` ends in no tag, and differs from `body` in its columns or by lacking a span tag."""
    last, tags = line.fields[-1], {other.fields[-1] for other in body}
    if last in tags or is_span_tag(last) or (len(last) == 1 and last.isupper()):
        return False
    if all((len(other.fields), other.has_tabs) != (len(line.fields), line.has_tabs) for other in body):
        return True
    is_mistyped_tag = last.isupper() or last == "0"  # LOC for B-LOC, or a zero for O
    return not is_mistyped_tag and tags != {OUTSIDE} and all(map(is_span_tag, tags))


def _is_conllu(path: Path, encoding: str) -> bool:
    first_line = next((line for _, line in read_lines(path, encoding) if line.strip() and not line.startswith("#")), "")
    return get_format(path) == ".conllu" or bool(re.fullmatch(r"1(-\d+)?(\t[^\t]+){9}\s*", first_line))


def _iter_sentences(path: Path, settings: TableSettings, is_conllu: bool, start_line: int) -> Iterator[list[_Line]]:
    sentence: list[_Line] = []
    for number, line in read_lines(path, settings.encoding) if is_conllu else _iter_unquoted_lines(path, settings):
        if number < start_line or not line.strip() or line.lstrip().startswith("-DOCSTART-"):
            if sentence:
                yield sentence
            sentence = []
        elif not (_CONLLU_NON_WORD.match(line) if is_conllu else not sentence and _METADATA.match(line)):
            sentence.append(_Line(number, _split_fields(line), "\t" in line.rstrip()))
    if sentence:
        yield sentence


def _iter_unquoted_lines(path: Path, settings: TableSettings) -> Iterator[tuple[int, str]]:
    """Undo a spreadsheet's quoting of the words , and ". One unpaired quote shows that all quotes are literal."""

    @functools.cache  # reads the whole file, so it runs only if a line has a quote
    def is_quoted() -> bool:
        fields = (
            field for _, line in read_lines(path, settings.encoding) if '"' in line for field in _split_fields(line)
        )
        return all(_QUOTED.fullmatch(field) for field in fields if '"' in field)

    for number, line in read_lines(path, settings.encoding):
        if '"' in line and (is_quoted() if settings.quoted is None else settings.quoted):
            line = "\t".join(
                field[1:-1].replace('""', '"') if _QUOTED.fullmatch(field) else field for field in _split_fields(line)
            )
        yield number, line


def _split_fields(line: str) -> list[str]:
    line = line.rstrip(" \t")
    if "\t" in line:
        return _TABS.split(line)  # repeated tabs only align the columns
    fields = split_words(line)
    # Files with one character per line also tag the spaces of their text.
    return [" ", *fields] if len(fields) == 1 and line.startswith("  ") else fields


def _is_header(fields: list[str], token_column: str | int | None, tag_column: str | int | None) -> bool:
    word_names = [token_column] if isinstance(token_column, str) else _WORD_NAMES
    tag_names = [tag_column] if isinstance(tag_column, str) else (*_TAG_NAMES, "pos")
    return bool(find_matching_columns(fields, word_names) and find_matching_columns(fields, tag_names))


def _find_index(
    requested: str | int | None,
    names: Sequence[str],
    default_names: Sequence[str],
    width: int,
    setting: str,
    location: str,
) -> int | None:
    """Return the index of the `requested` column, or else of one with a default name, or None."""
    if isinstance(requested, str) and re.fullmatch(r"-?\d+", requested):
        requested = int(requested)
    if names and (isinstance(requested, str) or (requested is None and find_matching_columns(names, default_names))):
        return names.index(find_column(names, requested, default_names, setting, location))
    if requested is None:
        return None
    if isinstance(requested, str) or not -width <= requested < width:
        raise RnnhubError(f"{location} has no column {requested!r}. Set {setting} to a number from 0 to {width - 1}.")
    return requested % width
