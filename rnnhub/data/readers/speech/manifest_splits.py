"""A speech manifest with a column that assigns each row to a split."""

import dataclasses
import itertools
from collections.abc import Iterator

from rnnhub.data.columns import Row, find_column, find_matching_columns, get_cell
from rnnhub.data.data_frame_source import DataFrameSource
from rnnhub.data.readers.speech.utterances import SpeechSettings, Utterance, UtteranceSource, read_utterances
from rnnhub.data.split_source import FileSource, SplitSource
from rnnhub.data.splits import SPLIT_NAMES
from rnnhub.utils.cache import compute_digest
from rnnhub.utils.errors import RnnhubError


@dataclasses.dataclass(frozen=True)
class _ManifestSplit(UtteranceSource):
    manifest: SplitSource
    settings: SpeechSettings
    column: str
    split: str

    def compute_fingerprint(self) -> str:
        return compute_digest(self.manifest.compute_fingerprint(), self.column, self.split)

    def iter_utterances(self) -> Iterator[Utterance]:
        is_selected = (_get_split(row, self.column) == self.split for row in self.manifest.iter_rows(self.settings))
        return itertools.compress(read_utterances(self.manifest, self.settings), is_selected)


def split_manifest(source: SplitSource, settings: SpeechSettings) -> dict[str, SplitSource]:
    """Return the splits that the `split_column` of `source` names, or none if it names fewer than two."""
    requested = settings.split_column
    is_table = isinstance(source, FileSource | DataFrameSource)
    if requested is False or not is_table or (first_row := next(source.iter_rows(settings), None)) is None:
        return {}
    if requested is None and not find_matching_columns(first_row.cells, ["split"]):
        return {}
    column = find_column(first_row.cells, requested, ["split"], "data.split_column", first_row.location)
    first_rows: dict[str | None, Row] = {}
    for row in source.iter_rows(settings):
        first_rows.setdefault(_get_split(row, column), row)
    splits = [split for split in dict.fromkeys(SPLIT_NAMES.values()) if split in first_rows]
    if len(splits) < 2:
        return {}
    if invalid_row := first_rows.get(None):
        raise RnnhubError(
            f"{invalid_row.location} has the split {get_cell(invalid_row, column)!r:.40}. "
            "Give train, validation or test, or set data.split_column=false to ignore the column."
        )
    return {split: _ManifestSplit(f"{source.name}/{split}", source, settings, column, split) for split in splits}


def _get_split(row: Row, column: str) -> str | None:
    return SPLIT_NAMES.get(str(get_cell(row, column)).strip().lower())
