import contextlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.data.columns import warn_once
from rnnhub.data.readers.forecasting import SeriesSettings, read_series
from rnnhub.data.timeseries.table import NumericTable, to_numeric_table

nan = np.nan


@pytest.fixture
def read_csv_series(tmp_path):
    def read_csv_series(text, **settings):
        (path := tmp_path / "t.csv").write_text(text, "utf-8")
        settings = SeriesSettings.parse(settings)
        return read_series(NumericTable.from_file(path, settings), settings)

    return read_csv_series


def make_dated_csv(*times):
    return "when;v\n" + "".join(f"{time};{index}\n" for index, time in enumerate(times))


def get_next_time(series):
    return series.time_grid.get_times(len(series.values), 1).astype(str)[0]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ("2024-02-27|2024-02-28", "2024-02-29"),
        ("2024/1/2|2024/1/3", "2024-01-04"),
        ("12/01/2024|13/01/2024", "2024-01-14"),
        ("1/12/24|1/13/24", "2024-01-14"),
        ("01.02.2024|02.02.2024", "2024-02-03"),
        ("2 Jan 2024|3 January 2024", "2024-01-04"),
        ("Jan 2, 2024|Wed, Jan 3rd, 2024", "2024-01-04"),
        ("02-Jan-24|03-Jan-24", "2024-01-04"),
        ("02/Jan/24|03/Jan/24", "2024-01-04"),
        ("2024-01-31 22:00-23:00|2024-01-31 23:00 - 24:00", "2024-02-01"),
        ("2024-01-31 09:00-11:00|2024-01-31 10:00-11:00", "2024-01-31 22:00:00+00:00"),
        ("2024-01-31 23:00|2024-01-31 24:00", "2024-02-01 01:00:00"),
        ("31.12.2023 24:00:00|01.01.2024 00:15:00", "2024-01-01 00:30:00"),
        ("2024-01-31 13:00 CST|2024-01-31 14:00 CST", "2024-01-31 15:00:00"),
        ("2024-10-27 01:00 CEST|2024-10-27 02:00 CEST|2024-10-27 02:00 CET", "2024-10-27 02:00:00+00:00"),
        ("2024-03-31 00:00 GMT|2024-03-31 02:00 BST", "2024-03-31 02:00:00+00:00"),
        ("3/10/2024 1:00 PM EST|3/13/2024 1:00 PM EDT", "2024-03-16 13:00:00"),
        ("31/12/21|31/12/22|31/12/23", "2024-12-31"),
        ("2023-W52|2024-W01", "2024-01-08"),
        ("2024-03-31 01:00 GMT+1|2024-03-31 03:00 GMT+0200 (Summer Time)", "2024-03-31 02:00:00+00:00"),
        ("2024年1月2日|2024年1月3日", "2024-01-04"),
        ("2024年1月|2024年2月", "2024-03-01"),
        ("1749-11|1749-12", "1750-01-01"),
        ("Nov-23|Dec-23", "2024-01-01"),
        ("11/2023|12/2023", "2024-01-01"),
        ("2023M11|2023M12", "2024-01-01"),
        ("2023-12-31|2024-01-31", "2024-02-29"),
        ("2023-12-15|2024-01-15|2024-02-15", "2024-03-15"),
        ("Q3 2023|2023-Q4", "2024-01-01"),
        ("2022-01-01|2023-01-01|2024-01-01", "2025-01-01"),
        ("2024-01-01|2024-01-29|2024-02-26", "2024-03-25"),
        ("1/13/2024 11:00 PM|1/14/2024 12:00 AM", "2024-01-14 01:00:00"),
        ("2024-03-31T01:00+01:00|2024-03-31T03:00+02:00", "2024-03-31 02:00:00+00:00"),
        ("2024-03-31T00:00+01:00|2024-04-01T00:00+02:00", "2024-04-02"),
        ("2024-01-01 00:00:00|2024-01-01 00:01:01|2024-01-01 00:02:01|2024-01-01 00:03:01", "2024-01-01 00:04:00"),
        ("|".join(pd.bdate_range("2024-01-01", periods=10).astype(str)), "2024-01-15"),
    ],
)
def test_read_series_parses_common_date_formats(read_csv_series, times, expected):
    series = read_csv_series(make_dated_csv(*times.split("|")))
    assert (series.columns, get_next_time(series)) == (("v",), expected)
    assert series.values[:, 0].tolist() == list(range(times.count("|") + 1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("date,v\n20240130,1\n20240131,2\n", "2024-02-01"),
        ("month,v\n202311,1\n202312,2\n", "2024-01-01"),
        ("Date,v\n45321,1\n45322,2\n", "2024-02-01"),
        ("year,v\n1999,1\n2000,2\n", "2001"),
        ("t,v\n0.1,1\n0.2,2\n0.3,3\n", "0.4"),
        ("Year,Month,v\n2023,11,1\n2023,12,2\n", "2024-01-01"),
        ("Date,Time,v\n2024-01-01,23:00,1\n2024-01-02,00:00,2\n", "2024-01-02 01:00:00"),
        ("date,v\n2024013122,1\n2024013123,2\n", "2024-02-01"),
        ("week,v\n202401,1\n202402,2\n", "2024-01-15"),
        ("Year,Week,v\n2023,52,1\n2024,1,2\n", "2024-01-08"),
        ("Quarter,Year,v\n3,2023,1\nQ4,2023,2\n", "2024-01-01"),
        ("date,hour,v\n2024-01-01,8,1\n2024-01-01,9,2\n", "2024-01-01 10:00:00"),
        ("timestamp,v\n1700000000,1\n1700000060,2\n", "1700000120"),
        (",v\n0,1\n1,2\n", "2"),
        ("v\n1\n2\n", "2"),
    ],
)
def test_read_series_parses_numeric_and_multi_column_times(read_csv_series, text, expected):
    series = read_csv_series(text)
    assert (series.columns, get_next_time(series)) == (("v",), expected)


@pytest.mark.parametrize("units", [",-,-", "-,-,-", "yyyy-mm-dd,°C,m3/s", ",(kW),"])
def test_read_series_skips_and_reports_row_of_units(read_csv_series, caplog, units):
    warn_once.cache_clear()
    series = read_csv_series(f"when,a,b\n{units}\n2024-01-01,1,\n2024-01-02,3,4\n")
    np.testing.assert_equal(series.values, [[1, nan], [3, 4]])
    assert get_next_time(series) == "2024-01-03"
    assert "t.csv line 2, a row of units" in caplog.text


def test_read_series_distinguishes_units_from_gap_and_header(read_csv_series):
    assert read_csv_series("a,b\n-,-\n1,2\n").values.tolist() == [[1, 2]]
    np.testing.assert_equal(read_csv_series("a,b\nNA,NA\n1,2\n").values, [[nan, nan], [1, 2]])
    np.testing.assert_equal(read_csv_series("t,v\n1,-\n2,5\n").values, [[nan], [5]])
    assert get_next_time(read_csv_series("Details,Values\ndate,v\n2024-01-01,1\n2024-01-02,2\n")) == "2024-01-03"


@pytest.mark.parametrize(
    ("name", "times", "expected"),
    [
        ("when", "45300|45301|45302", "2024-01-12"),
        ("when", "45292|45323|45352|45383|45413", "2024-06-01"),
        ("timestamp", "45304,375|45304,4166667|45304,4583333", "2024-01-13 12:00:00"),
    ],
)
def test_read_series_requires_serial_dates_setting_for_ambiguous_name(read_csv_series, name, times, expected):
    text = make_dated_csv(*times.split("|")).replace("when", name)
    with pytest.raises(RnnhubError, match=f"line 2 .* in '{name}', which may be .* 2024-01.* data.serial_dates=true"):
        read_csv_series(text)
    series = read_csv_series(text, serial_dates=True)
    assert (series.columns, get_next_time(series)) == (("v",), expected)
    assert read_csv_series(text, serial_dates=False).time_grid.seconds is None


def test_read_series_distinguishes_serial_dates_from_other_numbers(read_csv_series):
    assert read_csv_series("km,v\n45300,1\n45310,2\n45350,3\n45351,4\n").columns == ("km", "v")
    assert get_next_time(read_csv_series("t,v\n45300,1\n45301,2\n")) == "45302"
    assert get_next_time(read_csv_series("time,v\n12:00,1\n13:00,2\n")) == "50400.0"
    assert get_next_time(read_csv_series("Month,v\n45292,1\n45323,2\n")) == "2024-03-01"
    with pytest.raises(RnnhubError, match="data.serial_dates needs numbers from 20,000"):
        read_csv_series("t,v\n1,1\n2,2\n", serial_dates=True)


def test_read_series_matches_time_columns_by_name_in_any_order(read_csv_series):
    series = read_csv_series("Day,Month,Year,v\n1,11,2023,1\n2,11,2023,2\n", time_column=["Day", "Month", "Year"])
    assert get_next_time(series) == "2023-11-03"


@pytest.mark.parametrize(("layout", "days"), [("%y/%m/%d", 90), ("%y/%m/%d", 20), ("%b %d", 90)])
def test_read_series_does_not_parse_days_as_years(read_csv_series, layout, days):
    with pytest.raises(RnnhubError, match="line 2 .* seems to be a day"):
        read_csv_series(make_dated_csv(*pd.date_range("2024-01-01", periods=days).strftime(layout)))


@pytest.mark.parametrize(("dates", "line"), [("20240228|20240230", 3), ("240131|240201", 2), ("31012024|1022024", 2)])
def test_read_series_rejects_invalid_numeric_dates(read_csv_series, dates, line):
    with pytest.raises(RnnhubError, match=f"line {line} .* not a date"):
        read_csv_series(make_dated_csv(*dates.split("|")).replace("when", "date"))


@pytest.mark.parametrize(
    ("times", "expected"),
    [("22:00|23:00|00:00", [0, 1, 2]), ("20:00|01:00", [1, 0]), ("02:00|00:00|01:00", [1, 2, 0])],
)
def test_read_series_continues_time_of_day_past_midnight(read_csv_series, times, expected):
    assert read_csv_series(make_dated_csv(*times.split("|")).replace("when", "time")).values[:, 0].tolist() == expected


def test_read_series_uses_mean_step_for_rounded_and_jittered_times(read_csv_series):
    offsets_ms = np.arange(500) * 60_000 + np.random.default_rng(0).integers(0, 1000, 500)
    logged = read_csv_series(make_dated_csv(*pd.Timestamp("2024-01-01") + pd.to_timedelta(offsets_ms, "ms")))
    rounded = read_csv_series(make_dated_csv(*np.round(2000 + np.arange(500) / 12, 3)), time_column="when")
    assert logged.values[:, 0].tolist() == rounded.values[:, 0].tolist() == list(range(500))
    assert (logged.time_grid.seconds, rounded.time_grid.step) == (60, pytest.approx(1 / 12, rel=1e-4))


def test_read_series_reports_sum_over_incomplete_step():
    def get_notices(days):
        constant_series = pd.Series(1, pd.date_range("2023-01-01", periods=days))
        return read_series(
            to_numeric_table(constant_series, "t"), SeriesSettings(step="1MS", duplicates="sum")
        ).notices[1:]

    assert (get_notices(59), get_notices(95)) == ((), ("the last step sums only 5 rows of about 30",))


def test_read_series_requires_day_first_for_ambiguous_dates(read_csv_series):
    text = make_dated_csv("01/01/2024", "01/02/2024", "01/03/2024")
    with pytest.raises(RnnhubError, match="t.csv line 3 has '01/02/2024'.*data.day_first"):
        read_csv_series(text)
    assert [get_next_time(read_csv_series(text, day_first=first)) for first in (True, False)] == [
        "2024-04-01",
        "2024-01-04",
    ]


@pytest.mark.parametrize(
    ("times", "settings", "message"),
    [
        ("13/01/2024|01/14/2024", {}, "line 3 has '01/14/2024'.*data.day_first"),
        ("2024-02-28|2024-02-30", {}, "line 3 has '2024-02-30'"),
        ("2024-02-28|Mean", {}, "line 3 has 'Mean'"),
        ("2024-01-31 13:00 CET|2024-01-31 14:00 IST", {}, "line 3 has '2024-01-31 14:00 IST'"),
        ("2024-01-31 23:00|2024-01-31 24:30", {}, "line 3 has '2024-01-31 24:30'"),
        ("2024-02-28|today", {}, "line 3 has 'today'"),
        ("2024-02-28|", {}, "line 3 has no time"),
        ("2024-02-28", {}, "only one time"),
        ("2024-01-01|2024-01-02|2024-01-03|2204-01-04", {}, "line 5.*mistyped"),
        ("2024-01-01|2024-01-08|2024-01-15|2024-01-18|2024-01-25", {}, "line [56] .* between the steps.*data.step"),
        ("2024-01-01|2024-01-02|2024-01-02", {}, "line 4 has the time of t.csv line 3.*data.duplicates"),
        ("2024-01-01|2024-01-02", {"step": "1ns"}, "longer data.step"),
        ("2024-01-01|2024-01-02", {"step": "often"}, "Bad value 'often' for data.step"),
        ("2024-01-01|2024-01-02", {"step": "9" * 30 + "s"}, "Bad value .* for data.step"),
        *(("2024-01-01|2024-01-02", {"step": step}, "400 years") for step in ("9999YS", "99999999999D", "9999999W")),
        ("2024-01-01|2024-01-02", {"step": 2}, "data.step must be a frequency"),
    ],
)
def test_read_series_reports_invalid_times(read_csv_series, times, settings, message):
    with pytest.raises(RnnhubError, match=message):
        read_csv_series(make_dated_csv(*times.split("|")), **settings)


@pytest.mark.parametrize(
    ("first", "second"), [("1", "9" * 5000), ("1", "9" * 19), ("1", "-1e999"), ("1:00", "9" * 400 + ":00")], ids=len
)
def test_read_series_reports_overflowing_time(read_csv_series, first, second):
    with pytest.raises(RnnhubError, match=f"line 3 has '{second[:6]}"):
        read_csv_series(make_dated_csv(first, second), time_column="when")


def test_time_grid_rejects_integer_overflow(read_csv_series):
    with pytest.raises(RnnhubError, match="past the largest time"):
        read_csv_series("t;v\n1;1\n2;2\n", step=1e18).time_grid.get_times(1, 24)


def test_read_series_requires_empty_rows_setting_without_times(read_csv_series):
    for text in ("v\n1\n\n\n2\n3\n", 'v\n1\n""\n""\n2\n3\n'):
        with pytest.raises(RnnhubError, match="t.csv line 5 follows an empty row.*data.empty_rows"):
            read_csv_series(text)
        np.testing.assert_equal(read_csv_series(text, empty_rows="gap").values[:, 0], [1, nan, nan, 2, 3])
        assert read_csv_series(text, empty_rows="skip").values[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("text", ["Title,\n\nv,b\n1,0\n2,0\n3,0\n\n", "v\n\n1\n\n2\n\n3\n", 'v,note\n1,"a\nb"\n2,\n3,'])
def test_read_series_ignores_empty_rows_of_layout(read_csv_series, text):
    assert read_csv_series(text).values[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("layout", ["%m/%d/%Y", "%d/%m/%Y"])
@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("1959-01-01", periods=13, freq="MS"),
        pd.date_range("1959-11-01", periods=3, freq="MS"),
        pd.date_range("1959-01-01", periods=40, freq="MS").delete([7, 20]),
        pd.date_range("1959-01-01", periods=6, freq="QS"),
        pd.date_range("1959-02-01", periods=72, freq="h"),
    ],
    ids=["monthly", "across a year", "with gaps", "quarterly", "hourly"],
)
def test_read_series_infers_day_first_from_even_spacing(read_csv_series, times, layout):
    series = read_csv_series(make_dated_csv(*times.strftime(f"{layout} %H:%M")))
    assert series.time_grid.get_times(0, len(series.values))[~np.isnan(series.values[:, 0])].tolist() == times.tolist()


@pytest.mark.parametrize(
    "times",
    [
        "|".join(f"{month}/1/1959" for month in range(1, 13)),
        "1/1/1959|2/1/1959",
        "1/1/1959|2/1/1959|4/1/1959",
        "1/7/1959|1/7/1960|1/7/1961",
    ],
)
def test_read_series_requires_day_first_if_spacing_is_inconclusive(read_csv_series, times):
    with pytest.raises(RnnhubError, match="data.day_first"):
        read_csv_series(make_dated_csv(*times.split("|")))


def test_read_series_finds_date_column_below_empty_first_cell(read_csv_series):
    with pytest.raises(RnnhubError, match="line 2 has no time in 'when'"):
        read_csv_series(make_dated_csv("", "2024-01-02", "2024-01-03"))


@pytest.mark.parametrize("settings", [{}, {"step": "1D"}, {"columns": "y"}])
def test_read_series_refuses_long_format(read_csv_series, settings):
    text = "unique_id,ds,y\na,2024-01-01,1\na,2024-01-02,2\nb,2024-01-03,70\nb,2024-01-04,80\n"
    with pytest.raises(RnnhubError, match="2 series, which 'unique_id' identifies.*data.duplicates"):
        read_csv_series(text, **settings)
    assert read_csv_series(text, duplicates="sum", **settings).values[:, 0].tolist() == [1, 2, 70, 80]


@pytest.mark.parametrize("cell", ["12 kW", "3°C", "USD 5"])
def test_read_series_refuses_series_with_units_in_cells(read_csv_series, cell):
    with pytest.raises(RnnhubError, match="line 2 has .* in 'b', not a number.*data.columns"):
        read_csv_series(f"a,b\n1,{cell}\n2,{cell}\n")


TIMES = st.sampled_from(
    [
        *("2024-01-01", "2024-01-02 24:00", "2024-01-02 01:00 CET", "0001-01-01", "9999-12-31", "1/2/24", "Jan-24"),
        *("2024-W53", "2024Q5", "202401", "45000.5", "1", "2", "-1e308", "²", "25:61", "10:00-11:00", ""),
    ]
)


@given(st.lists(TIMES, min_size=1, max_size=3), st.sampled_from(["date", "week"]), st.sampled_from([None, 1.0, "1MS"]))
@example(["2024-01-01", "9999-12-31"], "date", None)
@example(["2024-01-01", "2024-01-01 00:00:00.000000001"], "date", None)
@example(["1", "1e400"], "date", None)
@example(["٢٠٢٤"], "date", None)
@example(["9" * 23], "date", 1.0)
@example(["2024-01-01", "2024-01-02 24:00"], "date", None)
def test_read_series_reads_or_rejects_any_times(times, name, step):
    table = NumericTable("t", {name: np.array(times, object), "v": np.ones(len(times))})
    with contextlib.nullcontext() if times == ["2024-01-01", "2024-01-02 24:00"] else contextlib.suppress(RnnhubError):
        series = read_series(table, SeriesSettings(step=step))
        assert series.time_grid.season >= 1
        assert series.time_grid.get_times(0, len(series.values) + 1).notna().all()


def test_read_series_handles_unsorted_duplicate_and_missing_rows(read_csv_series, caplog):
    series = read_csv_series(
        "shop,date,a,b\nx,2024-01-05,5,\nx,2024-01-01,1,2\nx,2024-01-02,2,3\nx,2024-01-01,1,\nx,2024-01-04,,6\n"
    )
    np.testing.assert_equal(series.values, [[1, 2], [2, 3], [nan, nan], [nan, 6], [5, nan]])
    assert "1 rows share a step" in series.notices[0]
    assert series.notices[1] == "4 of 10 values are missing (the first at 2024-01-03)"
    assert "Skipping 'shop'" in caplog.text


@pytest.mark.parametrize(("rule", "expected"), [("mean", 2), ("sum", 4), ("first", 1), ("last", 3)])
def test_read_series_aggregates_duplicates_by_setting(read_csv_series, rule, expected):
    np.testing.assert_equal(read_csv_series("t,v\n1,1\n2,\n1,3\n2,\n", duplicates=rule).values, [[expected], [nan]])


@pytest.mark.parametrize("step", ["6h", "1D", "1W", "1MS"])
def test_read_series_resampling_matches_pandas(step):
    random = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 10**7, 200), "s")
    values = pd.Series(random.random(200), times)
    series, expected = (
        read_series(to_numeric_table(values, "t"), SeriesSettings(step=step)),
        values.resample(step).mean(),
    )
    np.testing.assert_allclose(series.values[:, 0], expected)
    assert series.time_grid.get_times(0, len(expected)).equals(expected.index)


@given(
    st.sampled_from(
        [("15min", 96), ("h", 24), ("D", 7), ("B", 5), ("W", 52), ("MS", 12), ("ME", 12), ("QS", 4), ("YE", 1)]
    ),
    st.sampled_from([None, "Europe/Oslo"]),
    st.sets(st.integers(1, 38), max_size=8),
    st.randoms(),
)
def test_read_series_infers_frequency_from_shuffled_rows_with_gaps(spacing, zone, missing_steps, random):
    times = pd.date_range("2024-03-30", periods=43, freq=spacing[0], tz=zone)
    random.shuffle(remaining_steps := [step for step in range(40) if step not in missing_steps])
    series = read_series(to_numeric_table(pd.Series(remaining_steps, times[remaining_steps]), "t"), SeriesSettings())
    np.testing.assert_equal(series.values[:, 0], [nan if step in missing_steps else step for step in range(40)])
    assert series.time_grid.get_times(40, 3).tolist() == times[40:].tolist()
    assert series.time_grid.season == spacing[1]


def test_read_series_accepts_periods_nullable_numbers_and_date_column():
    frame = pd.DataFrame({"v": pd.array([1, None], "Int64")}, pd.period_range("2023-11", periods=2, freq="M"))
    for variant in frame, frame.to_timestamp().rename_axis("when").reset_index():
        series = read_series(to_numeric_table(variant, "t"), SeriesSettings())
        np.testing.assert_equal(series.values, [[1], [nan]])
        assert get_next_time(series) == "2024-01-01"


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.period_range("2024-01-01", periods=2, freq="W"), "2024-01-15"),
        (pd.to_timedelta([0, 30], "s"), "60.0"),
        (list(map(pd.Timestamp, ["2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00"])), "2024-03-31 02:00:00+00:00"),
        (pd.date_range("2018-11-02", periods=2, tz="America/Sao_Paulo"), "2018-11-04 01:00:00-02:00"),
        (pd.date_range("2024-10-25 02:30", periods=2, tz="Europe/Oslo"), "2024-10-27 02:30:00+02:00"),
        (pd.date_range("2261", periods=2, freq="YS", unit="ns"), "2263-01-01"),
        (pd.MultiIndex.from_product([[pd.Timestamp("2024")], [8, 9]], names=["date", "hour"]), "2024-01-01 10:00:00"),
    ],
)
def test_read_series_accepts_any_time_index_type(index, expected):
    assert get_next_time(read_series(to_numeric_table(pd.Series([1, 2], index), "t"), SeriesSettings())) == expected


def test_read_series_does_not_use_model_column_as_time():
    series = read_series(
        to_numeric_table(pd.DataFrame({"time": [3, 1, 2], "v": 0}), "t"), SeriesSettings(), ["time", "v"]
    )
    assert series.values[:, 0].tolist() == [3, 1, 2]
