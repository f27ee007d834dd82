"""The functions of `rnnhub.kernels.crf` on the CPU for large tag sets, as batched matrix products.

In a tag scheme, any tag that may end a sequence (a source) can precede any tag that may start one (a target). Those
transitions form one dense block, a quarter of the matrix in BIOES. Every other tag continues a span, and has two
predecessors. Each step reads the block once per batch, whereas `loops` reads the whole matrix once per row.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rnnhub.kernels import crf as reference
from rnnhub.kernels.crf import EMISSION_LIMIT, CRFParameters
from rnnhub.kernels.lengths import make_token_mask

MIN_TAGS = 1024  # below this, the matrix stays in the cache and the compiled loops are faster
MAX_PREDECESSORS = 2
# Within this range of the block's scores, a source below MIN_LOG_PROBABILITY is lost in the rounding of every sum, and
# no product of the others underflows.
MAX_SCORE_RANGE, MIN_LOG_PROBABILITY = 30.0, -55.0
MIN_MARGINAL = 1e-20  # smaller marginals are flushed to zero, since denormal gradients are slow
MAX_CANDIDATE_SCORES = 2**20  # the memory limit of one Viterbi step
_LOWEST = torch.finfo(torch.float32).min  # unlike minus infinity, it can be subtracted from minus infinity


class _Structure(NamedTuple):
    """The tag indices of the block decomposition."""

    sources: Tensor  # (sources,)
    targets: Tensor  # (targets,)
    inner: Tensor  # (inner,): the tags that are not targets
    predecessors: Tensor  # (inner, MAX_PREDECESSORS), padded with forbidden ones


class BlockParameters(NamedTuple):
    """Detached CRF parameters in block form, with minus infinity where `allowed` is false."""

    parameters: CRFParameters
    structure: _Structure
    block: Tensor  # (sources, targets)
    inner_scores: Tensor  # (inner, MAX_PREDECESSORS)
    start: Tensor  # (tags,)
    end: Tensor  # (tags,)


class _ForwardPass(NamedTuple):
    exp_block: Tensor  # (sources, targets): exp(block - max(block))
    scores: Tensor  # (time, batch, tags): the log forward scores, minus each step's maximum
    incoming: Tensor  # (time, batch, tags): the same before the step's emission and shift
    probabilities: Tensor  # (time - 1, batch, sources): the left operands of the products
    sums: Tensor  # (time - 1, batch, targets): their results
    log_partition: Tensor  # (batch,), in float64


_structures = WeakIdKeyDictionary()  # keyed by `CRFParameters.allowed`, which never changes


def factorize_transitions(parameters: CRFParameters, emissions: Tensor) -> BlockParameters | None:
    """Return the block form, or None for few tags, another constraint structure or extreme transition scores."""
    if emissions.shape[2] < MIN_TAGS or not emissions.numel():
        return None
    if parameters.allowed not in _structures:
        _structures[parameters.allowed] = _find_structure(parameters.allowed)
    if (structure := _structures[parameters.allowed]) is None:
        return None
    parameters = CRFParameters._make([*(scores.detach().float() for scores in parameters[:3]), parameters.allowed])
    block = parameters.transitions.index_select(0, structure.sources).index_select(1, structure.targets)
    lowest, highest = block.aminmax()
    if not highest - lowest <= MAX_SCORE_RANGE:  # also for NaN
        return None
    inner_scores = _get_transitions(parameters, structure.predecessors, structure.inner[:, None])
    start = parameters.start.where(parameters.allowed[-1, :-1], -math.inf)
    end = parameters.end.where(parameters.allowed[:-1, -1], -math.inf)
    return BlockParameters(parameters, structure, block, inner_scores, start, end)


def _find_structure(allowed: Tensor) -> _Structure | None:
    is_source, is_target, allowed_transitions = allowed[:-1, -1], allowed[-1, :-1], allowed[:-1, :-1]
    sources, targets, inner = (mask.nonzero()[:, 0] for mask in (is_source, is_target, ~is_target))
    into_inner = allowed_transitions[:, inner].T.to(torch.uint8)
    if (allowed_transitions[:, targets] != is_source[:, None]).any() or (into_inner.sum(1) > MAX_PREDECESSORS).any():
        return None
    return _Structure(sources, targets, inner, into_inner.topk(MAX_PREDECESSORS).indices)


def _get_transitions(parameters: CRFParameters, previous: Tensor, following: Tensor) -> Tensor:
    return parameters.transitions[previous, following].where(parameters.allowed[previous, following], -math.inf)


def compute_nll(
    blocks: BlockParameters, parameters: CRFParameters, emissions: Tensor, tags: Tensor, lengths: Tensor
) -> Tensor:
    """Compute the losses (batch,). `parameters` holds the scores of `blocks`, attached to the autograd graph."""
    return _NLLFunction.apply((blocks, tags, lengths), emissions, *parameters[:3])


@torch.no_grad()
def decode_viterbi(blocks: BlockParameters, emissions: Tensor, lengths: Tensor) -> Tensor:
    sources, targets, inner, predecessors = blocks.structure
    scores, mask = _read_emissions(emissions, lengths)
    scores.nan_to_num_(-EMISSION_LIMIT).clamp_(-EMISSION_LIMIT, EMISSION_LIMIT)
    bounds, incoming = (blocks.block.amin(1), blocks.block.amax(1)), blocks.start.repeat(len(lengths), 1)
    for step, current in enumerate(scores):
        if step:
            previous = scores[step - 1]
            # Rows that have ended would keep every source as a candidate.
            active = mask[step].nonzero()
            incoming[active, targets] = _multiply_max_plus(previous[active, sources], blocks.block, *bounds)
            incoming[:, inner] = (previous[:, predecessors] + blocks.inner_scores).amax(2)
        _add_and_shift(current, incoming)
    path, next_scores, all_tags = torch.zeros_like(mask, dtype=torch.int64), blocks.end, torch.arange(len(blocks.end))
    for step in reversed(range(len(scores))):
        path[step] = (scores[step] + next_scores).argmax(1) * mask[step]
        next_scores = _get_transitions(blocks.parameters, all_tags, path[step, :, None]).where(
            mask[step, :, None], blocks.end
        )
    return path.T.contiguous()


def _multiply_max_plus(scores: Tensor, block: Tensor, row_minima: Tensor, row_maxima: Tensor) -> Tensor:
    """Compute the max-plus product of `scores` (rows, sources) and `block` (sources, targets).

    A source is skipped if its best score is no higher than another source's worst.
    """
    lower_bounds = (scores + row_minima).amax(1, keepdim=True)
    rows, candidates = (scores + row_maxima > lower_bounds).nonzero().unbind(1)
    best = lower_bounds.repeat(1, block.shape[1])
    size = max(1, MAX_CANDIDATE_SCORES // block.shape[1])
    for row, row_candidates in enumerate(candidates.split(rows.bincount(minlength=len(scores)).tolist())):
        for chunk in row_candidates.split(size) if len(row_candidates) else ():
            best[row] = best[row].maximum(block.index_select(0, chunk).add_(scores[row, chunk, None]).amax(0))
    return best


@torch.no_grad()
def compute_marginals(blocks: BlockParameters, emissions: Tensor, lengths: Tensor) -> Tensor:
    forward = _run_forward(blocks, emissions, lengths)
    return _run_backward(blocks, forward, lengths)[0].transpose(0, 1).contiguous()


@torch.no_grad()
def compute_span_probabilities(
    blocks: BlockParameters, emissions: Tensor, tags: Tensor, lengths: Tensor, spans: Tensor
) -> Tensor:
    """Multiply the marginal of each span's last tag by the probability of each earlier tag given its successor."""
    forward, path = _run_forward(blocks, emissions, lengths), tags.T
    path_marginals = _gather_tags(_run_backward(blocks, forward, lengths)[0], path)
    log_conditionals = _gather_tags(forward.scores[:-1], path[:-1]) + _get_transitions(
        blocks.parameters, path[:-1], path[1:]
    )
    log_conditionals = log_conditionals - _gather_tags(forward.incoming[1:], path[1:])
    log_zero = -1000.0  # its exponential is zero, yet it can be subtracted from a cumulative sum
    totals = F.pad(log_conditionals.double().nan_to_num(log_zero).clamp(log_zero, 0).cumsum(0), (0, 0, 1, 0))
    rows, starts, ends = spans.unbind(1)
    return path_marginals[ends - 1, rows] * (totals[ends - 1, rows] - totals[starts, rows]).exp().float()


class _NLLFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, validated_inputs: tuple[BlockParameters, Tensor, Tensor], emissions: Tensor, *scores: Tensor
    ) -> Tensor:
        blocks, tags, lengths = ctx.validated_inputs = validated_inputs
        forward, mask = _run_forward(blocks, emissions, lengths), make_token_mask(lengths, emissions)
        ctx.save_for_backward(emissions, *scores, *forward)
        transition_scores = torch.cat(
            [blocks.start[tags[:, :1]], _get_transitions(blocks.parameters, tags[:, :-1], tags[:, 1:])], 1
        )
        path_scores = (transition_scores.double() + _gather_tags(emissions, tags)).where(mask, 0).sum(1)
        path_scores += blocks.end[_get_last_step(tags.T, lengths)]
        return (forward.log_partition - path_scores).where(lengths > 0, 0).float()

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        """Compute each score's gradient: its expected count under the model, minus its count in the given path."""
        emissions, transitions, start, end, *saved = ctx.saved_tensors
        blocks, tags, lengths = ctx.validated_inputs
        if torch.is_grad_enabled():
            parameters = CRFParameters(transitions, start, end, blocks.parameters.allowed)
            return None, *reference.compute_nll_gradients(parameters, emissions, tags, lengths, d_losses)
        forward, (sources, targets, inner, predecessors) = _ForwardPass(*saved), blocks.structure
        gradient, ratios, inner_counts = _run_backward(blocks, forward, lengths)
        path, mask, weights = tags.T, make_token_mask(lengths, emissions).T, d_losses[:, None]
        gradient.scatter_add_(2, path[..., None], -mask[..., None].to(gradient)).mul_(weights)
        with torch.autocast("cpu", enabled=False):
            block_counts = forward.probabilities.flatten(0, 1).T @ ratios.mul_(weights).flatten(0, 1)
        counts = torch.zeros_like(blocks.parameters.transitions)
        counts[sources[:, None], targets] = block_counts.mul_(forward.exp_block)
        counts[predecessors, inner[:, None]] = (inner_counts * weights[..., None]).sum(0)
        counts.index_put_((path[:-1], path[1:]), -d_losses * mask[1:], accumulate=True)
        return None, gradient.transpose(0, 1), counts, gradient[0].sum(0), _get_last_step(gradient, lengths).sum(0)


@torch.autocast("cpu", enabled=False)
def _run_forward(blocks: BlockParameters, emissions: Tensor, lengths: Tensor) -> _ForwardPass:
    sources, targets, inner, predecessors = blocks.structure
    scores, mask = _read_emissions(emissions, lengths)
    time, batch, _ = scores.shape
    exp_block = (blocks.block - (block_maximum := blocks.block.max())).exp_()
    incoming, shifts = blocks.start.repeat(time, batch, 1), scores.new_empty(time, batch)
    probabilities, sums = (scores.new_empty(time - 1, batch, size) for size in exp_block.shape)
    for step, current in enumerate(scores):
        if step:
            previous = scores[step - 1]
            source_scores = previous.index_select(1, sources)
            source_scores -= (maximum := source_scores.amax(1, keepdim=True)).clamp(min=_LOWEST)
            torch.exp(
                source_scores.masked_fill_(source_scores < MIN_LOG_PROBABILITY, -math.inf), out=probabilities[step - 1]
            )
            torch.mm(probabilities[step - 1], exp_block, out=sums[step - 1])
            incoming[step, :, targets] = sums[step - 1].log() + (maximum + block_maximum)
            incoming[step, :, inner] = torch.logaddexp(*(previous[:, predecessors] + blocks.inner_scores).unbind(2))
        shifts[step] = _add_and_shift(current, incoming[step])
    total = shifts.double().where(mask, 0).sum(0) + (_get_last_step(scores, lengths) + blocks.end).logsumexp(1)
    return _ForwardPass(exp_block, scores, incoming, probabilities, sums, total.where(total.isfinite(), math.nan))


@torch.autocast("cpu", enabled=False)
def _run_backward(blocks: BlockParameters, forward: _ForwardPass, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Distribute each step's marginals over the previous tags, in proportion to their terms in the forward sums.

    Returns:
        The marginals (time, batch, tags), with zeros at padding; the targets' marginals divided by their sums (time -
        1, batch, targets); and the expected counts of inner transitions (batch, inner, MAX_PREDECESSORS).
    """
    sources, targets, inner, predecessors = blocks.structure
    marginals, ratios = torch.zeros_like(forward.scores), torch.empty_like(forward.sums)
    inner_counts = marginals.new_zeros(len(lengths), *predecessors.shape)
    final = (_get_last_step(forward.scores, lengths) + blocks.end).softmax(1)
    for step in reversed(range(len(marginals))):
        current = marginals[step].where((lengths != step + 1)[:, None], final)
        current = current / current.sum(1, keepdim=True).clamp(min=MIN_MARGINAL)  # or rounding errors would accumulate
        marginals[step] = current.masked_fill_(current < MIN_MARGINAL, 0)
        if step:
            ratios[step - 1] = current[:, targets] / forward.sums[step - 1].clamp(min=torch.finfo(current.dtype).tiny)
            marginals[step - 1, :, sources] = forward.probabilities[step - 1] * (ratios[step - 1] @ forward.exp_block.T)
            log_conditionals = forward.scores[step - 1][:, predecessors] + blocks.inner_scores
            log_conditionals -= forward.incoming[step][:, inner, None].clamp(min=_LOWEST)
            inner_counts += (pair_marginals := log_conditionals.exp_() * current[:, inner, None])
            marginals[step - 1].index_add_(1, predecessors.flatten(), pair_marginals.flatten(1))
    return marginals, ratios, inner_counts


def _read_emissions(emissions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return a copy of `emissions` as (time, batch, tags) with zeros at padding, and the (time, batch) token mask."""
    mask = make_token_mask(lengths, emissions).T
    return emissions.detach().transpose(0, 1).where(mask[..., None], 0).contiguous(), mask


def _add_and_shift(scores: Tensor, incoming: Tensor) -> Tensor:
    """Add `incoming` to `scores` (batch, tags) in place, then subtract and return each row's maximum."""
    shift = (scores + incoming).amax(1, keepdim=True).clamp(min=_LOWEST)
    scores.sub_(shift).add_(incoming)  # this order avoids precision loss with large emissions
    return shift[:, 0]


def _gather_tags(scores: Tensor, tags: Tensor) -> Tensor:
    return scores.gather(2, tags[..., None])[..., 0]


def _get_last_step(values: Tensor, lengths: Tensor) -> Tensor:
    """Select each row's last step: (time, batch, ...) -> (batch, ...). An empty row gives padding."""
    return values[lengths - 1, torch.arange(len(lengths))]
