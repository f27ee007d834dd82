"""Traces a `GraphSpec` into the bytes of an ONNX file."""

import functools
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import compose, helper, numpy_helper
from torch import Tensor, nn

from rnnhub.exporting.substitutes import LOOP_DOMAIN, Loop, SubstitutionMode
from rnnhub.hub.serialization import SCALE_SUFFIX
from rnnhub.tasks.base.graphs import Axes, GraphSpec, SampleInputs
from rnnhub.utils.torch_internals import tree_leaves

OPSET = 17  # the first with layer normalization


class _GraphModule(nn.Module):
    """Wraps `run` in a module, so that the weights of `model` keep their names."""

    def __init__(self, run: Callable[..., Any], model: nn.Module | None) -> None:
        super().__init__()
        self.model, self.mode = model, SubstitutionMode()
        self.run = functools.partial(run)  # a module would be registered, and give the weights a second name

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with self.mode:
            return tuple(tree_leaves(self.run(*inputs)))


def to_onnx(model: nn.Module, graph: GraphSpec, quantized_weights: dict[str, np.ndarray]) -> bytes:
    """Trace `graph`, which runs `model`. `quantized_weights`, from `serialize_weights`, are stored in that form."""
    sample = SampleInputs([11, 5, 8], time=11, beams=2, seed=0)
    inputs = [spec.sampler(sample, spec.axes) for spec in graph.inputs.values()]
    axes = {name: spec.axes for name, spec in graph.inputs.items()}
    # Folding would rearrange the weights, after which they could not be found by name.
    proto = _trace_module(_GraphModule(graph.run, model), inputs, axes, list(graph.outputs), fold=not quantized_weights)
    for values, specs in ((proto.graph.input, graph.inputs), (proto.graph.output, graph.outputs)):
        for value in values:
            spec, dtype = specs[value.name], value.type.tensor_type.elem_type
            value.CopyFrom(helper.make_tensor_value_info(value.name, dtype, spec.axes, spec.description))
    _store_quantized_weights(proto.graph, quantized_weights)
    return proto.SerializeToString()


def _trace_module(
    module: _GraphModule, inputs: Sequence[Tensor], axes: dict[str, Axes], outputs: list[str], fold: bool = True
) -> onnx.ModelProto:
    """Use the TorchScript exporter, because the Dynamo one fixes the length of chained recurrent layers."""
    dynamic_axes = {name: {i: axis for i, axis in enumerate(axes[name]) if isinstance(axis, str)} for name in axes}
    # The tracer warns about every shape check. Verification at other shapes detects a size that became constant.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs),
            file := io.BytesIO(),  # type: ignore[arg-type]
            dynamo=False,
            input_names=list(axes),
            output_names=outputs,
            dynamic_axes=dynamic_axes,
            opset_version=OPSET,
            do_constant_folding=fold,
            autograd_inlining=False,
        )
    proto = onnx.load_from_string(file.getvalue())
    for node in proto.graph.node:
        if node.domain == LOOP_DOMAIN:
            _complete_scan(node, module.mode.loops[node.attribute.pop().i])
    del proto.opset_import[1:], proto.graph.value_info[:]
    return proto


def _complete_scan(node: onnx.NodeProto, loop: Loop) -> None:
    """Trace the loop's step separately as the node's body, because traces cannot nest."""
    axes: dict[str, Axes] = {f"input_{index}": ("batch",) for index in range(len(loop.arguments))}
    names = [f"output_{index}" for index in range(len(node.output))]
    body = _trace_module(_GraphModule(loop.step, None), loop.arguments, axes, names).graph
    body = compose.add_prefix_graph(body, f"{node.output[0]}/")
    for value in (*body.input, *body.output):
        value.type.tensor_type.ClearField("shape")
    inputs, outputs = len(node.input) - 1, len(node.output) - 1  # excluding the carry
    scan_axes: dict[str, Any] = {"scan_input_axes": [1] * inputs, "scan_output_axes": [1] * outputs}
    node.CopyFrom(helper.make_node("Scan", node.input, node.output, body=body, num_scan_inputs=inputs, **scan_axes))


def _store_quantized_weights(graph: onnx.GraphProto, quantized_weights: dict[str, np.ndarray]) -> None:
    """Store the quantized weights, with nodes that dequantize them. A runtime folds those when it loads."""
    for weight in list(graph.initializer):
        name, key = weight.name, weight.name.removeprefix("model.")
        if key not in quantized_weights:
            continue
        weight.CopyFrom(numpy_helper.from_array(quantized_weights[key], f"{name}:stored"))
        scales = quantized_weights.get(key + SCALE_SUFFIX)
        cast_name = name if scales is None else f"{name}:widened"
        if scales is not None:
            graph.initializer.append(numpy_helper.from_array(scales, name + SCALE_SUFFIX))
            graph.node.insert(0, helper.make_node("Mul", [cast_name, name + SCALE_SUFFIX], [name]))
        graph.node.insert(0, helper.make_node("Cast", [weight.name], [cast_name], to=onnx.TensorProto.FLOAT))
