"""Texts with target vectors."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import Field

from rnnhub.data.columns import VECTOR_COLUMNS, Row, find_column, find_text_column, get_cell, parse_list, to_text
from rnnhub.data.formats.tables import TextSettings
from rnnhub.data.loading.dataset import Example
from rnnhub.data.split_source import SplitSource
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.preprocessing.encoding import PreprocessingContext
from rnnhub.training.preprocessing.splits import DataSettings
from rnnhub.utils.errors import RnnhubError


class EmbeddingDataSettings(DataSettings, TextSettings):
    vector_column: str | int | None = Field(
        None, description="Column of the target vectors; if null, `vector`, `embedding` or `embeddings`."
    )


class EmbeddedText(NamedTuple):
    location: str
    text: str
    vector: np.ndarray  # of unit norm


class EmbeddingDataModule(TaskDataModule):
    """The DataModule of a table with a text column and a vector column."""

    settings_class = EmbeddingDataSettings
    config_fields = ("vector_size",)

    def read_records(self, source: SplitSource) -> Iterator[EmbeddedText]:
        rows = source.iter_rows(self.settings)
        if (first_row := next(rows, None)) is None:
            return
        text_column = find_text_column(first_row, self.settings.text_column, "data.text_column")
        vector_column = find_column(
            first_row.cells, self.settings.vector_column, VECTOR_COLUMNS, "data.vector_column", first_row.location
        )
        for row in itertools.chain([first_row], rows):
            text = to_text(get_cell(row, text_column), row.location)
            yield EmbeddedText(row.location, text, _parse_unit_vector(row, vector_column))

    def get_vector_size(self) -> int:
        def write_vector(directory: Path) -> None:
            self.count_rows("train")  # raises if the split is empty
            np.save(directory / "first.npy", next(self.read_records(self.sources["train"])).vector)

        return len(np.load(self.get_cache_entry("train", ("first vector",), write_vector) / "first.npy"))

    def get_text(self, record: EmbeddedText) -> str:
        return record.text

    def get_sample(self, record: EmbeddedText) -> tuple[str, str]:
        return record.text, str(record.vector.tolist())

    def encode_records(self, records: list[EmbeddedText], context: PreprocessingContext) -> Iterator[Example]:
        token_ids = context.tokenizer.encode_batch([record.text for record in records])
        for record, ids in zip(records, token_ids, strict=True):
            if len(record.vector) != (size := context.config.vector_size):
                raise RnnhubError(
                    f"{record.location} has {len(record.vector)} numbers, but the model's vector_size is {size}."
                )
            yield {"ids": ids, "targets": record.vector[None]}


def _parse_unit_vector(row: Row, column: str) -> np.ndarray:
    value = get_cell(row, column)
    try:
        vector = np.asarray_chkfinite(parse_list(value), np.float64)
    except (TypeError, ValueError):
        vector = np.zeros(0)
    if vector.ndim != 1 or not vector.any():
        raise RnnhubError(
            f"{row.location} has {value!r:.40} in {column!r}, but a nonzero list of finite numbers is expected."
        )
    return (vector / np.linalg.norm(vector)).astype(np.float32)
