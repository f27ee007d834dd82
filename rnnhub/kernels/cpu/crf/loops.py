"""The CRF's compiled time loops. Each sequence is processed separately, so no result depends on the batch.

Scores are carried between steps in log space, minus the step's maximum, so they cannot underflow. Within a step, the
sum over the previous tags is a vector-matrix product of probabilities, and a sum below MIN_ACCURATE_SUM is recomputed
in log space. The backward pass carries the marginals themselves, whose underflow is harmless.
"""

import math

from numba import types

from rnnhub.kernels.cpu.crf.job import CRFJob, Workspace, get_tape, read_emissions, read_exp_parameters, read_parameters
from rnnhub.kernels.cpu.crf.rows import (
    add_scaled,
    compute_softmax_of_sum,
    find_argmax_of_sum,
    find_max_of_sum,
    multiply_max_plus,
    multiply_sum_product,
    normalize_row,
    transpose_table,
)
from rnnhub.kernels.cpu.functions import clip, exp, log
from rnnhub.kernels.cpu.jobs import Kernel
from rnnhub.kernels.cpu.lanes import extract_scalar, fast_maximum, find_first_true
from rnnhub.kernels.cpu.simd import (
    LANES,
    FloatPointer,
    clear,
    copy,
    jit,
    jit_inline,
    load,
    mask_lanes,
    splat,
    store,
    where,
)
from rnnhub.kernels.crf import EMISSION_LIMIT

MIN_ACCURATE_SUM = 1e-25  # above this, the terms that underflowed, each below 1e-37, are lost in rounding
MIN_MARGINAL = 1e-30  # smaller marginals are flushed to zero, since denormal gradients are slow
SCORE_LIMIT = 20.0  # shifted scores exceed zero only by rounding error, which is large for huge inputs
NORMALIZATION_INTERVAL = 64  # steps between renormalizations, before rounding moves the marginals' sum from 1
STEP_BLOCK_SIZE = 64  # steps whose rows stay in the L1 cache while every tag's counts are summed


@Kernel
def decode_viterbi(job: CRFJob) -> None:
    """Write `paths`. Instead of storing backpointers, backtracking recomputes one argmax per step."""
    workspace, pitch = read_parameters(job), job.pitch
    for row in range(job.first, job.batch, job.stride):
        length, path = job.lengths[row], job.paths + row * job.time
        read_emissions(job, row, workspace.steps)
        for step in range(length):
            scores, incoming = workspace.steps + step * pitch, workspace.current if step else workspace.start
            if step:
                multiply_max_plus(
                    incoming, workspace.steps + (step - 1) * pitch, 1, workspace.outgoing, job.tags, pitch
                )
            for j in range(0, pitch, LANES):  # this also clamps the padding lanes, which no transition reaches
                emission = fast_maximum(load(scores + j), splat(-EMISSION_LIMIT))
                store(scores + j, clip(emission, -math.inf, EMISSION_LIMIT))
            _add_and_shift(scores, incoming, pitch, math.inf)
        next_scores = workspace.end
        for step in range(length - 1, -1, -1):
            path[step] = find_argmax_of_sum(workspace.steps + step * pitch, next_scores, pitch)
            next_scores = workspace.incoming + path[step] * pitch
        for step in range(length, job.time):
            path[step] = 0


@Kernel
def compute_nll(job: CRFJob) -> None:
    """Read `paths`; write `losses` and `tape`."""
    workspace = read_exp_parameters(job)
    for row in range(job.first, job.batch, job.stride):
        path, emissions = job.paths + row * job.time, job.emissions + row * job.time * job.tags
        loss, next_scores = _run_forward(job, workspace, row), workspace.start
        for step in range(job.lengths[row]):
            loss -= types.float64(next_scores[path[step]]) + emissions[step * job.tags + path[step]]
            next_scores = workspace.outgoing + path[step] * job.pitch
        job.losses[row] = loss - workspace.end[path[job.lengths[row] - 1]] if job.lengths[row] else 0.0


@Kernel
def compute_nll_gradients(job: CRFJob) -> None:
    """Read `paths`, `tape` and `losses`; write `parameter_gradients` and `marginals`.

    A score's gradient is its expected count under the model, minus its count in the given path.
    """
    workspace, tags, pitch = read_exp_parameters(job), job.tags, job.pitch
    transitions = job.parameter_gradients + job.first * (tags + 2) * tags
    start, end = transitions + tags * tags, transitions + (tags + 1) * tags
    clear(start, 2 * tags)
    for row in range(job.first, job.batch, job.stride):
        length, path, weight = job.lengths[row], job.paths + row * job.time, job.losses[row]
        emissions = job.marginals + row * job.time * tags
        _run_backward(job, workspace, row, weight)
        _count_transitions(job, workspace, row, weight)
        for step in range(length):
            emissions[step * tags + path[step]] -= 1
            if step:
                workspace.counts[path[step] * pitch + path[step - 1]] -= weight
        for index in range(length * tags):
            emissions[index] *= weight
        for tag in range(tags if length else 0):
            start[tag] += emissions[tag]
            end[tag] += emissions[(length - 1) * tags + tag]
    transpose_table(workspace.outgoing, workspace.counts, pitch)
    for tag in range(tags):
        copy(transitions + tag * tags, workspace.outgoing + tag * pitch, tags)


@Kernel
def compute_posteriors(job: CRFJob) -> None:
    """Read `spans` and, if there are any, `paths`; write `tape`, `marginals` and `span_probabilities`."""
    workspace, pitch = read_exp_parameters(job), job.pitch
    for row in range(job.first, job.batch, job.stride):
        _run_forward(job, workspace, row)
        _run_backward(job, workspace, row, 0.0)
    for index in range(job.span_count):
        row, start, step = job.spans[3 * index], job.spans[3 * index + 1], job.spans[3 * index + 2] - 1
        if row % job.stride == job.first:
            path, scores = job.paths + row * job.time, get_tape(job, row)[0]
            probability = job.marginals[(row * job.time + step) * job.tags + path[step]]
            while step > start and probability > 0:
                compute_softmax_of_sum(
                    workspace.temporary, scores + (step - 1) * pitch, workspace.incoming + path[step] * pitch, pitch
                )
                probability *= workspace.temporary[path[step - 1]]
                step -= 1
            job.span_probabilities[index] = probability


@jit
def _run_forward(job: CRFJob, workspace: Workspace, row: int) -> float:
    """Fill the tape of sequence `row`, and return its log partition function in float64."""
    length, pitch, total = job.lengths[row], job.pitch, 0.0
    scores, exp_scores, sums = get_tape(job, row)
    read_emissions(job, row, scores)
    for offset in range(0, length * pitch, pitch):
        incoming = workspace.current if offset else workspace.start
        if offset:
            multiply_sum_product(
                sums + offset, exp_scores + (offset - pitch), 1, workspace.exp_outgoing, job.tags, pitch
            )
            for j in range(0, pitch, LANES):
                store(incoming + j, log(load(sums + (offset + j))) + load(workspace.max_incoming + j))
            tag = _find_next_underflow(sums + offset, scores + offset, -math.inf, 0, pitch)
            while tag < job.tags:
                incoming[tag] = compute_softmax_of_sum(
                    workspace.temporary, scores + (offset - pitch), workspace.incoming + tag * pitch, pitch
                )
                tag = _find_next_underflow(sums + offset, scores + offset, -math.inf, tag + 1, pitch)
        total += _add_and_shift(scores + offset, incoming, pitch, SCORE_LIMIT)
        for j in range(offset, offset + pitch, LANES):
            store(exp_scores + j, exp(load(scores + j)))
    return (
        total + compute_softmax_of_sum(workspace.temporary, scores + (length - 1) * pitch, workspace.end, pitch)
        if length
        else 0.0
    )


@jit
def _run_backward(job: CRFJob, workspace: Workspace, row: int, weight: float) -> None:
    """Write the marginals of sequence `row`, distributing each step's over the previous tags by their forward terms.

    It leaves marginal / sum in `workspace.steps` for `_count_transitions`, and itself counts the transitions into tags
    whose sums are below MIN_ACCURATE_SUM.
    """
    length, tags, pitch = job.lengths[row], job.tags, job.pitch
    scores, exp_scores, sums = get_tape(job, row)
    marginals = job.marginals + row * job.time * tags
    current_marginals = workspace.current
    previous_marginals = workspace.steps  # no transition leads to step 0, so its row is free
    clear(marginals + length * tags, (job.time - length) * tags)
    if length:
        compute_softmax_of_sum(current_marginals, scores + (length - 1) * pitch, workspace.end, pitch)
    for step in range(length - 1, -1, -1):
        offset, previous = step * pitch, (step - 1) * pitch
        if step % NORMALIZATION_INTERVAL == NORMALIZATION_INTERVAL - 1:
            normalize_row(current_marginals, pitch)
        for j in range(0, pitch, LANES):
            store(
                current_marginals + j,
                where(
                    load(current_marginals + j) < MIN_MARGINAL, splat(0.0), clip(load(current_marginals + j), 0.0, 1.0)
                ),
            )
        copy(marginals + step * tags, current_marginals, tags)
        if step == 0:
            break
        for j in range(0, pitch, LANES):
            total = load(sums + (offset + j))
            store(
                workspace.steps + (offset + j),
                load(current_marginals + j) / where(total < MIN_ACCURATE_SUM, splat(math.inf), total),
            )
        multiply_sum_product(previous_marginals, workspace.steps + offset, 1, workspace.exp_incoming, tags, pitch)
        for j in range(0, pitch, LANES):
            store(previous_marginals + j, load(previous_marginals + j) * load(exp_scores + (previous + j)))
        tag = _find_next_underflow(sums + offset, current_marginals, 0.0, 0, pitch)
        while tag < tags:
            compute_softmax_of_sum(workspace.temporary, scores + previous, workspace.incoming + tag * pitch, pitch)
            add_scaled(previous_marginals, workspace.temporary, current_marginals[tag], pitch)
            add_scaled(workspace.counts + tag * pitch, workspace.temporary, current_marginals[tag] * weight, pitch)
            tag = _find_next_underflow(sums + offset, current_marginals, 0.0, tag + 1, pitch)
        current_marginals, previous_marginals = previous_marginals, current_marginals


@jit_inline
def _count_transitions(job: CRFJob, workspace: Workspace, row: int, weight: float) -> None:
    """Add the expected transition counts of sequence `row` to `workspace.counts`."""
    length, pitch, exp_scores = job.lengths[row], job.pitch, get_tape(job, row)[1]
    for step in range(1, length, STEP_BLOCK_SIZE):
        ratios = workspace.steps + step * pitch
        previous = exp_scores + (step - 1) * pitch
        depth = min(STEP_BLOCK_SIZE, length - step)
        for tag in range(job.tags):
            multiply_sum_product(workspace.temporary, ratios + tag, pitch, previous, depth, pitch)
            counts, exp_incoming = workspace.counts + tag * pitch, workspace.exp_incoming + tag * pitch
            for j in range(0, pitch, LANES):
                store(counts + j, load(counts + j) + load(workspace.temporary + j) * load(exp_incoming + j) * weight)


@jit_inline
def _add_and_shift(scores: FloatPointer, incoming: FloatPointer, pitch: int, limit: float) -> float:
    """Add `incoming` to one step's emissions in `scores`, then subtract and return the maximum."""
    shift = find_max_of_sum(scores, incoming, pitch)
    for j in range(0, pitch, LANES):  # this order avoids precision loss with large emissions
        store(scores + j, clip(load(scores + j) - shift + load(incoming + j), -math.inf, limit))
    return extract_scalar(shift)


@jit_inline
def _find_next_underflow(sums: FloatPointer, values: FloatPointer, threshold: float, tag: int, pitch: int) -> int:
    """Return the first index >= `tag` with a sum below MIN_ACCURATE_SUM and a value above `threshold`, or `pitch`."""
    for j in range(tag - tag % LANES, pitch, LANES):
        underflow_mask = (load(sums + j) < MIN_ACCURATE_SUM) * (load(values + j) > threshold)
        lane = find_first_true(underflow_mask - mask_lanes(underflow_mask, tag - j))
        if lane < LANES:
            return j + lane
    return pitch
