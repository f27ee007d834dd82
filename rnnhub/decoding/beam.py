"""Batched beam search with length normalization."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rnnhub.decoding.sampling import Scorer
from rnnhub.kernels.dispatch import select_dense_implementation
from rnnhub.utils.settings import Settings


class BeamState(Protocol):
    def select(self, rows: Tensor, sources: Tensor | None) -> Self:
        """Return the state of `rows`, equally many per source. `sources` are the unfinished ones, or None for all."""


class BeamSearchConfig(Settings):
    num_beams: int = Field(5, ge=1, le=1024, description="Beam width; 1 is greedy search.")
    length_penalty: float = Field(
        1.0, ge=0, le=10, description="Exponent of the length that divides a hypothesis's log-probability."
    )


class Hypothesis(NamedTuple):
    tokens: list[int]  # without the end token
    score: float  # length-normalized log-probability; both terms include the end token


def beam_search(
    scorer: Scorer,
    logits: Tensor,
    state: BeamState,
    max_lengths: Sequence[int],
    end_id: int,
    config: BeamSearchConfig,
    banned_ids: Sequence[int] = (),
) -> list[list[Hypothesis]]:
    """Find the highest-scoring sequences for each source in a batch.

    A hypothesis finishes when `end_id` is among its source's `num_beams` best continuations. A source leaves the batch
    when it has `num_beams` finished hypotheses and no active beam currently outscores the worst of them.

    Args:
        scorer: the decoder's step function.
        logits: (sources, vocabulary), for the first token.
        state: the scorer's state, with one row per source.
        max_lengths: each source's maximum number of tokens, at least 1.
        end_id: the end-of-sequence token.
        config: the beam width and length penalty.
        banned_ids: tokens that are never generated.

    Returns:
        For each source, up to `num_beams` non-empty hypotheses, best first.
    """
    num_beams, device = config.num_beams, logits.device
    finished: list[list[Hypothesis]] = [[] for _ in max_lengths]
    active = list(range(len(max_lengths)))  # indices of the unfinished sources
    # The bookkeeping arrays are small, and NumPy has far less overhead per call than torch.
    scores = np.zeros((len(active), 1))  # (sources, beams)
    history = np.zeros((len(active), 0), np.int64)  # (sources * beams, length)
    while active:
        length, beam_count = history.shape[1], scores.shape[1]
        end_scores, scores, rows, tokens = _expand_beams(scores, logits, num_beams, end_id, banned_ids)
        if at_max_length := [index for index, source in enumerate(active) if max_lengths[source] == length]:
            scores[at_max_length] = -math.inf

        divisor = (length + 1) ** config.length_penalty
        for row in _find_finished_rows(end_scores, scores, num_beams) if length else ():
            hypotheses = finished[active[row // beam_count]]
            hypotheses.append(Hypothesis(history[row].tolist(), end_scores.item(row) / divisor))
            hypotheses[:] = sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:num_beams]

        cutoffs = [finished[source][-1].score if len(finished[source]) == num_beams else -math.inf for source in active]
        remaining = [index for index, best in enumerate(scores[:, 0].tolist()) if best / divisor > cutoffs[index]]
        if not remaining:
            break
        sources = None
        if len(remaining) < len(active):
            sources, active = torch.tensor(remaining, device=device), [active[index] for index in remaining]
            scores, rows, tokens = scores[remaining], rows[remaining], tokens[remaining]
        rows, tokens = rows.ravel(), tokens.ravel()
        history = np.concatenate([history[rows], tokens[:, None]], 1)
        if num_beams > 1 or sources is not None:
            state = state.select(torch.from_numpy(rows).to(device), sources)
        logits, state = scorer(torch.from_numpy(tokens).to(device), state)
    return finished


def _expand_beams(
    scores: np.ndarray, logits: Tensor, num_beams: int, end_id: int, banned_ids: Sequence[int]
) -> tuple[np.ndarray, ...]:
    """Return each beam's score with `end_id`, (sources, beams), and the new beams' scores, parent rows and tokens."""
    (source_count, beam_count), k = scores.shape, min(num_beams + 1 + len(banned_ids), logits.shape[1])
    values, tokens, log_normalizers = select_dense_implementation(logits).find_top_k(logits, k)
    offsets = scores - log_normalizers.reshape(scores.shape)
    end_scores = offsets + logits[:, end_id].float().numpy(force=True).reshape(scores.shape)
    for token in (end_id, *banned_ids):
        values[tokens == token] = -math.inf
    candidates = (offsets.reshape(-1, 1) + values).reshape(source_count, beam_count * k)
    indices = (-candidates).argsort(kind="stable")[:, :num_beams] + beam_count * k * np.arange(source_count)[:, None]
    return end_scores, candidates.take(indices), indices // k, tokens.take(indices)


def _find_finished_rows(end_scores: np.ndarray, continuation_scores: np.ndarray, num_beams: int) -> list[int]:
    """Return the flat indices of the `end_scores` that are among their source's `num_beams` best candidates."""
    cutoffs = np.sort(np.concatenate([end_scores, continuation_scores], 1))[:, -num_beams:][:, :1]
    return np.flatnonzero((end_scores >= cutoffs) & np.isfinite(end_scores)).tolist()
