"""Compares an exported graph in ONNX Runtime with PyTorch, at shapes other than the traced one."""

import os
from typing import Any

import numpy as np
import torch

from rnnhub.data.formats.files import summarize_error
from rnnhub.tasks.base.graphs import GraphSpec, SampleInputs, TensorSpecs
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.torch_internals import tree_leaves

# Each is (the rows' lengths, the padded length, a decoder's rows per source).
SHAPES = (([1], 1, 1), ([0], 1, 4), ([24], 24, 1), ([6, 6], 6, 3), ([4, 13, 1, 0, 7], 14, 1), ([123, 300], 300, 1))
TOLERANCE = 1e-3  # relative to max(|value|, 1)
MAX_ATTEMPTS = 3  # rounding may break a tie between two tags differently, but not for every sample

Arrays = dict[str, np.ndarray]


def verify_graph(name: str, content: bytes, graph: GraphSpec) -> dict[str, Any]:
    """Check that the ONNX file `content` computes `graph`, and return its entry for export.json."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # must be set before the import
    import onnxruntime

    options, max_difference = onnxruntime.SessionOptions(), 0.0
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # errors are raised anyway
    failure = f"Nothing was exported, as {name} failed its check"
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise RnnhubError(f"{failure}: {summarize_error(error)}.") from error
    for lengths, time, beams in SHAPES:
        for seed in range(1, MAX_ATTEMPTS + 1):
            inputs, expected = _make_test_case(graph, SampleInputs(lengths, time, beams, seed))
            try:
                actual = dict(zip(expected, session.run(list(expected), inputs), strict=True))
            except Exception as error:
                raise RnnhubError(f"{failure} at lengths {lengths}: {summarize_error(error)}.") from error
            if all(np.array_equal(actual[key], array) for key, array in expected.items() if array.dtype.kind == "i"):
                break
        for key, expected_array in expected.items():
            if mismatch := _describe_mismatch(actual[key], expected_array):
                raise RnnhubError(f"{failure} at lengths {lengths}: its output {key!r} {mismatch}.")
            max_difference = max(max_difference, _compute_max_difference(actual[key], expected_array))
    return {
        "inputs": _describe_tensors(graph.inputs, inputs),
        "outputs": _describe_tensors(graph.outputs, expected),
        "largest_difference": float(f"{max_difference:.1e}"),
    }


def _describe_tensors(specs: TensorSpecs, arrays: Arrays) -> dict[str, dict[str, object]]:
    return {
        name: {"type": str(arrays[name].dtype), "shape": spec.axes, "meaning": spec.description}
        for name, spec in specs.items()
    }


def _make_test_case(graph: GraphSpec, sample: SampleInputs) -> tuple[Arrays, Arrays]:
    """Return sampled inputs and PyTorch's outputs for them."""
    inputs = {name: spec.sampler(sample, spec.axes).contiguous() for name, spec in graph.inputs.items()}
    with torch.inference_mode():
        outputs = tree_leaves((graph.reference or graph.run)(*inputs.values()))
    expected = {name: output.numpy() for name, output in zip(graph.outputs, outputs, strict=True)}
    return {name: values.numpy() for name, values in inputs.items()}, expected


def _describe_mismatch(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype} {actual.shape}, but PyTorch's is {expected.dtype} {expected.shape}"
    if np.isnan(expected).any():
        return "holds NaN, in PyTorch too"
    difference, tolerance = _compute_max_difference(actual, expected), TOLERANCE if expected.dtype.kind == "f" else 0
    return None if difference <= tolerance else f"differs from PyTorch's by {difference:.2g}"


def _compute_max_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the maximum difference, in the unit of `TOLERANCE`. Equal infinities do not differ."""
    unequal = actual != expected
    with np.errstate(invalid="ignore"):
        differences = np.abs(actual[unequal] - expected[unequal]) / np.abs(expected[unequal]).clip(min=1)
    return float(differences.max(initial=0))
