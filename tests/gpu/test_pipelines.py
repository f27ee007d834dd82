"""Every pipeline gives the CPU's results on a GPU."""

import numpy as np
import pandas as pd
import pytest

import rnnhub
from benchmarks.model_index import sample_input
from tests.helpers import MODEL_TYPES, get_tiny_model_directory, make_inputs

pytestmark = pytest.mark.usefixtures("backend")
TEXTS = ["we saw Ada near Oslo .", "", "great", "Die alte Katze ja so"]


def assert_same_results(actual, expected):
    """Assert that strings and integers are equal and that floats are close."""
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, atol=1e-4)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same_results(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_results(*pair)
    elif isinstance(expected, float | np.ndarray):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", [entry.name for entry in rnnhub.list_models()])
def test_bundled_pipeline_matches_the_cpu(name):
    cpu_pipeline, gpu_pipeline = rnnhub.pipeline(name), rnnhub.pipeline(name, device="cuda")
    sample, _ = sample_input(cpu_pipeline.model)
    inputs = [sample, sample[: len(sample) // 2], sample * 3] if isinstance(sample, str) else [sample, sample]
    assert_same_results(gpu_pipeline(sample), cpu_pipeline(sample))
    assert_same_results(gpu_pipeline(inputs), cpu_pipeline(inputs))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_trained_pipeline_matches_the_cpu(model_type):
    inputs = make_inputs("language_modeling" if model_type == "ngram" else model_type, TEXTS)
    expected = rnnhub.pipeline(get_tiny_model_directory(model_type))(inputs)
    assert_same_results(rnnhub.pipeline(get_tiny_model_directory(model_type), device="cuda")(inputs), expected)
    for precision in ("bfloat16", "float16"):
        pipeline = rnnhub.pipeline(get_tiny_model_directory(model_type), device="cuda", precision=precision)
        assert len(pipeline(inputs)) == len(expected)
