"""Matching of input columns to a model's features, and standardization with the training statistics."""

from collections.abc import Iterable, Sequence

import numpy as np
from pydantic import Field, PositiveFloat

from rnnhub.data.columns import find_matching_columns
from rnnhub.data.timeseries.table import are_index_names
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings

MAX_Z_SCORE = 1e9  # squares of larger values overflow in training
OUTLIER_Z_SCORE = 20  # values beyond it are almost certainly from another distribution


class FeatureStatistics(Settings):
    """Statistics of one column in the training rows."""

    name: str = Field(description="Column name.")
    mean: float = Field(description="Mean, in the column's unit.")
    deviation: PositiveFloat = Field(description="Standard deviation, in the column's unit; 1 for a constant column.")
    least: float = Field(description="Minimum, in the column's unit.")
    gaps: bool = Field(description="Whether any value was missing.")

    @property
    def is_constant(self) -> bool:
        return self.least == self.mean


def compute_feature_statistics(
    names: Sequence[str], blocks: Iterable[np.ndarray], location: str
) -> tuple[FeatureStatistics, ...]:
    """Compute each column's statistics over all `blocks` of shape (steps, len(names)), ignoring NaN."""
    values = np.concatenate(list(blocks))
    is_missing = np.isnan(values)
    for (index,) in np.argwhere(is_missing.all(0)):
        raise RnnhubError(f"{location} has no training values in {names[index]!r}. Omit it from data.columns.")
    with np.errstate(over="ignore", invalid="ignore"):
        means, deviations, minima = np.nanmean(values, 0), np.nanstd(values, 0), np.nanmin(values, 0)
    for (index,) in np.argwhere(~np.isfinite(deviations)):
        raise RnnhubError(f"{location} has values in {names[index]!r} whose variance overflows float64.")
    is_constant = minima == np.nanmax(values, 0)
    means[is_constant], deviations[is_constant] = minima[is_constant], 1  # any computed deviation is rounding error
    rows = zip(names, means.tolist(), deviations.tolist(), minima.tolist(), is_missing.any(0).tolist(), strict=True)
    return tuple(FeatureStatistics(**dict(zip(FeatureStatistics.model_fields, row, strict=True))) for row in rows)


def match_columns(names: Sequence[str], features: Sequence[FeatureStatistics], location: str) -> list[int]:
    """Return each feature's index in `names`. Unnamed columns, and a single column, match by position."""
    expected = [feature.name for feature in features]
    all_matches = [[name] if name in names else find_matching_columns(names, [name]) for name in expected]
    if all(all_matches):
        if len(names) == len(expected) or not are_index_names(names):
            return [names.index(matches[0]) for matches in all_matches]
    elif len(names) == len(expected) and (len(names) == 1 or are_index_names(names) or are_index_names(expected)):
        return list(range(len(names)))
    raise RnnhubError(
        f"{location} has {_describe_columns(names)}, but the model reads {_describe_columns(expected)}. "
        "Select or rename the columns, or fine-tune the model."
    )


def _describe_columns(names: Sequence[str]) -> str:
    count = f"{len(names)} column{'s' * (len(names) != 1)}"
    return count if are_index_names(names) else f"{count} ({', '.join(names):.200})"


def standardize_values(values: np.ndarray, features: Sequence[FeatureStatistics], location: str) -> np.ndarray:
    """Return float32 z-scores of shape (..., columns). Casting last preserves a small change in a large value."""
    z_scores = (values - np.array([feature.mean for feature in features])) / [feature.deviation for feature in features]
    for *_, index in np.argwhere(np.abs(z_scores) > MAX_Z_SCORE):
        raise RnnhubError(f"{location} has a value in {features[index].name!r} that is far beyond the training range.")
    return z_scores.astype(np.float32)


def unstandardize_values(z_scores: np.ndarray, features: Sequence[FeatureStatistics]) -> np.ndarray:
    """Invert `standardize_values`."""
    return z_scores * np.array([feature.deviation for feature in features]) + [feature.mean for feature in features]
