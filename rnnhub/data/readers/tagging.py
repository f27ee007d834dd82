"""The reader of sentences with one tag per word, and of texts with labeled spans. Either may have an intent."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from pydantic import Field, StrictBool

from rnnhub.data.columns import (
    SPAN_COLUMNS,
    TAG_COLUMNS,
    TEXT_COLUMNS,
    TOKEN_COLUMNS,
    MissingValueError,
    Row,
    find_column,
    find_matching_columns,
    get_cell,
    parse_list,
    parse_mapping,
    to_label,
    to_text,
)
from rnnhub.data.formats.annotation_tools import open_annotated
from rnnhub.data.formats.conll import TaggedWords, read_conll, split_words
from rnnhub.data.formats.files import get_format, read_lines
from rnnhub.data.formats.spans import OverlapPolicy, Span, read_spans
from rnnhub.data.formats.tables import TableSettings, is_table
from rnnhub.data.formats.word_rows import group_word_rows
from rnnhub.data.split_source import FileSource, ParallelFileSource, SplitSource
from rnnhub.utils.errors import RnnhubError

# Datasets often have several annotations; the first of these groups that is present is the target.
_ANNOTATION_COLUMNS = (TAG_COLUMNS, SPAN_COLUMNS, ("labels", "label"), ("upos", "pos_tags"))
_INTENT_COLUMNS = ("intent", "intents", "intent_name", "intent_label", "意图")
_SAMPLE_LINE_COUNT = 20
_MAPPING_START = re.compile(r"""\{\s*["'}]""")
# The start of a field that only a whole sentence has: a list of spans, a mapping of slots, or several tags.
_SENTENCE_ANNOTATION = re.compile(r""""?(\[[\[(]\d|\[?\{["']+\w|(O|[BS]-\S+)( (O|[BIMES]-\S+))+$)""")


class TaggedTextSettings(TableSettings):
    """The columns of tagged text: names or, in a CoNLL file, indices from 0."""

    tag_column: str | int | None = Field(
        None,
        description="The column of tags or spans; by default `tags`, `ner_tags`, `spans`, `labels` or similar, "
        "or in CoNLL the last, or the first of two if it has the span tags.",
    )
    token_column: str | int | None = Field(
        None,
        description="The column of words; by default `tokens` or `words`, "
        "or in CoNLL the first after any word numbers or tags.",
    )
    text_column: str | int | None = Field(None, description="The column of the text that spans refer to.")
    intent_column: StrictBool | str | int | None = Field(
        None, description="The intent column; by default `intent` if present. `false` ignores it; `true` requires it."
    )
    overlapping_spans: OverlapPolicy = Field(
        None, description="Which of two overlapping spans to keep, `longest` or `shortest`; by default, raise an error."
    )

    @property
    def word_column(self) -> str | int | None:
        return self.text_column if self.token_column is None else self.token_column


class SpannedText(NamedTuple):
    location: str
    text: str
    spans: list[Span]  # start, end and label, in order
    intent: str | None = None


def read_tagged_texts(source: SplitSource, settings: TaggedTextSettings) -> Iterator[TaggedWords | SpannedText]:
    """Yield the sentences of `source` with their tags unchanged: no tag scheme is assumed or repaired."""
    if isinstance(source, FileSource) and is_conll(source.paths[0], settings.encoding):
        if _requires_intents(settings):
            raise RnnhubError(f"{source.name} is in the CoNLL format, which has no intents for data.intent_column.")
        for path in source.paths:
            yield from map(_check_tags, read_conll_file(path, settings))
        return
    # Beside seq.in and seq.out, "label" contains the intents. In a table it could be anything.
    intent_names = ("label",) if isinstance(source, ParallelFileSource) else _INTENT_COLUMNS
    source, settings, columns = open_annotated(source, settings, "tag_column")

    def read_records() -> Iterator[TaggedWords | SpannedText]:
        return _read_rows(source.iter_rows(settings), columns, settings, intent_names)

    if _has_one_word_per_row(read_records()):
        yield from group_word_rows(source.iter_rows(settings), cast(Iterator[TaggedWords], read_records()), source.name)
    else:
        yield from read_records()


def read_conll_file(path: Path, settings: TaggedTextSettings) -> Iterator[TaggedWords]:
    """Yield the file's sentences, including those with missing tags."""
    return read_conll(path, settings, settings.word_column, settings.tag_column)


def _has_one_word_per_row(records: Iterator[TaggedWords | SpannedText]) -> bool:
    row_count = 0
    for record in records:
        if isinstance(record, SpannedText) or len(record.words) > 1:
            return False
        row_count += len(record.words)
    return row_count > 2


def is_conll(path: Path, encoding: str) -> bool:
    if get_format(path) != ".tsv":
        return not is_table(path)
    lines = itertools.islice(read_lines(path, encoding), _SAMPLE_LINE_COUNT)  # a .tsv file may be CoNLL or a table
    return not any(_is_table_row([field.strip() for field in line.split("\t")]) for _, line in lines)


def _is_table_row(fields: list[str]) -> bool:
    """Return whether `fields` are a whole sentence or a table header. In Chinese, only the tags have spaces."""
    if find_matching_columns(fields, TEXT_COLUMNS) and find_matching_columns(fields, (*SPAN_COLUMNS, *_INTENT_COLUMNS)):
        return True
    phrase_count = sum(" " in field or "[[" in field for field in fields)
    return phrase_count > 1 or any(map(_SENTENCE_ANNOTATION.match, fields[1:]))


def _read_rows(
    rows: Iterator[Row], columns: list[str], settings: TaggedTextSettings, intent_names: tuple[str, ...]
) -> Iterator[TaggedWords | SpannedText]:
    if (first_row := next(rows, None)) is None:
        return
    default_names = next((names for names in _ANNOTATION_COLUMNS if find_matching_columns(columns, names)), TAG_COLUMNS)
    tag_column = find_column(columns, settings.tag_column, default_names, "data.tag_column", first_row.location)
    content_columns: dict[bool, str] = {}  # the word column (True) and the text column (False), resolved on first use
    get_intent = _make_intent_getter(first_row, settings, intent_names, tag_column)
    for row in itertools.chain([first_row], rows):
        annotation = _parse_annotation(row, tag_column, intent := get_intent(row))
        has_tags = _is_tag_sequence(annotation, row)
        if has_tags not in content_columns:
            content_columns[has_tags] = _find_content_column(row, has_tags, settings)
        content = get_cell(row, content_columns[has_tags])
        if has_tags:
            yield _build_tagged_words(parse_list(content), annotation, row.location)._replace(intent=intent)
        else:
            text = to_text(content, row.location)
            spans = read_spans(annotation, text, row.location, settings.overlapping_spans)
            yield SpannedText(row.location, text, spans, intent)


def _parse_annotation(row: Row, column: str, intent: str | None) -> Any:
    """Return the row's tags or spans. A JSON row without a span key has none, as does an intent with blank spans."""
    is_span_column = find_matching_columns([column], SPAN_COLUMNS)
    if is_span_column and not find_matching_columns(row.cells, SPAN_COLUMNS):
        return {}
    value = get_cell(row, column)
    if isinstance(value, list | tuple | dict):
        return value
    text = to_text(value, row.location).strip()
    if is_span_column and not text and not _has_token_column(row):
        if intent is None:
            raise MissingValueError(f"{row.location} has nothing under {column!r}. For a text without any, write [].")
        return {}
    if not _MAPPING_START.match(text):
        return parse_list(value)
    if isinstance(slots := parse_mapping(text), dict):
        return slots
    raise RnnhubError(f'{row.location} has the slots {text!r:.60}, where a form like {{"city": "Oslo"}} is expected.')


def _requires_intents(settings: TaggedTextSettings) -> bool:
    return settings.intent_column is not None and settings.intent_column is not False


def _make_intent_getter(
    first_row: Row, settings: TaggedTextSettings, names: tuple[str, ...], tag_column: str
) -> Callable[[Row], str | None]:
    """Return a function that reads a row's intent. It looks up the column in each row, since any row may omit it."""
    if settings.intent_column is False:
        return lambda row: None
    if _requires_intents(settings):
        requested = None if settings.intent_column is True else settings.intent_column
        names = (find_column(first_row.cells, requested, names, "data.intent_column", first_row.location),)

    def get_intent(row: Row) -> str | None:
        if not (columns := [column for column in find_matching_columns(row.cells, names) if column != tag_column]):
            return None
        value = row.cells[find_column(columns, None, names, "data.intent_column", row.location)]
        if isinstance(value := parse_list(value), list):
            if len(value) > 1:
                raise RnnhubError(
                    f"{row.location} has {len(value)} intents, but a text takes one. "
                    "Join their names, or set data.intent_column=false."
                )
            value = next(iter(value), None)
        return to_label(value, row.location) or None

    return get_intent


def _has_token_column(row: Row) -> bool:
    return bool(find_matching_columns(row.cells, TOKEN_COLUMNS))


def _is_tag_sequence(annotation: Any, row: Row) -> bool:
    if annotation == []:  # a text without spans, unless it is a sentence without words
        return _has_token_column(row) and not find_matching_columns(row.cells, TEXT_COLUMNS)
    first_item = annotation[0] if isinstance(annotation, list) else annotation
    return not isinstance(first_item, list | tuple | dict)


def _find_content_column(row: Row, has_tags: bool, settings: TaggedTextSettings) -> str:
    if has_tags and (settings.token_column is not None or _has_token_column(row)):
        return find_column(row.cells, settings.word_column, TOKEN_COLUMNS, "data.token_column", row.location)
    return find_column(row.cells, settings.text_column, TEXT_COLUMNS, "data.text_column", row.location)


def _build_tagged_words(content: Any, annotation: Any, location: str) -> TaggedWords:
    words, tags = _parse_items(content, location), [tag.strip() for tag in _parse_items(annotation, location)]
    if isinstance(content, str) and len(words) == 1 and len(words[0]) == len(tags) and not content.isascii():
        words = list(words[0])  # Chinese: no spaces, and one tag per character
    if len(words) != len(tags):
        error_class = RnnhubError if tags else MissingValueError
        raise error_class(f"{location} has {len(words)} words but {len(tags)} tags. Check it, and data.tag_column.")
    return _check_tags(TaggedWords(location, words, tags))


def _check_tags(sentence: TaggedWords) -> TaggedWords:
    if "" in sentence.tags:
        raise MissingValueError(
            f"{sentence.location} has no tag for word {sentence.tags.index('') + 1}: it is empty, or marked unlabeled "
            "(-1, or _ in CoNLL-U). Tag it, or choose another column with data.tag_column."
        )
    return sentence


def _parse_items(value: Any, location: str) -> list[str]:
    if isinstance(value, list):
        return [to_text(item, location) for item in value]
    return split_words(to_text(value, location))
