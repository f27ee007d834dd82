"""The language modeling DataModule: texts, joined by line breaks into one stream."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from pydantic import Field, PositiveInt

from rnnhub.data.formats.tables import TextSettings
from rnnhub.data.loading.batching import ShardedLoader
from rnnhub.data.loading.dataset import Batch, Example
from rnnhub.data.loading.streams import Partition, TokenStream, WindowBatchSampler
from rnnhub.data.readers.text import read_texts
from rnnhub.data.split_source import RowSource, SplitSource
from rnnhub.tasks.language_modeling.perplexity import count_text_units
from rnnhub.text.chunks import split_chunks
from rnnhub.text.reversible import UNKNOWN
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.preprocessing.encoding import HasInputSpec, InputSpec, PreprocessingContext
from rnnhub.training.preprocessing.splits import DataSettings
from rnnhub.utils.errors import RnnhubError

# Each row of an evaluation starts without context, which raises the loss slightly. So rows are long, and depend only
# on the text: neither the world size nor a setting changes a score.
MAX_EVALUATION_ROWS, MIN_ROW_TOKENS, EVALUATION_WINDOW = 16, 2048, 256


class LanguageModelingDataSettings(DataSettings, TextSettings):
    batching_fields: ClassVar[set[str]] = DataSettings.batching_fields | {"window", "partition"}

    window: PositiveInt = Field(64, description="The length of truncated backpropagation, in tokens.")
    partition: Partition = Field(
        "sequential",
        description="With sequential, each row of a batch is a contiguous stream whose state is carried over; with "
        "random, windows are shuffled and start from a zero state.",
    )


class Chunk(NamedTuple):
    """A line of the corpus, or a part of a long one."""

    location: str
    text: str
    ends_line: bool


class LanguageModelingDataModule(TaskDataModule):
    settings_class, target_column = LanguageModelingDataSettings, "ids"
    encoding_chunk_size = 128

    def read_records(self, source: SplitSource) -> Iterator[Chunk]:
        for location, text in read_texts(source, self.settings):
            remaining = len(text)
            for chunk in split_chunks(text):
                remaining -= len(chunk)
                yield Chunk(location, chunk, ends_line=not remaining)

    def get_text(self, record: Chunk) -> str:
        return record.text

    def get_sample(self, record: Chunk) -> tuple[str, str]:
        half = record.text[: len(record.text) // 2]
        return half.rpartition(" ")[0] or half, record.text

    def iter_records(self, split: str) -> Iterator[Chunk]:
        """Hold out the last lines. Adjacent lines are similar, so a random holdout would underestimate the loss."""
        records = self.read_records(self.sources[self.get_source_split(split)])
        if split == "test" or not self.has_holdout:
            return records
        if (row_count := self.count_rows("train")) < 2:
            raise RnnhubError(
                f"{self.get_split_name('train')} has one row, so none can be held out. "
                "Break it into lines, give data.validation, or set data.validation_fraction=0."
            )
        train_count = min(row_count - 1, max(1, round(row_count * (1 - self.settings.validation_fraction))))
        start, stop = (0, train_count) if split == "train" else (train_count, None)
        return itertools.islice(records, start, stop)

    def encode_batch(self, source: RowSource, spec: InputSpec) -> Batch:
        """Each row is an independent sequence, which starts from a zero state after a line break."""
        batch: Any = super().encode_batch(source, spec)
        targets, lengths = batch["ids"], batch["ids_lengths"]
        sizes = collections.Counter(tokens=int(lengths.sum()), rows=len(lengths))
        for record in read_texts(source, self.settings):
            sizes.update(count_text_units(record.text))
        inputs = F.pad(targets[:, :-1], (1, 0), value=spec.tokenizer.newline)
        return batch | {"ids": inputs, "targets": targets, "context_lengths": 0 * lengths, "sizes": dict(sizes)}

    def encode_records(self, records: list[Chunk], context: PreprocessingContext) -> Iterator[Example]:
        tokenizer, units = context.tokenizer, context.metadata.setdefault("units", collections.Counter())
        for record, ids in zip(records, tokenizer.encode_batch([record.text for record in records]), strict=True):
            units.update(count_text_units(record.text))
            if (unknown_count := ids.count(tokenizer.unknown_id) - record.text.count(UNKNOWN)) > 0:
                context.warning_counts[f"tokens are not in the vocabulary, and count as {UNKNOWN}"] += unknown_count
            if record.ends_line:
                ids.append(tokenizer.newline)
            else:
                units.subtract(count_text_units(""))  # the line break
            yield {"ids": ids}

    def create_loader(
        self, split: str, model: HasInputSpec, *, training: bool = False, **sharding: Any
    ) -> ShardedLoader:
        stream, settings = TokenStream(self.get_dataset(split, model)), self.settings
        if training:
            window = min(settings.window, settings.batch_tokens)
            batch_size = min(self.get_batch_size(len(stream) // window), settings.batch_tokens // window)
            sampler = WindowBatchSampler(len(stream), batch_size, window, settings.partition, settings.seed)
        else:
            batch_size = min(MAX_EVALUATION_ROWS, max(1, len(stream) // MIN_ROW_TOKENS))
            sampler = WindowBatchSampler(len(stream), batch_size, EVALUATION_WINDOW, "sequential", None)
        return ShardedLoader(stream, sampler, stream.get_lengths, **sharding)
