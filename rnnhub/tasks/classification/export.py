"""The ONNX graph of a text classifier."""

from torch import Tensor

from rnnhub.nn.hierarchy import fixed_segments
from rnnhub.tasks.base.graphs import ExportSpec, GraphSpec, TensorSpec, make_text_inputs
from rnnhub.tasks.classification.model import ClassificationModel


def declare_graphs(model: ClassificationModel) -> ExportSpec:
    config, inputs = model.config, make_text_inputs(model)
    if config.segments == "sentences":
        del inputs["lengths"]
        inputs["segment_lengths"] = TensorSpec(
            ("batch", "sentences"),
            "the number of ids in each sentence, padded with zeros",
            lambda sample, _: fixed_segments(sample.lengths, sample.sizes["batch"] + 1),
        )

    def run_graph(ids: Tensor, lengths: Tensor) -> Tensor:
        logits = model(ids, lengths.sum(1), lengths) if config.segments == "sentences" else model(ids, lengths)
        return model.compute_probabilities(logits)

    description = "each label's independent probability" if config.multi_label else "the distribution over labels"
    outputs = {"probabilities": TensorSpec(("batch", len(config.labels)), description)}
    return ExportSpec({"model": GraphSpec(run_graph, inputs, outputs)}, {"labels": config.labels})
