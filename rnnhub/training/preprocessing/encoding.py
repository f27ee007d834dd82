"""The encoding of records as examples, for a cached dataset or for a single batch."""

import abc
import collections
import dataclasses
import functools
import itertools
import logging
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch

from rnnhub.data.columns import Row, find_text_column, get_cell, to_text, warn_once
from rnnhub.data.loading.dataset import Batch, Example, MemmapDataset, pad_examples, write_examples
from rnnhub.data.split_source import RowSource
from rnnhub.training.preprocessing.splits import SplitReader
from rnnhub.utils.errors import RnnhubError

logger = logging.getLogger(__name__)

MAX_TOKENIZER_ROWS = 250_000


class HasInputSpec(Protocol):
    """A model, or its `InputSpec`."""

    config: Any
    tokenizer: Any


@dataclasses.dataclass
class InputSpec:
    """All that preprocessing knows of a model: its tokenizer, and config fields such as its labels."""

    config: Any  # has only the DataModule's `config_fields`, so that `cache_key` covers whatever can be read
    tokenizer: Any  # None for a model that reads numbers

    @property
    def cache_key(self) -> tuple:
        return vars(self.config), None if self.tokenizer is None else self.tokenizer.to_json()


class PreprocessingContext:
    """The state of `encode_records` during one pass over a split."""

    def __init__(self, spec: InputSpec) -> None:
        self.config, self.tokenizer = spec.config, spec.tokenizer
        self.warning_counts = collections.Counter[str]()  # a message is displayed after its count
        self.metadata: dict[str, Any] = {"warnings": self.warning_counts}  # saved with the dataset after the pass
        self.first_locations: dict[str, str] = {}

    def record_warning(self, message: str, location: str) -> None:
        """Count one occurrence of `message`, which is reported with the location of its first occurrence."""
        self.warning_counts[f"{message} (the first is {self.first_locations.setdefault(message, location)})"] += 1

    def check_known_labels(self) -> None:
        """Raise if an encoded record had a label that the model lacks."""


class Preprocessor(SplitReader):
    """The part of a DataModule that encodes records with a model's tokenizer and labels."""

    config_fields: ClassVar[tuple[str, ...]] = ()  # the attributes of the model's config that it reads
    input_column: ClassVar[str] = "ids"  # the sequence that the model reads
    target_column: ClassVar[str | None] = None  # the loss has one term per value in it; if None, one per row
    encoding_chunk_size: ClassVar[int] = 2048  # in records

    @functools.cached_property
    def _logged_warnings(self) -> set[str]:
        return set()

    @abc.abstractmethod
    def encode_records(self, records: list[Any], context: Any) -> Iterator[Example]:
        """Yield the examples of `records`, each with an `input_column`. `context` is from `create_context`."""

    @abc.abstractmethod
    def get_sample(self, record: Any) -> tuple[Any, str]:
        """Return the record's pipeline input, and its expected output as display text."""

    def get_caption(self, record: Any) -> str:
        """Return the text that represents the record's input in a table."""
        return self.get_sample(record)[0]

    @classmethod
    def create_input_spec(cls, model: HasInputSpec) -> InputSpec:
        config = types.SimpleNamespace(**{name: getattr(model.config, name) for name in cls.config_fields})
        return InputSpec(config, model.tokenizer)

    def create_context(self, spec: InputSpec, split: str | None) -> PreprocessingContext:
        """Create the context for encoding `split`, or a single batch if `split` is None."""
        return PreprocessingContext(spec)

    def iter_augmented_records(self) -> Iterator[Any]:
        """Yield additional training records, derived from the training split."""
        return iter(())

    def iter_tokenizer_texts(self) -> Iterator[str]:
        """Yield the texts to train a tokenizer on."""
        return map(self.get_text, self.iter_tokenizer_records())

    def iter_tokenizer_records(self) -> Iterator[Any]:
        """Yield the training records, evenly subsampled to at most `MAX_TOKENIZER_ROWS`."""
        stride = -(-self.count_rows("train") // MAX_TOKENIZER_ROWS)
        return itertools.islice(self.iter_records("train"), 0, None, stride)

    def get_dataset(self, split: str, model: HasInputSpec) -> MemmapDataset:
        """Return the examples of `split`, encoded for `model`, from the cache if it has them."""
        spec = self.create_input_spec(model)

        def fill(directory: Path) -> None:
            self.count_rows(split)  # raises for an empty source
            context = self.create_context(spec, split)
            augmented = self.iter_augmented_records() if split == "train" else ()
            records = itertools.chain(self.iter_records(split), augmented)
            chunks = iter(lambda: list(itertools.islice(records, self.encoding_chunk_size)), [])
            examples = (example for chunk in chunks for example in self.encode_records(chunk, context))
            write_examples(directory, examples, context.metadata)

        dataset = MemmapDataset(self.get_cache_entry(split, ("examples", spec.cache_key), fill))
        name = self.get_split_name(split) + (f" ({split})" if len(self.splits) > 1 else "")
        for message in self.list_warnings(name, dataset.metadata, spec):
            self.warn_once(message)
        return dataset

    def list_warnings(self, name: str, metadata: dict[str, Any], spec: InputSpec) -> list[str]:
        """Return the warnings in the `metadata` of the dataset called `name`."""
        return [f"{name}: {count:,} {message}." for message, count in metadata["warnings"].items()]

    def warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            logger.warning(message)
        self._logged_warnings.add(message)

    def encode_batch(self, source: RowSource, spec: InputSpec) -> Batch:
        """Encode the rows of a user's DataLoader as one batch, without the cache."""
        context = self.create_context(spec, None)
        # Readers infer a table's layout from its rows. Reading one at a time makes a row independent of its batch.
        records = [record for row_source in source.split_rows() for record in self.read_records(row_source)]
        if not (examples := list(self.encode_records(records, context))):
            raise RnnhubError(f"{source.name} has only empty rows. Remove them from the dataset.")
        context.check_known_labels()
        for message in context.warning_counts:
            warn_once(f"Some {message.partition(' (the first is')[0]}.")
        batch = pad_examples(examples)
        term_count = int(batch[f"{self.target_column}_lengths"].sum()) if self.target_column else len(examples)
        return batch | {"weight": torch.tensor(1 / max(term_count, 1), dtype=torch.float32)}

    def get_pipeline_input(self, row: Row, spec: InputSpec) -> Any:
        """Return the pipeline's input for a row of a user's DataLoader. The row need not have a label."""
        column = find_text_column(row, self.settings.text_column, "data.text_column")
        return to_text(get_cell(row, column), row.location)
