"""The ONNX graph of a sentence encoder."""

from rnnhub.tasks.base.graphs import ExportSpec, GraphSpec, TensorSpec, make_text_inputs
from rnnhub.tasks.embedding.model import EmbeddingModel


def declare_graphs(model: EmbeddingModel) -> ExportSpec:
    vectors = TensorSpec(("batch", model.config.vector_size), "each text's unit vector; zeros for an empty text")
    return ExportSpec({"model": GraphSpec(model, make_text_inputs(model), {"vectors": vectors})})
