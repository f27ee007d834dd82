"""Attention weights, and a CRF's transition scores."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnhub.inspection.capture import capture_inputs, check_input, load_model_copy
from rnnhub.nn.attention import Attention
from rnnhub.nn.crf import CRF
from rnnhub.nn.pooling import Pooling
from rnnhub.text.schemes import OUTSIDE, get_allowed_transitions
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error
from rnnhub.workflows.load import pipeline

logger = logging.getLogger(__name__)

MAX_SOURCE_CHARACTERS = 600  # characters
MAX_SENTENCES, MAX_TAGS = 6, 81


class HeatMap(NamedTuple):
    rows: list[str]
    columns: list[str]
    values: np.ndarray  # (rows, columns)


class Alignments(NamedTuple):
    title: str
    maps: list[HeatMap]  # one per sentence, with a row per target token and a column per source token


class PoolingWeights(NamedTuple):
    labels: list[str]  # each step's token, or else its number
    shares: np.ndarray  # each step's attention weight within its sequence
    starts: list[int]  # each sequence's offset


class PoolingAttention(NamedTuple):
    title: str
    levels: list[PoolingWeights]  # one per pooling, in execution order


class Transitions(NamedTuple):
    title: str
    scores: HeatMap  # from a row's tag to a column's; NaN where the scheme forbids it


def attention(model: Any, input: Any) -> Alignments | PoolingAttention:
    """Record a model's attention weights.

    Args:
        model: a model's name or directory, or a loaded model.
        input: one input of the model's pipeline.

    Returns:
        A decoder's weights (target, source) for each sentence, or else each attention pooling's weights (time,).
    """
    model, name = load_model_copy(model)
    if any(isinstance(module, Attention) for module in model.modules()):
        return Alignments(f"The attention of {name}", _compute_alignments(model, input))
    poolings = [module for module in model.modules() if isinstance(module, Pooling) and module.kind == "attention"]
    if not poolings:
        raise RnnhubError(f"There is no attention in {name}, neither in a decoder nor as model.pooling=attention.")
    calls: Any = capture_inputs(model, poolings, input)
    levels = []
    for pooling, call in calls.items():
        with torch.inference_mode():
            weights = [pooling.compute_attention_weights(row[None], torch.tensor([len(row)]))[0] for row in call.rows]
            shares = torch.cat(weights)
        labels = call.tokens or [str(step) for step in range(1, len(shares) + 1)]
        levels.append(PoolingWeights(labels, shares.numpy(), call.starts))
    return PoolingAttention(f"The attention pooling of {name}", levels)


def _compute_alignments(model: Any, text: Any) -> list[HeatMap]:
    check_input(model, text, MAX_SOURCE_CHARACTERS)
    (result,) = pipeline(model)(text, output_attentions=True)
    if not 1 <= len(sentences := result["attentions"]) <= MAX_SENTENCES:
        raise RnnhubError(f"The input has {len(sentences)} sentences; it must have from 1 to {MAX_SENTENCES}.")
    return [HeatMap(each["target"], each["source"], np.array(each["weights"])) for each in sentences]


def transitions(model: Any, labels: Sequence[str] = ()) -> Transitions:
    """Return a CRF's transition scores.

    Args:
        model: a tagger's name or directory, or a loaded tagger.
        labels: the labels whose tags to include; all if empty.

    Returns:
        The scores (tags + 1, tags + 1), with a first row for the start and a last column for the end.
    """
    model, name = load_model_copy(model)
    crf: Any = next((each for each in model.modules() if isinstance(each, CRF) and each.learn_transitions), None)
    if crf is None:
        raise RnnhubError(f"There is no CRF in {name}. A tagger has one if it was trained with model.crf=true.")
    tags, labels = crf.tag_names, [labels] if isinstance(labels, str) else labels
    tag_labels = [tag.partition("-")[2] for tag in tags]
    for label in sorted(set(labels) - set(tag_labels)):
        raise make_unknown_name_error("label", label, set(tag_labels) - {""})
    indices = [index for index, tag in enumerate(tags) if not labels or tag == OUTSIDE or tag_labels[index] in labels]
    if len(indices) > MAX_TAGS:
        logger.warning(f"Only the first {MAX_TAGS} of {len(indices):,} tags are shown. Name the labels to show others.")
        indices = indices[:MAX_TAGS]
    parameters = crf.start_transitions, crf.transitions, crf.end_transitions
    start, between, end = (
        np.where(np.array(allowed), scores.numpy(force=True), np.nan)
        for allowed, scores in zip(get_allowed_transitions(tags), parameters, strict=True)
    )
    values = np.block([[start[indices], np.nan], [between[np.ix_(indices, indices)], end[indices, None]]])
    names = [tags[index] for index in indices]
    heat_map = HeatMap(["(start)", *names], [*names, "(end)"], values)
    return Transitions(f"The CRF's transition scores in {name}", heat_map)
