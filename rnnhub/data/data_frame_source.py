"""pandas data frames as split sources."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnhub.data.columns import Row, is_null
from rnnhub.data.formats.data_frame import get_frame_columns
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.split_source import SplitSource
from rnnhub.utils.cache import compute_digest

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class DataFrameSource(SplitSource):
    """A data frame, whose rows hold the same Python values as those of the equivalent file."""

    frame: "pd.DataFrame | pd.Series"

    def compute_fingerprint(self) -> str:
        content = hashlib.sha256()
        for row in self.iter_rows(TableSettings()):
            content.update(json.dumps([row.line, row.cells], default=_serialize_value).encode())
        return compute_digest(content.hexdigest())

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        columns = get_frame_columns(self.frame)
        for number, values in enumerate(zip(*columns.values(), strict=True), 1):
            cells = dict(zip(columns, map(_to_python, values), strict=True))
            if any(value is not None for value in cells.values()):  # an empty row is skipped, as in a CSV file
                yield Row(f"{self.name} row {number}", cells, number)


def _to_python(value: Any) -> Any:
    """Convert arrays, tuples and sets to lists and missing values to None, at any depth."""
    if isinstance(value, Mapping):  # audio samples keep their dtype, which determines their scale
        return {str(key): item if key in ("array", "raw") else _to_python(item) for key, item in value.items()}
    value = sorted(value, key=str) if isinstance(value, set | frozenset) else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_to_python, value))
    return None if is_null(value) else value


def _serialize_value(value: object) -> str:
    """Return text that identifies `value`. The repr of a large array omits elements."""
    if isinstance(value, bytes) or hasattr(value, "__array__"):
        array = np.asarray(value)
        return f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
    return repr(value)
