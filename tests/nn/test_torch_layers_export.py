"""The cases in which the drop-in layers run torch's own operator: tracing, export and float64."""

import io

import pytest
import torch

from rnnhub.kernels import reference
from tests.kernels.parity import assert_close
from tests.nn.test_torch_layers import LAYERS, OPTIONS, compute_results, make_layers

pytestmark = pytest.mark.filterwarnings(
    "ignore:LSTM with projections is not supported with oneDNN",
    "ignore::DeprecationWarning",
    "ignore::torch.jit.TracerWarning",
)


@pytest.mark.parametrize("name", LAYERS)
def test_traced_layer_accepts_other_batch_sizes_and_lengths(name):
    layer, expected = make_layers(name, **OPTIONS["deep"])
    traced, x = torch.jit.trace(layer, torch.randn(3, 6, 5)), torch.randn(2, 9, 5)
    torch.testing.assert_close(traced(x), expected.float()(x))


@pytest.mark.filterwarnings("ignore:Exporting a model to ONNX with a batch_size")
@pytest.mark.parametrize("name", ["tanh", "gru", "lstm"])
def test_onnx_layer_accepts_other_lengths(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    (layer, expected), file, x = make_layers(name), io.BytesIO(), torch.randn(9, 3, 5)
    torch.onnx.export(layer, (x[:6],), file, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "time"}})
    output = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(output), expected.float()(x)[0])


@pytest.mark.filterwarnings("ignore:The tensor attributes self._flat_weights")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_exported_layer_is_one_torch_operator(name, strict):
    (layer, expected), x = make_layers(name), torch.randn(6, 3, 5)
    program = torch.export.export(layer, (x,), strict=strict)
    assert [str(node.target) for node in program.graph.nodes].count(f"aten.{name}.input") == 1
    torch.testing.assert_close(program.module()(x), expected.float()(x))


@pytest.mark.parametrize("name", LAYERS)
def test_float64_layer_runs_the_reference_loop_only_on_request(monkeypatch, name):
    layer, expected = make_layers(name, **OPTIONS["deep"])
    expected_results = compute_results(expected, "unsorted")
    monkeypatch.setenv("RNNHUB_BACKEND", "reference")
    assert_close(compute_results(layer.double(), "unsorted"), expected_results, 1e-12)
    monkeypatch.delattr(reference, "run_layer")
    with pytest.raises(AttributeError, match="run_layer"):
        compute_results(layer, "unsorted")
    monkeypatch.delenv("RNNHUB_BACKEND")
    assert_close(compute_results(layer, "unsorted"), expected_results, 1e-12)
