"""Parquet files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rnnhub.data.columns import Row
from rnnhub.data.formats.files import open_bytes, summarize_error
from rnnhub.utils.errors import RnnhubError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator["ParquetFile"]:
    import pyarrow.parquet

    with open_bytes(path) as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise RnnhubError(f"{path} is corrupt, or is not a Parquet file: {summarize_error(error)}.") from None


def read_parquet_rows(path: Path) -> Iterator[Row]:
    with open_parquet(path) as file:
        rows = (cells for batch in file.iter_batches(batch_size=1024) for cells in batch.to_pylist())
        yield from (Row(f"{path.name} row {number}", cells) for number, cells in enumerate(rows, 1))
