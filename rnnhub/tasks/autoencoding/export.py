"""The ONNX graphs of an autoencoder: texts to vectors, vectors to the decoder's state, and a decoder step."""

import torch.nn.functional as F

from rnnhub.tasks.autoencoding.model import AutoencodingModel
from rnnhub.tasks.base.decoder_graphs import (
    flatten_decoder_state,
    get_decoder_metadata,
    make_sentence_inputs,
    make_start_outputs,
    make_step_graph,
)
from rnnhub.tasks.base.graphs import ExportSpec, GraphSpec, TensorSpec


def declare_graphs(model: AutoencodingModel) -> ExportSpec:
    axes = ("batch", model.config.vector_width)
    spec = TensorSpec(axes, "each sentence's unit vector", lambda sample, _: F.normalize(sample.sample_normal(axes)))
    vectors, start_outputs = {"vectors": spec}, make_start_outputs(model)
    graphs = {
        "model": GraphSpec(model.compute_vectors, make_sentence_inputs(model), vectors),
        "start": GraphSpec(lambda latent: flatten_decoder_state(model.start_decoder(latent)), vectors, start_outputs),
        "step": make_step_graph(model),
    }
    return ExportSpec(graphs, get_decoder_metadata(model))
