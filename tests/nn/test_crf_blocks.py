"""The matrix-product path for many tags, against enumeration and the float64 reference."""

import math

import pytest
import torch

from rnnhub.kernels.cpu.crf import blocks
from rnnhub.kernels.cpu.crf import functional as cpu_crf
from rnnhub.nn import CRF
from rnnhub.text.schemes import build_tag_set
from tests.nn.test_crf import (
    BIO,
    BIOES,
    assert_results_close,
    compute_by_enumeration,
    compute_results,
    is_legal,
    make_crf,
    make_crf_batch,
)


@pytest.fixture
def blocks_only(monkeypatch):
    monkeypatch.setattr(blocks, "MIN_TAGS", 2)
    monkeypatch.setattr(blocks, "MAX_CANDIDATE_SCORES", 8)
    monkeypatch.setattr(cpu_crf, "_BatchLauncher", None)


@pytest.mark.parametrize(("names", "scheme"), [(4, None), (BIO, "BIO"), (BIOES, "BIOES")])
@pytest.mark.parametrize(("emission_spread", "transition_spread"), [(0.01, 1), (1, 1), (100, 4), (1e4, 1)])
@pytest.mark.parametrize("lengths", [[4, 0, 1, 2, 4, 3], [1, 0]])
def test_crf_blocks_match_enumeration(blocks_only, names, scheme, emission_spread, transition_spread, lengths):
    crf = make_crf(names, spread=transition_spread)
    batch = *make_crf_batch(crf, lengths, emission_spread), lengths
    assert_results_close(compute_results(crf, *batch), compute_by_enumeration(crf, *batch, scheme))


def test_crf_blocks_match_reference_with_many_tags(monkeypatch):
    monkeypatch.setattr(cpu_crf, "_BatchLauncher", None)
    crf, lengths = make_crf(build_tag_set(map(str, range(256)), "BIOES")), [4, 0, 1]
    emissions, tags = make_crf_batch(crf, lengths, 3)
    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_results(crf, emissions, tags, lengths)
    assert_results_close(actual, compute_results(crf.double(), emissions.double(), tags, lengths), 1e-4)


def test_crf_blocks_keep_precision_over_long_sequences(blocks_only):
    crf, lengths = make_crf(BIOES), [500]
    emissions, tags = make_crf_batch(crf, lengths, 5)
    actual = compute_results(crf, emissions, tags, lengths)
    assert_results_close(actual, compute_results(crf.double(), emissions.double(), tags, lengths), 1e-4)


@pytest.mark.parametrize("mask", [-math.inf, -1e9])
def test_crf_blocks_accept_masked_emissions(blocks_only, mask):
    crf, lengths = make_crf(BIOES), [4] * 8
    emissions, tags = make_crf_batch(crf, lengths)
    emissions[(torch.rand_like(emissions) < 0.6).scatter(2, tags[..., None], False)] = mask
    assert_results_close(
        compute_results(crf, emissions, tags, lengths), compute_by_enumeration(crf, emissions, tags, lengths, "BIOES")
    )


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_crf_blocks_confine_non_finite_emissions_to_their_row(blocks_only, value):
    crf = make_crf(BIOES)
    emissions, tags = make_crf_batch(crf, [4, 4])
    emissions[0, 2, 2] = value
    assert crf.nll(emissions, tags).isnan().tolist() == [True, False]
    with torch.no_grad():
        assert crf.marginals(emissions).isnan().flatten(1).any(1).tolist() == [True, False]
    assert all(is_legal(crf, path, "BIOES") for path in crf.decode(emissions))


def test_crf_blocks_break_ties_toward_lowest_tag(blocks_only):
    assert CRF(BIOES, learn_transitions=False).decode(torch.zeros(1, 3, 5)) == [[0, 0, 0]]


def test_crf_blocks_support_second_derivatives(blocks_only):
    crf = make_crf(BIO)
    emissions, tags = make_crf_batch(crf, [3, 3])

    def compute_second_derivative(crf, emissions):
        (gradient,) = torch.autograd.grad(crf.nll(emissions.requires_grad_(), tags).sum(), emissions, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), emissions)

    actual = compute_second_derivative(crf, emissions.clone())
    assert_results_close(actual, compute_second_derivative(crf.double(), emissions.double()))


@pytest.mark.parametrize(("names", "spread"), [(BIOES, 100), (["O", "I-A", "E-A"], 1)])
def test_crf_falls_back_for_extreme_scores_and_other_structures(monkeypatch, names, spread):
    monkeypatch.setattr(blocks, "MIN_TAGS", 2)
    crf, lengths = make_crf(names, spread=spread), [4, 3]
    emissions, tags = make_crf_batch(crf, lengths)
    actual = compute_results(crf, emissions, tags, lengths)
    assert_results_close(actual, compute_results(crf.double(), emissions.double(), tags, lengths), 1e-4)
