"""The log-depth CRF, the default on a GPU, on CPU tensors."""

import copy

import pytest
import torch

from rnnhub.kernels import crf_scan
from rnnhub.nn import crf as crf_module
from rnnhub.text.schemes import build_tag_set
from tests.kernels.operator_log import OperatorLog
from tests.nn import test_crf as suite


@pytest.fixture(autouse=True)
def scan_as_default_path(monkeypatch):
    select_default = crf_module.select_crf_implementation
    monkeypatch.setattr(
        crf_module,
        "select_crf_implementation",
        lambda name, *args: crf_scan if name == "auto" else select_default(name, *args),
    )


def compute_results(crf, lengths, spread=1.0):
    """Return the scan's results and those of the float64 reference loop."""
    reference = copy.deepcopy(crf).double()
    reference.backend = "reference"
    emissions, tags = suite.make_crf_batch(crf, lengths, spread)
    return suite.compute_results(crf, emissions, tags, lengths), suite.compute_results(
        reference, emissions.double(), tags, lengths
    )


@pytest.mark.parametrize("chunk_size", [1, 2, 7, 100])
@pytest.mark.parametrize(("names", "spread"), [(3, 1), (suite.BIOES, 40), (build_tag_set("ABC", "BIO"), 5)])
def test_scan_matches_the_reference_loop(monkeypatch, names, spread, chunk_size):
    monkeypatch.setattr(crf_scan, "_get_chunk_size", lambda _: chunk_size)
    suite.assert_results_close(*compute_results(suite.make_crf(names), [67, 0, 1, 65, 2, 30], spread), 1e-4)


@pytest.mark.parametrize("method", ["nll", "marginals"])
def test_scan_has_first_and_second_derivatives(method):
    crf, lengths = suite.make_crf(suite.BIO).double(), [5, 0, 2]
    emissions, tags = suite.make_crf_batch(crf, lengths)
    inputs = emissions.nan_to_num(0, 0, 0).double().requires_grad_(), *crf.parameters()

    def run_method(emissions, *_):
        return getattr(crf, method)(emissions, *[tags] * (method == "nll"), lengths=lengths)

    assert torch.autograd.gradcheck(run_method, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run_method, inputs, fast_mode=True)


@pytest.mark.parametrize("method", ["nll", "marginals", "viterbi"])
def test_scan_dispatches_at_most_500_operators_for_200_steps(method):
    crf, lengths = suite.make_crf(build_tag_set("ABCD", "BIOES")), [200, 150] * 16
    emissions, tags = suite.make_crf_batch(crf, lengths)
    with torch.set_grad_enabled(method == "nll"), OperatorLog() as log:
        if method == "nll":
            crf.nll(emissions.requires_grad_(), tags, lengths=lengths).sum().backward()
        else:
            getattr(crf, method)(emissions, lengths=lengths)
    assert len(log.sizes) <= 500


def test_scan_bounds_its_memory_for_many_tags(monkeypatch):
    monkeypatch.setattr(crf_scan, "MAX_CHUNK_ELEMENTS", 2**20)
    crf, lengths = suite.make_crf(100), [200, 150]
    emissions, tags = suite.make_crf_batch(crf, lengths)
    with OperatorLog() as log:
        crf.nll(emissions.requires_grad_(), tags, lengths=lengths).sum().backward()
        crf.viterbi(emissions, lengths=lengths)
    assert max(log.sizes) <= 2**20


# The edge cases of the CRF's own suite, whose "auto" backend is the scan here.
test_scan_matches_enumeration = suite.test_crf_matches_enumeration
test_scan_accepts_masked_tags = suite.test_crf_accepts_masked_emissions_and_transitions
test_scan_keeps_forced_unlikely_tags = suite.test_crf_constraint_forces_unlikely_tag
test_scan_is_precise_over_long_sequences = suite.test_crf_keeps_precision_over_long_sequences
test_scan_accepts_empty_inputs = suite.test_crf_returns_zero_gradients_for_empty_inputs
test_scan_decodes_legal_paths = suite.test_decode_returns_legal_paths_for_any_emissions
test_scan_decodes_in_range_after_divergence = suite.test_diverged_crf_has_non_finite_loss_but_decodes_in_range
test_scan_isolates_non_finite_rows = suite.test_crf_confines_non_finite_emissions_to_their_row
test_scan_scores_impossible_spans_as_zero = suite.test_impossible_span_has_zero_probability
