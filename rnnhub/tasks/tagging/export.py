"""The ONNX graph of a tagger, from tokens to the best valid tags and their spans."""

import torch
from torch import Tensor

from rnnhub.kernels.lengths import make_token_mask
from rnnhub.tasks.base.graphs import Axes, ExportSpec, GraphSpec, SampleInputs, TensorSpec, make_text_inputs
from rnnhub.tasks.tagging.model import TaggingModel


def declare_graphs(model: TaggingModel) -> ExportSpec:
    starts_span = torch.tensor([not tag.startswith(("I-", "E-")) for tag in model.tags])

    def run_graph(ids: Tensor, lengths: Tensor, word_starts: Tensor, word_counts: Tensor) -> list[Tensor]:
        valid_mask, ends = make_token_mask(word_counts, word_starts), lengths[:, None]
        bounds = torch.cat([word_starts.where(valid_mask, ends), ends], 1)
        emissions, logits = model.compute_joint_scores(ids, lengths, bounds)
        tags = model.crf.viterbi(emissions, lengths=word_counts)
        starts = (torch.arange(tags.shape[1]) * starts_span[tags]).cummax(1).values * valid_mask
        rows, words = valid_mask.nonzero().unbind(1)
        spans = torch.stack([rows, starts[rows, words], words + 1], 1)
        scores = model.crf.span_probabilities(emissions, tags, spans, lengths=word_counts)
        outputs = [tags, starts, scores.new_zeros(tags.shape).index_put((rows, words), scores)]
        return outputs if logits is None else [*outputs, logits.softmax(-1)]

    word_axes = ("batch", "words")
    inputs = make_text_inputs(model) | {
        "word_starts": TensorSpec(word_axes, "the index in ids of each word's start, zero-padded", _sample_word_starts),
        "word_counts": TensorSpec(("batch",), "each text's word count", lambda sample, _: (sample.lengths + 1) // 2),
    }
    outputs = {
        "tags": TensorSpec(word_axes, "each word's index in the list of tags"),
        "span_starts": TensorSpec(word_axes, "the index of the first word of each word's span"),
        "span_scores": TensorSpec(word_axes, "at a span's last word, the probability of that exact labeled span"),
    }
    metadata = {"tags": model.tags}
    if intents := model.config.intents:
        outputs["intent_probabilities"] = TensorSpec(("batch", len(intents)), "the probability of each intent")
        metadata["intents"] = list(intents)
    return ExportSpec({"model": GraphSpec(run_graph, inputs, outputs)}, metadata)


def _sample_word_starts(sample: SampleInputs, _: Axes) -> Tensor:
    """Return the start offsets of words of two tokens."""
    return (torch.arange(sample.sizes["time"]) * sample.make_valid_mask())[:, ::2]
