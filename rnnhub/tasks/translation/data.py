"""The translation DataModule: sentences and their translations."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnhub.data.columns import Row, find_column, get_cell, to_text
from rnnhub.data.loading.batching import LengthGroupedBatchSampler
from rnnhub.data.loading.dataset import Batch, Example, MemmapDataset
from rnnhub.data.readers.translation import PairSettings, TranslationPair, expand_parallel_files, read_pairs
from rnnhub.data.split_source import RowSource, SplitSource
from rnnhub.tasks.translation.casing import restore_case
from rnnhub.text.languages import get_language_aliases
from rnnhub.text.sentences import has_words
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.preprocessing.encoding import HasInputSpec, InputSpec, PreprocessingContext
from rnnhub.training.preprocessing.splits import DataSettings
from rnnhub.utils.errors import RnnhubError

LANGUAGE_FIELDS = {"source_language", "target_language"}
MAX_CHARACTERS_PER_TOKEN = 32  # an upper bound, which gives a size to a pair that is too long to have ids


class TranslationDataSettings(DataSettings, PairSettings):
    pass


class TranslationDataModule(TaskDataModule):
    """An example has both original texts besides their ids, so that BLEU does not depend on the tokenizer."""

    settings_class, target_column = TranslationDataSettings, "targets"
    config_fields = ("max_length", "source_language", "target_language")

    def set_default_languages(self, config: Any) -> None:
        """Use the model's languages, unless the settings name one."""
        if not (self.settings.source_language or self.settings.target_language):
            self.settings = self.settings.replace(**{name: getattr(config, name) for name in LANGUAGE_FIELDS})

    def open_sources(self, source: Any, config: str | None = None) -> dict[str, SplitSource]:
        return super().open_sources(expand_parallel_files(source), config)

    def read_records(self, source: SplitSource) -> Iterator[TranslationPair]:
        return read_pairs(source, self.settings)

    def get_text(self, record: TranslationPair) -> str:
        return record.source

    def get_sample(self, record: TranslationPair) -> tuple[str, str]:
        return record.source, record.target

    def iter_tokenizer_texts(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(self.get_sample, self.iter_tokenizer_records()))

    def get_dataset(self, split: str, model: HasInputSpec) -> MemmapDataset:
        self.set_default_languages(model.config)
        return super().get_dataset(split, model)

    def encode_batch(self, source: RowSource, spec: InputSpec) -> Batch:
        self.set_default_languages(spec.config)
        return super().encode_batch(source, spec)

    def get_pipeline_input(self, row: Row, spec: InputSpec) -> str:
        self.set_default_languages(spec.config)
        with contextlib.suppress(RnnhubError, StopIteration):
            return next(self.read_records(RowSource(row.location, [row.cells]))).source
        candidates = (*get_language_aliases(self.settings.source_language), "source", "src", "text")
        column = find_column(row.cells, self.settings.source_column, candidates, "data.source_column", row.location)
        return to_text(get_cell(row, column), row.location)

    def encode_records(self, records: list[TranslationPair], context: PreprocessingContext) -> Iterator[Example]:
        tokenizer, max_length = context.tokenizer, context.config.max_length
        # As in the model: without a source language the text may be code, in which case matters.
        has_language = context.config.source_language
        sources = tokenizer.encode_sentences(
            restore_case(record.source, tokenizer) if has_language else record.source for record in records
        )
        targets = tokenizer.encode_sentences(record.target for record in records)
        for record, ids, target_ids in zip(records, sources, targets, strict=True):
            if reason := _find_skip_reason(record, max(len(ids), len(target_ids)), max_length):
                context.record_warning(f"pairs {reason}, and are left out of training and the loss", record.location)
                ids, target_ids = [tokenizer.newline], []
            texts = {"text": [*map(ord, record.source)], "reference": [*map(ord, record.target)]}
            yield {"ids": ids, "targets": target_ids} | texts

    def create_batch_sampler(
        self, dataset: MemmapDataset, batch_size: int, seed: int | None
    ) -> LengthGroupedBatchSampler:
        targets = dataset.get_lengths("targets")
        characters = np.maximum(dataset.get_lengths("text"), dataset.get_lengths("reference"))
        sizes = np.maximum.reduce([dataset.get_lengths("ids"), targets, characters // MAX_CHARACTERS_PER_TOKEN])
        if seed is not None and not targets.any():
            reasons = "; ".join(dataset.metadata["warnings"])
            raise RnnhubError(f"No pair of {self.get_split_name('train')} can be trained on: {reasons}.")
        return LengthGroupedBatchSampler(
            sizes, batch_size, self.settings.batch_tokens, seed, None if seed is None else targets.nonzero()[0]
        )


def _find_skip_reason(pair: TranslationPair, token_count: int, max_length: int) -> str | None:
    if not (pair.source.strip() and pair.target.strip()) or has_words(pair.source) != has_words(pair.target):
        return "have a side without words"
    return f"have a side of more than model.max_length={max_length} tokens" if token_count > max_length else None
