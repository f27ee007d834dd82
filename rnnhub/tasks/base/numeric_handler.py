"""The base HTTP handler for numeric sequences. A string input is a table's content, and never a path."""

import contextlib
import csv
import io
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.timeseries.table import to_step_array
from rnnhub.tasks.base.handler import Handler
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.temporary import create_temporary_directory

SEPARATORS = b",;\t|\r\n"
BYTES_PER_VALUE = 20  # so that long cells cost more
MAX_CELL_BYTES = 200  # some patterns for dates and numbers take quadratic time


class NumericHandler(Handler):
    local_parameters = ("encoding", "sheet")  # a table is always delimited text in UTF-8
    input_schema: ClassVar[Mapping[str, Any]] = {
        "type": ["array", "string"],
        "description": "A list of numbers, a list of steps with a number for each column, or the text of a CSV table. "
        "null is a missing value.",
    }
    accepts_lists, accepts_files, emits_warnings = False, True, True
    max_cost, cost_unit = 20_000, "values"

    def parse_input(self, value: object, name: str) -> bytes | np.ndarray:
        if isinstance(value, list):
            return to_step_array(value, name)
        if isinstance(value, str):
            return value.encode(errors="replace")
        if not isinstance(value, bytes):
            raise RnnhubError(f"{name} must be a list of numbers, or the text of a CSV table; got {value!r:.60}.")
        try:
            value.decode()
        except UnicodeDecodeError:  # the reader's message would suggest data.encoding, which a request cannot set
            raise RnnhubError("The table is not UTF-8 text. Save it as CSV in UTF-8.") from None
        return value

    def estimate_cost(self, item: bytes | np.ndarray, parameters: Any) -> float:
        if isinstance(item, np.ndarray):
            return item.size
        cell_count = sum(map(item.count, _get_separators(parameters))) - item.count(b"\r\n")
        return max(cell_count, len(item) / BYTES_PER_VALUE)

    @contextlib.contextmanager
    def _open_source(self, item: bytes | np.ndarray, settings: TableSettings) -> Iterator[Path | np.ndarray]:
        """Yield an array, or a temporary file with the table. A name without a suffix is read as delimited text."""
        if isinstance(item, np.ndarray):
            yield item
            return
        if max(map(len, re.split(b"[%b]" % re.escape(bytes(_get_separators(settings))), item))) > MAX_CELL_BYTES:
            raise RnnhubError(f"The table has a cell of more than {MAX_CELL_BYTES} bytes, or is not CSV text.")
        with create_temporary_directory() as directory:
            (path := directory / "The table").write_bytes(item)
            yield path

    def _build_example_table(self, step_count: int) -> str:
        """Return CSV text with two noisy periods in each column, at the scale of the training data."""
        columns = self.config.columns
        step_count = min(step_count, self.max_cost // (2 * len(columns)))
        writer = csv.writer(table := io.StringIO(), lineterminator="\n")
        writer.writerow(column.name for column in columns)
        minimums = [max(column.least, column.mean - column.deviation) for column in columns]
        for step, factors in enumerate(np.random.default_rng(0).normal(1, 0.1, (step_count, len(columns)))):
            height = 2.4 * math.sin(2 * math.pi * (step / step_count + 0.1)) ** 2
            cells = zip(minimums, columns, factors, strict=True)
            writer.writerow(f"{minimum + height * factor * column.deviation:.5g}" for minimum, column, factor in cells)
        return table.getvalue()


def _get_separators(settings: TableSettings) -> set[int]:
    """Return the bytes that can end a cell."""
    return {*SEPARATORS, *(settings.delimiter or "").encode(errors="replace")[:1]}
