"""The cell comparison benchmark, on tiny data."""

import pytest

from benchmarks import choosing_a_cell as benchmark
from rnnhub.data.adding import adding_problem
from rnnhub.workflows.recipes import apply_overrides
from tests.helpers import make_sentences, write_jsonl


@pytest.fixture
def adding():
    settings = {"data.source": adding_problem(200, 4), "trainer.val_check_interval": 3, "trainer.max_epochs": 2}
    return apply_overrides(benchmark.ADDING, settings)


def test_main_prints_both_tables_and_caches_runs(adding, tmp_path, monkeypatch, capsys):
    rows = [{"tokens": words, "tags": tags, "intent": "ab"[len(words) % 2]} for words, tags in make_sentences(40)]
    source = str(write_jsonl(tmp_path / "slots.jsonl", rows))
    monkeypatch.setattr(benchmark, "SLOTS", apply_overrides(benchmark.SLOTS, {"data.source": source}))
    monkeypatch.setattr(benchmark, "ADDING", adding)
    monkeypatch.setattr(benchmark, "WARMUP_STEPS", 2)
    monkeypatch.setattr(benchmark, "compute_source_digest", lambda: str(tmp_path))  # bypasses earlier cached runs
    benchmark.main("gru")
    output = capsys.readouterr().out
    slots, sums = (line for line in output.splitlines() if line.startswith("| `gru`"))
    assert slots.count("%") == 4
    assert f"| {3 * 32 * (2 + 32 + 2):,} |" in sums

    monkeypatch.delattr(benchmark, "train_recipe")
    benchmark.main("gru")
    assert capsys.readouterr().out == output


def test_train_recipe_reports_divergence(adding):
    run = benchmark.train_recipe(apply_overrides(adding, {"model.cell": "elman-relu", "optim.lr": 1e30}))
    assert benchmark.format_final_score(run, "val_mse", ".2g") == "NaN by 3"
    assert benchmark.format_solved_step(run) == "no"


def test_format_solved_step_returns_first_step_below_threshold():
    scores = [{"update": update, "val_mse": mse} for update, mse in enumerate([0.17, 0.011, 0.009, 0.2, 0.001])]
    assert benchmark.format_solved_step({"scores": scores}) == "2"
