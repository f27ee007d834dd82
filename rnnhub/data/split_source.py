"""The source of one split, in any storage, as rows that can be read repeatedly."""

import abc
import dataclasses
import functools
import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rnnhub.data.columns import Row
from rnnhub.data.formats.data_frame import is_data_frame
from rnnhub.data.formats.files import get_format, open_bytes, read_lines
from rnnhub.data.formats.parquet import open_parquet
from rnnhub.data.formats.tables import TableSettings, is_table, read_table
from rnnhub.utils.cache import compute_digest
from rnnhub.utils.errors import RnnhubError


@dataclasses.dataclass(frozen=True)
class SplitSource(abc.ABC):
    name: str  # for messages and cards, so never an absolute path

    @abc.abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a cache key that is equal in every process and changes with the data."""

    @abc.abstractmethod
    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        """Iterate over the data as a table."""


@dataclasses.dataclass(frozen=True)
class FileSource(SplitSource):
    """One or more files, read in sequence."""

    paths: tuple[Path, ...]

    def compute_fingerprint(self) -> str:
        return hash_files((get_format(path), path) for path in self.paths)

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        for path in self.paths:
            yield from _add_class_names(read_table(path, settings), _read_parquet_features(path))


@dataclasses.dataclass(frozen=True)
class HeaderlessFileSource(FileSource):
    """Tables without a header, whose column names are given."""

    columns: tuple[str, ...]

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        for row in super().iter_rows(settings.replace(header=False)):
            yield row._replace(cells=dict(zip(self.columns, row.cells.values(), strict=False)))


@dataclasses.dataclass(frozen=True)
class CodedLabelFileSource(FileSource):
    """Tables whose label column holds codes, whose class names are given."""

    class_names: Mapping[str, str]

    def compute_fingerprint(self) -> str:
        return compute_digest(super().compute_fingerprint(), self.class_names)

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        for row in super().iter_rows(settings):
            name = self.class_names.get(row.cells.get("label", ""))
            yield row if name is None else row._replace(cells=row.cells | {"label": name})


@dataclasses.dataclass(frozen=True)
class ParallelFileSource(SplitSource):
    """One file per column, aligned by line."""

    columns: Mapping[str, Path]

    def compute_fingerprint(self) -> str:
        return hash_files(self.columns.items())

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        paths = list(self.columns.values())
        readers = [read_lines(path, settings.encoding) for path in paths]
        for line_number, lines in enumerate(itertools.zip_longest(*readers), 1):
            texts = [line[1] if line else "" for line in lines]
            if not any(text.strip() for text in texts):
                continue
            location = f"{self.name} line {line_number}"
            if None in lines:
                raise RnnhubError(f"{location} is missing from {paths[lines.index(None)].name}, which ends too soon.")
            yield Row(location, dict(zip(self.columns, texts, strict=True)))


@dataclasses.dataclass(frozen=True)
class ClassDirectorySource(SplitSource):
    """One subdirectory per class, and one file per text."""

    directory: Path

    def compute_fingerprint(self) -> str:
        return hash_files((name.as_posix(), self.directory / name) for name in self.iter_files())

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        for name in self.iter_files():
            text = "\n".join(line for _, line in read_lines(self.directory / name, settings.encoding))
            yield Row(f"{self.name}/{name.as_posix()}", {"text": text, "label": name.parts[0]})

    def iter_files(self) -> Iterator[Path]:
        """Yield the texts' paths, relative to `directory`."""
        for entry in list_visible_entries(self.directory):
            if entry.is_dir():
                yield from (path.relative_to(self.directory) for path in _iter_files_recursively(entry))


@dataclasses.dataclass(frozen=True)
class DatasetSource(SplitSource):
    """A `datasets.Dataset` or `IterableDataset`."""

    dataset: Any

    def compute_fingerprint(self) -> str:
        fingerprint = getattr(self.dataset, "_fingerprint", None)
        return compute_digest(fingerprint) if fingerprint else self._stream_fingerprint

    @functools.cached_property
    def _stream_fingerprint(self) -> str:
        """Computed once, because a stream may yield its rows in another order on each pass."""
        content = hashlib.sha256()
        for row in self.iter_rows(TableSettings()):
            content.update(repr(row.cells).encode())
        return compute_digest(content.hexdigest())

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        # Tensor and data frame formats are replaced by Python values, but a user's own transform is part of the data.
        has_transform = getattr(self.dataset, "format", {}).get("type") == "custom"
        dataset = self.dataset if has_transform else self.dataset.with_format(None)
        rows = (Row(f"{self.name} row {row_number}", cells) for row_number, cells in enumerate(dataset, 1))
        return _add_class_names(rows, dataset.features)


@dataclasses.dataclass(frozen=True)
class RowSource(SplitSource):
    """Rows in memory, each a mapping from column names to values."""

    rows: Sequence[Mapping[str, Any]]
    first_row_number: int = 1

    def compute_fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        """A pickle's hash, because `repr` abbreviates arrays."""
        return hashlib.sha256(pickle.dumps(list(self.rows))).hexdigest()

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        for row_number, cells in enumerate(self.rows, self.first_row_number):
            location = f"{self.name} row {row_number}"
            if not isinstance(cells, Mapping):
                raise RnnhubError(f"{location} must be a dict of columns; got {cells!r:.60}.")
            yield Row(location, {column: _convert_array(value) for column, value in cells.items()})

    def split_rows(self) -> list["RowSource"]:
        """Return one source for each row."""
        return [RowSource(self.name, [row], number) for number, row in enumerate(self.rows, self.first_row_number)]


def _convert_array(value: object) -> object:
    """Convert a NumPy or PyTorch value to Python's types. A reader would otherwise take its repr for text."""
    return value.tolist() if hasattr(value, "tolist") and not is_data_frame(value) else value


def get_text_files(
    source: SplitSource, settings: TableSettings, settings_class: type[TableSettings]
) -> tuple[Path, ...]:
    """Return the source's files unless they are tables. Any file is one if a table setting has a value."""
    has_table_setting = any(
        getattr(settings, name) is not None for name in settings_class.model_fields.keys() - {"encoding"}
    )
    paths = source.paths if isinstance(source, FileSource) else ()
    return () if has_table_setting or any(map(is_table, paths)) else paths


def hash_files(files: Iterable[tuple[str, Path]]) -> str:
    """Hash each file's content and its role, which determines how the content is read."""
    hasher = hashlib.sha256()
    for role, path in files:
        with open_bytes(path) as stream:
            content = hashlib.file_digest(stream, "sha256")  # type: ignore[call-overload]
        hasher.update(compute_digest(role, content.hexdigest()).encode())
    return compute_digest(hasher.hexdigest())


def list_visible_entries(directory: Path) -> list[Path]:
    """List a directory in sorted order, without the hidden files of operating systems and editors."""
    try:
        entries = sorted(directory.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise RnnhubError(f"Cannot read {directory}: {error.strerror}.") from None
    system_files = ("thumbs.db", "desktop.ini", "__macosx")
    return [
        entry for entry in entries if not entry.name.startswith((".", "~$")) and entry.name.lower() not in system_files
    ]


def _iter_files_recursively(directory: Path) -> Iterator[Path]:
    for entry in list_visible_entries(directory):
        yield from _iter_files_recursively(entry) if entry.is_dir() else [entry]


def _read_parquet_features(path: Path) -> Any:
    """Read the features that `datasets` stores in its Parquet files, where classes are integers."""
    if get_format(path) != ".parquet":
        return None
    with open_parquet(path) as file:
        schema = file.schema_arrow
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return None
    import datasets

    return datasets.Features.from_arrow_schema(schema)


def _add_class_names(rows: Iterator[Row], features: Any) -> Iterator[Row]:
    if not features:
        return rows
    return (row._replace(cells=_decode_class_labels(row.cells, features, row.location)) for row in rows)


def _decode_class_labels(value: Any, feature: Any, location: str) -> Any:
    """Replace the `ClassLabel` ids in `value` with names, at any depth. -1 means unlabeled, and becomes None."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _decode_class_labels(item, feature.get(key), location) for key, item in value.items()}
    if isinstance(value, list):
        return [_decode_class_labels(item, getattr(feature, "feature", None), location) for item in value]
    if isinstance(value, int) and (names := getattr(feature, "names", None)):
        if value >= len(names):
            raise RnnhubError(f"{location} has class number {value}, but the data set names {len(names)} classes.")
        return names[value] if value >= 0 else None
    return value
