"""The exported form of a decoder: its initial state as plain tensors, and the graph of one step."""

from typing import Any

from torch import Tensor

from rnnhub.models.decoder import DecoderState
from rnnhub.models.seq2seq import Seq2SeqModel
from rnnhub.nn.attention import AttentionMemory
from rnnhub.tasks.base.graphs import (
    Axes,
    GraphSpec,
    SampleInputs,
    TensorSpec,
    TensorSpecs,
    make_ids_input,
    make_state_inputs,
    make_state_outputs,
    make_text_inputs,
)

_CONSTANT = "constant across steps"


def make_sentence_inputs(model: Seq2SeqModel) -> TensorSpecs:
    return make_text_inputs(model, "the token ids of each sentence with one space before every word, then end_token", 1)


def get_decoder_metadata(model: Seq2SeqModel) -> dict[str, int]:
    tokenizer, max_length = model.tokenizer, model.config.max_length
    return {"end_token": tokenizer.newline, "unknown_token": tokenizer.unknown_id, "max_length": max_length}


def make_start_outputs(model: Seq2SeqModel) -> TensorSpecs:
    """Return the specs of `flatten_decoder_state`'s tensors, named like the step graph's inputs."""
    specs = _make_state_specs(model, "batch") | _make_source_specs(model)
    return {name: TensorSpec(spec.axes, f"the first step's {name}") for name, spec in specs.items()}


def flatten_decoder_state(state: DecoderState) -> list[Tensor]:
    memory_tensors = [tensor for memory in state.memories for tensor in (memory.keys, memory.values)]
    return [*state.backbone_state, state.summary, *memory_tensors, *(memory.mask for memory in state.memories[:1])]


def make_step_graph(model: Seq2SeqModel) -> GraphSpec:
    states = _make_state_specs(model, "rows")

    def run_step(tokens: Tensor, *tensors: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        summary, *memory_tensors = tensors[len(states) :]
        memories = [
            AttentionMemory(memory_tensors[index], memory_tensors[index + 1], memory_tensors[-1])
            for index in range(0, len(memory_tensors) - 1, 2)
        ]
        logits, state = model.step(tokens, DecoderState(tensors[: len(states)], summary, memories))
        return logits, state.backbone_state

    description = "each row's last token, initially end_token. Every source has the same number of consecutive rows"
    logits = TensorSpec(("rows", model.tokenizer.size), "the logits of each row's next token")
    inputs = {"tokens": make_ids_input(model, ("rows",), description)} | states | _make_source_specs(model)
    return GraphSpec(run_step, inputs, {"logits": logits} | make_state_outputs(states))


def _make_state_specs(model: Seq2SeqModel, axis: str) -> TensorSpecs:
    return make_state_inputs(model.decoder.backbone, "its source's", axis)


def _make_source_specs(model: Seq2SeqModel) -> TensorSpecs:
    size, attentions = model.config.decoder_width, list[Any](model.decoder.attentions)
    specs = {"summary": TensorSpec(("batch", size), f"each source's summary vector: {_CONSTANT}")}
    for layer, attention in enumerate(attentions):
        axes = ("batch", attention.heads, "time", size // attention.heads)
        specs |= {f"{key}_{layer}": TensorSpec(axes, f"the attention {key}: {_CONSTANT}") for key in ("keys", "values")}
    if attentions:
        description = f"-inf at padding: {_CONSTANT}"
        specs["mask"] = TensorSpec(("batch", 1, 1, "time"), description, _sample_attention_mask)
    return specs


def _sample_attention_mask(sample: SampleInputs, _: Axes) -> Tensor:
    return sample.make_valid_mask()[:, None, None].float().log()
