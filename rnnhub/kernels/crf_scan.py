"""The functions of `rnnhub.kernels.crf` as log-depth scans in plain PyTorch, for GPUs without the Triton kernels.

A scan multiplies (tags, tags) matrices in the log or max semiring, which takes tags ** 3 elements per step. Time is
therefore processed in chunks that fit `MAX_CHUNK_ELEMENTS`; with many tags, a chunk is one step.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.kernels import crf as reference
from rnnhub.kernels.crf import Reduce
from rnnhub.kernels.scan import compute_prefixes

MAX_CHUNK_ELEMENTS = 2**27  # a scan's first level has half as many: 256 MB in float32


def _get_chunk_size(emissions: Tensor) -> int:
    batch_size, _, tag_count = emissions.shape
    return max(1, MAX_CHUNK_ELEMENTS // max(1, batch_size * (tag_count + 1) ** 3))


def _find_maximum(scores: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Return the maximum, clamped to be finite so that it can be subtracted from minus infinity."""
    return scores.amax(dim, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)


class _ForwardAlgorithm(torch.autograd.Function):
    """`reference.run_forward_algorithm` as a scan. Its gradient is that of the log semiring."""

    @staticmethod
    def forward(ctx: Any, start: Tensor, transitions: Tensor, emissions: Tensor, reduce: Reduce) -> tuple[Tensor, ...]:
        reduce = torch.amax if reduce is torch.amax else torch.logsumexp  # no gradient flows through it here

        def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
            product = reduce(left[..., None] + right[:, :, None], 3)
            return product - _find_maximum(product, (2, 3))  # long products would lose their precision

        score_chunks, incoming_chunks = [], [start.expand_as(emissions[:, :1])]
        for chunk in emissions.split(_get_chunk_size(emissions), 1):
            matrices = (chunk - _find_maximum(chunk, 2))[..., None] + transitions
            prefixes = compute_prefixes(multiply_matrices, incoming_chunks[-1][:, -1:, None], matrices)[:, :, 0]
            # Each prefix has an arbitrary offset. One more step, for all at once, restores the reference's.
            score_chunks.append(chunk - _find_maximum(chunk + prefixes, 2) + prefixes)
            incoming_chunks.append(reduce(score_chunks[-1][..., None] + transitions, 2))
        scores, incoming = torch.cat(score_chunks, 1), torch.cat(incoming_chunks, 1)[:, :-1].contiguous()
        shifts = _find_maximum(emissions + incoming, 2)[..., 0]
        ctx.mark_non_differentiable(shifts)
        ctx.save_for_backward(transitions, scores, incoming)
        return scores, incoming, shifts

    @staticmethod
    def backward(ctx: Any, d_scores: Tensor, d_incoming: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """Solve total[t] = d_scores[t] + d_incoming[t] + total[t + 1] @ jacobian[t], from the last step back."""
        transitions, scores, incoming = ctx.saved_tensors
        normalizers = F.pad(incoming.where(incoming != -math.inf, 0)[:, 1:], (0, 0, 0, 1), value=math.inf)
        columns = (
            tensor.flip(1).split(_get_chunk_size(scores), 1) for tensor in (scores, normalizers, d_scores + d_incoming)
        )

        def multiply_matrices(
            left: Tensor, right: Tensor
        ) -> Tensor:  # a matmul would be rounded to TF32 or by autocast
            return (left[..., None] * right[:, :, None]).sum(3)

        # With a constant 1 appended to each vector, the affine step is one matrix.
        carry = F.pad(torch.zeros_like(scores[:, :1, None]), (0, 1), value=1)
        totals, d_transitions = [], torch.zeros_like(transitions)
        for chunk, normalizer, direct in zip(*columns, strict=True):
            jacobians = (chunk[:, :, None] + transitions.T - normalizer[..., None]).exp()  # (batch, time, to, from)
            matrices = torch.cat([F.pad(jacobians, (0, 1)), F.pad(direct[:, :, None], (0, 1), value=1)], 2)
            following = compute_prefixes(multiply_matrices, carry, matrices)
            current = multiply_matrices(following, matrices)
            d_transitions = d_transitions + (following.mT[:, :, :-1] * jacobians).sum((0, 1)).T
            totals.append(current[:, :, 0, :-1])
            carry = current[:, -1:]
        total = torch.cat(totals, 1).flip(1)
        return total[:, 0].sum(0), d_transitions, total - d_incoming, None


def _backtrack_path(transitions: Tensor, end: Tensor, best: Tensor, valid_mask: Tensor) -> Tensor:
    """Run `reference.backtrack_path` by composing backpointers. The index after the last tag denotes the end."""
    extended_transitions, end_index = torch.cat([transitions, end[:, None]], 1), len(end)

    def compose_pointers(first: Tensor, second: Tensor) -> Tensor:
        return second.gather(2, first)

    paths = [best.new_full((len(best), 1, 1), end_index, dtype=torch.int64)]
    for scores, valid in zip(
        *(tensor.flip(1).split(_get_chunk_size(best), 1) for tensor in (best, valid_mask)), strict=True
    ):
        pointers = (scores[..., None] + extended_transitions).argmax(2).where(valid[..., None], end_index)
        paths.append(compose_pointers(compute_prefixes(compose_pointers, paths[-1][:, -1:], pointers), pointers))
    return torch.cat(paths[1:], 1)[..., 0].flip(1).where(valid_mask, 0)


compute_nll = functools.partial(reference.compute_nll, forward_algorithm=_ForwardAlgorithm.apply)
compute_marginals = functools.partial(reference.compute_marginals, forward_algorithm=_ForwardAlgorithm.apply)
compute_span_probabilities = functools.partial(
    reference.compute_span_probabilities, forward_algorithm=_ForwardAlgorithm.apply
)
decode_viterbi = functools.partial(
    reference.decode_viterbi, forward_algorithm=_ForwardAlgorithm.apply, backtrack=_backtrack_path
)
