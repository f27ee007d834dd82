"""The table and the chart at the top of docs/performance.md. Their figures are stored in images/speed.json."""

import collections
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from rnnhub.utils.plotting import COLORS, create_figure

DOCS = Path(__file__).parent.parent / "docs"
START, END = "<!-- python -m benchmarks writes from here -->", "<!-- to here -->"


@pydantic.dataclasses.dataclass
class Row:
    work: str
    peer: str
    value: float
    target: float | None
    detail: str = ""
    unit: str = "x faster"  # only rows with this unit appear in the chart
    bound: Literal["at least", "at most"] = "at least"

    @property
    def missed(self) -> bool:
        if self.target is None:
            return False
        return self.value < self.target if self.bound == "at least" else self.value > self.target


class Section(NamedTuple):
    title: str
    machine: str
    rows: list[Row]


_SECTIONS_ADAPTER = pydantic.TypeAdapter(dict[str, Section])


def summarize_speedups(work: str, peer: str, ratios: Sequence[float], target: float) -> Row:
    return Row(work, peer, statistics.geometric_mean(ratios), target, f"{min(ratios):.2f} to {max(ratios):.2f}")


def format_table(sections: Iterable[Section], with_targets: bool = False) -> str:
    """Return a Markdown table. Targets are for the console; the page shows only measurements."""
    lines = [("work", "measured", "peer"), ("---",) * 3]
    for title, _, rows in sections:
        lines.append((f"**{title}**", "", ""))
        for row in rows:
            measured = f"{row.value:.2f}{row.unit}" + f" ({row.detail})" * bool(row.detail)
            if with_targets and row.target is not None:
                measured += f"; {'misses' if row.missed else 'meets'} the target of {row.bound} {row.target:g}"
            lines.append((row.work, measured, row.peer))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def update_page(name: str, section: Section, order: Sequence[str], docs_directory: Path = DOCS) -> None:
    """Replace one group's rows, and keep those of the other groups in `order`."""
    json_path, page = docs_directory / "images" / "speed.json", docs_directory / "performance.md"
    stored = (_SECTIONS_ADAPTER.validate_json(json_path.read_bytes()) if json_path.exists() else {}) | {name: section}
    sections = {name: stored[name] for name in order if name in stored and stored[name].rows}
    json_path.write_bytes(_SECTIONS_ADAPTER.dump_json(sections, indent=1) + b"\n")

    machines = collections.defaultdict(list)
    for group, group_section in sections.items():
        machines[group_section.machine].append(f"`{group}`")
    blocks = [
        format_table(sections.values()),
        "\n".join(f"- {', '.join(names)}: {machine}." for machine, names in machines.items()),
    ]
    if _draw_chart(sections.values(), docs_directory / "images" / "speed.svg"):
        blocks.insert(0, "![How many times faster rnnhub is than each peer](images/speed.svg)")
    before, rest = page.read_text("utf-8").split(START)
    _, after = rest.split(END)
    page.write_text("\n\n".join([before + START, *blocks, END + after]), "utf-8")


def _draw_chart(sections: Iterable[Section], path: Path) -> bool:
    """Draw the speedups, and return whether there were any."""
    speedups = {title: [row for row in rows if row.unit == Row.unit] for title, _, rows in sections}
    if not (speedups := {title: rows for title, rows in speedups.items() if rows}):
        return False
    heights = [len(rows) for rows in speedups.values()]
    with create_figure(path, 9, 0.5 + 0.35 * len(heights) + 0.19 * sum(heights)) as figure:
        panels = figure.subplots(len(speedups), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
        for axes, (title, rows) in zip(panels, speedups.items(), strict=True):
            axes.barh(range(len(rows)), [row.value for row in rows], 0.7, color=COLORS[0])
            for index, row in enumerate(rows):
                axes.text(1.01, index, f"{row.value:.2f}", transform=axes.get_yaxis_transform(), va="center")
            axes.axvline(1, color=COLORS[-1], linewidth=0.8, zorder=0)
            axes.set_yticks(range(len(rows)), [f"{row.work}, against {row.peer}" for row in rows])
            axes.set(title=title, ylim=(len(rows) - 0.5, -0.5))
        panels[-1].set_xlabel("times faster")
    return True
