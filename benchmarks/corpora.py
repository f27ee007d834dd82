"""Inputs for the benchmarks, built from the catalog's corpora."""

import itertools
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

import rnnhub
from rnnhub.data.formats.conll import TaggedWords


def load_sentences(corpus: str, split: str = "train", count: int | None = None) -> list[TaggedWords]:
    """Return records in a seeded random order, repeated if `count` exceeds the size of `split`."""
    records = list(rnnhub.TaggingDataModule(corpus).iter_records(split))
    random.Random(0).shuffle(records)
    return list(itertools.islice(itertools.cycle(records), count or len(records)))


def iter_texts(records: Iterable[TaggedWords]) -> Iterator[str]:
    return (" ".join(record.words) for record in records)


def write_conll(path: Path, records: Iterable[TaggedWords]) -> Path:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for record in records:
            print(*map(" ".join, zip(record.words, record.tags, strict=True)), "", sep="\n", file=file)
    return path
