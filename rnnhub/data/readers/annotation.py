"""Detection of a split's annotation type, for commands that accept tags, labels, vectors or plain text."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from rnnhub.data.columns import (
    LABEL_COLUMNS,
    SPAN_COLUMNS,
    TAG_COLUMNS,
    TOKEN_COLUMNS,
    UNLABELED,
    VECTOR_COLUMNS,
    Row,
    find_matching_columns,
    find_text_column,
    get_cell,
    is_blank,
    parse_list,
    to_text,
)
from rnnhub.data.formats.annotation_tools import SettingsT, read_export
from rnnhub.data.formats.annotation_tools.fasttext import FastTextFiles, open_fasttext
from rnnhub.data.formats.conll import TaggedWords, split_words
from rnnhub.data.formats.files import get_format, read_lines
from rnnhub.data.formats.spans import to_list
from rnnhub.data.formats.tables import TableSettings, TextSettings, is_table
from rnnhub.data.readers.schema import list_columns
from rnnhub.data.readers.tagging import TaggedTextSettings, is_conll, read_conll_file
from rnnhub.data.split_source import FileSource, SplitSource
from rnnhub.text.sentences import join_words
from rnnhub.utils.cache import compute_digest

AnnotationType = Literal["tags", "labels", "vectors"]
_COLUMN_SETTINGS: dict[AnnotationType, str] = {
    "tags": "tag_column",
    "labels": "label_column",
    "vectors": "vector_column",
}
_SAMPLE_SIZE = 500  # lines or rows
_TAGGING_COLUMNS = (*TAG_COLUMNS, *SPAN_COLUMNS, "upos", "pos_tags")


class AnnotationProbe:
    """A split's annotation type, texts and annotated rows.

    Args:
        source: The split.
        settings: A recipe's `data` section, for any task.
    """

    def __init__(self, source: SplitSource, settings: Mapping[str, Any]) -> None:
        self.options = {key: value for key, value in settings.items() if value is not None}
        self.table_settings = self._parse_settings(TextSettings)
        self.source = open_fasttext(source, self.table_settings)
        self.annotation_type: AnnotationType | None = None
        self.columns: list[str] = []  # the annotation's columns
        self.is_line_based = self._detect_line_format()
        label_column = self.options.get("label_column")
        self.export = None if self.is_line_based else read_export(self.source, self.table_settings, label_column)
        if self.export and (self.export.span_columns or self.export.label_columns):
            has_spans = "tag_column" in self.options or (self.export.span_columns and label_column is None)
            self.annotation_type = "tags" if has_spans else "labels"
        elif self.is_line_based:
            self.annotation_type = "tags" if "tag_column" in self.options or self._has_one_word_per_line() else None
        elif rows := list(itertools.islice(self._iter_rows(), _SAMPLE_SIZE)):
            self.annotation_type, self.columns = self._find_columns(rows)

    def _parse_settings(self, settings_class: type[SettingsT]) -> SettingsT:
        values = {key: value for key, value in self.options.items() if key in settings_class.model_fields}
        return settings_class.parse(values, "data")

    def _iter_rows(self) -> Iterator[Row]:
        return self.source.iter_rows(self.table_settings)

    def _iter_lines(self) -> Iterator[str]:
        assert isinstance(self.source, FileSource)
        return (line for path in self.source.paths for _, line in read_lines(path, self.table_settings.encoding))

    def _detect_line_format(self) -> bool:
        if isinstance(self.source, FastTextFiles):
            return False
        if not isinstance(self.source, FileSource) or self.options.keys() & {"label_column", "delimiter"}:
            return False
        if is_conll(path := self.source.paths[0], self.table_settings.encoding) and self._has_one_word_per_line():
            return True
        if is_table(path):
            return False
        nonblank_lines = [line for line in itertools.islice(self._iter_lines(), _SAMPLE_SIZE) if line.strip()]
        return not (nonblank_lines and all("\t" in line.strip() for line in nonblank_lines))

    def _has_one_word_per_line(self) -> bool:
        """Return whether the file is like CoNLL: lines with equal field counts, and blank lines between sentences."""
        assert isinstance(self.source, FileSource)
        if get_format(self.source.paths[0]) in (".conll", ".conllu", ".bmes", ".iob", ".bio"):
            return True
        lines = "\n".join(itertools.islice(self._iter_lines(), _SAMPLE_SIZE)).strip().split("\n")
        widths = collections.Counter(len(split_words(line)) for line in lines if not line.startswith("# "))
        blank_count = widths.pop(0, 0)
        ((width, count),) = widths.most_common(1) or [(0, 0)]
        return width > 1 and 0 < 2 * blank_count < count and count >= 0.9 * widths.total()

    def _find_columns(self, rows: list[Row]) -> tuple[AnnotationType | None, list[str]]:
        names = list_columns(self.source, self.table_settings)
        for annotation_type, setting in _COLUMN_SETTINGS.items():
            if setting in self.options:
                requested = list(map(str, to_list(self.options[setting])))
                return annotation_type, find_matching_columns(names, requested) or requested
        tagging_columns = find_matching_columns(names, _TAGGING_COLUMNS)
        if columns := [name for name in tagging_columns if not _is_keyword_column(name, rows)]:
            return "tags", columns
        if columns := find_matching_columns(names, LABEL_COLUMNS):
            # Empty cells are skipped, as a file can start with many texts without spans.
            values = filter(None, (parse_list(row.cells.get(columns[0])) for row in self._iter_rows()))
            lists = (value for value in itertools.islice(values, _SAMPLE_SIZE) if isinstance(value, list))
            has_spans = any(isinstance(item, list | dict) for items in lists for item in items)
            return "tags" if has_spans or find_matching_columns(names, TOKEN_COLUMNS) else "labels", columns
        columns = find_matching_columns(names, VECTOR_COLUMNS)
        return "vectors" if columns else None, columns

    def iter_texts(self) -> Iterator[str]:
        """Yield the text of every row, annotated or not."""
        if self.is_line_based and self.annotation_type:
            return (join_words(sentence.words)[0] for sentence in self._read_sentences())
        return self._iter_lines() if self.is_line_based else self._iter_row_texts()

    def _read_sentences(self) -> Iterator[TaggedWords]:
        assert isinstance(self.source, FileSource)
        settings = self._parse_settings(TaggedTextSettings)
        return (sentence for path in self.source.paths for sentence in read_conll_file(path, settings))

    def _iter_row_texts(self) -> Iterator[str]:
        column, requested = self.options.get("token_column"), self.table_settings.text_column
        if self.export and requested is None:
            column = self.export.text_column
        for row in (*self.export.rows, *self.export.excluded_rows) if self.export else self._iter_rows():
            if column is None:
                cells = {name: value for name, value in row.cells.items() if name not in self.columns}
                if requested is None and (token_columns := find_matching_columns(cells, TOKEN_COLUMNS)):
                    column = token_columns[0]
                else:
                    column = find_text_column(Row(row.location, cells), requested, "data.text_column")
            value = get_cell(row, str(column))
            if isinstance(value := parse_list(value) if self.annotation_type == "tags" else value, list):
                value = join_words([to_text(word, row.location) for word in value])[0]
            yield to_text(value, row.location)

    def has_annotations(self) -> bool:
        """Return whether any row has a label or a tag other than a blank or -1."""
        if self.is_line_based:
            if all(len(split_words(line)) < 2 for line in self._iter_lines()):
                return False
            return any(any(sentence.tags) for sentence in self._read_sentences())
        if self.export:
            return bool(self.export.rows)
        rows = self._iter_rows()
        cells = (row.cells[name] for row in rows for name in find_matching_columns(row.cells, self.columns))
        items = (item for value in map(parse_list, cells) for item in to_list(value))
        return any(not is_blank(item) and str(item).strip() != UNLABELED for item in items)

    def select_annotated(self) -> SplitSource | None:
        """Return the split without the rows whose annotation is blank, or None if no rows remain."""
        if self.annotation_type is None or (self.is_line_based and not self.has_annotations()):
            return None
        if self.is_line_based or self.export:  # the reader of an export skips its unannotated rows
            return self.source
        annotated_rows = _AnnotatedRows(self.source.name, self.source, tuple(self.columns))
        flags = set(map(annotated_rows.is_annotated, self._iter_rows()))
        if True in flags:
            return annotated_rows if False in flags else self.source
        # If a setting names a missing column, the task's reader reports that.
        is_missing = flags and not find_matching_columns(next(self._iter_rows()).cells, self.columns)
        return self.source if is_missing else None


def _is_keyword_column(column: str, rows: list[Row]) -> bool:
    """Return whether a "tags" column beside a label has keywords, as in a help desk's export, not spans or tags."""
    names = rows[0].cells
    if not find_matching_columns([column], ("tags", "tag")) or find_matching_columns(names, TOKEN_COLUMNS):
        return False
    values = (parse_list(row.cells.get(column)) for row in rows)
    items = [item for value in values for item in (value if isinstance(value, list) else split_words(str(value)))]
    has_tags = any(isinstance(item, list | dict) or re.match(r"O$|[BIS][-_]|\{", str(item)) for item in items)
    return not has_tags and bool(find_matching_columns(names, LABEL_COLUMNS))


@dataclasses.dataclass(frozen=True)
class _AnnotatedRows(SplitSource):
    source: SplitSource
    columns: tuple[str, ...]

    def is_annotated(self, row: Row) -> bool:
        values = (row.cells[name] for name in find_matching_columns(row.cells, self.columns))
        return any(isinstance(value, list | dict) or to_text(value, row.location).strip() for value in values)

    def compute_fingerprint(self) -> str:
        return compute_digest(self.source.compute_fingerprint(), self.columns)

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        return filter(self.is_annotated, self.source.iter_rows(settings))
