"""model_cards/README.md agrees with the cards. `python -m benchmarks.model_index` regenerates it."""

import json
import re

import pytest
from huggingface_hub import ModelCard

import rnnhub
from rnnhub.utils.resources import get_bundled_directory

CARDS = get_bundled_directory("model_cards")
MODEL_DIRECTORIES = sorted(path for path in CARDS.iterdir() if path.is_dir())
INDEX = (CARDS / "README.md").read_text("utf-8")
HEADER, _, *CELLS = (
    [cell.strip() for cell in row.split("|")] for row in re.findall(r"^\|(.*)\|$", INDEX, re.MULTILINE)
)
ROWS = {cells[0]: dict(zip(HEADER, cells, strict=True)) for cells in CELLS}


def format_link(directory):
    return f"[{directory.name}]({directory.name}/README.md)"


def test_index_lists_every_model_and_is_not_loadable():
    assert list(ROWS) == [format_link(directory) for directory in MODEL_DIRECTORIES]
    assert [entry.name for entry in rnnhub.list_models()] == [directory.name for directory in MODEL_DIRECTORIES]
    for name in ("README", "README.md", CARDS):
        with pytest.raises(rnnhub.RnnhubError):
            rnnhub.pipeline(name)


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=lambda directory: directory.name)
def test_index_row_matches_card(directory):
    row, card = ROWS[format_link(directory)], ModelCard.load(directory / "README.md").data
    config, result = json.loads((directory / "config.json").read_bytes()), card.eval_results[0]
    assert row["task"] == config["task"]
    assert row["language"] == (card.language if isinstance(card.language, str) else ", ".join(card.language or ()))
    assert float(row["MB"]) == pytest.approx(sum(file.stat().st_size for file in directory.iterdir()) / 1e6, abs=0.051)
    assert row["on"] == f"{result.dataset_name} {result.dataset_split} {result.metric_type}"
    scale = 100 if row["score"].endswith("%") else 1
    assert float(row["score"].removesuffix("%")) == pytest.approx(scale * result.metric_value, abs=0.0051)
    assert float(row["ms"]) > 0
    license_text = {"other": "mixed or restricted", "unknown": "none stated"}.get(card.license, card.license)
    assert row["terms"] == f"[{license_text}](#{directory.name})"
    section = INDEX.partition(f"### {directory.name}\n")[2].partition("###")[0]
    assert re.findall("^- (.*)", section, re.MULTILINE) == config["about"]["terms"]


def test_list_models_reports_card_language():
    languages = {entry.name: entry.language for entry in rnnhub.list_models()}
    assert [languages[name] for name in ("ner-en", "translate-de-en", "forecast-sunspots")] == [
        "en",
        ("de", "en"),
        None,
    ]
