"""A bidirectional LSTM without gradients: rnnhub against ONNX Runtime's LSTM operator, in float32 and in int8."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor

from benchmarks.layers import TOLERANCE, check_close, sample_lengths
from benchmarks.report import Row, summarize_speedups
from benchmarks.timing import measure_min_times
from rnnhub.kernels.cpu.gemm import bfloat16, quantization
from rnnhub.nn import Recurrent, int8

SIZES = (128, 256, 512)
BATCHES = {"batch 1": (1, 30), "ragged batch 32": (32, 50)}
ONNX_GATES = [0, 3, 1, 2]  # ONNX's gate order, as indices into torch's
CONTEXTS = {"float32": contextlib.nullcontext, "bfloat16": lambda: torch.autocast("cpu", torch.bfloat16), "int8": int8}
PEER = f"ONNX Runtime {onnxruntime.__version__}"


def save_onnx(layer: Recurrent, directory: Path) -> dict[str, Path]:
    """Save the LSTM operator alone in its native layout, without the nodes that an exporter adds."""

    def stack_weights(name: str) -> np.ndarray:
        directions = torch.stack([getattr(weights, name) for weights in layer.get_weights(0)]).detach()
        return directions.unflatten(1, (4, -1))[:, ONNX_GATES].flatten(1, 2).numpy()

    biases = np.hstack([stack_weights("bias_ih"), stack_weights("bias_hh")])
    weights = {"W": stack_weights("weight_ih"), "R": stack_weights("weight_hh"), "B": biases}
    size, value = layer.hidden_size, helper.make_tensor_value_info
    graph = helper.make_graph(
        [helper.make_node("LSTM", ["x", *weights, "lengths"], ["y"], direction="bidirectional", hidden_size=size)],
        "layer",
        [value("x", TensorProto.FLOAT, ["time", "batch", size]), value("lengths", TensorProto.INT32, ["batch"])],
        [value("y", TensorProto.FLOAT, ["time", 2, "batch", size])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    paths = {precision: directory / f"{precision}.onnx" for precision in ("float32", "int8")}
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), paths["float32"])
    quantize_dynamic(paths["float32"], paths["int8"], weight_type=QuantType.QInt8)
    assert [node.op_type for node in onnx.load(paths["int8"]).graph.node] == ["DynamicQuantizeLSTM"]
    return paths


def create_session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


@torch.inference_mode()
def time_implementations(
    layer: Recurrent, paths: dict[str, Path], batch: int, steps: int, seconds: float
) -> dict[str, float]:
    """Return seconds by implementation. The peer's time at each precision is the minimum over thread counts."""
    x, lengths = torch.randn(batch, steps, layer.input_size), sample_lengths(batch, steps)
    feed = {"x": x.transpose(0, 1).contiguous().numpy(), "lengths": lengths.int().numpy()}

    def run_in_context(context: Callable[[], Any]) -> Tensor:
        with context():
            return layer(x, lengths=lengths)[0]

    implementations = {
        f"rnnhub {precision}": functools.partial(run_in_context, context) for precision, context in CONTEXTS.items()
    }
    expected, thread_counts = layer(x, lengths=lengths)[0], sorted({1, torch.get_num_threads()})
    for run in implementations.values():
        check_close(run(), expected, TOLERANCE[torch.bfloat16])
    for precision, threads in itertools.product(paths, thread_counts):
        implementations[f"{precision} on {threads}"] = run = functools.partial(
            create_session(paths[precision], threads).run, None, feed
        )
        output = torch.from_numpy(run()[0]).permute(2, 0, 1, 3).flatten(2)
        check_close(output, expected, TOLERANCE[torch.float32 if precision == "float32" else torch.bfloat16])
    times = measure_min_times(implementations, seconds)
    print(layer.hidden_size, batch, steps, *(f"{name} {1e3 * time:.3f} ms" for name, time in times.items()), sep=", ")
    return times | {
        precision: min(times[f"{precision} on {threads}"] for threads in thread_counts) for precision in paths
    }


def measure_inference(quick: bool, directory: Path) -> Iterator[Row]:
    results: dict[str, list[dict[str, float]]] = {work: [] for work in BATCHES}
    for size in SIZES[:1] if quick else SIZES:
        layer = Recurrent("lstm", size, size, bidirectional=True).eval()
        paths = save_onnx(layer, directory)
        for work, shape in BATCHES.items():
            # Each measurement must last longer than the other implementation's idle threads spin.
            results[work].append(time_implementations(layer, paths, *shape, seconds=0.03 if quick else 0.45))
    reduced = "int8" if quantization.IS_SUPPORTED else "bfloat16"
    comparisons = [("float32", "float32", 1.5)]
    if quantization.IS_SUPPORTED or bfloat16.IS_SUPPORTED:
        comparisons += [(reduced, "float32", 2.5), (reduced, "int8", 1)]
    for (precision, peer_precision, target), work in itertools.product(comparisons, BATCHES):
        speedups = [times[peer_precision] / times[f"rnnhub {precision}"] for times in results[work]]
        yield summarize_speedups(f"{work}, {precision}", f"{PEER} {peer_precision}", speedups, target)
