import contextlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import rnnhub
from rnnhub import RnnhubError
from rnnhub.data.readers.forecasting import SeriesSettings, read_series
from rnnhub.data.timeseries.table import NumericTable, to_numeric_table

DAYS = pd.bdate_range(end="2023-02-24", periods=300, name="Date")


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "t.csv"

    def read_text(text, **settings):
        path.write_text(text, "utf-8")
        return read_series(NumericTable.from_file(path, parsed := SeriesSettings.parse(settings)), parsed)

    return read_text


def make_prices(*levels):
    columns = pd.MultiIndex.from_product(levels, names=["Price", "Ticker"])
    return pd.DataFrame(100.5 + np.arange(300 * len(columns)).reshape(300, -1) % 17, DAYS, columns)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((f"{first}\n5\n6\n", [[float(first)], [5], [6]]) for first in ("1", "58", "0.0", "-3.5", "nan")),
        ("5.5,5.5\n1.5,2\n", [[5.5, 5.5], [1.5, 2]]),
        ("NA,2.5\n1,2\n", [[np.nan, 2.5], [1, 2]]),
        ("2020-01-01,5\n2020-01-02,6\n", [[5], [6]]),
        ("1 Jan 2020,NA\n2 Jan 2020,6\n", [[np.nan], [6]]),
        ("ABC,2020-01-01,5\nABC,2020-01-02,6\n", [[5], [6]]),
    ],
)
def test_table_keeps_first_row_without_header(read_text, text, expected):
    np.testing.assert_equal(read_text(text).values, expected)


@pytest.mark.parametrize("text", ["0\n5\n6\n", "0,1\n1,5\n2,3\n", "2020,2021\n5,6\n7,8\n", "5,5\n1,2\n3,4\n"])
def test_table_requires_header_setting_for_ambiguous_first_row(read_text, text):
    with pytest.raises(RnnhubError, match="column names or values.*data.header=false"):
        read_text(text)
    assert [len(read_text(text, header=header).values) for header in (False, 1, True)] == [3, 2, 2]


@pytest.mark.parametrize("cell", ["inf", "#DIV/0!"])
def test_table_does_not_take_invalid_first_value_for_name(read_text, cell):
    with pytest.raises(RnnhubError, match="line 1 has"):
        read_text(f"{cell}\n5\n6\n")


def test_table_advises_delimiter_for_decimal_commas_without_header(read_text):
    text = "2024-01-01;1,5\n2024-01-02;2,5\n"
    with pytest.raises(RnnhubError, match="data.delimiter=';'"):
        read_text(text)
    assert read_text(text, delimiter=";").values.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize(("column_count", "index"), [(1, True), (2, True), (3, False)])
def test_table_accepts_pandas_default_names(read_text, column_count, index):
    values = np.random.default_rng(0).random((4, column_count))
    np.testing.assert_allclose(read_text(pd.DataFrame(values).to_csv(index=index)).values, values)


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ((["Close", "Volume"], ["ABC"]), ("Close", "Volume")),
        ((["Close"], ["600519"]), ("Close",)),
        ((["ABC"], ["Open", "Close"]), ("Open", "Close")),
        ((["Close", "Open"], ["A", "B"]), ("Close A", "Close B", "Open A", "Open B")),
    ],
)
def test_table_joins_header_levels(read_text, levels, expected):
    frame = make_prices(*levels)
    sources = [read_text(frame.to_csv()), read_series(to_numeric_table(frame, "frame"), SeriesSettings())]
    if levels[1] != ["600519"]:  # without the row of index names, a numeric ticker is a row without a time
        sources.append(read_text(frame.reset_index().to_csv(index=False)))
    for series in sources:
        assert series.columns == expected
        assert series.time_grid.get_times(0, 300).tolist() == DAYS.tolist()
        np.testing.assert_equal(series.values, frame.to_numpy())


def test_table_skips_several_rows_of_units(read_text):
    series = read_text("TIMESTAMP,Wind,Rain\nTS,m/s,mm\n,Avg,Tot\n2024-01-01,1,2\n2024-01-02,3,4\n")
    assert (series.columns, series.values.tolist()) == (("Wind", "Rain"), [[1, 2], [3, 4]])


CELLS = st.sampled_from(["", "-", "0", "1", "2.5", "NA", "a", "a (2)", "Date", "2024-01-01", "2024-01-02"])


@given(st.integers(1, 3).flatmap(lambda width: st.lists(st.lists(CELLS, min_size=width, max_size=width), max_size=6)))
@example([["a"], ["2.5"]])
def test_table_reads_or_refuses_any_grid(read_text, grid):
    with contextlib.nullcontext() if grid == [["a"], ["2.5"]] else contextlib.suppress(RnnhubError):
        series = read_text("\n".join(map(",".join, grid)))
        assert series.values.shape[1] == len(set(series.columns))


def test_forecast_continues_dates_below_yfinance_header(tmp_path):
    (prices := make_prices(["Close", "Volume"], ["ABC"])).to_csv(path := tmp_path / "prices.csv")
    assert path.read_text().startswith("Price,Close,Volume\nTicker,ABC,ABC\nDate,,\n2022-01-03,")
    forecast = rnnhub.pipeline("forecast-sunspots")
    for source in (path, prices):
        assert forecast(source, columns="Close", steps=1).index.tolist() == [pd.Timestamp("2023-02-27")]


@pytest.mark.parametrize("settings", [{}, {"columns": ["Sunspots", "flux"]}])
def test_forecast_refuses_series_that_it_would_omit(settings):
    forecast, history = rnnhub.pipeline("forecast-sunspots"), pd.DataFrame({"Sunspots": [50.0] * 9, "flux": 70})
    with pytest.raises(RnnhubError, match="'flux'") as error:
        forecast(history, **settings)
    assert "data.columns" in str(error.value)
    assert forecast(history, columns="Sunspots").equals(forecast(history[["Sunspots"]]))


@pytest.mark.parametrize("layout", ["2020/1/{}", "2020-1-{}", "2020M{}"])
@pytest.mark.parametrize("gap_index", [0, 1, 4])
def test_table_keeps_unpadded_dates_before_an_early_gap(read_text, layout, gap_index):
    expected = np.where(np.arange(12) == gap_index, np.nan, np.arange(12.0))
    frame = pd.DataFrame({"date": [layout.format(index + 1) for index in range(12)], "sales": expected})
    series = read_text(frame.to_csv(index=False))
    assert (series.columns, series.time_grid.get_times(0, 1).tolist()) == (("sales",), [pd.Timestamp("2020-01-01")])
    np.testing.assert_equal(series.values[:, 0], expected)
