import pytest

from rnnhub.workflows.plan import build_plan
from rnnhub.workflows.recipes import apply_overrides, parse_overrides, read_recipe

VALUES = {
    "1e-3": 0.001,
    "1_000": 1000,
    "false": False,
    "null": None,
    "no": "no",
    "007": "007",
    "12:30": "12:30",
    "2024-01-02": "2024-01-02",
    "'1'": "1",
    "a=b #1.csv": "a=b #1.csv",
    "[a, 1]": ["a", 1],
    "{spam: 2}": {"spam": 2},
}


@pytest.mark.parametrize("text", [*VALUES, "|", ",", "-", "C:\\data", "~"])
def test_parse_overrides_infers_value_types(text):
    assert parse_overrides([f"key={text}"]) == {"key": VALUES.get(text, text)}


def test_read_recipe_accepts_bom_and_crlf(tmp_path):
    text = "# Norsk\r\ntask: tagging\r\nmodel:\r\noptim:\r\n  lr: 1e-3\r\ncard:\r\n  language: no\r\n"
    (path := tmp_path / "recipe.yaml").write_text(text, "utf-8-sig", newline="")
    assert read_recipe(path) == {"task": "tagging", "optim": {"lr": 0.001}, "card": {"language": "no"}}


def test_apply_overrides_does_not_mutate_recipe():
    recipe = {"optim": {"lr": 1, "momentum": 0}}
    assert apply_overrides(recipe, {"optim.lr": 2, "seed": 3}) == {"optim": {"lr": 2, "momentum": 0}, "seed": 3}
    assert recipe == {"optim": {"lr": 1, "momentum": 0}}


def test_build_plan_converts_trainer_values_to_declared_types():
    expected = {
        "enable_progress_bar=no": False,
        "deterministic=off": False,
        "max_steps=1e3": 1000,
        "limit_train_batches=1": 1,  # one batch
        "limit_val_batches=1.0": 1.0,  # all of them
        "devices=0,1": "0,1",
        "precision=bf16-mixed": "bf16-mixed",
        "max_time=00:01:00:00": "00:01:00:00",
    }
    plan = build_plan("ner-en", parse_overrides(f"trainer.{pair}" for pair in expected))
    assert [repr(plan.recipe.trainer[pair.partition("=")[0]]) for pair in expected] == list(
        map(repr, expected.values())
    )
