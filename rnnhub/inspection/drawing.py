"""A plot for each kind of inspection result."""

import functools
import itertools
import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnhub.inspection.activations import Activations
from rnnhub.inspection.frequencies import Zipf
from rnnhub.inspection.gradient_flow import Gradients, fit_decay_rate
from rnnhub.inspection.heat_maps import Alignments, HeatMap, PoolingAttention, Transitions
from rnnhub.inspection.landscape import Surface
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.plotting import COLORS, FigurePath, create_figure, escape_unrenderable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CELL_INCHES = 0.19  # per labeled row or column
MAX_DECADES = 30  # on either side of 1: roughly the range of float32
MAX_UNITS, MAX_LABEL_LENGTH, TOKENS_PER_LINE = 32, 24, 40
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@functools.singledispatch
def draw(result: Any, path: FigurePath | None = None) -> "Figure":
    """Plot a result of any `rnnhub.inspection` function.

    Args:
        result: the function's return value.
        path: a .png or .svg file to save the figure to.

    Returns:
        The matplotlib figure.
    """
    raise RnnhubError(f"draw takes what the functions of rnnhub.inspection return; got a {type(result).__name__}.")


@draw.register(Gradients)
def _draw_gradients(result: Gradients, path: FigurePath | None = None) -> "Figure":
    with create_figure(path, max(7, 5.2 * len(result.norms)), 3.9) as figure:
        _set_title(figure, result.title)
        panels = figure.subplots(1, len(result.norms), squeeze=False)[0]
        for axes, (title, curves) in zip(panels, result.norms.items(), strict=True):
            styles = itertools.cycle(itertools.product(("-", "--", ":"), COLORS))
            for label, norms, (dashes, color) in zip(
                _format_labels(list(curves)), curves.values(), styles, strict=False
            ):
                note = "no curve" if math.isnan(fit_decay_rate(norms)) else f"× {fit_decay_rate(norms):.3f}"
                decades = np.log10(np.where(norms > 0, norms, np.nan))
                clipped = decades.clip(-MAX_DECADES - 2, MAX_DECADES + 2)
                axes.plot(clipped, dashes, color=color, label=f"{label}  {note}")
            axes.axhline(0, color="#888888", linewidth=0.8, zorder=1)
            axes.set_ylim(np.clip(np.add(axes.get_ylim(), (-0.5, 0.5)), -MAX_DECADES, MAX_DECADES))
            axes.set(title=title, xlabel="distance in steps", xlim=(0, max(map(len, curves.values())) - 1))
            axes.locator_params(integer=True)
            axes.yaxis.set_major_formatter(_format_power_of_ten)
            axes.grid()
            axes.legend(title="factor a step", loc="upper left", bbox_to_anchor=(1, 1), alignment="left")
        panels[0].set_ylabel("gradient norm, relative to the last step's")
    return figure


@draw.register(Surface)
def _draw_surface(result: Surface, path: FigurePath | None = None) -> "Figure":
    (x_name, x), (y_name, y) = result.axes.items()
    losses = np.ma.masked_invalid(result.losses.T)
    with create_figure(path, 10, 4.4) as figure:
        _set_title(figure, result.title)
        surface_axes: Any = figure.add_subplot(1, 2, 1, projection="3d", elev=28, azim=-215)
        color_options: Any = {"cmap": "YlGnBu", "vmin": losses.min(), "vmax": losses.max()}
        surface_axes.plot_surface(
            *np.meshgrid(x, y), losses, **color_options, rcount=80, ccount=40, lw=0.2, ec="#00000040"
        )
        surface_axes.set(xlabel=x_name, ylabel=y_name)
        surface_axes.locator_params(nbins=4)
        surface_axes.set_box_aspect(None, zoom=0.92)
        contour_axes = figure.add_subplot(1, 2, 2, xlabel=x_name, ylabel=y_name)
        figure.colorbar(contour_axes.contourf(x, y, losses, 20, **color_options), label="loss")
        for (name, points), color in zip(result.paths.items(), ("#d55e00", "#000000"), strict=False):
            label = f"{name}: loss {points[-1, 2]:.4f}"
            contour_axes.plot(*points.T[:2], ".-", color=color, linewidth=1, label=label, scalex=False, scaley=False)
        contour_axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2)
    return figure


@draw.register(Activations)
def _draw_activations(result: Activations, path: FigurePath | None = None) -> "Figure":
    """Plot each unit in the same row of every panel. The cell's second state, if any, selects the units."""
    output, *others = result.states.values()
    units_by_size = {values.shape[1]: _select_units(values) for values in (*reversed(others[1:]), output, *others[:1])}
    names = escape_unrenderable([*result.gates, *(f"state {name}" for name in result.states)])
    steps, tokens = len(output), result.tokens and _format_labels(result.tokens)
    width = max(6.5, 1.8 + CELL_INCHES * steps) if tokens else 10
    with create_figure(path, width, 0.8 + 1.25 * len(names) + _measure_labels(tokens)) as figure:
        _set_title(figure, result.title)
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for axes, name, values in zip(panels, names, [*result.gates.values(), output, *others], strict=True):
            units = units_by_size[values.shape[1]]
            color_scale = _choose_color_scale(values[:, units])
            image = axes.imshow(values[:, units].T, aspect="auto", interpolation="none", **color_scale)
            figure.colorbar(image, aspect=10, pad=0.1 / width, fraction=0.3 / width)
            axes.set(title=name, yticks=[], ylabel=f"{len(units)} of {values.shape[1]} units")
            axes.spines[:].set_visible(False)
            axes.tick_params(length=0)
            for start in result.starts[1:]:
                axes.axvline(start - 0.5, color="black")
        if tokens:
            _label_columns(panels[-1], tokens)
        else:
            panels[-1].set_xlabel("step")
            panels[-1].locator_params(axis="x", integer=True, min_n_ticks=1)
    return figure


def _select_units(values: np.ndarray) -> np.ndarray:
    """Return the indices of the units with the highest variance, ordered from slowest to fastest varying."""
    std = values.std(0)
    indices = np.argsort(-std, kind="stable")[:MAX_UNITS]
    variation = np.abs(np.diff(values, axis=0)).sum(0) / np.maximum(std, 1e-12)
    return indices[np.argsort(variation[indices], kind="stable")]


@draw.register(Alignments)
def _draw_alignments(result: Alignments, path: FigurePath | None = None) -> "Figure":
    maps = [
        heat_map._replace(rows=_format_labels(heat_map.rows), columns=_format_labels(heat_map.columns))
        for heat_map in result.maps
    ]
    max_columns = max(len(heat_map.columns) for heat_map in maps)
    cell = 1.5 * CELL_INCHES if max_columns < 30 else CELL_INCHES
    heights = [cell * len(heat_map.rows) for heat_map in maps]
    margins = sum(0.5 + _measure_labels(heat_map.columns) for heat_map in maps)
    with create_figure(path, max(4.5, 2.4 + cell * max_columns), 0.5 + sum(heights) + margins) as figure:
        _set_title(figure, result.title)
        panels = figure.subplots(len(maps), squeeze=False, height_ratios=heights)[:, 0]
        for axes, heat_map in zip(panels, maps, strict=True):
            image = _draw_heat_map(axes, heat_map, cmap="Blues", vmin=0, vmax=1)
            axes.set(xlabel="read", ylabel="written", anchor="W")
        figure.colorbar(image, ax=panels, label="weight", aspect=8 * sum(heights), panchor=False)
    return figure


@draw.register(PoolingAttention)
def _draw_pooling_attention(result: PoolingAttention, path: FigurePath | None = None) -> "Figure":
    levels = [level._replace(labels=_format_labels(level.labels)) for level in result.levels]
    line_starts = [range(0, len(level.labels), TOKENS_PER_LINE) for level in levels]
    heights = [
        0.7 + len(level_starts) * (0.35 + _measure_labels(level.labels))
        for level, level_starts in zip(levels, line_starts, strict=True)
    ]
    max_columns = min(TOKENS_PER_LINE, max(len(level.labels) for level in levels))
    with create_figure(path, max(5, 0.6 + 1.2 * CELL_INCHES * max_columns), 0.3 + sum(heights)) as figure:
        _set_title(figure, result.title)
        parts = figure.subfigures(len(levels), squeeze=False, height_ratios=heights)[:, 0]
        for part, (labels, shares, starts), level_starts in zip(parts, levels, line_starts, strict=True):
            panels = part.subplots(len(level_starts), squeeze=False)[:, 0]
            for axes, line_start in zip(panels, level_starts, strict=True):
                line = slice(line_start, line_start + TOKENS_PER_LINE)
                line_map = HeatMap([], labels[line], shares[None, line])
                image = _draw_heat_map(axes, line_map, cmap="Blues", vmin=0, vmax=shares.max())
                for start in starts[1:]:
                    axes.axvline(start - line_start - 0.5, color="black")
                axes.set(xlim=(-0.5, max_columns - 0.5), aspect="auto")
            part.colorbar(image, ax=panels, location="bottom", aspect=50, shrink=0.6, label="share")
    return figure


@draw.register(Transitions)
def _draw_transitions(result: Transitions, path: FigurePath | None = None) -> "Figure":
    rows, columns, values = result.scores
    scores = HeatMap(_format_labels(rows), _format_labels(columns), values)
    side = len(rows) * (1.4 * CELL_INCHES if len(rows) < 30 else 0.8 * CELL_INCHES) + _measure_labels(scores.columns)
    with create_figure(path, max(5.5, side + 1.6), max(4.5, side + 0.9)) as figure:
        _set_title(figure, result.title)
        axes, limit = figure.add_subplot(facecolor="#c8c8c8"), np.nanmax(np.abs(values)) or 1
        image = _draw_heat_map(axes, scores, cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.set(xlabel="to", ylabel="from")
        figure.colorbar(image, label="score; grey is forbidden", shrink=0.7)
    return figure


@draw.register(Zipf)
def _draw_zipf(result: Zipf, path: FigurePath | None = None) -> "Figure":
    with create_figure(path, 10.5, 3.7) as figure:
        _set_title(figure, result.title)
        panels = figure.subplots(1, len(result.rankings), sharex=True, sharey=True)
        for axes, color, (n, (counts, fit, examples)) in zip(panels, COLORS, result.rankings.items(), strict=False):
            # Only the ends of each run of equal counts, which keeps an SVG small.
            corners = np.flatnonzero(np.diff(counts, prepend=0) | np.diff(counts, append=0))
            axes.plot(np.log10(corners + 1), np.log10(counts[corners]), color=color, linewidth=2)
            if fit:
                ends = np.log10([1, fit.rank_count])
                axes.plot(ends, math.log10(fit.scale) - fit.exponent * ends, "k--", linewidth=1)
            for rank, label in zip(examples, _format_labels(list(examples.values())), strict=True):
                position = math.log10(rank), math.log10(counts[rank - 1])
                axes.plot(*position, "o", color=color, markersize=4)
                text = axes.annotate(label, position, (3, 5), textcoords="offset points", fontsize=8, rotation=25)
                text.set_in_layout(False)
            fit_label = f"exponent {fit.exponent:.2f}" if fit else "too few to fit"
            axes.set(title=f"{n}-grams: {fit_label}", xlabel="rank")
            axes.margins(0.12)
            axes.locator_params(integer=True, min_n_ticks=1)
            axes.xaxis.set_major_formatter(_format_power_of_ten)
            axes.yaxis.set_major_formatter(_format_power_of_ten)
            axes.grid()
        panels[0].set(ylabel="occurrences", xlim=(-0.2, panels[0].get_xlim()[1] + 0.5), ylim=(-0.2, None))
    return figure


def _draw_heat_map(axes: Any, heat_map: HeatMap, **color_options: Any) -> Any:
    rows, columns, values = heat_map
    image = axes.imshow(values, interpolation="none", **color_options)
    _label_columns(axes, columns)
    axes.set_yticks(range(len(rows)), rows)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return image


def _choose_color_scale(values: np.ndarray) -> dict[str, Any]:
    """Use the range 0 to 1 for a gate, and exclude outliers from an unbounded state's range."""
    limit = 1 if np.abs(values).max() <= 1 else np.percentile(np.abs(values), 98)
    if values.min() >= 0:
        return {"cmap": "viridis", "vmin": 0, "vmax": limit}
    return {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}


def _set_title(figure: "Figure", title: str) -> None:
    width = int(11 * figure.get_figwidth())
    lines = textwrap.wrap(escape_unrenderable([title])[0], width, max_lines=2, placeholder="…")
    figure.suptitle("\n".join(lines), x=0.1 / figure.get_figwidth(), ha="left")


def _format_labels(tokens: list[str]) -> list[str]:
    """Return printable labels, with placeholders for whitespace tokens and partial characters."""
    marked = escape_unrenderable([token.strip(" ") or ("␣" if token else "…") for token in tokens])
    return [label if len(label) <= MAX_LABEL_LENGTH else label[: MAX_LABEL_LENGTH - 1] + "…" for label in marked]


def _label_columns(axes: Any, labels: list[str]) -> None:
    """Set rotated column labels. Single characters and short numbers stay upright."""
    axes.set_xticks(range(len(labels)), labels)
    for label in axes.get_xticklabels():
        label.set_rotation(90 * (len(label.get_text()) > 1 + label.get_text().isdigit()))


def _measure_labels(labels: list[str] | None) -> float:
    """Return the height of `labels` below an axis, in inches."""
    return 0.1 + 0.08 * max(map(len, labels or [""]))


def _format_power_of_ten(exponent: float, _: Any) -> str:
    """Format a tick in plain text, because matplotlib's logarithmic labels need mathtext, which is disabled."""
    return "10" + str(round(exponent)).translate(_SUPERSCRIPTS)
