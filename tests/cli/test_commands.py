import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

import rnnhub
from rnnhub import cli
from rnnhub.hub import resolve
from rnnhub.hub.manifest import MODEL_FILE_NAMES
from rnnhub.tasks import TASKS
from rnnhub.training.distillation import comparison
from rnnhub.workflows.recipes import list_bundled_recipes
from tests.helpers import (
    TASK_DATA,
    filter_settings,
    get_tiny_model_directory,
    get_tiny_settings,
    make_reviews,
    run_cli,
    write_classification_data,
    write_csv,
)

pytestmark = pytest.mark.slow


def run_successfully(*arguments):
    result = run_cli(*arguments)
    assert result.status == 0, result.err
    return result


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_help_lists_each_command():
    overview = run_successfully().out
    for command in cli.app.registered_commands:
        name = command.name or command.callback.__name__
        assert f"  {name} " in overview
        assert run_successfully(name, "--help").out.startswith(f"Usage: rnnhub {name}")


def test_list_and_info_describe_models(tmp_path, monkeypatch):
    for task in TASKS:
        shutil.copytree(get_tiny_model_directory(task), tmp_path / "model_cards" / f"tiny-{task}")
    monkeypatch.setattr(resolve, "get_bundled_directory", tmp_path.joinpath)
    header, row = run_successfully("list", "--task", "tagging").out.splitlines()
    assert header.split() == ["name", "task", "language", "MB", "score", "on", "terms"]
    assert row.split()[:4] == ["tiny-tagging", "tagging", "0.0", "100.00"]
    assert {entry["task"] for entry in json.loads(run_successfully("list", "--json").out)} == set(TASKS)
    assert {"task: tagging", "labels: LOC, PER"} <= set(run_successfully("info", "tiny-tagging").out.splitlines())
    assert json.loads(run_successfully("info", "tiny-tagging", "--json").out)["model"]["labels"] == ["LOC", "PER"]


def test_list_reports_mixed_source_terms():
    rows = {line.split()[0]: line for line in run_successfully("list", "--task", "speech").out.splitlines()}
    assert rows["asr-an4-en"].endswith("mixed or restricted")
    assert rows["asr-en"].endswith("cc-by-4.0")


def test_info_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "rnnhub", "info", get_tiny_model_directory("tagging")]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "task: tagging" in result.stdout
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("name", list_bundled_recipes())
def test_bundled_recipe_prints_and_trains(tmp_path, monkeypatch, name):
    assert re.search(f"^{name} ", run_successfully("recipes").out, re.MULTILINE)
    (recipe := tmp_path / "mine.yaml").write_text(run_successfully("recipes", name).out, "utf-8")
    values = yaml.safe_load(recipe.read_bytes())
    task = values["task"]
    settings = {"data.source": TASK_DATA[task](tmp_path, 60, 0), "trainer.max_epochs": 1}
    settings |= {"data.mix": []} if task == "speech" else {}
    if "teacher" in values:
        monkeypatch.setattr(comparison, "TIMED_SECONDS", 0)
        settings |= {
            "teacher": get_tiny_model_directory(task),
            "distill.texts": {},
            "distill.compare": [],
            "model.lowercase": True,
        }
    if "base" not in values:  # a base model determines the layers
        settings |= get_tiny_settings(task) | filter_settings(task, {"model.embeddings": "null"})
    run_successfully("train", recipe, *(f"{key}={value}" for key, value in settings.items()), "--out", tmp_path / "out")
    assert rnnhub.from_pretrained(tmp_path / "out").task == task


@pytest.mark.parametrize("task", TASKS)
def test_finetune_needs_no_settings_and_prints_only_results(tmp_path, task):
    command = [
        "finetune",
        get_tiny_model_directory(task),
        TASK_DATA[task](tmp_path, 30, 1),
        "--out",
        output_directory := tmp_path / "out",
    ]
    first, files = run_successfully(*command), read_files(output_directory)
    *scores, last = first.out.splitlines()
    assert scores
    assert all(re.fullmatch(r"\S+ validation \w+: [\d.]+ on \d+ rows", line) for line in scores)
    assert last.startswith(f"The model is in {output_directory}")
    assert "Epoch 1" in first.err

    second = run_successfully(*command)
    assert (second.out, read_files(output_directory)) == (first.out, files)
    assert "trained already" in second.err


def test_finetune_overwrites_only_with_flag(tmp_path):
    data, output_directory = write_classification_data(tmp_path, 30), tmp_path / "out"
    command = ["finetune", get_tiny_model_directory("classification"), data, "trainer.max_epochs=1", "--out"]

    def assert_rejected(*arguments, message):
        before, result = read_files(tmp_path), run_cli(*command, *arguments)
        assert (result.status, result.out, read_files(tmp_path)) == (1, "", before)
        assert message in result.err

    assert_rejected(data, "--overwrite", message="is a file")
    assert_rejected(tmp_path, message="is not empty")
    run_successfully(*command, output_directory)
    (output_directory / "notes.txt").write_text("mine")
    assert_rejected(output_directory, "optim.lr=0.5", message="optim.lr was 0.003 and is now 0.5")
    assert_rejected(output_directory, "optim.lrr=0.5", "--overwrite", message="Unknown setting")
    write_csv(data, make_reviews(30, 1, {"a": "a", "b": "b"}))
    assert_rejected(output_directory, message="the train data has changed")
    run_successfully(*command, output_directory, "--overwrite")
    assert rnnhub.from_pretrained(output_directory).config.labels == ("a", "b")
    assert (output_directory / "notes.txt").read_text() == "mine"


def test_failed_overwrite_keeps_previous_model(tmp_path):
    output_directory = shutil.copytree(get_tiny_model_directory("classification"), tmp_path / "out")
    data = write_csv(tmp_path / "bad.csv", [*make_reviews(30), ("no label", "")])
    assert run_cli("finetune", output_directory, data, "--out", output_directory, "--overwrite").status == 1
    assert all(
        (output_directory / name).read_bytes() == (get_tiny_model_directory("classification") / name).read_bytes()
        for name in MODEL_FILE_NAMES
    )


def test_evaluate_prints_label_scores_and_confusion_matrix(tmp_path):
    rows = [("the great", "positive"), ("the great", "negative"), ("the awful", "negative"), ("the dull", "negative")]
    command = ["evaluate", get_tiny_model_directory("classification"), write_csv(tmp_path / "test.csv", rows)]
    first, *lines = run_successfully(*command).out.splitlines()
    assert re.fullmatch(r"accuracy 75.00   macro_f1 73.33   loss [\d.]+   rows 4", first)
    assert lines == [
        "",
        "label     precision  recall     f1  support",
        "negative     100.00   66.67  80.00        3",
        "positive      50.00  100.00  66.67        1",
        "",
        "true \\ predicted  negative  positive",
        "negative                 2         1",
        "positive                 0         1",
    ]
    assert json.loads(run_successfully(*command, "--json").out) == rnnhub.evaluate(*command[1:])


def test_evaluate_lists_most_frequent_confusions_for_many_labels(tmp_path):
    rows = [("the great", label) for label in ["positive", "z", *"abcdefghijklz"]]
    output = run_successfully(
        "evaluate", get_tiny_model_directory("classification"), write_csv(tmp_path / "test.csv", rows)
    ).out
    assert output.partition("whole matrix.\n")[2].splitlines()[1].split() == ["z", "positive", "2"]


@pytest.mark.parametrize(("arguments", "row_count"), [([], 7), (["--split", "dev"], 5), (["--split", "train"], 9)])
def test_evaluate_defaults_to_test_split(tmp_path, arguments, row_count):
    for name, count in {"train": 9, "dev": 5, "test": 7}.items():
        write_csv(tmp_path / f"{name}.csv", make_reviews(count), ["text", "mood"])
    result = run_successfully(
        "evaluate", get_tiny_model_directory("classification"), tmp_path, "data.label_column=mood", "--json", *arguments
    )
    assert json.loads(result.out)["rows"] == row_count
