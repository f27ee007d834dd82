"""Tables with one word per row, as text is tagged in a spreadsheet."""

from collections.abc import Iterable, Iterator

from rnnhub.data.columns import Row, find_matching_columns, to_label
from rnnhub.data.formats.conll import TaggedWords
from rnnhub.utils.errors import RnnhubError

_SENTENCE_COLUMNS = ("sentence_id", "sentence_#", "sentence#", "sentence_idx", "sentence_no", "sent_id", "sentence")


def group_word_rows(rows: Iterable[Row], words: Iterable[TaggedWords], name: str) -> Iterator[TaggedWords]:
    """Group `words`, which were parsed from `rows` one by one, into sentences."""
    sentence, sentence_count = None, 0
    for is_start, word in zip(_iter_sentence_starts(rows), words, strict=True):
        if sentence and not is_start:
            sentence.words.extend(word.words)
            sentence.tags.extend(word.tags)
            continue
        if sentence:
            yield sentence
        sentence, sentence_count = word, sentence_count + 1
    if sentence is None or sentence_count == 1:
        raise RnnhubError(
            f"{name} has one word per row, but no sentence boundaries. "
            "Leave an empty row after each sentence, or number the sentences in a column 'sentence_id'."
        )
    yield sentence


def _iter_sentence_starts(rows: Iterable[Row]) -> Iterator[bool]:
    """Yield whether each row starts a sentence: it has a new id or, in a table without ids, follows an empty row."""
    previous_line, sentence_id = 0, ""
    for row in rows:
        if columns := find_matching_columns(row.cells, _SENTENCE_COLUMNS):
            previous_id, sentence_id = sentence_id, to_label(row.cells[columns[0]], row.location) or sentence_id
            yield sentence_id != previous_id or row.line < previous_line  # ids restart in the next file
        else:
            yield bool(row.line) and row.line != previous_line + 1
        previous_line = row.line
