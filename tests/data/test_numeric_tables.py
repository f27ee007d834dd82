import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

from rnnhub import RnnhubError
from rnnhub.data.timeseries.scaling import (
    compute_feature_statistics,
    match_columns,
    standardize_values,
    unstandardize_values,
)
from rnnhub.data.timeseries.table import NumberSettings, NumericTable, to_step_array
from rnnhub.nn.missing_values import fill_missing_values

nan = np.nan


def parse_cells(cells, **settings):
    table = NumericTable("t", {"v": np.array(cells, object)})
    return table.parse_numbers(["v"], NumberSettings(**settings))[:, 0].tolist()


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["1.5", " -2 ", "1e3", "1.234"], {}, [1.5, -2, 1000, 1.234]),
        (["1,5", "1.234", "1.234,5"], {}, [1.5, 1234, 1234.5]),
        (["1,234", "1,234.5", "$3", "(4)", "−5", "50%"], {}, [1234, 1234.5, 3, -4, -5, 0.5]),
        (["1 234,5", "1\u202f000", "2 €"], {}, [1234.5, 1000, 2]),
        (["1'234.5", "TRUE", False], {}, [1234.5, 1, 0]),
        (["－１２．５", "1.25-"], {}, [-12.5, -1.25]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["1,234"], {"decimal": "."}, [1234]),
        (["1.234", 1.234], {"decimal": ","}, [1234, 1.234]),
        (["", "NA", "n/a", "-", "#N/A", None, "NaN", 1], {}, [*[nan] * 7, 1]),
        (["-999.0", "1"], {"missing": ["-999"]}, [nan, 1]),
        (["1.234", np.float32(1.125)], {"decimal": ","}, [1234, 1.125]),
        (["98", "1.204"], {}, [98, 1.204]),
        (["-999.0", "off", "1"], {"missing": [-999, "OFF"]}, [nan, nan, 1]),
    ],
)
def test_parse_numbers_accepts_common_formats(cells, settings, expected):
    np.testing.assert_equal(parse_cells(cells, **settings), expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["12", "1,234"], "t row 2 has '1,234'.*data.decimal"),
        (["987", "1.204"], "t row 2 has '1.204'.*data.decimal"),
        (["98", "12.350"], "t row 2 has '12.350'.*data.decimal"),
        (["1,5", "2.5"], "t row 2 has '2.5' in 'v'.*data.decimal"),
        (["1", "broken"], "t row 2 has 'broken' in 'v'.*data.missing"),
        (["1", "inf"], "t row 2 has an infinite value"),
        (["1", [2]], "t row 2 has .* not a number"),
    ],
)
def test_parse_numbers_reports_invalid_cell(cells, message):
    with pytest.raises(RnnhubError, match=message):
        parse_cells(cells)


def test_parse_numbers_uses_one_decimal_mark_per_table():
    table = NumericTable("t", {"a": np.array(["1.234"], object), "b": np.array(["0,5"], object)})
    assert table.parse_numbers(["a", "b"], NumberSettings()).tolist() == [[1234, 0.5]]


def test_numeric_table_advises_delimiter_for_decimal_comma_column(tmp_path):
    (path := tmp_path / "t.csv").write_text("v\n3,5\n2,25\n")
    with pytest.raises(RnnhubError, match="data.delimiter=';'"):
        NumericTable.from_file(path, NumberSettings())
    settings = NumberSettings(delimiter=";")
    assert NumericTable.from_file(path, settings).parse_numbers(["v"], settings).tolist() == [[3.5], [2.25]]


def test_to_step_array_accepts_only_numeric_array_likes():
    masked = np.ma.array([1, 2], mask=[False, True])
    for values in [1, None], (1, nan), masked, torch.tensor([1, nan], dtype=torch.bfloat16), [[1], [None]]:
        np.testing.assert_equal(to_step_array(values, "x"), [[1], [nan]])
    for values in [[1], [1, 2]], ["a"], np.zeros((1, 1, 1)), [np.inf], np.array([1j]), np.array(["2020"], "M8[D]"):
        with pytest.raises(RnnhubError, match="^x "):
            to_step_array(values, "x")


def test_standardize_values_matches_scikit_learn_and_keeps_precision():
    values = np.random.default_rng(0).normal([1e10, 0, 0.1], [1, 1e-8, 0], (50, 3))
    values[::7, 1] = nan
    statistics = compute_feature_statistics("abc", [values[:20], values[20:]], "t")
    standardized = standardize_values(values, statistics, "t")
    np.testing.assert_allclose(standardized, StandardScaler().fit_transform(values), atol=1e-4)
    np.testing.assert_allclose(unstandardize_values(standardized, statistics), values, rtol=1e-6)
    assert [feature.gaps for feature in statistics] == [False, True, False]
    with pytest.raises(RnnhubError, match="'b' that is far beyond"):
        standardize_values(values + 1e3, statistics, "t")
    with pytest.raises(RnnhubError, match="no training values in 'b'"):
        compute_feature_statistics("abc", [values[:1]], "t")


def test_match_columns_matches_by_name_then_by_index():
    statistics = compute_feature_statistics(["Oil temp", "load"], [np.eye(2)], "t")
    assert match_columns(["LOAD", "x", "oil_temp"], statistics, "t") == [2, 0]
    assert match_columns(["0", "1"], statistics, "t") == [0, 1]
    assert match_columns(["other"], statistics[:1], "t") == [0]
    for names in ["a", "b"], ["0", "1", "2"], ["load"]:
        with pytest.raises(RnnhubError, match=r"but the model reads 2 columns \(Oil temp, load\)"):
            match_columns(names, statistics, "t")


@given(st.lists(st.tuples(*[st.sampled_from([nan, 1.0, 2.0, 3.0])] * 2), min_size=1, max_size=8))
def test_fill_missing_values_matches_pandas(rows):
    assert (
        fill_missing_values(torch.tensor([rows]))[0].tolist()
        == pd.DataFrame(rows).ffill().bfill().fillna(0).values.tolist()
    )
