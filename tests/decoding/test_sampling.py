import itertools

import pytest
import torch

from rnnhub.decoding.sampling import SamplingConfig, compute_sampling_weights, sample_tokens

PROBABILITIES = torch.tensor([[0.1, 0.4, 0.2, 0.3]])


@pytest.mark.parametrize(
    ("settings", "banned", "expected"),
    [
        ({}, [], [1, 4, 2, 3]),
        ({"temperature": 0.5}, [], [1, 16, 4, 9]),
        ({"top_k": 2}, [1], [0, 0, 2, 3]),
        ({"top_k": 99}, [0], [0, 4, 2, 3]),
        ({"top_p": 0.75}, [], [0, 4, 2, 3]),
        ({"top_p": 1e-9}, [], [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [], [0, 1, 0, 0]),
    ],
)
def test_sampling_weights_follow_settings(settings, banned, expected):
    (weights,) = compute_sampling_weights(PROBABILITIES.log(), SamplingConfig(**settings), banned)
    assert (weights / weights.sum()).tolist() == pytest.approx(
        [weight / sum(expected) for weight in expected], abs=1e-6
    )


def draw_tokens(prompts, steps, **settings):
    logits = PROBABILITIES.log().expand(len(prompts), -1)
    tokens = sample_tokens(lambda *_: (logits, None), logits, None, prompts, SamplingConfig(**settings), banned_ids=[0])
    return torch.stack(list(itertools.islice(tokens, steps)), 1)


def test_sample_tokens_frequencies_match_probabilities():
    counts = draw_tokens([[row] for row in range(100)], 100).flatten().bincount()
    assert counts[0] == 0
    assert (counts / 10_000).tolist() == pytest.approx([0, 4 / 9, 2 / 9, 3 / 9], abs=0.02)


@pytest.mark.parametrize("temperature", [0, 1e-320])
@pytest.mark.parametrize(("banned", "expected"), [([], 1), ([1], 3)])
def test_sample_tokens_is_greedy_at_zero_temperature(temperature, banned, expected):
    tokens = sample_tokens(None, PROBABILITIES.log(), None, [[1]], SamplingConfig(temperature=temperature), banned)
    assert next(tokens).tolist() == [expected]


def test_sample_tokens_depends_only_on_seed_and_prompt():
    assert torch.equal(draw_tokens([[1], [2, 3]], 50)[1], draw_tokens([[2, 3]], 50)[0])
    assert not torch.equal(draw_tokens([[1]], 50), draw_tokens([[1]], 50, seed=1))
    assert not torch.equal(draw_tokens([[1]], 50, seed=None), draw_tokens([[1]], 50, seed=None))
