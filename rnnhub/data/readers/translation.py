"""The reader of translation pairs, from tables and from parallel files."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from pydantic import Field

from rnnhub.data.columns import Row, find_column, find_matching_columns, get_cell, to_text, warn_once
from rnnhub.data.directory_layout import open_translation_set
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.split_source import SplitSource
from rnnhub.data.splits import is_split_mapping
from rnnhub.text.languages import LANGUAGE_NAMES, get_language_aliases, get_language_code
from rnnhub.text.sentences import is_chinese
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import expand_user_path

_ROLE_COLUMNS = {
    "source": ("source", "src", "source_text", "原文"),
    "target": ("target", "tgt", "trg", "target_text", "译文"),
}
_LICENSE_NOTICE = re.compile(r"\bCC([- ]BY|0)\b|Attribution:|tatoeba\.org", re.IGNORECASE)  # Tatoeba credits each pair


class PairSettings(TableSettings):
    """The columns or files of a parallel corpus."""

    source_language: str | None = Field(
        None, description="The source's column name or file suffix; `en`, `de` and `zh` also match their full names."
    )
    target_language: str | None = Field(None, description="The target's column name or file suffix.")
    source_column: str | int | None = Field(
        None, description="The source column's name, or its index from 0 in a file without a header."
    )
    target_column: str | int | None = Field(None, description="The target column's name or index.")


class TranslationPair(NamedTuple):
    location: str
    source: str
    target: str


def expand_parallel_files(source: Any) -> Any:
    """Replace a file such as train.de in a source for `open_splits` by the set of its translations."""
    if is_split_mapping(source):
        return {split: expand_parallel_files(split_value) for split, split_value in source.items()}
    if isinstance(source, str | os.PathLike) and (path := expand_user_path(source).absolute()).is_file():
        return open_translation_set(path) or source
    return source


def read_pairs(source: SplitSource, settings: PairSettings) -> Iterator[TranslationPair]:
    """Yield the split's translation pairs. The first row determines the source and target columns."""
    if settings.header is None and int in (type(settings.source_column), type(settings.target_column)):
        settings = settings.replace(header=False)  # only a file without a header has numbered columns
    if (first_row := next(_iter_flat_rows(source, settings), None)) is None:
        return
    if (columns := _find_named_columns(first_row, settings)) is None:
        settings = settings.replace(header=settings.header or False)
        columns = _infer_columns_from_script(source, settings) or _raise_ambiguous_columns(first_row, settings)
    if columns[0] == columns[1]:
        raise RnnhubError(f"The source and the target of {source.name} are both {columns[0]!r}.")
    for row in _iter_flat_rows(source, settings):
        yield TranslationPair(row.location, *(to_text(get_cell(row, column), row.location) for column in columns))


def _iter_flat_rows(source: SplitSource, settings: PairSettings) -> Iterator[Row]:
    """Yield the rows, with the languages in a `datasets` translation column as top-level columns."""
    for row in source.iter_rows(settings):
        nested = row.cells.get("translation")
        yield Row(row.location, row.cells | nested) if isinstance(nested, dict) else row


def _find_named_columns(row: Row, settings: PairSettings) -> list[str] | None:
    """Select each side's column: the requested one, else one named after its language, else after the side."""
    columns: list[str | None] = []
    for role, default_names in _ROLE_COLUMNS.items():
        if (requested := getattr(settings, f"{role}_column")) is not None:
            columns.append(find_column(row.cells, requested, (), f"data.{role}_column", row.location))
        else:
            language = getattr(settings, f"{role}_language")
            matches = find_matching_columns(row.cells, (*get_language_aliases(language), *default_names))
            columns.append(next(iter(matches or _find_regional_column(row.cells, language)), None))
    other_columns = [name for name, value in row.cells.items() if name not in columns and not isinstance(value, dict)]
    # With two columns, one match determines the other, unless the other's name contradicts a requested language.
    language = settings.source_language if columns[0] is None else settings.target_language
    if columns.count(None) == len(other_columns) == 1 and (language is None or other_columns[0].isdigit()):
        columns[columns.index(None)] = other_columns[0]
    return None if None in columns else list(map(str, columns))


def _find_regional_column(columns: Iterable[str], language: str | None) -> list[str]:
    """Return the column for a variant of `language`, such as "de-DE" or "deu_Latn", if there is exactly one."""
    varieties = [name for name in columns if re.fullmatch(r"[a-z]{2,3}[-_](?:[A-Z]{2}|[A-Z][a-z]{3})", name)]
    matches = [name for name in varieties if language and get_language_code(name) == language.lower()]
    return matches if len(matches) == 1 else []


def _infer_columns_from_script(source: SplitSource, settings: PairSettings) -> list[str] | None:
    """Order the two text columns of a headerless file by script, if exactly one of the languages is Chinese."""
    languages = settings.source_language, settings.target_language
    expected_is_chinese = [get_language_code(language) == "zh" for language in languages]
    cells = next(_iter_flat_rows(source, settings)).cells
    texts = {column: str(text) for column, text in cells.items() if column.isdigit()}
    columns = [
        column for column, text in texts.items() if any(map(str.isalpha, text)) and not _LICENSE_NOTICE.search(text)
    ]
    actual_is_chinese = [is_chinese(texts[column]) for column in columns]
    is_header = find_matching_columns(texts.values(), [*itertools.chain(LANGUAGE_NAMES, *_ROLE_COLUMNS.values())])
    if is_header or not sorted(actual_is_chinese) == sorted(expected_is_chinese) == [False, True]:
        return None
    columns = columns if actual_is_chinese == expected_is_chinese else columns[::-1]
    warn_once(f"{source.name} has no header. By their scripts, column {columns[0]} is translated to {columns[1]}.")
    return columns


def _raise_ambiguous_columns(row: Row, settings: PairSettings) -> NoReturn:
    names = ", ".join(f"{name!r:.30}" for name, value in row.cells.items() if not isinstance(value, dict))
    languages = {"from": settings.source_language, "to": settings.target_language}
    direction = "".join(f" {word} {language}" for word, language in languages.items() if language)
    raise RnnhubError(
        f"Cannot tell what to translate{direction}: {row.location} has the columns {names:.200}. "
        "Name two with data.source_language and data.target_language; "
        "if there is no header, number them from 0, as in data.source_column=0 data.target_column=1."
    )
