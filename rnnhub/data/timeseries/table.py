"""In-memory numeric tables from files, data frames and arrays, with locale-dependent number formats."""

import contextlib
import dataclasses
import decimal
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from rnnhub.data.columns import Row, find_column, get_cell, normalize_column_name, warn_once
from rnnhub.data.formats.cell_types import MISSING_MARKERS, NUMBER_PATTERNS, is_number, is_quantity, normalize_number
from rnnhub.data.formats.data_frame import get_frame_columns, is_data_frame
from rnnhub.data.formats.grid import SAMPLE_SIZE
from rnnhub.data.formats.tables import TableSettings, read_table
from rnnhub.data.timeseries.headers import is_header_data, split_header
from rnnhub.utils.errors import RnnhubError

Column = str | int
Columns = Column | Annotated[list[Column], Field(min_length=1)]


class NumberSettings(TableSettings):
    columns: Columns | None = Field(None, description="Column or list of columns to read; if null, all numeric ones.")
    decimal: Literal[".", ","] | None = Field(None, description="Decimal separator; required if `1,204` is ambiguous.")
    missing: list[str | float] = Field([], description="Missing-value markers besides `NA`, `-` and similar: `[-999]`.")


@dataclasses.dataclass(frozen=True)
class NumericTable:
    """Unparsed columns, with each row's location for error messages."""

    name: str
    cells: dict[str, np.ndarray]  # by column
    locations: Sequence[str] = ()  # if empty, rows are numbered
    lines: Sequence[int] = ()  # if the rows are from a file

    @classmethod
    def from_file(cls, path: Path, settings: TableSettings) -> Self:
        return cls.from_reader(path.name, functools.partial(read_table, path), settings)

    @classmethod
    def from_reader(
        cls, name: str, read_rows: Callable[[TableSettings], Iterator[Row]], settings: TableSettings
    ) -> Self:
        """Read every row. `read_rows` is called again with `header=False` if the first row is data."""
        rows = read_rows(settings)
        if not (sample := list(itertools.islice(rows, SAMPLE_SIZE))):
            raise RnnhubError(f"{name} has no rows.")
        keys = names = list(sample[0].cells)
        if sample[0].line and settings.header is not False:  # only CSV files and worksheets have a header row
            if settings.header is None and is_header_data(sample, name):
                return cls.from_reader(name, read_rows, settings.replace(header=False))
            names, header_row_count = split_header(sample)
            for row in sample[:header_row_count] if names == keys else ():
                warn_once(f"Skipping {row.location}, a row of units. If it is the header, set data.header={row.line}.")
            del sample[:header_row_count]
        records = []
        for row in itertools.chain(sample, rows):
            if len(row.cells) > len(keys):
                raise RnnhubError(f"{row.location} has {min(row.cells.keys() - set(keys))!r}, unlike the first row.")
            records.append((row.location, row.line, *(get_cell(row, key) for key in keys)))
        locations, lines, *columns = zip(*records, strict=True)
        arrays = (np.fromiter(cells, object) for cells in columns)
        return cls(name, dict(zip(names, arrays, strict=True)), locations, lines)

    @classmethod
    def from_frame(cls, name: str, frame: Any) -> Self:
        """Convert a pandas DataFrame or Series. An index that has a name or holds times becomes the first column."""
        if not len(frame):
            raise RnnhubError(f"{name} has no rows.")
        return cls(name, {key: cells.to_numpy() for key, cells in get_frame_columns(frame, keep_times=True).items()})

    def __len__(self) -> int:
        return len(next(iter(self.cells.values()), ()))

    def get_location(self, row: int | np.integer) -> str:
        return self.locations[int(row)] if self.locations else f"{self.name} row {row + 1}"

    def find_columns(self, requested: Columns, setting: str) -> list[str]:
        names = requested if isinstance(requested, list) else [requested]
        return [find_column(self.cells, name, (), setting, self.name) for name in names]

    def find_requested_columns(self, settings: NumberSettings, model_columns: Sequence[str]) -> list[str]:
        """Return `settings.columns`, or else the `model_columns` if they have names and the table has them all."""
        if settings.columns is not None:
            return self.find_columns(settings.columns, "data.columns")
        absent = set(map(normalize_column_name, model_columns)) - set(map(normalize_column_name, self.cells))
        return [] if absent or are_index_names(model_columns) else self.find_columns([*model_columns], "data.columns")

    def find_numeric_columns(self, excluded: Collection[str]) -> list[str]:
        """Return the columns with numbers or quantities ("12 kW"), which are an error to parse but never dropped."""
        return [
            name
            for name in self._exclude_columns(excluded)
            if any(map(is_number, cells := self.cells[name])) or 2 * sum(map(is_quantity, cells)) > len(cells)
        ]

    def select_value_columns(self, excluded: Collection[str]) -> list[str]:
        """Return all numeric columns that are not `excluded`, and warn about the others."""
        if not (numeric := self.find_numeric_columns(excluded)):
            raise RnnhubError(
                f"{self.name} has no numeric column, only {', '.join(map(repr, self.cells)):.200}. "
                "If these are not the headers, set data.header or data.delimiter."
            )
        if skipped := [name for name in self._exclude_columns(excluded) if name not in numeric]:
            warn_once(f"Skipping {', '.join(map(repr, skipped)):.200} of {self.name}: not numeric.")
        return numeric

    def _exclude_columns(self, excluded: Collection[str]) -> list[str]:
        # pandas and R write the row index in a column without a name.
        return [name for name in self.cells if name not in excluded and name.strip() not in ("", "Unnamed: 0")]

    def parse_numbers(self, names: Sequence[str], settings: NumberSettings) -> np.ndarray:
        """Return the columns `names` as float64 of shape (rows, len(names)), with NaN for a missing value."""
        markers = MISSING_MARKERS | {normalize_number(marker) for marker in settings.missing if isinstance(marker, str)}
        values, formatted_columns = np.full((len(self), len(names)), np.nan), {}
        for index, cells in enumerate(self.cells[name] for name in names):
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                if cells.dtype.kind in "biufO" and not _may_group_thousands(cells):
                    values[:, index] = cells
                    continue
            formatted_columns[index] = ["" if text in markers else text for text in map(normalize_number, cells)]
        separator = settings.decimal or self._infer_decimal_separator(formatted_columns.values())
        # With decimal commas, the points that NumPy parsed above group thousands.
        for index in range(len(names)) if separator == "," else formatted_columns:
            values[:, index] = [self._parse_cell(names[index], row, separator, markers) for row in range(len(self))]
        for row, index in np.argwhere(np.isinf(values)):
            raise RnnhubError(f"{self.get_location(row)} has an infinite value in {names[index]!r}.")
        sentinels = [text for text in map(str, settings.missing) if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", text)]
        return np.where(np.isin(values, list(map(float, sentinels))), np.nan, values)

    def _infer_decimal_separator(self, columns: Iterable[list[str]]) -> str:
        """Return the separator of the first cell that has only one valid interpretation."""
        ambiguity = None
        for texts in columns:
            has_ambiguous_points = _may_group_thousands(texts)
            for row, text in enumerate(texts):
                separators = [separator for separator, pattern in NUMBER_PATTERNS.items() if pattern.fullmatch(text)]
                if len(separators) == 1:
                    return separators[0]
                if separators and ("," in text or (has_ambiguous_points and "." in text)):
                    ambiguity = ambiguity or f"{self.get_location(row)} has {text!r}"
        if ambiguity:
            raise RnnhubError(f"{ambiguity}, whose separator is ambiguous. Set data.decimal=. or data.decimal=,")
        return "."

    def _parse_cell(self, name: str, row: int, separator: str, markers: Collection[str]) -> float:
        if isinstance(value := self.cells[name][row], float | np.floating | decimal.Decimal):
            return float(value)
        if (text := normalize_number(value)) in markers:
            return np.nan
        if NUMBER_PATTERNS[separator].fullmatch(text):
            text = text.replace("," if separator == "." else ".", "").replace(",", ".")
            return float(text[:-1]) / 100 if text.endswith("%") else float(text)
        hint = "List missing-value markers in data.missing, or the columns to read in data.columns"
        if is_number(value):
            hint = f"The decimal separator is {separator!r}; data.decimal sets it"
        elif row == 0:
            hint += "; if that is the header, set data.header to its line"
        raise RnnhubError(f"{self.get_location(row)} has {str(value)!r:.40} in {name!r}, not a number. {hint}.")


def to_numeric_table(values: object, name: str) -> NumericTable:
    """Convert a data frame, or an array or nested lists of shape (time,) or (time, columns)."""
    if is_data_frame(values):
        return NumericTable.from_frame(name, values)
    if not (steps := to_step_array(values, name)).size:
        raise RnnhubError(f"{name} has no values.")
    return NumericTable(name, dict(zip(make_index_names(steps.shape[1]), steps.T, strict=True)))


def make_index_names(count: int) -> tuple[str, ...]:
    """Return "0", "1", ..., the names of unnamed columns."""
    return tuple(map(str, range(count)))


def are_index_names(names: Sequence[str]) -> bool:
    """Return whether `names` are consecutive indices from 0, or from 1 (after a time column)."""
    return tuple(names) in (make_index_names(len(names)), make_index_names(len(names) + 1)[1:])


def to_step_array(values: Any, name: str) -> np.ndarray:
    """Convert an array, a tensor or nested lists to float64 of shape (time, columns). None becomes NaN."""
    try:
        values = values.detach().cpu().double().numpy() if hasattr(values, "detach") else values
        if getattr(values, "dtype", np.dtype(float)).kind not in "biufO":
            raise TypeError
        steps = np.ma.filled(np.ma.asarray(values, np.float64), np.nan)
    except (ValueError, TypeError, OverflowError):
        raise RnnhubError(f"{name} must be numbers of shape (time,) or (time, columns); got {values!r:.60}.") from None
    if steps.ndim not in (1, 2):
        raise RnnhubError(f"{name} must have the shape (time,) or (time, columns); got {steps.shape}.")
    for step, *_ in np.argwhere(np.isinf(steps)):
        raise RnnhubError(f"{name} has an infinite value at step {step}. A missing value is NaN.")
    return steps[:, None] if steps.ndim == 1 else steps


def _may_group_thousands(cells: np.ndarray | list[str]) -> bool:
    """Return whether points may group thousands, as in a column with 987 and 1.204, or with 98 and 1.200."""
    if not all(isinstance(text, str) and re.fullmatch(r"-?(\d{0,3}|[1-9]\d{0,2}\.\d{3})", text) for text in cells):
        return False
    # A program that writes trailing decimal zeros would write them after integers too.
    has_trailing_zero = any("." in text and text.endswith("0") for text in cells)
    return any(text.isdecimal() and (has_trailing_zero or len(text) == 3) for text in cells)
