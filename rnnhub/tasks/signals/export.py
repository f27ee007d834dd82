"""The ONNX graph of a model for numeric sequences."""

from rnnhub.tasks.base.graphs import ExportSpec, GraphSpec, SampleInputs, TensorSpec, make_lengths_input
from rnnhub.tasks.signals.model import SignalsModel


def declare_graphs(model: SignalsModel) -> ExportSpec:
    config, output_axes = model.config, ("batch", len(model.output_names))
    input_axes = ("batch", "time", len(model.column_names))
    description = "(value - mean) / deviation for each column; NaN is a missing value"
    values = TensorSpec(input_axes, description, SampleInputs.sample_with_missing_values)
    inputs = {"values": values} | make_lengths_input("steps")
    if config.labels:
        outputs = {"probabilities": TensorSpec(output_axes, "the probability of each label")}
        graph = GraphSpec(lambda *x: model(*x).softmax(-1), inputs, outputs)
    else:
        outputs = {"targets": TensorSpec(output_axes, "(value - mean) / deviation for each target")}
        graph = GraphSpec(model, inputs, outputs)
    metadata = config.model_dump(include={"columns", "labels" if config.labels else "targets"})
    return ExportSpec({"model": graph}, metadata)
