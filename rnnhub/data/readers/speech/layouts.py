"""The splits of a speech source: audio directories, manifests and the LibriSpeech layout."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rnnhub.data.columns import Row, find_matching_columns
from rnnhub.data.directory_layout import open_files
from rnnhub.data.formats.files import format_line_location, read_lines
from rnnhub.data.formats.tables import TableSettings, is_table, read_table
from rnnhub.data.readers.speech.audio_columns import AUDIO_COLUMNS
from rnnhub.data.readers.speech.manifest_splits import split_manifest
from rnnhub.data.readers.speech.utterances import (
    SpeechSettings,
    SpeechSplit,
    Utterance,
    UtteranceSource,
    read_utterances,
)
from rnnhub.data.sources import open_splits
from rnnhub.data.split_source import DatasetSource, FileSource, SplitSource, hash_files, list_visible_entries
from rnnhub.data.splits import SPLIT_NAMES, infer_split, is_split_mapping, warn_skipped
from rnnhub.data.unlabeled import UnlabeledError
from rnnhub.utils.cache import compute_digest
from rnnhub.utils.errors import RnnhubError

_AUDIO_SUFFIXES = (".flac", ".wav", ".opus", ".ogg", ".mp3")


def open_speech_splits(source: Any, settings: SpeechSettings, *, config: str | None = None) -> dict[str, SpeechSplit]:
    """Open a speech source like `open_splits`. Each split's fingerprint also covers its audio files."""
    splits = open_splits(source, config=config, layout=functools.partial(_find_directory_splits, settings=settings))
    if list(splits) == ["train"] and not is_split_mapping(source):
        splits = split_manifest(splits["train"], settings) or splits
    else:
        splits = {split: split_manifest(table, settings).get(split, table) for split, table in splits.items()}
    return {split: SpeechSplit(table.name, _list_tables(table), settings, split) for split, table in splits.items()}


def _list_tables(source: SplitSource) -> tuple[SplitSource, ...]:
    """Return the source's tables. A dataset's audio is not decoded, for which it would need torchcodec and FFmpeg."""
    if not isinstance(source, DatasetSource):
        return source.tables if isinstance(source, SpeechSplit) else (source,)
    import datasets

    dataset = source.dataset
    for column, feature in (dataset.features or {}).items():
        if isinstance(feature, datasets.Audio) and feature.decode:
            dataset = dataset.cast_column(column, datasets.Audio(decode=False))
    return (DatasetSource(source.name, dataset),)


@dataclasses.dataclass(frozen=True)
class LibriSpeechDirectory(SplitSource):
    """Nested directories of audio files, each with a *.trans.txt whose lines are a file's stem and its transcript."""

    directory: Path

    def compute_fingerprint(self) -> str:
        return hash_files((path.name, path) for path in _find_transcripts(self.directory))

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        for path in _find_transcripts(self.directory):
            for line_number, line in read_lines(path, settings.encoding):
                if words := line.split():
                    files = (path.parent / (words[0] + suffix) for suffix in _AUDIO_SUFFIXES)
                    audio = next(filter(Path.is_file, files), path.parent / f"{words[0]}.flac")
                    text = " ".join(words[1:]).lower()  # the corpus is in upper case
                    cells = {"audio": str(audio), "text": text, "speaker": words[0].partition("-")[0]}
                    yield Row(format_line_location(path, line_number), cells)


@dataclasses.dataclass(frozen=True)
class _UntranscribedDirectory(SplitSource):
    """A directory that raises only when it is read, so that it may be the test split of a training run."""

    directory: Path

    def compute_fingerprint(self) -> str:
        return compute_digest()

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        raise UnlabeledError(
            f"{self.directory} has no transcripts. "
            "Add a metadata.csv with the columns file_name and text, or name a manifest."
        )


@dataclasses.dataclass(frozen=True)
class _SharedMetadata(UtteranceSource):
    """The rows of a directory's metadata file whose audio is in one split's subdirectory."""

    metadata: FileSource
    settings: SpeechSettings
    split: str

    def compute_fingerprint(self) -> str:
        return compute_digest(self.metadata.compute_fingerprint(), self.split)

    def iter_utterances(self) -> Iterator[Utterance]:
        return (utterance for split, utterance in _assign_splits(self.metadata, self.settings) if split == self.split)


def _assign_splits(metadata: FileSource, settings: SpeechSettings) -> Iterator[tuple[str, Utterance]]:
    root = metadata.paths[0].parent
    for utterance in read_utterances(metadata, settings):
        path = utterance.audio.get("path")
        parents = path.relative_to(root).parts[:-1] if isinstance(path, Path) and path.is_relative_to(root) else ()
        yield next((SPLIT_NAMES[name.lower()] for name in parents if name.lower() in SPLIT_NAMES), "train"), utterance


def _find_directory_splits(directory: Path, name: str, settings: SpeechSettings) -> dict[str, SplitSource]:
    entries = list_visible_entries(directory)
    tables, subdirectories = list(filter(is_table, entries)), list(filter(Path.is_dir, entries))
    metadata = _open_metadata(directory, name)
    manifests, split_directories = _group_by_split(tables), _group_by_split(subdirectories)
    has_other_layout = metadata or "train" in split_directories
    if manifests and has_other_layout and not any(_is_manifest(path, settings) for path in manifests.get("train", ())):
        reason = "no manifest is named for training; data.test or data.validation adds a split"
        warn_skipped(name, [path.name for paths in manifests.values() for path in paths], reason)
    elif manifests:
        warn_skipped(name, [path.name for path in tables if not infer_split(path)], "not named after a split")
        return {split: _open_tables(paths, f"{name}/{split}") for split, paths in manifests.items()}
    if metadata:
        if (assigned := {split for split, _ in _assign_splits(metadata, settings)}) <= {"train"}:
            return {"train": metadata}
        splits = (split for split in SPLIT_NAMES.values() if split in assigned)
        return {split: _SharedMetadata(f"{name}/{split}", metadata, settings, split) for split in splits}
    if split_directories:
        warn_skipped(name, [path.name for path in subdirectories if not infer_split(path)], "not named after a split")
        return {split: _open_directories(paths, name, split, settings) for split, paths in split_directories.items()}
    nested_roots = [path for path in subdirectories if path.name.lower() in ("data", "librispeech")]
    if nested_roots and not tables:
        return _find_directory_splits(nested_roots[0], name, settings)
    return {"train": _open_directory(directory, name)}


def _is_manifest(path: Path, settings: SpeechSettings) -> bool:
    """Return whether the table has an audio column, unlike a file such as train_log.csv."""
    names = AUDIO_COLUMNS if settings.audio_column is None else [str(settings.audio_column)]
    first_row = next(read_table(path, settings), None)
    return first_row is None or bool(find_matching_columns(first_row.cells, names))


def _group_by_split(paths: list[Path]) -> dict[str, list[Path]]:
    paths_by_split = {split: [path for path in paths if infer_split(path) == split] for split in SPLIT_NAMES.values()}
    return {split: paths for split, paths in paths_by_split.items() if paths}


def _open_tables(paths: list[Path], name: str) -> SplitSource:
    return open_files(paths, name, is_sharded=all(re.search(r"\d", path.name) for path in paths))


def _open_directories(subdirectories: list[Path], name: str, split: str, settings: SpeechSettings) -> SplitSource:
    """Concatenate training sets, but select a single evaluation set, since scores are published per set."""
    if split != "train" and len(subdirectories) > 1:
        clean_directories = [directory for directory in subdirectories if directory.name.lower().endswith("-clean")]
        if len(clean_directories) != 1:
            choices = " or ".join(directory.name for directory in subdirectories)
            raise RnnhubError(f"The {split} split of {name} could be {choices}. Name each split's directory.")
        skipped_names = [path.name for path in subdirectories if path not in clean_directories]
        warn_skipped(name, skipped_names, f"{clean_directories[0].name} is the {split} split")
        subdirectories = clean_directories
    sources = tuple(_open_directory(directory, f"{name}/{directory.name}") for directory in subdirectories)
    return sources[0] if len(sources) == 1 else SpeechSplit(f"{name}/{split}", sources, settings, split)


def _open_directory(directory: Path, name: str) -> SplitSource:
    if metadata := _open_metadata(directory, name):
        return metadata
    if tables := list(filter(is_table, list_visible_entries(directory))):
        return _open_tables(tables, name)
    if any(_find_transcripts(directory)):
        return LibriSpeechDirectory(name, directory)
    return _UntranscribedDirectory(name, directory)


def _open_metadata(directory: Path, name: str) -> FileSource | None:
    tables = filter(is_table, list_visible_entries(directory))
    paths = [path for path in tables if path.name.lower().startswith("metadata.")]
    if len(paths) > 1:
        raise RnnhubError(f"{name} has both {paths[0].name} and {paths[1].name}. Keep one, or name it.")
    return FileSource(name, tuple(paths)) if paths else None


def _find_transcripts(directory: Path) -> Iterator[Path]:
    for entry in list_visible_entries(directory):
        if entry.name.lower().endswith(".trans.txt"):
            yield entry
        elif entry.suffix not in _AUDIO_SUFFIXES and entry.is_dir():
            yield from _find_transcripts(entry)
