"""pandas data frames as tables. pandas is not imported: a caller that has a data frame has imported it already."""

from typing import TYPE_CHECKING

from rnnhub.data.columns import deduplicate_names
from rnnhub.data.formats.cell_types import is_date, is_value
from rnnhub.data.timeseries.headers import join_header_levels

if TYPE_CHECKING:
    import pandas as pd


def is_data_frame(value: object) -> bool:
    """Return whether `value` is a pandas DataFrame or Series."""
    return hasattr(value, "iloc")


def get_frame_columns(frame: "pd.DataFrame | pd.Series", *, keep_times: bool = False) -> dict[str, "pd.Series"]:
    """Return the columns by name, after the named index levels. `keep_times` names an unnamed time index "time"."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    indices = []
    for level, name in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        may_be_times = name is None and keep_times and index.dtype.kind not in "iu"
        if may_be_times and any(is_date(cell) or is_value(cell) for cell in index):
            name = "time"
        if name is not None and (index.name is None or name not in frame.columns):  # set_index(drop=False) repeats it
            indices.append((str(name), index.to_series()))
    levels = [list(map(str, frame.columns.get_level_values(level))) for level in range(frame.columns.nlevels)]
    names = [*(name for name, _ in indices), *(join_header_levels(levels) if levels[1:] else levels[0])]
    return dict(zip(deduplicate_names(names), (cells for _, cells in [*indices, *frame.items()]), strict=True))
