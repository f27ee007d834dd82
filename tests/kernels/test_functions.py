"""The vector functions against float64."""

import ctypes
from math import inf, nan

import numpy as np
import pytest

from rnnhub.kernels.cpu.cache import import_source
from rnnhub.kernels.cpu.simd import LANES

REFERENCES = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "maximum": lambda x: np.maximum(x, x[::-1]),
}
SOURCE = """
from numba import cfunc, int64, void
from rnnhub.kernels.cpu.functions import exp, log, maximum, sigmoid, softplus, tanh
from rnnhub.kernels.cpu.simd import LANES, float_pointer, load, store

@cfunc(void(float_pointer, float_pointer, float_pointer, int64), cache=True)
def apply(values, others, out, count):
    for j in range(0, count, LANES):
        x = load(values + j)
        results = exp(x), log(x), tanh(x), sigmoid(x), softplus(x), maximum(x, load(others + j))
        for index in range(len(results)):
            store(out + (index * count + j), results[index])
"""
MAGNITUDES = np.geomspace(1.2e-38, 3.4e38, 100_000)
EXPONENTS = np.concatenate([np.linspace(-87, 88, 200_000), MAGNITUDES[MAGNITUDES < 87], -MAGNITUDES[MAGNITUDES < 87]])
DOMAINS = {
    "exp": EXPONENTS,
    "log": np.concatenate([MAGNITUDES, np.linspace(0.5, 2, 100_000)]),
    "tanh": np.concatenate(
        [np.linspace(-10, 10, 200_000), MAGNITUDES[MAGNITUDES > 1e-35], -MAGNITUDES[MAGNITUDES > 1e-35]]
    ),
    "sigmoid": np.concatenate([EXPONENTS, MAGNITUDES]),
    "softplus": np.concatenate([EXPONENTS, MAGNITUDES]),
}


def evaluate_function(name, values):
    """Return the results of the vector function `name` and of its float64 reference."""
    x = np.tile(np.asarray(values, np.float32), LANES if len(values) < 100 else 1)
    x = x[: len(x) - len(x) % LANES]
    others, out = x[::-1].copy(), np.empty((len(REFERENCES), len(x)), np.float32)
    pointers = (array.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) for array in (x, others, out))
    import_source(SOURCE).apply.ctypes(*pointers, len(x))
    with np.errstate(all="ignore"):
        return out[list(REFERENCES).index(name)], REFERENCES[name](x.astype(np.float64))


@pytest.mark.parametrize("name", DOMAINS)
def test_function_relative_error_is_within_few_ulps(name):
    np.testing.assert_allclose(*evaluate_function(name, DOMAINS[name]), rtol=5e-7, atol=0)


@pytest.mark.parametrize("name", REFERENCES)
def test_function_matches_reference_at_special_values(name):
    actual, expected = evaluate_function(name, [nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, 200.0, -200.0, 3.4e38, -3.4e38])
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(actual, expected.astype(np.float32), rtol=5e-7, atol=0)


@pytest.mark.parametrize(("name", "bounds"), [("tanh", (-1, 1)), ("sigmoid", (0, 1))])
def test_activation_saturates_within_bounds(name, bounds):
    actual, _ = evaluate_function(name, np.concatenate([[-100, 100], np.linspace(-20, 20, 400_000)]))
    assert bounds[0] <= actual.min() <= actual.max() <= bounds[1]
    np.testing.assert_allclose(
        actual[:2], bounds, rtol=2e-7
    )  # without fused multiply-add, tanh stays just inside its bounds
