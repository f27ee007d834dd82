"""The learning curve, as an SVG image. The markup is generated directly, so that training needs no plotting library."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path

WIDTH, HEIGHT, MARGIN = 440, 300, 52  # of one panel
COLORS = ("#2563eb", "#ea580c")

MetricHistory = dict[str, dict[int, float]]  # each metric's values by step


def read_metrics(log_directory: Path) -> MetricHistory:
    """Read the CSV logs of every attempt of a run. If a resumed run repeated steps, the later values are used."""
    history: MetricHistory = {}
    paths = log_directory.glob("version_*/metrics.csv")
    for path in sorted(paths, key=lambda path: int(path.parent.name.partition("_")[2])):
        # Text after the last line break is a truncated row from a killed process.
        for row in csv.DictReader(path.read_text("utf-8").split("\n")[:-1]):
            for name, value in row.items():
                if name and value and math.isfinite(float(value)):
                    history.setdefault(name, {})[int(row["step"])] = float(value)
    return history


def draw_learning_curve(history: MetricHistory, metric: str) -> str:
    """Return an SVG with one panel for the losses and one for the validation `metric`."""
    panel_names = (("train_loss", "val_loss"), (f"val_{metric}",))
    panels = [panel for names in panel_names if (panel := {name: history[name] for name in names if name in history})]
    content = "".join(
        f'<g transform="translate({index * WIDTH})">{"".join(_draw_panel(panel))}</g>'
        for index, panel in enumerate(panels)
    )
    size = f'width="{WIDTH * max(1, len(panels))}" height="{HEIGHT}"'
    style = 'font-family="sans-serif" font-size="12" fill="#374151"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}><rect {size} fill="white"/>{content}</svg>\n'


def _draw_panel(lines: MetricHistory) -> Iterator[str]:
    x_ticks = _compute_ticks(0, max(step for line in lines.values() for step in line))
    values = [value for line in lines.values() for value in line.values()]
    y_ticks = _compute_ticks(min(values), max(values))
    left, right, top, bottom = MARGIN, WIDTH - MARGIN // 2, MARGIN * 2 // 3, HEIGHT - MARGIN

    def to_x(step: float) -> float:
        return round(left + (right - left) * step / x_ticks[-1], 1)

    def to_y(value: float) -> float:
        return round(bottom + (top - bottom) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    for tick in y_ticks:
        yield f'<path d="M{left} {to_y(tick)}H{right}" stroke="#e5e7eb"/>'
        yield f'<text x="{left - 6}" y="{to_y(tick) + 4}" text-anchor="end">{tick:g}</text>'
    yield from (f'<text x="{to_x(step)}" y="{bottom + 18}" text-anchor="middle">{step:g}</text>' for step in x_ticks)
    yield f'<text x="{(left + right) / 2}" y="{bottom + 38}" text-anchor="middle">step</text>'
    for index, ((name, line), color) in enumerate(zip(lines.items(), COLORS, strict=False)):
        points = [(to_x(step), to_y(value)) for step, value in sorted(line.items())]
        yield f'<text x="{left + 90 * index}" y="{top - 14}" fill="{color}" font-weight="bold">{name}</text>'
        yield f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" fill="none" stroke="{color}"/>'
        if len(points) < 50:
            yield from (f'<circle cx="{x}" cy="{y}" r="2.5" fill="{color}"/>' for x, y in points)


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return a few round tick values that enclose the range."""
    min_spacing = (high - low or abs(high) or 1) / 5
    unit = 10 ** math.floor(math.log10(min_spacing))
    spacing = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= min_spacing)
    first = math.floor(low / spacing)
    return [index * spacing for index in range(first, max(first + 1, math.ceil(high / spacing)) + 1)]
