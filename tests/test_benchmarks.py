"""The page that `python -m benchmarks` writes."""

import shutil

import pytest

from benchmarks import report
from benchmarks.report import Row, Section


def test_update_page_replaces_only_the_rows_of_its_group(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "images").mkdir()
    page = shutil.copy(report.DOCS / "performance.md", tmp_path / "performance.md")
    original = page.read_text("utf-8")

    def update_group(name, machine, *rows):
        report.update_page(name, Section(name.title(), machine, list(rows)), ["layers", "command"], tmp_path)

    update_group("command", "one core", Row("fit", "", 61, 60, "3 epochs", " s", "at most"))
    assert "speed.svg" not in page.read_text("utf-8").split(report.END)[0]
    update_group("layers", "one core", Row("outdated", "torch", 9, 5))
    update_group(
        "layers", "two cores", report.summarize_speedups("LSTM", "torch", [4, 9], 5), Row("GRU", "torch", 0.5, 1)
    )

    updated = page.read_text("utf-8")
    assert updated.split(report.START)[0] == original.split(report.START)[0]
    assert updated.split(report.END)[1] == original.split(report.END)[1]
    assert [line for line in updated.split(report.END)[0].splitlines() if line.startswith(("|", "-"))][2:] == [
        "| **Layers** |  |  |",
        "| LSTM | 6.00x faster (4.00 to 9.00) | torch |",
        "| GRU | 0.50x faster | torch |",
        "| **Command** |  |  |",
        "| fit | 61.00 s (3 epochs) |  |",
        "- `layers`: two cores.",
        "- `command`: one core.",
    ]
    chart = (tmp_path / "images" / "speed.svg").read_text("utf-8")
    assert "(images/speed.svg)" in updated
    assert "GRU, against torch" in chart
    assert "outdated" not in chart


def test_format_table_reports_targets_on_request():
    section = Section("Layers", "", [Row("LSTM", "torch", 6, 5), Row("fit", "", 61, 60, "", " s", "at most")])
    assert report.format_table([section], with_targets=True).splitlines()[3:] == [
        "| LSTM | 6.00x faster; meets the target of at least 5 | torch |",
        "| fit | 61.00 s; misses the target of at most 60 |  |",
    ]
