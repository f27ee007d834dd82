"""The CRF's Triton kernels. Each program processes one sequence, with the transitions in a (SIZE, SIZE) register tile.

SIZE is a power of two, and tags from TAGS up are forbidden. The tape (batch, time, TAGS) holds the log forward scores,
up to a constant per step. A tag's value is never used as an address.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from rnnhub.kernels import crf

NEGATIVE_INFINITY = tl.constexpr(float("-inf"))
EMISSION_LIMIT = tl.constexpr(crf.EMISSION_LIMIT)
LOWEST = tl.constexpr(-3.4e38)


@triton.jit
def _load_transitions(transitions: tensor, allowed: tensor, TAGS: constexpr, SIZE: constexpr) -> tensor:
    """Load the (from, to) transition scores, with minus infinity where forbidden."""
    previous_tag, next_tag = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    is_allowed = (
        tl.load(allowed + previous_tag * (TAGS + 1) + next_tag, (previous_tag < TAGS) & (next_tag < TAGS), 0) != 0
    )
    return tl.load(transitions + previous_tag * TAGS + next_tag, is_allowed, NEGATIVE_INFINITY).to(tl.float32)


@triton.jit
def _load_boundary_scores(
    scores: tensor, allowed: tensor, STRIDE: constexpr, TAGS: constexpr, SIZE: constexpr
) -> tensor:
    """Load the start or end scores (SIZE,), with minus infinity where forbidden."""
    tag = tl.arange(0, SIZE)
    return tl.load(scores + tag, tl.load(allowed + tag * STRIDE, tag < TAGS, 0) != 0, NEGATIVE_INFINITY).to(tl.float32)


@triton.jit
def _find_maximum(scores: tensor) -> tensor:
    """Return the maximum along axis 0, clamped to be finite so that it can be subtracted from minus infinity."""
    return tl.maximum(tl.max(scores, 0), LOWEST)


@triton.jit
def _logsumexp(scores: tensor) -> tensor:
    maximum = _find_maximum(scores)
    return tl.log(tl.sum(tl.exp(scores - maximum), 0)) + maximum


@triton.jit
def _select_one_hot(scores: tensor, one_hot: tensor) -> tensor:
    """Return the element along the last axis that `one_hot` selects."""
    return tl.sum(tl.where(one_hot, scores, 0.0), len(scores.shape) - 1)


@triton.jit(do_not_specialize=["time"])
def run_forward(
    emissions: tensor,
    lengths: tensor,
    transitions: tensor,
    start: tensor,
    end: tensor,
    allowed: tensor,
    tape: tensor,
    time: tensor,
    tags: tensor,
    losses: tensor,
    TAGS: constexpr,
    SIZE: constexpr,
) -> None:
    """Write `tape` and, unless `tags` is None, `losses` (batch,)."""
    row, tag = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    length, transition_scores = tl.load(lengths + row).to(tl.int32), _load_transitions(transitions, allowed, TAGS, SIZE)
    incoming = _load_boundary_scores(start, allowed + TAGS * (TAGS + 1), 1, TAGS, SIZE)
    end_scores = _load_boundary_scores(end, allowed + TAGS, TAGS + 1, TAGS, SIZE)
    scores, next_scores, one_hot, loss = incoming, incoming, tag == 0, tl.full((), 0.0, tl.float32)
    prefetched = tl.load(emissions + row * time * TAGS + tag, tag < TAGS, 0.0)
    for step in range(length):
        token, emission = row * time + step, prefetched
        prefetched = tl.load(emissions + (token + 1) * TAGS + tag, (tag < TAGS) & (step + 1 < length), 0.0)
        if tags is not None:
            gold = tl.load(tags + token)
            one_hot = tag == gold
            emission = tl.where((gold >= 0) & (gold < TAGS), emission, float("nan"))
        shift = _find_maximum(emission + incoming)
        scores = emission - shift + incoming  # this order avoids precision loss with large emissions
        tl.store(tape + token * TAGS + tag, scores, tag < TAGS)
        incoming = _logsumexp(scores[:, None] + transition_scores)
        if tags is not None:
            loss += _select_one_hot(shift - emission - next_scores, one_hot)
            next_scores = tl.sum(tl.where(one_hot[:, None], transition_scores, 0.0), 0)
    if tags is not None:
        loss += _logsumexp(scores + end_scores) - _select_one_hot(end_scores, one_hot)
        tl.store(losses + row, tl.where(length > 0, loss, 0.0))


@triton.jit(do_not_specialize=["time"])
def run_backward(
    results: tensor,
    lengths: tensor,
    transitions: tensor,
    start: tensor,
    end: tensor,
    allowed: tensor,
    tape: tensor,
    time: tensor,
    tags: tensor,
    d_losses: tensor,
    partial_gradients: tensor,
    TAGS: constexpr,
    SIZE: constexpr,
) -> None:
    """Write the marginals to the zero-initialized `results` (batch, time, TAGS).

    If `tags` is given, write the emissions' gradient there instead, and each sequence's gradients of the transition,
    start and end scores to `partial_gradients` (batch, TAGS + 2, TAGS).
    """
    row, tag = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    length, transition_scores = tl.load(lengths + row).to(tl.int32), _load_transitions(transitions, allowed, TAGS, SIZE)
    token, valid_mask = row * time + length - 1, (tag < TAGS) & (length > 0)
    scores = tl.load(tape + token * TAGS + tag, valid_mask, NEGATIVE_INFINITY) + _load_boundary_scores(
        end, allowed + TAGS, TAGS + 1, TAGS, SIZE
    )
    marginals = tl.exp(scores - _find_maximum(scores))
    marginals /= tl.sum(marginals, 0)
    result, weight, gold = marginals, tl.full((), 1.0, tl.float32), tl.full((SIZE,), 0.0, tl.float32)
    if tags is not None:
        weight = tl.load(d_losses + row)
        gold = (tag == tl.load(tags + token, length > 0, 0)).to(tl.float32)
        result = tl.where(valid_mask, weight * (marginals - gold), 0.0)
        partial_gradients += row * (TAGS + 2) * TAGS
        tl.store(partial_gradients + (TAGS + 1) * TAGS + tag, result, tag < TAGS)
    tl.store(results + token * TAGS + tag, result, valid_mask)

    counts = tl.full((SIZE, SIZE), 0.0, tl.float32)
    prefetched = tl.load(tape + (token - 1) * TAGS + tag, valid_mask & (length > 1), NEGATIVE_INFINITY)
    for step in range(2, length + 1):
        token -= 1
        pairs = prefetched[:, None] + transition_scores
        prefetched = tl.load(tape + (token - 1) * TAGS + tag, valid_mask & (step < length), NEGATIVE_INFINITY)
        # A pair's marginal is that of its second tag, times the first tag's fraction of the forward sum.
        pairs = tl.exp(pairs - _find_maximum(pairs))
        pairs *= (marginals / tl.maximum(tl.sum(pairs, 0), 1.0))[None, :]
        marginals = tl.sum(pairs, 1)
        marginals /= tl.sum(marginals, 0)  # otherwise rounding errors accumulate over a long sequence
        result = marginals
        if tags is not None:
            next_gold, gold = gold, (tag == tl.load(tags + token)).to(tl.float32)
            counts += pairs - gold[:, None] * next_gold[None, :]
            result = weight * (marginals - gold)
        tl.store(results + token * TAGS + tag, result, valid_mask)
    if tags is not None:
        tile_mask = (tag[:, None] < TAGS) & (tag[None, :] < TAGS)
        tl.store(partial_gradients + tag[:, None] * TAGS + tag[None, :], weight * counts, tile_mask)
        tl.store(partial_gradients + TAGS * TAGS + tag, result, tag < TAGS)


@triton.jit(do_not_specialize=["time"])
def decode_viterbi(
    emissions: tensor,
    lengths: tensor,
    transitions: tensor,
    start: tensor,
    end: tensor,
    allowed: tensor,
    tape: tensor,
    time: tensor,
    paths: tensor,
    TAGS: constexpr,
    SIZE: constexpr,
) -> None:
    """Write the best tags to the zero-initialized `paths` (batch, time)."""
    row, tag = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    length, transition_scores = tl.load(lengths + row).to(tl.int32), _load_transitions(transitions, allowed, TAGS, SIZE)
    incoming = _load_boundary_scores(start, allowed + TAGS * (TAGS + 1), 1, TAGS, SIZE)
    for step in range(length):
        offsets = (row * time + step) * TAGS + tag
        emission = tl.load(emissions + offsets, tag < TAGS, 0.0)
        emission = tl.where(emission > -EMISSION_LIMIT, tl.minimum(emission, EMISSION_LIMIT), -EMISSION_LIMIT)
        scores = emission - _find_maximum(emission + incoming) + incoming
        tl.store(tape + offsets, scores, tag < TAGS)
        incoming = tl.max(scores[:, None] + transition_scores, 0)
    tl.debug_barrier()  # a thread may load scores that another stored
    next_scores = _load_boundary_scores(end, allowed + TAGS, TAGS + 1, TAGS, SIZE)
    for reverse_step in range(length):
        token = row * time + length - 1 - reverse_step
        totals = tl.load(tape + token * TAGS + tag, tag < TAGS, NEGATIVE_INFINITY) + next_scores
        best = tl.min(tl.where(totals == tl.max(totals, 0), tag, TAGS - 1), 0)  # in range even if all are NaN
        tl.store(paths + token, best)
        next_scores = _select_one_hot(transition_scores, (tag == best)[None, :])
