import functools
import io
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import mean_absolute_error, mean_squared_error

import rnnhub
from rnnhub import RnnhubError
from rnnhub.data.columns import warn_once
from rnnhub.tasks.forecasting.config import ForecastingConfig
from rnnhub.tasks.forecasting.latent import LatentAutoregression
from rnnhub.tasks.forecasting.metrics import IntervalWidths
from rnnhub.tasks.forecasting.model import LEVELS
from tests.helpers import make_data_module, make_quiet_trainer, make_tiny_module, run_cli
from tests.synthetic.numeric import make_waves, to_comparable

KINDS = ["rnn", "linear", "mlp", "latent"]
SHAPE = {"window": 14, "horizon": 4, "segment": 2, "centre": "last"}
NOISE = 0.2
MIN_MSE = NOISE**2 / (0.5 + NOISE**2)


@functools.cache
def get_trained_module(kind):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = make_tiny_module("forecasting", kind=kind, lr=0.01, **SHAPE)
        data = make_data_module("forecasting", make_waves(1000, 0, NOISE), validation_fraction=0.4, batch_size=32)
        make_quiet_trainer(max_epochs=20 if kind == "latent" else 8).fit(module, data)
    return module


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    get_trained_module("rnn").save_pretrained(path := tmp_path_factory.mktemp("forecaster"))
    return path


@pytest.fixture(scope="module")
def forecast(model_directory):
    return rnnhub.pipeline(model_directory)


@pytest.mark.parametrize("kind", KINDS)
def test_forecaster_beats_seasonal_naive_with_calibrated_intervals(kind):
    module, new = get_trained_module(kind), make_waves(1500, 1, NOISE)
    report = module.score(make_data_module("forecasting", {"test": new}), "test")
    assert 0.9 * MIN_MSE < report["mse"] < report["naive_mse"]
    assert 0.87 < report["coverage_90"] < 0.93

    starts = range(20, 1400, 9)
    for level in 0.5, 0.85:
        frames = pd.concat(rnnhub.pipeline(module.model)([new[start - 14 : start] for start in starts], level=level))
        covered = new.sales[frames.index].between(frames.sales_lower, frames.sales_upper)
        assert covered.mean() == pytest.approx(level, abs=0.07)


def test_evaluate_scores_pipeline_forecasts_at_observed_steps(model_directory, forecast):
    series = make_waves(60, 2, NOISE)
    series.iloc[[20, 21, 40], 0] = np.nan
    series.iloc[30] = np.nan
    report = rnnhub.evaluate(model_directory, series.drop(series.index[30]))
    frames = pd.concat(forecast([series[:origin] for origin in range(14, 57)]))
    truth, naive = series.loc[frames.index], series.ffill().shift(7).loc[frames.index]
    deviations, observed_mask = [column.deviation for column in forecast.model.config.columns], truth.notna().to_numpy()
    true_values, predicted, naive_values = (
        (frame[["sales", "margin"]] / deviations).to_numpy()[observed_mask] for frame in (truth, frames, naive)
    )
    assert report["rows"] == 43
    assert report["mse"] == pytest.approx(mean_squared_error(true_values, predicted), rel=1e-3)
    assert report["naive_mae"] == pytest.approx(mean_absolute_error(true_values, naive_values), rel=1e-3)
    assert report["columns"]["sales"]["mae"] == pytest.approx((truth.sales - frames.sales).abs().mean(), rel=1e-3)
    assert report["columns"]["sales"]["support"] == 43 * 4 - 4 * 4
    covered = sum(truth[name].between(frames[f"{name}_lower"], frames[f"{name}_upper"]).sum() for name in truth)
    assert report["coverage_90"] == pytest.approx(covered / observed_mask.sum())


def test_held_out_rows_do_not_affect_statistics_or_weights():
    def fit_model(series):
        torch.manual_seed(0)
        module = make_tiny_module("forecasting", **SHAPE)
        make_quiet_trainer(max_epochs=1).fit(module, make_data_module("forecasting", series, split_steps=[60, 20, 20]))
        return module.model

    series = make_waves(100)
    first, *others = (fit_model(series + 5 * (np.arange(100) >= start)[:, None]) for start in (100, 80, 60, 59))
    assert [column.mean for column in first.config.columns] == pytest.approx(series[:60].mean().tolist())
    same_weights = [torch.equal(first.network.head.weight, other.network.head.weight) for other in others]
    assert same_weights == [True, True, False]
    assert [torch.equal(first.widths, other.widths) for other in others] == [True, False, False]


def test_split_reads_earlier_history_but_forecasts_own_steps():
    series, model = make_waves(100), get_trained_module("linear").model
    fraction_split = make_data_module("forecasting", series, validation_fraction=0.2, test_fraction=0.1)
    files = make_data_module("forecasting", {"train": series[:70], "validation": series[70:90], "test": series[90:]})
    for split, (first, last) in {"train": (14, 66), "validation": (70, 86), "test": (90, 96)}.items():
        one, other = (next(iter(data.create_loader(split, model))) for data in (fraction_split, files))
        torch.testing.assert_close(one, other)
        sales = one["future"][:, 0, 0] * model.config.columns[0].deviation + model.config.columns[0].mean
        assert sales.tolist() == pytest.approx(series.sales[first : last + 1].tolist())
    disjoint_data = make_data_module("forecasting", series[:50], test=series[70:])
    assert len(disjoint_data.get_dataset("test", model)) == 30 - 14 - 4 + 1


@pytest.mark.parametrize("kind", ["rnn", "latent"])
def test_loss_skips_missing_values_with_finite_gradients(kind):
    model, history, future = get_trained_module(kind).model.eval(), torch.randn(3, 14, 2), torch.randn(3, 4, 2)
    history[0, :5], history[1, :, 0], future[:, 2:] = torch.nan, torch.nan, torch.nan
    gradients = torch.autograd.grad(model.compute_loss(history, future), list(model.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)
    if kind == "rnn":
        assert model.compute_loss(history, future).item() == pytest.approx(
            (model(history).values - future).abs().nansum().item()
        )


def test_elbo_bounds_likelihood_and_tightens_with_training():
    config = ForecastingConfig(window=2, horizon=1, segment=1, hidden_size=8, latent_size=1, dropout=0)
    network, x, future = LatentAutoregression(config), torch.zeros(4000, 2, 1), torch.full((4000, 1, 1), 0.3)
    with torch.no_grad():  # makes the emission depend on z
        network.transition.layers[2].bias[1] = 3
        network.emission.layers[2].weight[0] *= 2
        z, previous = network._encode_window(x[:1])
        prior, grid = network.transition(z, z, previous), torch.linspace(-12, 12, 4001)[:, None]
        emitted = network._compute_emission(grid, previous.expand(len(grid), 1))
    density = stats.norm.pdf(grid, prior.mean, prior.stddev) * stats.norm.pdf(0.3, emitted.mean, emitted.stddev)
    exact = -np.log(np.trapezoid(density[:, 0], grid[:, 0]))
    before = network.compute_negative_elbo(x, future).item() / len(x)
    optimizer = torch.optim.Adam(network.filter.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        network.compute_negative_elbo(x[:256], future[:256]).backward()
        optimizer.step()
    after = network.compute_negative_elbo(x, future).item() / len(x)
    assert exact - 0.03 < after < exact + 0.1 < before
    samples = network.sample(x[:1], 100_000)
    assert ((samples - 0.3).abs() < 0.03).float().mean().item() / 0.06 == pytest.approx(np.exp(-exact), rel=0.1)


def test_interval_widths_equal_error_quantiles():
    ratios = torch.randn(3000, 2, 3).abs() * torch.tensor([0.1, 1, 50])
    ratios[1000:, 0], ratios[20:, 1, 2], ratios[:, 1, 0] = torch.nan, torch.nan, torch.nan
    widths = IntervalWidths(2, 3, torch.full((2, 1, len(LEVELS)), 999.0))
    for part in ratios.split(700):
        widths.update(part)
    actual = widths.compute()
    np.testing.assert_allclose(actual[0], np.nanquantile(ratios[:, 0], LEVELS, axis=0).T, rtol=0.05)
    assert (actual[1, 2] == 999).tolist() == [False] * 6 + [True]  # 20 errors cannot estimate the 99% quantile
    assert (actual[1, 0] == 999).all()


def test_forecast_has_future_dates_and_ordered_bounds(tmp_path, forecast):
    history = make_waves(30, 3)
    result = forecast(history, steps=10)
    assert result.index.equals(pd.date_range("2020-01-31", periods=10))
    assert list(result) == [name + end for name in ("sales", "margin") for end in ("", "_lower", "_upper")]
    assert ((result.sales_lower < result.sales) & (result.sales < result.sales_upper)).all()
    assert (result.sales - make_waves(40, 3).sales).abs().max() < 5
    assert (result.sales_upper - result.sales)[3:].is_monotonic_increasing

    history.sample(frac=1, random_state=0).iloc[:, ::-1].to_csv(tmp_path / "h.csv", date_format="%d/%m/%Y")
    for equivalent in (
        tmp_path / "h.csv",
        history.reset_index().assign(note="x"),
        history.to_numpy(),
        history.values.tolist(),
    ):
        np.testing.assert_array_equal(forecast(equivalent), result[:4])
    assert forecast(history.to_numpy()).index.tolist() == [30, 31, 32, 33]


@pytest.mark.parametrize("kind", ["rnn", "latent"])
def test_forecast_is_batch_and_thread_invariant(kind):
    pipeline, histories = (
        rnnhub.pipeline(get_trained_module(kind).model, batch_size=4),
        [make_waves(3 + 4 * n, n) for n in range(6)],
    )
    unbatched = [pipeline(history) for history in histories]
    np.testing.assert_allclose(pipeline(histories[::-1]), unbatched[::-1], atol=1e-3)
    np.testing.assert_allclose(list(itertools.islice(pipeline(itertools.cycle(histories)), 6)), unbatched, atol=1e-3)
    with ThreadPoolExecutor(3) as pool:
        assert to_comparable(pool.map(pipeline, histories)) == to_comparable(unbatched)
    assert pipeline([]) == []


def test_latent_samples_center_on_forecast(forecast):
    pipeline, history = rnnhub.pipeline(get_trained_module("latent").model), make_waves(30, 3, NOISE)
    paths = pipeline.sample(history, 2000)
    np.testing.assert_allclose(paths.mean(0)[:, 0], pipeline(history).sales, atol=0.5)
    assert 0.5 < paths.std(0)[:, 0].mean() / (10 * NOISE) < 2
    assert [np.array_equal(pipeline.sample(history, 2000, seed), paths) for seed in (0, 1)] == [True, False]
    with pytest.raises(RnnhubError, match="model.kind=latent"):
        forecast.sample(history)


def test_forecast_is_nonnegative_for_nonnegative_history():
    counts = (make_waves(100).sales - 100).clip(lower=0)
    (module := make_tiny_module("forecasting", **SHAPE)).build_model(make_data_module("forecasting", counts))
    pipeline = rnnhub.pipeline(module.model)
    assert pipeline(counts, level=0.99).min().min() == 0
    assert pipeline(counts - 1, level=0.99).min().min() < 0


@pytest.mark.parametrize(
    ("history", "options", "message"),
    [
        (make_waves(20), {"steps": 0}, "steps"),
        (make_waves(20), {"steps": 401}, "100 times the horizon of 4"),
        (make_waves(20), {"level": 90}, "level"),
        (make_waves(20), {"dayfirst": True}, "Did you mean 'data.day_first'"),
        (make_waves(20).sales, {}, r"has 1 column \(sales\), but the model reads 2"),
        (make_waves(20)[:0], {}, "no rows"),
        (make_waves(20).assign(sales=[1] + [None] * 19), {}, "no value of 'sales' in its last 14 steps"),
        (make_waves(20).set_axis(pd.date_range("9980", periods=20, freq="YS")), {}, "after the year 9999"),
        ("nowhere.csv", {}, "No such file"),
        ({"a": 1}, {}, "must be a history"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pipeline_rejects_invalid_requests(forecast, history, options, message):
    with pytest.raises(RnnhubError, match=message):
        forecast(history, **options)


def test_pipeline_warns_on_out_of_distribution_history(forecast, caplog):
    warn_once.cache_clear()
    forecast(make_waves(20))
    assert not caplog.text
    forecast((make_waves(20) * 50).set_axis(pd.date_range("2020", periods=20, freq="h")))
    assert "01:00:00 long, but the model was trained on steps of 1 days" in caplog.text
    assert "fine-tune" in caplog.text


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (make_waves(20) / 1000, "its values are far"),
        (make_waves(20).rename(columns={"sales": "price"}), "'price' is taken for 'sales'"),
        (make_waves(20).reindex(make_waves(23).index), "its last 3 steps are empty"),
    ],
    ids=["small", "renamed", "unfilled"],
)
def test_pipeline_warns_on_rescaled_renamed_or_unfilled_history(caplog, history, message):
    (module := make_tiny_module("forecasting", **SHAPE)).build_model(
        make_data_module("forecasting", make_waves(100).sales)
    )
    warn_once.cache_clear()
    rnnhub.pipeline(module.model)(history.iloc[:, :1])
    assert message in caplog.text


def test_pipeline_rejects_array_with_extra_column():
    (module := make_tiny_module("forecasting", **SHAPE)).build_model(
        make_data_module("forecasting", make_waves(100).to_numpy())
    )
    assert len(rnnhub.pipeline(module.model)(np.ones((20, 2)), steps=np.int64(2))) == 2
    with pytest.raises(RnnhubError, match="has 3 columns, but the model reads 2"):
        rnnhub.pipeline(module.model)(np.ones((20, 3)))


@pytest.mark.parametrize("kind", ["rnn", "latent"])
def test_forecast_keeps_constant_column(kind):
    history = make_waves(100).assign(rate=0.0019)
    (module := make_tiny_module("forecasting", kind=kind, **SHAPE)).build_model(
        make_data_module("forecasting", history)
    )
    pipeline = rnnhub.pipeline(module.model)
    assert pipeline(history, steps=6).rate.tolist() == [0.0019] * 6
    assert pipeline(history.assign(rate=history.margin)).rate.nunique() == pipeline(history).sales.nunique() == 4


def test_validation_history_excludes_test_steps():
    series, model = make_waves(100), get_trained_module("linear").model

    def get_validation_history(training):
        data = make_data_module("forecasting", training, validation=series[70:], test_fraction=0.1)
        return next(iter(data.create_loader("validation", model)))["history"]

    torch.testing.assert_close(
        get_validation_history(series[:70]), get_validation_history(series[:70] + 5 * (np.arange(70) >= 63)[:, None])
    )


def test_split_steps_reports_unused_steps(caplog):
    data = make_data_module("forecasting", make_waves(100), validation=make_waves(30, 1), split_steps=[60, 20, 10])
    data.get_dataset("train", get_trained_module("linear").model)
    assert "data.split_steps leaves 30 steps unused" in caplog.text


def test_short_series_raises_or_warns(caplog):
    with pytest.raises(RnnhubError, match="4 steps to train on, but model.horizon is 4"):
        make_tiny_module("forecasting", **SHAPE).build_model(make_data_module("forecasting", make_waves(5)))
    with pytest.raises(RnnhubError, match="too few for data.split_steps"):
        make_tiny_module("forecasting").build_model(
            make_data_module("forecasting", make_waves(50), split_steps=[40, 10, 10])
        )
    make_quiet_trainer(max_epochs=1).fit(
        module := make_tiny_module("forecasting", **SHAPE), make_data_module("forecasting", make_waves(9))
    )
    assert "the intervals will be rough" in caplog.text
    assert rnnhub.pipeline(module.model)(make_waves(9)).notna().all().all()


def test_finetuning_accepts_new_columns_and_units(tmp_path, model_directory):
    series = pd.concat([make_waves(200, seed, NOISE) for seed in (4, 5)], axis=1).set_axis(list("abcd"), axis=1) * 1e4
    entry = rnnhub.finetune(model_directory, series, tmp_path / "tuned", {"trainer.max_epochs": 8})
    assert entry.scores["data frame validation mse"] < entry.scores["data frame validation naive_mse"]
    assert rnnhub.pipeline(tmp_path / "tuned")(series).shape == (4, 12)

    (joint := make_tiny_module("forecasting", joint=True)).build_model(make_data_module("forecasting", make_waves(50)))
    with pytest.raises(RnnhubError, match="keeps its columns: sales, margin"):
        joint.build_model(make_data_module("forecasting", series))


def test_cli_predicts_evaluates_and_describes_forecaster(tmp_path, model_directory, forecast):
    (history := make_waves(12, 3)).to_csv(path := tmp_path / "h.csv", date_format="%d/%m/%Y")
    assert "data.day_first" in run_cli("predict", model_directory, "--input", path).err
    arguments = ["predict", model_directory, "data.day_first=true", "decoding.steps=6", "decoding.level=0.8"]
    cli_frame = pd.read_csv(io.StringIO(run_cli(*arguments, "--input", path).out), index_col="date", parse_dates=True)
    pd.testing.assert_frame_equal(cli_frame, forecast(history, steps=6, level=0.8), check_freq=False)
    lines = run_cli(*arguments, "--json", stdin=path.read_bytes()).out.splitlines()
    assert json.loads(lines[0]) == {"date": "2020-01-13", **cli_frame.iloc[0]}
    assert run_cli(*arguments, path, path).out.count(f"{path},2020-01-") == 12
    assert "Did you mean 'decoding.steps'" in run_cli("predict", model_directory, path, "decoding.step=2").err
    scores, _, _, header, *rows = run_cli("evaluate", model_directory, path, "data.day_first=true").out.splitlines()
    assert scores.split()[::2] == ["mse", "mae", "naive_mse", "naive_mae", "coverage_90", "loss", "rows"]
    assert [line.split()[0] for line in (header, *rows)] == ["column", "sales", "margin"]
    assert "forecast: 4 steps, from the last 14" in run_cli("info", model_directory).out


@pytest.mark.parametrize(
    ("corpus", "starts", "missing"),
    [
        ("etth1", ["2017-06-26", "2017-10-24", "2018-02-21"], 0),
        ("monthly_sunspots", ["1896-01-01", "1940-01-01", "1984-01-01"], 0),
        ("daily_min_temperatures", ["1987-01-01", "1989-01-01", "1991-01-01"], 2),
    ],
)
def test_corpus_splits_start_at_documented_dates(corpora, corpus, starts, missing):
    data = rnnhub.ForecastingDataModule(corpus)
    (series,) = data.read_records(data.sources["train"])
    assert [series.time_grid.get_times(data.get_step_range(split)[1], 1)[0] for split in data.splits] == list(
        map(pd.Timestamp, starts)
    )
    assert np.isnan(series.values).sum() == missing


def test_plot_shows_history_forecast_and_interval(tmp_path, model_directory, forecast):
    history = make_waves(40, 3)
    figure, expected = forecast.plot(history, steps=6, level=0.8), forecast(history, steps=6, level=0.8)
    assert [text.get_text() for text in figure.legends[0].texts] == ["history", "forecast", "80% interval"]
    for panel, name in zip(figure.axes, history, strict=True):
        past, future = (line.get_ydata().tolist() for line in panel.lines)
        assert (panel.get_title("left"), past, future) == (name, history[name][-24:].tolist(), expected[name].tolist())
        assert set(panel.collections[0].get_paths()[0].vertices[:, 1]) == {
            *expected[f"{name}_lower"],
            *expected[f"{name}_upper"],
        }

    history.to_csv(path := tmp_path / "h.csv")
    assert run_cli("predict", model_directory, path, "--plot", tmp_path / "h.svg").out.count("\n") == 5
    assert "<svg" in (tmp_path / "h.svg").read_text("utf-8")
    assert "one history" in run_cli("predict", model_directory, path, path, "--plot", tmp_path / "h.svg").err


def test_forecast_sunspots_beats_naive_and_follows_cycle():
    (entry,) = [entry for entry in rnnhub.list_models("forecasting") if entry.name == "forecast-sunspots"]
    assert entry.scores["monthly_sunspots test mse"] < 0.5 * entry.scores["monthly_sunspots test naive_mse"]
    assert 0.85 <= entry.scores["monthly_sunspots test coverage_90"] <= 0.95
    cycles = 55 - 50 * np.cos(2 * np.pi * np.arange(400) / 132)
    rising, falling = rnnhub.pipeline(entry.name)([cycles[:280], cycles[:345]])
    assert rising.Sunspots.iloc[-1] > cycles[279] + 20
    assert falling.Sunspots.iloc[-1] < cycles[344] - 20
