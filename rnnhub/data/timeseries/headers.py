"""The header of a numeric table, which may be absent or span several rows."""

import itertools
import re
from collections.abc import Sequence

from rnnhub.data.columns import DATE_COLUMNS, Row, deduplicate_names, find_matching_columns
from rnnhub.data.formats.cell_types import NULL_MARKERS, is_date, is_missing, is_number, is_value
from rnnhub.data.formats.grid import is_dashes
from rnnhub.utils.errors import RnnhubError

MAX_HEADER_ROWS = 5  # below the first
_NON_FINITE = re.compile(r"[-+]?inf(inity)?|#[A-Z/0]+[!?]", re.IGNORECASE)  # with spreadsheet errors such as #DIV/0!


def is_header_data(rows: Sequence[Row], table_name: str) -> bool:
    """Return whether the row that named the columns of `rows` is data. Raise if it could be either."""
    names = _restore_names(list(rows[0].cells))
    columns = list(zip(*(row.cells.values() for row in rows), strict=True))
    pairs = zip(names, columns, strict=True)
    if any(is_date(name) and 2 * sum(map(is_date, cells)) > len(cells) for name, cells in pairs):
        if ";" in names[0]:
            raise RnnhubError(f"{table_name} starts with {names[0]!r:.40}. For decimal commas, set data.delimiter=';'.")
        return True
    if not all(is_value(name) or is_missing(name) or _NON_FINITE.fullmatch(name) for name in names):
        return False
    # pandas numbers unnamed columns from 0, after the empty name of its index.
    value_names = names if names[0] else names[1:]
    is_range = any(value_names == list(map(str, range(start, start + len(value_names)))) for start in (0, 1))
    has_decimals = any(is_number(cell) and "." in str(cell) for cells in columns for cell in cells)
    if is_range and (not names[0] or (len(names) > 2 and has_decimals)):
        return False
    # Integers may be years, sensor ids or the digits after a decimal comma. Dates may name one column each.
    if (len(names) > 1 or names == ["0"]) and (names[-1].isdecimal() or any(map(is_date, names))):
        raise RnnhubError(
            f"{table_name} starts with {', '.join(names)!r:.40}, which could be column names or values. Set "
            "data.header=false if they are values, or data.header to their line if they are names. If the commas "
            "are decimal separators, set data.delimiter=';'."
        )
    return True


def split_header(rows: Sequence[Row]) -> tuple[list[str], int]:
    """Return the column names, and how many of the first `rows` continue the header with units or further levels."""
    names = list(rows[0].cells)
    grid = [[str(cell).strip() for cell in row.cells.values()] for row in rows]
    levels = [_restore_names(names), *grid]
    has_index_value = [_is_data(cells[0]) for cells in grid]
    # pandas writes the index name in a row of its own. The levels above it may be numbers, as some tickers are.
    for index, (first, *others) in enumerate(grid[1:MAX_HEADER_ROWS], 1):
        is_index_name = others and not any(others) and not is_missing(first) and not any(has_index_value[: index + 1])
        if is_index_name and any(has_index_value):
            value_names = join_header_levels([level[1:] for level in levels[: index + 1]])
            return deduplicate_names([first, *value_names]), index + 1
    row_count = 0
    while row_count < MAX_HEADER_ROWS and _is_units_row(grid[row_count:]):
        row_count += 1
    return (join_header_levels(levels[: row_count + 1]) if row_count else names), row_count


def join_header_levels(levels: Sequence[Sequence[str]]) -> list[str]:
    """Name the columns by one header level if it distinguishes them, or else by all levels."""
    time_names = [next(iter(find_matching_columns(parts, DATE_COLUMNS)), "") for parts in zip(*levels, strict=True)]
    value_indices = [index for index, name in enumerate(time_names) if not name]
    dated_levels = [level for level in levels if find_matching_columns(level, DATE_COLUMNS)]
    # A top level with one name for several columns, such as a single ticker, does not distinguish them.
    is_top_constant = len({levels[0][index] for index in value_indices}) == 1 < len(value_indices)
    for names in (*dated_levels[:1], levels[1 if is_top_constant and levels[1:] else 0]):
        if len({names[index] for index in value_indices if names[index] or not index}) == len(value_indices):
            break
    else:
        upper = [list(itertools.accumulate(level, _fill_merged_cell)) for level in levels[:-1]]
        names = [" ".join(itertools.filterfalse(is_dashes, parts)) for parts in zip(*upper, levels[-1], strict=True)]
    return deduplicate_names(time_name or name for time_name, name in zip(time_names, names, strict=True))


def _fill_merged_cell(left_name: str, name: str) -> str:
    return name or left_name  # a merged cell has its text in its first column only


def _restore_names(names: Sequence[str]) -> list[str]:
    """Invert `deduplicate_names`."""
    return [(stem if (stem := re.sub(r" \(\d+\)$", "", name)) in names else name).strip() for name in names]


def _is_data(cell: str) -> bool:
    return is_value(cell) or is_date(cell)  # `is_value` alone rejects a date that ends in one digit: 2020/1/2


def _is_units_row(grid: Sequence[Sequence[str]]) -> bool:
    """Return whether the first row has only dashes, for "no unit", and text such as "kW" above numbers or dates."""
    columns = [cells for cells in zip(*grid, strict=True) if not is_dashes(cells[0])]
    if any(_is_data(cells[0]) or cells[0].lower() in NULL_MARKERS for cells in columns):
        return False
    return bool(columns) and all(any(map(is_value, cells[1:])) for cells in columns)
