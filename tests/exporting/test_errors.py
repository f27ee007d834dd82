"""Export errors: an unsupported model or a failed check writes nothing, and user files are never replaced."""

import importlib.util

import numpy as np
import pytest

import rnnhub
from rnnhub import RnnhubError
from rnnhub.exporting import substitutes
from rnnhub.nn.cells import list_cells
from rnnhub.nn.pooling import Pooling
from rnnhub.tasks.language_modeling.ngram import NgramConfig, NgramModel
from tests.exporting.exported import make_random_model
from tests.helpers import run_cli


@pytest.fixture(autouse=True)
def reference_backend(monkeypatch):
    monkeypatch.setenv("RNNHUB_BACKEND", "reference")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_export_rejected(model, directory, message):
    before = read_files(directory) if directory.exists() else None
    with pytest.raises(RnnhubError, match=message) as error:
        rnnhub.export(model, directory)
    assert "\n" not in str(error.value)
    assert (read_files(directory) if directory.exists() else None) == before


@pytest.mark.parametrize("cell", sorted(set(list_cells()) - substitutes.OPERATORS.keys()))
def test_export_rejects_cell_without_onnx_operator(tmp_path, cell):
    assert_export_rejected(
        make_random_model("signals", cell=cell), tmp_path / "out", f"The cell '{cell}' cannot be exported"
    )


def test_export_rejects_tree_and_ngram_models(tmp_path):
    assert_export_rejected("sentiment-tree-en", tmp_path / "out", "A model for trees cannot be exported")
    ngram_model = NgramModel.from_tokens(
        NgramConfig(ngram=2), make_random_model("language_modeling").tokenizer, np.arange(9)
    )
    assert_export_rejected(ngram_model, tmp_path / "out", "An n-gram model cannot be exported")


def test_export_rejects_model_above_parameter_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("rnnhub.workflows.export.MAX_PARAMETERS", 100)
    assert_export_rejected(
        make_random_model("signals"), tmp_path / "out", "parameters cannot be exported; the maximum is 100"
    )


@pytest.mark.parametrize("missing_package", ["onnx", "onnxruntime"])
def test_export_names_missing_extra(tmp_path, monkeypatch, missing_package):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == missing_package else find_spec(name))
    assert_export_rejected("ner-en", tmp_path / "out", r"pip install 'rnnhub\[onnx\]'")


def test_export_rejects_incorrect_graph_and_keeps_previous_export(tmp_path, monkeypatch):
    rnnhub.export(make_random_model("tagging"), tmp_path)
    monkeypatch.setitem(substitutes.OPERATORS, "lstm", substitutes.Operator("LSTM", (0, 1, 2, 3)))
    assert_export_rejected(
        make_random_model("tagging"), tmp_path, "model.onnx failed its check .* differs from PyTorch's"
    )


@pytest.mark.parametrize(
    "pool",
    [
        lambda _, x, lengths: x.reshape(len(x), -1, 16).sum(1),  # fixes the batch
        lambda _, x, lengths: x[:, : int(x.shape[1])].sum(1),  # fixes the length
    ],
)
def test_export_rejects_traced_constant_size(tmp_path, monkeypatch, pool):
    monkeypatch.setattr(Pooling, "forward", pool)
    assert_export_rejected(make_random_model("classification"), tmp_path / "out", "failed its check")


def test_export_rejects_nan_output(tmp_path):
    model = make_random_model("classification")
    model.head.bias.data[0] = np.nan
    assert_export_rejected(model, tmp_path / "out", "holds NaN, in PyTorch too")


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.json", "export.json"])
def test_export_never_replaces_user_file(tmp_path, name):
    (tmp_path / name).write_text('{"sha256": {"model.onnx": "mine"}}')
    assert_export_rejected(
        make_random_model("classification"), tmp_path, f"{name} exists and is not an unmodified export file"
    )


def test_export_rejects_model_directory_or_file_as_destination(tmp_path):
    make_random_model("signals").save_pretrained(tmp_path)
    assert_export_rejected(tmp_path, tmp_path, "is a model directory")
    with pytest.raises(RnnhubError, match="Cannot export to"):
        rnnhub.export(tmp_path, tmp_path / "config.json")


def test_export_replaces_only_unmodified_export_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    rnnhub.export(make_random_model("translation"), tmp_path)
    (tmp_path / "step.onnx").write_text("optimised by me")
    assert_export_rejected(make_random_model("translation"), tmp_path, "step.onnx exists")
    rnnhub.export(make_random_model("signals"), tmp_path)
    files = read_files(tmp_path)
    assert files.keys() == {"notes.txt", "step.onnx", "model.onnx", "export.json"}
    assert (files["notes.txt"], files["step.onnx"]) == (b"mine", b"optimised by me")


def test_export_command_lists_files_and_reports_errors_in_one_line(tmp_path):
    result = run_cli("export", "forecast-sunspots", "--out", tmp_path / "a" / "b", "--int8")
    assert (result.status, result.err) == (0, "")
    assert all(str(tmp_path / "a" / "b" / name) in result.out for name in ("model.onnx", "export.json"))
    rejected = run_cli("export", "sentiment-tree-en", "--out", tmp_path / "trees")
    assert (rejected.status, rejected.out, rejected.err.count("\n")) == (1, "", 1)
