"""The reference linear-chain CRF in plain PyTorch, which defines the kernels' results on any device and dtype.

`emissions` is (batch, time, tags), `tags` is (batch, time) and `lengths` is (batch,), all validated by the caller.
`tags`, `lengths` and `spans` are int64 on the CPU, and `tags` are in range even at padding. Two exceptions avoid GPU
synchronization: the `tags` of `compute_nll` may be on the GPU, unvalidated, and so may `lengths` in a CUDA graph.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.scan import scan
from rnnhub.kernels.transfer import get_device_constant, to_device

# Viterbi clamps emissions to this magnitude, with NaN as the minimum, so that legal paths outscore illegal ones.
EMISSION_LIMIT = 1e30

Reduce = Callable[[Tensor, int], Tensor]
ForwardAlgorithm = Callable[[Tensor, Tensor, Tensor, Reduce], tuple[Tensor, ...]]


class CRFParameters(NamedTuple):
    """The transition scores of a CRF, and its constraints."""

    transitions: Tensor  # (from, to)
    start: Tensor  # (tags,)
    end: Tensor  # (tags,)
    allowed: Tensor  # (from + 1, to + 1) booleans on the CPU; the last row is for the start, the last column the end

    def to_device(self, device: torch.device) -> "CRFParameters":
        """Move the tensors to `device`. Learned scores are already there; the others are constant, so copied once."""
        return CRFParameters._make(get_device_constant(tensor, device) for tensor in self)

    def requires_gradient(self, emissions: Tensor) -> bool:
        return torch.is_grad_enabled() and (emissions.requires_grad or any(tensor.requires_grad for tensor in self))


def run_forward_algorithm(start: Tensor, transitions: Tensor, emissions: Tensor, reduce: Reduce) -> tuple[Tensor, ...]:
    """Compute the forward scores, subtracting each step's maximum so that long sequences keep their precision.

    Returns:
        The scores with and without the tag's own emission, both (batch, time, tags), and the shifts (batch, time).
    """

    def run_step(incoming: Tensor, emission: Tensor) -> tuple[Tensor, ...]:
        shift = (emission + incoming).detach().amax(1, keepdim=True).clamp(min=torch.finfo(start.dtype).min)
        scores = emission - shift + incoming  # this order avoids precision loss with large emissions
        return reduce(scores[..., None] + transitions, 1), scores, incoming, shift[:, 0]

    return scan(run_step, start.expand_as(emissions[:, 0]), emissions)


def backtrack_path(transitions: Tensor, end: Tensor, best: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the best path (batch, time), zero at padding, from the max-semiring scores `best` (batch, time, tags)."""

    def run_step(next_scores: Tensor, scores: Tensor, active: Tensor) -> tuple[Tensor, ...]:
        tags = (scores + next_scores).argmax(1).where(active, 0)
        return transitions.T[tags].where(active[:, None], end), tags

    (path,) = scan(run_step, end.expand_as(best[:, 0]), best.flip(1), valid_mask.flip(1))
    return path.flip(1)


def compute_nll(
    parameters: CRFParameters,
    emissions: Tensor,
    tags: Tensor,
    lengths: Tensor,
    forward_algorithm: ForwardAlgorithm = run_forward_algorithm,
) -> Tensor:
    """Return the negative log-likelihood (batch,) of `tags`; NaN for a row with a tag out of range."""
    transitions, start, end, emissions, valid_mask = _mask_inputs(parameters, emissions, lengths)
    unclamped_tags = to_device(_pad_empty_time(tags), emissions.device).where(valid_mask, 0)
    tags = unclamped_tags.clamp(0, len(start) - 1)
    emissions = emissions + torch.where(tags == unclamped_tags, 0, math.nan).to(emissions)[..., None]
    forward, _, shifts = forward_algorithm(start, transitions, emissions, _logsumexp)
    transition_scores = torch.cat([start[tags[:, :1]], transitions[tags[:, :-1], tags[:, 1:]]], dim=1)
    # Subtracting at each step avoids cancellation between two large totals.
    step_losses = (shifts - _gather_tags(emissions, tags) - transition_scores).where(valid_mask, 0)
    end_losses = _logsumexp(_get_last_step(forward, valid_mask) + end, 1) - end[_get_last_step(tags, valid_mask)]
    return step_losses.sum(1) + end_losses.where(valid_mask[:, 0], 0)


def compute_nll_gradients(
    parameters: CRFParameters, emissions: Tensor, tags: Tensor, lengths: Tensor, d_losses: Tensor
) -> tuple[Tensor, ...]:
    """Return differentiable gradients of the emissions and the scores. Kernels use this for `create_graph=True`."""
    # Copies separate arguments that are the same tensor, or that were computed from each other.
    inputs = emissions, transitions, start, end = [t.clone().requires_grad_() for t in (emissions, *parameters[:3])]
    losses = compute_nll(CRFParameters(transitions, start, end, parameters.allowed), emissions, tags, lengths)
    return torch.autograd.grad(losses, inputs, d_losses, create_graph=True)


@torch.no_grad()
def decode_viterbi(
    parameters: CRFParameters,
    emissions: Tensor,
    lengths: Tensor,
    forward_algorithm: ForwardAlgorithm = run_forward_algorithm,
    backtrack: Callable[..., Tensor] = backtrack_path,
) -> Tensor:
    """Return the best path (batch, time), zero at padding. Ties resolve to the lowest tag, from the last step back."""
    time = emissions.shape[1]
    emissions = emissions.nan_to_num(-EMISSION_LIMIT).clamp(-EMISSION_LIMIT, EMISSION_LIMIT)
    transitions, start, end, emissions, valid_mask = _mask_inputs(parameters, emissions, lengths)
    best, _, _ = forward_algorithm(start, transitions, emissions, torch.amax)
    return backtrack(transitions, end, best, valid_mask)[:, :time]


def compute_marginals(
    parameters: CRFParameters,
    emissions: Tensor,
    lengths: Tensor,
    forward_algorithm: ForwardAlgorithm = run_forward_algorithm,
) -> Tensor:
    """Return the probability (batch, time, tags) of each tag at each step, with zeros at padding."""
    inputs = _mask_inputs(parameters, emissions, lengths)
    forward, backward = _run_forward_backward(inputs, forward_algorithm)
    return (forward + backward).softmax(2).where(inputs.valid_mask[..., None], 0)[:, : emissions.shape[1]]


@torch.no_grad()
def compute_span_probabilities(
    parameters: CRFParameters,
    emissions: Tensor,
    tags: Tensor,
    lengths: Tensor,
    spans: Tensor,
    forward_algorithm: ForwardAlgorithm = run_forward_algorithm,
) -> Tensor:
    """Return the probability (n,) that the steps of each of `spans` (n, 3) have the given `tags`.

    It is the marginal of the span's last tag, times the probability of each earlier tag given its successor.
    """
    inputs = _mask_inputs(parameters, emissions, lengths)
    forward, backward = _run_forward_backward(inputs, forward_algorithm)
    tags = _pad_empty_time(tags).to(emissions.device)
    log_marginals = _gather_tags((forward + backward).log_softmax(2), tags).cpu()
    log_conditionals = _gather_tags((forward[:, :-1] + inputs.transitions.T[tags[:, 1:]]).log_softmax(2), tags[:, :-1])
    log_zero = -1000.0  # its exponential is zero, yet it can be subtracted from a running total
    totals = F.pad(log_conditionals.cpu().double().nan_to_num(log_zero).clamp(min=log_zero).cumsum(1), (1, 0))
    rows, starts, ends = spans.unbind(1)
    return (log_marginals[rows, ends - 1] + (totals[rows, ends - 1] - totals[rows, starts])).exp().to(emissions)


class _MaskedInputs(NamedTuple):
    transitions: Tensor
    start: Tensor
    end: Tensor
    emissions: Tensor
    valid_mask: Tensor  # (batch, time): false at padding


def _mask_inputs(parameters: CRFParameters, emissions: Tensor, lengths: Tensor) -> _MaskedInputs:
    """Set the scores of forbidden transitions to minus infinity, and the emissions at padding to zero."""
    transitions, start, end, allowed = parameters.to_device(emissions.device)
    emissions = _pad_empty_time(emissions)
    valid_mask = make_token_mask(lengths, emissions)
    return _MaskedInputs(
        transitions.to(emissions).where(allowed[:-1, :-1], -math.inf),
        start.to(emissions).where(allowed[-1, :-1], -math.inf),
        end.to(emissions).where(allowed[:-1, -1], -math.inf),
        emissions.where(valid_mask[..., None], 0),
        valid_mask,
    )


def _pad_empty_time(padded: Tensor) -> Tensor:
    """Add one step of padding if the time axis is empty, so that no other code needs that case."""
    return padded if padded.shape[1] else padded.sum(1, keepdim=True)


def _run_forward_backward(inputs: _MaskedInputs, forward_algorithm: ForwardAlgorithm) -> tuple[Tensor, Tensor]:
    """Return the log forward scores (emission included) and backward scores, each up to a constant per step."""
    transitions, start, end, emissions, valid_mask = inputs
    steps = torch.arange(valid_mask.shape[1], device=valid_mask.device)
    reversed_index = (
        (valid_mask.sum(1, keepdim=True) - 1 - steps).where(valid_mask, steps)[..., None].expand_as(emissions)
    )
    forward, _, _ = forward_algorithm(start, transitions, emissions, _logsumexp)
    _, backward, _ = forward_algorithm(end, transitions.T, emissions.gather(1, reversed_index), _logsumexp)
    return forward.where(valid_mask[..., None], 0), backward.gather(1, reversed_index).where(valid_mask[..., None], 0)


def _logsumexp(scores: Tensor, dim: int) -> Tensor:
    """Compute `logsumexp`, with a gradient of zero instead of NaN where every score is minus infinity."""
    has_finite_score = (scores != -math.inf).any(dim, keepdim=True)
    return scores.where(has_finite_score, 0).logsumexp(dim).where(has_finite_score.squeeze(dim), -math.inf)


def _gather_tags(scores: Tensor, tags: Tensor) -> Tensor:
    return scores.gather(2, tags[..., None])[..., 0]


def _get_last_step(padded: Tensor, valid_mask: Tensor) -> Tensor:
    return padded[torch.arange(len(padded), device=padded.device), valid_mask.sum(1) - 1]
