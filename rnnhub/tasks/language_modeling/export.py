"""The ONNX graph of a language model, for both prompts and single steps."""

from rnnhub.tasks.base.graphs import (
    ExportSpec,
    GraphSpec,
    TensorSpec,
    make_state_inputs,
    make_state_outputs,
    make_text_inputs,
)
from rnnhub.tasks.language_modeling.model import LanguageModelingModel
from rnnhub.tasks.language_modeling.ngram import NgramModel
from rnnhub.utils.errors import RnnhubError


def declare_graphs(model: LanguageModelingModel | NgramModel) -> ExportSpec:
    if isinstance(model, NgramModel):
        raise RnnhubError("An n-gram model cannot be exported: ONNX has no operator for its tables of counts.")
    tokenizer, states = model.tokenizer, make_state_inputs(model.encoder.backbone)
    inputs = make_text_inputs(model, "the next token ids of each text, which starts with start_token") | states
    logits = TensorSpec(("batch", "time", tokenizer.size), "the next token's logits at each position")
    outputs = {"logits": logits} | make_state_outputs(states)
    graph = GraphSpec(lambda ids, lengths, *state: model(ids, lengths, state), inputs, outputs)
    return ExportSpec({"model": graph}, {"start_token": tokenizer.newline, "unknown_token": tokenizer.unknown_id})
