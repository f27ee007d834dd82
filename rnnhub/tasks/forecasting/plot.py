"""The plot of a forecast."""

import logging
from typing import TYPE_CHECKING, Any

import pandas as pd

from rnnhub.data.readers.forecasting import TimeSeries
from rnnhub.utils.plotting import COLORS, FigurePath, create_figure, escape_unrenderable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

MAX_PANELS = 12


def draw_forecast(
    history: TimeSeries, forecast: pd.DataFrame, level: float, history_steps: int, path: FigurePath | None
) -> "Figure":
    """Draw a panel for each column, with the last `history_steps` steps of its history."""
    names, recent = escape_unrenderable(history.columns[:MAX_PANELS]), history.values[-history_steps:]
    if len(history.columns) > MAX_PANELS:
        logger.warning("The figure shows the first %d of %d columns.", MAX_PANELS, len(history.columns))
    history_times = history.time_grid.get_times(len(history.values) - len(recent), len(recent))
    with create_figure(path, 8, 1.3 + 1.5 * len(names)) as figure:
        from matplotlib.dates import ConciseDateFormatter

        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for index, (panel, name) in enumerate(zip(panels, names, strict=True)):
            values, lower, upper = forecast.iloc[:, 3 * index : 3 * index + 3].to_numpy().T
            # Markers, since a value between two missing values has no line segment.
            panel.plot(
                history_times, recent[:, index], ".-", color="#444444", linewidth=1, markersize=2, label="history"
            )
            panel.plot(forecast.index, values, ".-", color=COLORS[0], markersize=3, label="forecast")
            band: dict[str, Any] = {"color": COLORS[0], "alpha": 0.2, "label": f"{100 * level:g}% interval"}
            if len(forecast) > 1:
                panel.fill_between(forecast.index, lower, upper, linewidth=0, **band)
            else:
                panel.vlines(forecast.index, lower, upper, linewidth=6, **band)
            panel.set_title(name)
            panel.grid(axis="y")
            panel.set_axisbelow(True)
        if isinstance(history_times, pd.DatetimeIndex):
            dates = ConciseDateFormatter(panel.xaxis.get_major_locator(), history_times.tz, show_offset=False)
            panel.xaxis.set_major_formatter(dates)
        start = forecast.index.astype(str)[0]
        panel.set_xlabel(*escape_unrenderable([f"{history.time_grid.name} (the forecast starts at {start})"]))
        figure.legend(*panel.get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return figure
