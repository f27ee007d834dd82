import csv
import io
import json
import subprocess
import sys
from subprocess import PIPE

import pytest

import rnnhub
from tests.helpers import TEXT_TASKS, get_tiny_model_directory, run_cli, write_csv, write_jsonl

TEXTS = ["we saw great Zürich .", "", "awful\u2028Bo\tLind\x1b .", "we saw great Zürich ."]


def run_predict(*arguments, task="classification", **options):
    result = run_cli("predict", get_tiny_model_directory(task), *arguments, **options)
    assert (result.status, result.err) == (0, "")
    return result.out


def predict_table(*arguments):
    return list(csv.reader(io.StringIO(run_predict("--input", *arguments), newline="")))


@pytest.mark.parametrize("task", TEXT_TASKS)
def test_predict_prints_one_line_per_input_from_any_source(tmp_path, task):
    (path := tmp_path / "texts.txt").write_text("\r\n".join(TEXTS), "utf-8-sig", newline="")
    for arguments, stdin in [(TEXTS, b""), (["--input", path], b""), ([], path.read_bytes())]:
        lines = run_predict(*arguments, "--json", task=task, stdin=stdin).splitlines()
        assert list(map(json.loads, lines)) == rnnhub.pipeline(get_tiny_model_directory(task))(TEXTS)
        assert len(run_predict(*arguments, task=task, stdin=stdin).splitlines()) == len(TEXTS)
    assert run_predict(task=task) == ""


def test_predict_accepts_texts_resembling_paths_or_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "great").touch()
    texts = ["great", "missing.csv", "x=1", "price=great value", f"{'the great ' * 500}end.txt"]
    assert len(run_predict(*texts).splitlines()) == len(texts)


def test_predict_prints_plain_text_by_default():
    assert run_predict("we saw Bo\nLind near Oslo .", task="tagging") == "Bo Lind [PER 1.00]; Oslo [LOC 1.00]\n"
    label, score = run_predict("the great").split("\t")
    assert (label, float(score)) == ("positive", pytest.approx(1, abs=0.2))


def test_predict_applies_encoding_to_standard_input():
    text = "we saw Zürich ."
    assert run_predict("data.encoding=cp1252", task="tagging", stdin=text.encode("cp1252")) == run_predict(
        text, task="tagging"
    )


def test_predict_preserves_table_columns(tmp_path):
    rows = [["007", 'the great, "old"\nthe', "NA", "x"], ["-1.50", "", "", "y"], ["3", "the awful", "北", ""]]
    header, *actual = predict_table(write_csv(tmp_path / "a.csv", rows, ["id", "Review", "note", "predicted_label"]))
    assert header == ["id", "Review", "note", "predicted_label", "predicted_label (2)", "predicted_score"]
    assert [row[:4] for row in actual] == rows
    assert [actual[0][4], actual[2][4]] == ["positive", "negative"]


def test_predict_preserves_json_values(tmp_path):
    rows = [{"text": "the\rgreat", "tags": ["a", 1], "n": None}, {"text": "the awful", "tags": [], "n": 2.5}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    actual = [json.loads(line) for line in run_predict("--input", path, "--json").splitlines()]
    assert [row.pop("prediction")["label"] for row in actual] == ["positive", "negative"]
    assert actual == rows
    assert [row[:3] for row in predict_table(path)[1:]] == [["the\rgreat", '["a", 1]', ""], ["the awful", "[]", "2.5"]]


def test_predict_escapes_formula_cells(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in ("=1+1", "@home", "-3")])
    assert [row[0] for row in predict_table(path)[1:]] == ["'=1+1", "'@home", "-3"]


@pytest.mark.parametrize("name", ["a.csv", "export.txt"])
def test_predict_applies_table_settings(tmp_path, name):
    (path := tmp_path / name).write_text("the awful;the great\n", "utf-16")
    settings = ["data.encoding=utf-16", "data.header=false", "data.delimiter=;", "data.text_column=1"]
    assert predict_table(path, *settings)[1][:3] == ["the awful", "the great", "positive"]


def test_predict_flushes_each_line_and_exits_quietly_on_broken_pipe():
    command = [sys.executable, "-m", "rnnhub", "predict", get_tiny_model_directory("tagging"), "--batch-size", "1"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        process.stdin.write("we saw Zürich .\n".encode())
        assert process.stdout.readline().decode().startswith("Zürich [LOC")
        process.stdout.close()
        process.stdin.write(b"Oslo\n")
        process.stdin.close()
        assert (process.wait(60), process.stderr.read()) == (1, b"")
