"""Helpers for corpus preparation: reading lines, and deterministic splits by a hash of the text."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rnnhub.data.formats.files import read_lines

SPLITS = ("train", "validation", "test")


def read_corpus_lines(directory: Path, name: str) -> list[str]:
    """Return the lines of the file `name`, which may be gzipped."""
    gzip_path = directory / f"{name}.gz"
    return [line for _, line in read_lines(gzip_path if gzip_path.exists() else directory / name)]


def join_lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def hash_text(text: str) -> int:
    return int(hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest(), 16)


def assign_split(key: str, modulus: int) -> str:
    """Assign a key to test, or to validation, with the probability 1 / `modulus` each, and otherwise to train."""
    return {0: "test", 1: "validation"}.get(hash_text(key) % modulus, "train")


def split_by_group(
    rows: Sequence[str], get_keys: Callable[[str], Iterable[str]], get_name: Callable[[str], str], modulus: int
) -> dict[str, list[str]]:
    """Split `rows` so that those connected by shared keys stay together. A group's first row's name decides."""
    parents = list(range(len(rows)))  # a union-find forest, in which each group's root is its first row

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    first_rows: dict[str, int] = {}
    for index, row in enumerate(rows):
        for key in get_keys(row):
            roots = find_root(index), find_root(first_rows.setdefault(key, index))
            parents[max(roots)] = min(roots)
    splits: dict[str, list[str]] = {split: [] for split in SPLITS}
    for index, row in enumerate(rows):
        splits[assign_split(get_name(rows[find_root(index)]), modulus)].append(row)
    return splits


def normalize_for_matching(text: str) -> str:
    """Remove case, whitespace and punctuation."""
    return re.sub(r"[\W_]+", "", text.casefold())
