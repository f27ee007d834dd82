"""No CSV that `rnnhub predict` prints has a cell that a spreadsheet would evaluate as a formula."""

import csv
import io
import shutil

from rnnhub.hub.manifest import CONFIG_NAME
from tests.helpers import edit_json, get_tiny_model_directory, run_cli, write_csv
from tests.synthetic.numeric import make_long_table, make_ramps, make_waves

FORMULAS = ["=1+1", "+SUM(A1)", "-1+A1", "@SUM(A1)", "\t=1", " =1", "=1\n,=2", '=A1&"x"']


def predict_rows(*arguments):
    result = run_cli("predict", *arguments)
    assert result.status == 0, result.err
    return list(csv.reader(io.StringIO(result.out, newline="")))


def test_predict_escapes_headers_texts_and_labels(tmp_path):
    directory = shutil.copytree(get_tiny_model_directory("classification"), tmp_path / "model")
    edit_json(directory / CONFIG_NAME, lambda config: config["model"].update(labels=FORMULAS[:3]))
    path = write_csv(tmp_path / "a.csv", [(text, "a") for text in FORMULAS], ("text", "=A1"))
    header, *rows = predict_rows(directory, "--input", path)
    assert header[1] == "'=A1"
    assert [row[0] for row in rows] == [f"'{text}" for text in FORMULAS]
    assert {row[2] for row in rows} <= {f"'{label}" for label in FORMULAS[:3]}


def test_predict_escapes_sequence_ids_and_time_header(tmp_path):
    make_long_table(*make_ramps(1)).assign(id="=A1").to_csv(path := tmp_path / "ramps.csv", index=False)
    assert predict_rows(get_tiny_model_directory("signals"), path)[1][0] == "'=A1"
    make_waves(20).rename_axis("=A1").to_csv(path := tmp_path / "waves.csv")
    header, row = predict_rows(get_tiny_model_directory("forecasting"), path)
    assert header[0] == "'=A1"
    assert float(row[header.index("margin")]) < 0  # a negative number is not escaped
