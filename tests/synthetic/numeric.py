"""Tiny learnable data for the tasks with numeric inputs."""

import numpy as np
import pandas as pd

NUMERIC_TASKS = ("signals", "forecasting")
# With these settings, a series has as many windows in each split as another task's file has rows.
TINY_FORECASTER = {"window": 8, "horizon": 1, "segment": 4, "centre": "none"}
FORECASTING_SETTINGS = {"validation_fraction": 0.085}
SHAPES = {"falling": -1, "flat": 0, "rising": 1}


def make_ramps(rows, seed=0):
    """Return (sequences, labels). The first column's slope determines the label, and the second is noise."""
    rng, labels = np.random.default_rng(seed), [list(SHAPES)[row % 3] for row in range(rows)]
    sequences = [rng.normal(0, 0.1, (rng.integers(3, 9), 2)) + np.array([20, 0]) for _ in labels]
    for sequence, label in zip(sequences, labels, strict=True):
        sequence[:, 0] += SHAPES[label] * np.linspace(0, 2, len(sequence))
    return sequences, labels


def make_long_table(sequences, targets, answer="label"):
    pairs = enumerate(zip(sequences, targets, strict=True))
    rows = [(f"s{name}", time, *step, target) for name, (steps, target) in pairs for time, step in enumerate(steps)]
    return pd.DataFrame(rows, columns=["id", "time", "level", "noise", answer])


def make_waves(steps, seed=0, noise=0.05):
    """Return two daily series with a weekly cycle."""
    rng = np.random.default_rng(seed)
    angles = 2 * np.pi * (np.arange(steps)[:, None] + rng.integers(7, size=2)) / 7
    values = (np.sin(angles) + rng.normal(0, noise, angles.shape)) * [10, 0.1] + [100, -3]
    return pd.DataFrame(values, pd.date_range("2020-01-01", periods=steps, name="date"), ["sales", "margin"])


def write_signals_data(directory, rows=120, seed=0):
    make_long_table(*make_ramps(rows, seed)).to_csv(path := directory / f"ramps-{seed}.csv", index=False)
    return path


def write_forecasting_data(directory, rows=120, seed=0):
    make_waves(rows + TINY_FORECASTER["window"], seed).to_csv(path := directory / f"waves-{seed}.csv")
    return path


def make_numeric_inputs(task, texts):
    """Return one input per text. For signals, a blank text yields an empty sequence."""
    if task == "forecasting":
        return [make_waves(20, seed) for seed in range(len(texts))]
    return [
        steps if text.strip() else steps[:0] for text, steps in zip(texts, make_ramps(len(texts), 1)[0], strict=True)
    ]


def to_comparable(results):
    """Convert data frames to dicts, because `==` on data frames is elementwise."""
    return [result.to_dict() if isinstance(result, pd.DataFrame) else result for result in results]
