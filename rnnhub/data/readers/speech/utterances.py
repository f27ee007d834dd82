"""Recordings with their transcripts, from manifests, tables with embedded audio, and `datasets` objects."""

import abc
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from rnnhub.data.columns import Row, find_column, find_matching_columns, get_cell, normalize_label, to_label, to_text
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.readers.speech.audio_columns import AudioSettings, make_audio_getter
from rnnhub.data.split_source import FileSource, SplitSource, hash_files
from rnnhub.data.unlabeled import UnlabeledError
from rnnhub.utils.cache import compute_digest, get_cache_entry
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error

TRANSCRIPT_COLUMNS = ("text", "transcription", "transcript", "sentence", "normalized_text")
SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id", "spk_id")

Speakers = dict[Literal["train", "validation", "test"], list[str | int]]


class SpeechSettings(AudioSettings):
    """The columns of a speech manifest, and the speakers of each split."""

    text_column: str | int | None = Field(
        None, description=f"The transcript column; by default the first of {', '.join(TRANSCRIPT_COLUMNS)}."
    )
    speaker_column: str | int | None = Field(
        None, description=f"The speaker column; by default the first of {', '.join(SPEAKER_COLUMNS)}, if any."
    )
    split_column: Literal[False] | str | int | None = Field(
        None,
        description="The column that assigns rows to splits, if it names at least two; by default `split`. "
        "`false` ignores it.",
    )
    only_speakers: Speakers = Field({}, description="The speakers to keep, by split.")
    skip_speakers: Speakers = Field({}, description="The speakers to exclude, by split.")


class Utterance(NamedTuple):
    location: str
    audio: dict[str, Any]  # for `read_blocks`, not yet decoded
    transcript: str
    speaker: str  # empty if unknown


class UtteranceSource(SplitSource):
    """A source whose rows are already parsed, so that no column setting is applied twice."""

    @abc.abstractmethod
    def iter_utterances(self) -> Iterator[Utterance]: ...

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        for location, audio, text, speaker in self.iter_utterances():
            yield Row(location, {"audio": audio, "text": text, "speaker": speaker})


@dataclasses.dataclass(frozen=True)
class SpeechSplit(UtteranceSource):
    """The utterances in `tables`, filtered by the speakers that `settings` selects for `split`."""

    tables: tuple[SplitSource, ...]
    settings: SpeechSettings
    split: str

    def compute_fingerprint(self) -> str:
        audio_digest = ""
        with contextlib.suppress(UnlabeledError):  # such a split is skipped, or raises when it is read
            paths = (row.audio.get("path") for row in self._iter_all_utterances())
            audio_digest = _hash_audio(path for path in paths if isinstance(path, Path))
        table_digests = [table.compute_fingerprint() for table in self.tables]
        return compute_digest(table_digests, self._get_speaker_filters(), audio_digest)

    def iter_utterances(self) -> Iterator[Utterance]:
        included, excluded = self._get_speaker_filters()
        seen_speakers = set()
        for utterance in self._iter_all_utterances():
            seen_speakers.add(speaker := normalize_label(utterance.speaker))
            if speaker not in excluded and (not included or speaker in included):
                yield utterance
        # A misspelled name would leave a held-out speaker in the training split.
        for name in (name for name in included + excluded if name not in seen_speakers):
            if not any(seen_speakers):
                raise RnnhubError(f"{self.name} names no speakers to choose from. Set data.speaker_column.")
            raise make_unknown_name_error(
                "speaker", name, seen_speakers, f"Check data.only_speakers and data.skip_speakers for {self.split}."
            )

    def _get_speaker_filters(self) -> list[list[str]]:
        choices: list[Mapping[Any, list[str | int]]] = [self.settings.only_speakers, self.settings.skip_speakers]
        return [
            [normalize_label(to_label(name, self.name)) for name in by_split.get(self.split, [])]
            for by_split in choices
        ]

    def _iter_all_utterances(self) -> Iterator[Utterance]:
        for table in self.tables:
            yield from read_utterances(table, self.settings)


def read_utterances(table: SplitSource, settings: SpeechSettings) -> Iterator[Utterance]:
    """Yield every row. Audio paths are relative to the manifest file, or else to the working directory."""
    if isinstance(table, UtteranceSource):
        yield from table.iter_utterances()
    elif isinstance(table, FileSource):
        for path in table.paths:
            rows = FileSource(table.name, (path,)).iter_rows(settings)
            if path.name.lower().startswith("metadata."):  # every split's file has that name
                rows = (row._replace(location=f"{path.parent.name}/{row.location}") for row in rows)
            yield from _parse_utterances(rows, path.parent, settings)
    else:
        yield from _parse_utterances(table.iter_rows(settings), Path.cwd(), settings)


def _parse_utterances(rows: Iterator[Row], directory: Path, settings: SpeechSettings) -> Iterator[Utterance]:
    if (first_row := next(rows, None)) is None:
        return
    get_audio = make_audio_getter(first_row, settings, directory)
    text_column = _find_transcript_column(first_row, settings.text_column)
    speaker_column = None
    if settings.speaker_column is not None or find_matching_columns(first_row.cells, SPEAKER_COLUMNS):
        speaker_column = find_column(
            first_row.cells, settings.speaker_column, SPEAKER_COLUMNS, "data.speaker_column", first_row.location
        )
    for row in itertools.chain([first_row], rows):
        yield Utterance(
            row.location,
            get_audio(row),
            " ".join(to_text(get_cell(row, text_column), row.location).split()),
            "" if speaker_column is None else to_label(get_cell(row, speaker_column), row.location),
        )


def _find_transcript_column(row: Row, requested: str | int | None) -> str:
    try:
        return find_column(row.cells, requested, TRANSCRIPT_COLUMNS, "data.text_column", row.location)
    except RnnhubError as error:
        if find_matching_columns(row.cells, TRANSCRIPT_COLUMNS if requested is None else [str(requested)]):
            raise
        raise UnlabeledError(str(error)) from None


def _hash_audio(audio_paths: Iterator[Path]) -> str:
    """Hash the files' content. It may be many gigabytes, so it is read again only if a file's status has changed."""
    if not (paths := list(dict.fromkeys(audio_paths))):
        return ""
    versions = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in paths]

    def populate(directory: Path) -> None:
        (directory / "digest").write_text(hash_files(("audio", path) for path in paths), "ascii")

    return (get_cache_entry("audio", compute_digest(versions), populate) / "digest").read_text("ascii")
