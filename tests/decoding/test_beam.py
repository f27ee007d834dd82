"""Beam search against greedy, exhaustive and unbatched search, on a toy model whose every prefix has its own logits."""

import itertools
import math
import zlib
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.decoding.beam import BeamSearchConfig, beam_search

END, BANNED, WORDS = 1, 3, (0, 2, 4)


def compute_next_logits(source, prefix):
    generator = torch.Generator().manual_seed(zlib.crc32(repr((source, prefix)).encode()))
    return 2 * torch.randn(5, generator=generator)


class ToyState(NamedTuple):
    sources: list  # one entry per source, shared by its beams
    prefixes: list

    def select(self, rows, sources):
        selected = self.sources if sources is None else [self.sources[index] for index in sources]
        return ToyState(selected, [self.prefixes[row] for row in rows])


def run_search(sources, limits, sizes=None, **settings):
    def score_step(tokens, state):
        prefixes = [(*prefix, token) for prefix, token in zip(state.prefixes, tokens.tolist(), strict=True)]
        beams = len(prefixes) // len(state.sources)
        if sizes is not None:
            sizes.append(len(state.sources))
        logits = [compute_next_logits(state.sources[row // beams], prefix) for row, prefix in enumerate(prefixes)]
        return torch.stack(logits), state._replace(prefixes=prefixes)

    initial_logits = torch.stack([compute_next_logits(source, ()) for source in sources])
    return beam_search(
        score_step,
        initial_logits,
        ToyState(sources, [()] * len(sources)),
        limits,
        END,
        BeamSearchConfig(**settings),
        [BANNED],
    )


def compute_log_probability(source, tokens):
    return sum(compute_next_logits(source, tuple(tokens[:n])).log_softmax(0)[t].item() for n, t in enumerate(tokens))


def decode_greedily(source, limit):
    tokens = ()
    while len(tokens) < limit:
        token = max((*WORDS, END) if tokens else WORDS, key=compute_next_logits(source, tokens).__getitem__)
        if token == END:
            break
        tokens += (token,)
    return list(tokens)


def run_reference_search(source, limit, width, penalty):
    """Run beam search on one source, one hypothesis at a time."""
    beams, finished = [()], []
    for length in range(limit + 1):
        allowed = [*WORDS] * (length < limit) + [END] * (length > 0)
        scored = [(compute_log_probability(source, (*beam, t)), (*beam, t)) for beam in beams for t in allowed]
        ranked = [(total / (length + 1) ** penalty, tokens) for total, tokens in sorted(scored, reverse=True)]
        finished = sorted(
            finished + [hypothesis for hypothesis in ranked[:width] if hypothesis[1][-1] == END], reverse=True
        )[:width]
        active = [hypothesis for hypothesis in ranked if hypothesis[1][-1] != END][:width]
        if not active or (len(finished) == width and active[0][0] <= finished[-1][0]):
            break
        beams = [tokens for _, tokens in active]
    return [list(tokens[:-1]) for _, tokens in finished]


@pytest.mark.parametrize("penalty", [0, 1, 2])
def test_beam_search_of_width_one_equals_greedy(penalty):
    sources, limits = list(range(40)), [1 + source % 9 for source in range(40)]
    results = run_search(sources, limits, num_beams=1, length_penalty=penalty)
    assert [[hypothesis.tokens for hypothesis in best] for best in results] == [
        [decode_greedily(*s)] for s in zip(sources, limits, strict=True)
    ]


@pytest.mark.parametrize("penalty", [0, 0.6, 1])
def test_beam_search_of_large_width_equals_exhaustive(penalty):
    limits = [4, 1, 3, 2]
    for source, results in enumerate(run_search(list(range(4)), limits, num_beams=120, length_penalty=penalty)):
        texts = [list(text) for n in range(limits[source]) for text in itertools.product(WORDS, repeat=n + 1)]
        scored = [(compute_log_probability(source, [*text, END]) / (len(text) + 1) ** penalty, text) for text in texts]
        scores, texts = zip(*sorted(scored, reverse=True), strict=True)
        assert [hypothesis.tokens for hypothesis in results] == list(texts)
        assert [hypothesis.score for hypothesis in results] == pytest.approx(scores, abs=1e-5)


@given(
    limits=st.dictionaries(st.integers(0, 999), st.integers(1, 6), min_size=1, max_size=4),
    width=st.integers(1, 6),
    penalty=st.sampled_from([0, 1]),
)
def test_beam_search_batched_equals_unbatched_reference(limits, width, penalty):
    results = run_search(list(limits), list(limits.values()), num_beams=width, length_penalty=penalty)
    assert [[hypothesis.tokens for hypothesis in best] for best in results] == [
        run_reference_search(*s, width, penalty) for s in limits.items()
    ]
    assert all(math.isfinite(hypothesis.score) for best in results for hypothesis in best)


def test_beam_search_drops_finished_sources_from_batch():
    run_search([0, 1, 2], [1, 2, 3], sizes := [], num_beams=100)
    assert sizes == [3, 2, 1]
