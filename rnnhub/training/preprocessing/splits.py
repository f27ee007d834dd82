"""The records of each split of a data source, and the cache of everything that is derived from them.

Every pass over the data is cached under a file lock, keyed by the data's content. So it runs once for any number of
ranks and runs, and `rnnhub prepare` can run it in advance.
"""

import abc
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from rnnhub.data.corpora import CORPORA, Corpus
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.loading.holdout import hash_text, select_holdout_hashes
from rnnhub.data.sources import open_splits
from rnnhub.data.split_source import SplitSource
from rnnhub.training.preprocessing.code_digest import compute_code_digest
from rnnhub.utils.cache import compute_digest, get_expiring_cache_entry
from rnnhub.utils.errors import RnnhubError

SPLITS = ("train", "validation", "test")


class DataSettings(TableSettings):
    """The settings in a recipe's `data` section that every task has."""

    batching_fields: ClassVar[set[str]] = {"batch_size", "batch_tokens"}  # not part of the cache key

    config: str | None = Field(None, description="The configuration name of a Hub dataset.")
    validation_fraction: float = Field(
        0.1, ge=0, lt=1, description="The fraction of rows held out if there is no validation split; 0 holds out none."
    )
    seed: NonNegativeInt = Field(0, description="The seed of the validation holdout and of the batch order.")
    batch_size: PositiveInt | None = Field(
        None, description="The maximum rows in a batch, over all ranks; if null, 32, or down to 4 for small data."
    )
    batch_tokens: PositiveInt = Field(
        8192, description="The maximum tokens in a batch, including padding; a longer row is a batch of its own."
    )


class SplitReader(abc.ABC):
    """The part of a DataModule that opens the sources, holds out validation rows and caches derived files."""

    settings_class: ClassVar[type[DataSettings]]

    def __init__(self, source: Any, *, validation: Any = None, test: Any = None, **settings: Any) -> None:
        super().__init__()
        self.source = source
        self._split_overrides = {"validation": validation, "test": test}
        self.settings: Any = self.settings_class.parse(settings, "data")

    @abc.abstractmethod
    def read_records(self, source: SplitSource) -> Iterator[Any]:
        """Yield the records of `source`, each with a `location` for messages."""

    @abc.abstractmethod
    def get_text(self, record: Any) -> str:
        """Return the record's holdout key: records with equal keys go to the same split."""

    def open_sources(self, source: Any, config: str | None = None) -> dict[str, SplitSource]:
        return open_splits(source, config=config)

    @functools.cached_property
    def sources(self) -> dict[str, SplitSource]:
        overrides = {split: source for split, source in self._split_overrides.items() if source is not None}
        sources = self.open_sources(self.source, self.settings.config)
        return sources | self.open_sources(overrides) if overrides else sources

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        return {split: source.compute_fingerprint() for split, source in self.sources.items()}

    @property
    def members(self) -> list[Self]:
        """One reader for each corpus in a mixture. The model card describes and evaluates them separately."""
        has_overrides = any(source is not None for source in self._split_overrides.values())
        if self.corpus and self.corpus.evaluate_per_source and not has_overrides:
            return [type(self)(corpus.name, **self.settings.model_dump()) for corpus in self.corpus.source_corpora]
        return [self]

    @property
    def corpus(self) -> Corpus | None:
        return CORPORA.get(self.source) if isinstance(self.source, str) else None

    @property
    def corpora(self) -> list[Corpus]:
        """The built-in corpora that a model trains on, whose terms therefore apply to it."""
        return [member.corpus for member in self.members if member.corpus]

    @property
    def has_holdout(self) -> bool:
        """Whether the validation rows are taken from the training source."""
        return "train" in self.sources and "validation" not in self.sources and self.settings.validation_fraction > 0

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if split in self.sources or (split == "validation" and self.has_holdout)]

    def get_source_split(self, split: str) -> str:
        """Return the key in `sources` that holds the rows of `split`."""
        if split not in self.splits:
            raise RnnhubError(f"The data has no {split} split, only {' and '.join(self.splits)}.")
        return split if split in self.sources else "train"

    def get_split_name(self, split: str) -> str:
        source_split = self.get_source_split(split)
        is_corpus = self._split_overrides.get(source_split) is None
        return self.corpus.name if self.corpus and is_corpus else self.sources[source_split].name

    def describe_data(self) -> str:
        """Return the model card's paragraph on the training data."""
        text = f"Trained on {self.get_split_name('train')}, which has {self.count_rows('train'):,} training rows."
        if self.has_holdout:
            text += f" About {self.settings.validation_fraction:.0%} of them were held out for validation."
        return f"{text} {self.corpus.notes} Source: {self.corpus.url}" if self.corpus else text

    def get_code_modules(self) -> set[str]:
        """Return the modules whose source, with that of their imports, is part of every cache key."""
        # Tokenizers are passed in as objects, so no import leads to their subclasses.
        return {cls.__module__ for cls in type(self).__mro__} | {"rnnhub.text.reversible", "rnnhub.text.transcripts"}

    def get_cache_entry(self, split: str, key: tuple, fill: Callable[[Path], object]) -> Path:
        """Return the cache directory of something derived from `split`, and create it if it is missing.

        Args:
            key: what else the entry depends on, besides the data, the settings and the code.
            fill: writes the entry's files into the directory that it is given.
        """

        def fill_and_verify(directory: Path) -> None:
            fill(directory)
            self._check_data_unchanged(self.get_source_split(split))

        return get_expiring_cache_entry("data", self.compute_cache_key(split, key, fill), fill_and_verify)

    def compute_cache_key(self, split: str, key: tuple, fill: Callable[[Path], object]) -> str:
        """Return the name of the entry that `get_cache_entry` gives for these arguments."""
        code_digest = compute_code_digest(frozenset([*self.get_code_modules(), fill.__module__]))
        settings = self.settings.model_dump(exclude=self.settings.batching_fields)
        fingerprint = self.fingerprints[self.get_source_split(split)]
        return compute_digest(
            code_digest, type(self).__qualname__, settings, self.has_holdout, split, fingerprint, *key
        )

    def _check_data_unchanged(self, split: str) -> None:
        """Hash the data again after reading it, so that new content is never cached under the old content's key."""
        current_fingerprints = type(self).fingerprints.func(self)  # type: ignore[attr-defined]
        if current_fingerprints[split] != self.fingerprints[split]:
            raise RnnhubError(
                f"The {split} data ({self.get_split_name(split)}) changed while it was in use. "
                "Run the command again, or in Python create a new DataModule."
            )

    def count_rows(self, split: str) -> int:
        """Count the source records of `split`, before the validation holdout. An empty source is an error."""
        source_split = self.get_source_split(split)

        def fill(directory: Path) -> None:
            if not (row_count := sum(1 for _ in self.iter_source_records(split))):
                raise RnnhubError(f"{self.sources[source_split].name} has no rows.")
            (directory / "rows").write_text(str(row_count), "utf-8")

        return int((self.get_cache_entry(source_split, ("count",), fill) / "rows").read_bytes())

    def iter_source_records(self, split: str) -> Iterator[Any]:
        """Iterate over the source records of `split`, before the validation holdout."""
        return self.read_records(self.sources[self.get_source_split(split)])

    def iter_records(self, split: str) -> Iterator[Any]:
        """Iterate over the records of `split`, after the validation holdout."""
        records = self.iter_source_records(split)
        if split == "test" or not self.has_holdout:
            return records
        hashes, seed, is_validation = self._get_holdout_hashes(), self.settings.seed, split == "validation"
        return (record for record in records if (hash_text(self.get_text(record), seed) in hashes) == is_validation)

    def iter_strata(self) -> Iterator[tuple[str, str]]:
        """Yield each training record's holdout key and its stratum, whose proportion the holdout preserves."""
        return ((self.get_text(record), "") for record in self.iter_source_records("train"))

    def _get_holdout_hashes(self) -> set[int]:
        """Identify held-out records by hash, not by index, because a stream's order may change between passes."""

        def fill(directory: Path) -> None:
            hashes = select_holdout_hashes(self.iter_strata(), self.settings.validation_fraction, self.settings.seed)
            np.save(directory / "hashes.npy", hashes)

        return set(np.load(self.get_cache_entry("train", ("holdout",), fill) / "hashes.npy").tolist())
