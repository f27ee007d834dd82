"""The ONNX graphs of a translation model: the encoder, and a decoder step."""

from rnnhub.tasks.base.decoder_graphs import (
    flatten_decoder_state,
    get_decoder_metadata,
    make_sentence_inputs,
    make_start_outputs,
    make_step_graph,
)
from rnnhub.tasks.base.graphs import ExportSpec, GraphSpec
from rnnhub.tasks.translation.model import TranslationModel


def declare_graphs(model: TranslationModel) -> ExportSpec:
    inputs, outputs = make_sentence_inputs(model), make_start_outputs(model)
    start = GraphSpec(lambda *source: flatten_decoder_state(model.encode(*source)), inputs, outputs)
    return ExportSpec({"start": start, "step": make_step_graph(model)}, get_decoder_metadata(model))
