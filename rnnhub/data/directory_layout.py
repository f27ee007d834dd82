"""Assignment of a data directory's files to splits, and grouping of parallel files."""

import re
from pathlib import Path

from rnnhub.data.formats.files import get_format
from rnnhub.data.formats.tables import is_table
from rnnhub.data.split_source import (
    ClassDirectorySource,
    FileSource,
    ParallelFileSource,
    SplitSource,
    list_visible_entries,
)
from rnnhub.data.splits import SPLIT_NAMES, abbreviate_names, infer_split, warn_skipped
from rnnhub.text.languages import LANGUAGE_CODE_PATTERN
from rnnhub.utils.errors import RnnhubError

# The column that a parallel file contains, by the last word of its name.
PARALLEL_COLUMNS = {
    **dict.fromkeys(["in", "words", "tokens", "sentences", "text", "texts"], "text"),
    **dict.fromkeys(["out", "tags"], "tags"),
    **dict.fromkeys(["label", "labels"], "label"),
}
_DOCUMENTATION_NAME = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
# A translation's stem and language: train.de, train.zh-cn.gz, train.src.txt; or train_de.txt, de.txt.
_TRANSLATION_PATTERNS = (
    re.compile(
        rf"(.+)\.(?!(?:txt|gz|md|pdf|zip|tar|bak|log)\b)({LANGUAGE_CODE_PATTERN}|source|target)(?:\.txt)?(?:\.gz)?"
    ),
    re.compile(r"(?:(.+)[-_])?([a-z]{2})\.txt(?:\.gz)?"),
)


def find_directory_splits(directory: Path, name: str, ignored_stems: tuple[str, ...] = ()) -> dict[str, SplitSource]:
    """Return the splits in `directory`, which messages call `name`. Files with `ignored_stems` are skipped silently."""
    entries = [entry for entry in _list_data_entries(directory) if entry.name.partition(".")[0] not in ignored_stems]
    paths_by_split: dict[str, list[Path]] = {}
    for entry in entries:
        if split := SPLIT_NAMES.get(entry.name.lower()) if entry.is_dir() else infer_split(entry):
            paths_by_split.setdefault(split, []).append(entry)
    unassigned = [entry for entry in entries if not any(entry in paths for paths in paths_by_split.values())]
    # Beside other directories and with no "train", a directory called "dev" or "test" is a class.
    if not paths_by_split or ("train" not in paths_by_split and any(entry.is_dir() for entry in unassigned)):
        return {"train": _open_directory(directory, name, is_split=False)}
    warn_skipped(name, [entry.name for entry in unassigned], "not named after a split")
    splits = {}
    for split, paths in paths_by_split.items():
        if len(paths) == 1 and paths[0].is_dir():
            splits[split] = _open_directory(paths[0], f"{name}/{paths[0].name}", is_split=True)
        else:
            paths = _drop_extra_test_sets(paths, name)
            is_sharded = all(re.search(r"\d+-of-\d+", path.name) for path in paths)
            splits[split] = open_files(paths, f"{name}/{paths[0].name if len(paths) == 1 else split}", is_sharded)
    return {split: splits[split] for split in dict.fromkeys(SPLIT_NAMES.values()) if split in splits}


def _open_directory(directory: Path, name: str, is_split: bool) -> SplitSource:
    entries = _list_data_entries(directory)
    files = [entry for entry in entries if not entry.is_dir()]
    if not entries:
        raise RnnhubError(f"The directory {directory} holds no data.")
    if files == entries:
        return open_files(files, name, is_sharded=is_split)
    source = ClassDirectorySource(name, directory)
    if table := next(filter(is_table, source.iter_files()), None):
        raise RnnhubError(
            f"{name} would be read as one directory per class and one file per text, but {table.as_posix()} is a "
            "table. Name that file, or a directory that contains train, validation and test files."
        )
    warn_skipped(name, [file.name for file in files], "not in a class directory")
    return source


def open_files(paths: list[Path], name: str, is_sharded: bool = False) -> SplitSource:
    """Open `paths` as one split: parallel files, a single file, or shards of one format if `is_sharded`."""
    columns = {PARALLEL_COLUMNS.get("".join(_split_file_name(path)[-1:]), ""): path for path in paths}
    if len(columns) == len(paths) > 1 and "text" in columns and "" not in columns and not any(map(is_table, paths)):
        return ParallelFileSource(name, columns)
    if len(groups := _group_translation_files(paths)) == 1:
        return ParallelFileSource(name, *groups.values())
    if len(paths) == 1 or (is_sharded and len({get_format(path) for path in paths}) == 1):
        return FileSource(name, tuple(paths))
    raise RnnhubError(
        f"{name} could be any of {abbreviate_names([path.name for path in paths])}. "
        "Name one file, or keep one file each for train, validation and test."
    )


def open_translation_set(path: Path) -> SplitSource | None:
    """Open a file such as train.de together with its translations, such as train.en. Return None if it has none."""
    if (stem := _parse_translation_name(path)[0]) is None:
        return None
    paths = [sibling for sibling in list_visible_entries(path.parent) if _parse_translation_name(sibling)[0] == stem]
    return open_files(paths, path.name[: len(stem)] or path.parent.name) if len(paths) > 1 else None


def _parse_translation_name(path: Path) -> tuple[str | None, str]:
    """Return the stem and the language. The stem is None unless the file is named like a translation."""
    match = next(filter(None, (pattern.fullmatch(path.name.lower()) for pattern in _TRANSLATION_PATTERNS)), None)
    return (match[1] or "", match[2]) if match and not is_table(path) else (None, "")


def _group_translation_files(paths: list[Path]) -> dict[str, dict[str, Path]]:
    """Group the files by stem and language, as in train.de and train.en. Return {} unless all are in groups."""
    groups: dict[str, dict[str, Path]] = {}
    for path in paths:
        stem, language = _parse_translation_name(path)
        if stem is None or language in groups.setdefault(stem, {}):
            return {}
        groups[stem][language] = path
    return groups if all(len(files) > 1 for files in groups.values()) else {}


def _drop_extra_test_sets(paths: list[Path], name: str) -> list[Path]:
    """Keep only the files with the split's exact name: beside test.de and test.en, test2017.de is an extra set."""
    primary_sets = [files for stem, files in _group_translation_files(paths).items() if stem in SPLIT_NAMES]
    if len(primary_sets) != 1:
        return paths
    primary_paths = list(primary_sets[0].values())
    skipped_names = [path.name for path in paths if path not in primary_paths]
    warn_skipped(name, skipped_names, f"{primary_paths[0].name} has the split's name")
    return primary_paths


def _list_data_entries(directory: Path) -> list[Path]:
    entries = list_visible_entries(directory)
    return [entry for entry in entries if entry.is_dir() or not _DOCUMENTATION_NAME.fullmatch(entry.name)]


def _split_file_name(path: Path) -> list[str]:
    return [word for word in re.findall("[a-z]+", path.name.lower()) if word not in ("txt", "gz")]
