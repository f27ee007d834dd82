"""The forecasting DataModule: a time series, split by time."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from rnnhub.data.columns import Row
from rnnhub.data.formats.data_frame import is_data_frame
from rnnhub.data.loading.batching import LengthGroupedBatchSampler, ShardedLoader
from rnnhub.data.loading.dataset import Batch
from rnnhub.data.readers.forecasting import SeriesSettings, TimeSeries, read_series
from rnnhub.data.split_source import RowSource, SplitSource
from rnnhub.data.timeseries.scaling import (
    FeatureStatistics,
    compute_feature_statistics,
    match_columns,
    standardize_values,
)
from rnnhub.data.timeseries.sources import open_series_splits, read_numeric_table
from rnnhub.data.timeseries.table import to_numeric_table, to_step_array
from rnnhub.tasks.forecasting.windows import WindowDataset
from rnnhub.training.datamodule import EVALUATION_BATCH_SIZE, TaskDataModule
from rnnhub.training.preprocessing.encoding import HasInputSpec, InputSpec
from rnnhub.training.preprocessing.splits import SPLITS, DataSettings
from rnnhub.utils.errors import RnnhubError

MAX_BATCH_VALUES = 2**22  # in evaluation


class ForecastingDataSettings(DataSettings, SeriesSettings):
    batching_fields: ClassVar[set[str]] = DataSettings.batching_fields | {"season"}

    validation_fraction: float = Field(0.2, ge=0, lt=1, description="The fraction of steps held out for validation.")
    test_fraction: float = Field(
        0.0, ge=0, lt=1, description="The fraction of steps, at the end, held out for testing."
    )
    split_steps: tuple[PositiveInt, NonNegativeInt, NonNegativeInt] | None = Field(
        None, description="The train, validation and test sizes in steps, instead of the fractions."
    )
    season: PositiveInt | None = Field(
        None,
        description="The naive forecast's period in steps; if null, a day, a week or a year by the spacing, or 1 "
        "without dates.",
    )


class CachedSeries(NamedTuple):
    """The cached form of a `TimeSeries`."""

    values: np.ndarray
    columns: list[str]
    warnings: list[str]
    season: int
    step_seconds: float | None
    start_time: str
    end_time: str  # of the step after the last


class ForecastingDataModule(TaskDataModule):
    """`source` may also be a data frame, or an array of shape (time,) or (time, columns).

    A row for `module.collate` has a "history" and the "future" that follows it, each such a frame or array.
    """

    settings_class, input_column = ForecastingDataSettings, "history"
    config_fields = ("columns", "window", "horizon", "value_count")

    def open_sources(self, source: Any, config: str | None = None) -> dict[str, SplitSource]:
        return open_series_splits(source, config)

    def read_records(self, source: SplitSource) -> Iterator[TimeSeries]:
        yield read_series(read_numeric_table(source, self.settings), self.settings)

    def load_series(self, source_split: str) -> CachedSeries:
        def fill(directory: Path) -> None:
            (series,) = self.read_records(self.sources[source_split])
            ends = (str(series.time_grid.get_times(step, 1)[0]) for step in (0, len(series.values)))
            metadata = [series.columns, series.notices, series.time_grid.season, series.time_grid.seconds, *ends]
            np.save(directory / "values.npy", series.values)
            (directory / "metadata.json").write_text(json.dumps(metadata), "utf-8")

        directory = self.get_cache_entry(source_split, ("series",), fill)
        return CachedSeries(np.load(directory / "values.npy"), *json.loads((directory / "metadata.json").read_bytes()))

    @property
    def split_steps(self) -> tuple[int, int, int] | None:
        return self.settings.split_steps or getattr(self.corpus, "split_steps", None)

    @property
    def has_holdout(self) -> bool:
        return super().has_holdout and not self.split_steps

    @property
    def splits(self) -> list[str]:
        fractions = self.split_steps or (1, self.settings.validation_fraction, self.settings.test_fraction)
        sliced_splits = {
            split for split, fraction in zip(SPLITS, fractions, strict=True) if fraction and "train" in self.sources
        }
        return [split for split in SPLITS if split in self.sources or split in sliced_splits]

    def get_step_range(self, split: str) -> tuple[int, int]:
        """Return the split's start and end index in its source."""
        source_split, settings = self.get_source_split(split), self.settings
        total = len(self.load_series(source_split).values)
        if source_split != "train":
            return 0, total
        fractions = {"validation": settings.validation_fraction, "test": settings.test_fraction}
        holdout_sizes = [
            0 if name in self.sources else int(np.ceil(total * fraction - 1e-9)) for name, fraction in fractions.items()
        ]
        sizes = self.split_steps or (total - sum(holdout_sizes), *holdout_sizes)
        if sum(sizes) > total or sizes[0] < 1:
            setting = "data.split_steps" if self.split_steps else "data.validation_fraction and data.test_fraction"
            raise RnnhubError(f"{self.get_split_name(split)} has {total:,} steps, which is too few for {setting}.")
        return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))[SPLITS.index(split)]

    def count_rows(self, split: str) -> int:
        """Count the split's steps, including any that are held out for validation."""
        start, end = self.get_step_range(split)
        return (self.get_step_range("validation")[1] if split == "train" and self.has_holdout else end) - start

    def get_feature_statistics(self) -> tuple[FeatureStatistics, ...]:
        series = self.load_series(self.get_source_split("train"))
        start, end = self.get_step_range("train")
        return compute_feature_statistics(series.columns, [series.values[start:end]], self.get_split_name("train"))

    def get_dataset(self, split: str, model: HasInputSpec, training: bool = False) -> WindowDataset:  # type: ignore[override]
        """Return the split's windows. Their histories include the steps before the split, even in a preceding file."""
        config = self.create_input_spec(model).config
        source_split, name = self.get_source_split(split), self.get_split_name(split)
        series, (start, end) = self.load_series(source_split), self.get_step_range(split)
        blocks, earliest = [_standardize_series(series, config.columns, name)[:end]], series
        previous_splits = [other for other in SPLITS[: SPLITS.index(source_split)] if other in self.sources]
        for previous_split in reversed(previous_splits):
            has_test_steps = previous_split == "train" and "test" in self.splits and "test" not in self.sources
            if (previous := self.load_series(previous_split)).end_time == earliest.start_time and not has_test_steps:
                blocks.insert(0, _standardize_series(previous, config.columns, self.sources[previous_split].name))
                start, earliest = start + len(previous.values), previous
        season = self.settings.season or series.season
        windows = WindowDataset(np.concatenate(blocks), start, config.window, config.horizon, season, training)
        if not len(windows):
            raise RnnhubError(f"{name} has too few values in its {split} split to forecast one from another.")
        ranges = [self.get_step_range(other) for other in self.splits if self.get_source_split(other) == source_split]
        used = sum(last - first for first, last in ranges)
        unused = len(series.values) - used if self.settings.split_steps else 0
        for message in [*series.warnings, *[f"data.split_steps leaves {unused:,} steps unused"] * bool(unused)]:
            self.warn_once(f"{name}: {message}.")
        return windows

    def create_loader(
        self, split: str, model: HasInputSpec, *, training: bool = False, **sharding: Any
    ) -> ShardedLoader:
        windows = self.get_dataset(split, model, training)
        max_batch_size = max(1, min(EVALUATION_BATCH_SIZE, MAX_BATCH_VALUES // model.config.value_count))
        batch_size = self.get_batch_size(len(windows)) if training else max_batch_size
        seed = self.settings.seed if training else None
        sampler = LengthGroupedBatchSampler(np.ones(len(windows), int), batch_size, batch_size, seed)
        return ShardedLoader(windows, sampler, windows.target_counts.take, **sharding)

    def iter_records(self, split: str) -> Iterator[np.ndarray]:
        """Yield the series up to and including each step of the split."""
        values, (start, end) = self.load_series(self.get_source_split(split)).values, self.get_step_range(split)
        return (values[: step + 1] for step in range(max(1, start), end))

    def get_sample(self, record: np.ndarray) -> tuple[Any, str]:
        return record[:-1], " ".join(f"{value:g}" for value in record[-1])

    def get_text(self, record: np.ndarray) -> str:
        return f"the first {len(record) - 1:,} steps"

    get_caption = get_text

    def get_pipeline_input(self, row: Row, spec: InputSpec) -> Any:
        return _get_steps(row, "history")

    def encode_batch(self, source: RowSource, spec: InputSpec) -> Batch:
        """Each row is one window. Steps of its future beyond the horizon are ignored."""
        config, windows = spec.config, []
        names = [column.name for column in config.columns]
        for row in source.iter_rows(self.settings):
            tables = (to_numeric_table(_get_steps(row, key), row.location) for key in ("history", "future"))
            history, future = (read_series(table, self.settings, names) for table in tables)
            blocks = [_standardize_series(series, config.columns, row.location) for series in (history, future)]
            start, season = len(history.values), self.settings.season or history.time_grid.season
            values = np.concatenate(blocks)[: start + config.horizon]
            dataset = WindowDataset(values, start, config.window, config.horizon, season, False)
            if not len(dataset):
                raise RnnhubError(f"{row.location} needs an observed value in both its history and its future.")
            windows.append(dataset.get_batch(np.zeros(1, int)))
        batch = {column: torch.cat([window[column] for window in windows]) for column in windows[0]}
        return batch | {"weight": 1 / (~batch["future"].isnan()).sum()}

    def encode_records(self, records: list[Any], context: Any) -> NoReturn:
        raise TypeError("Windows overlap, so they are sliced from the series and not encoded one by one.")


def _get_steps(row: Row, key: str) -> Any:
    if (values := row.cells.get(key)) is None:
        raise RnnhubError(f'{row.location} has no "{key}": values of shape (time,) or (time, columns).')
    return values if is_data_frame(values) else to_step_array(values, row.location)


def _standardize_series(
    series: CachedSeries | TimeSeries, statistics: tuple[FeatureStatistics, ...], name: str
) -> np.ndarray:
    return standardize_values(series.values[:, match_columns(series.columns, statistics, name)], statistics, name)
