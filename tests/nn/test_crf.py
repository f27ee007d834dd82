import copy
import itertools
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchcrf
from torch.testing import assert_close

from rnnhub.nn import CRF
from rnnhub.text.schemes import build_tag_set, to_spans, to_tags
from rnnhub.utils.errors import RnnhubError

BIO, BIOES = build_tag_set("AB", "BIO"), build_tag_set("A", "BIOES")
both_backends = pytest.mark.parametrize("backend", ["auto", "reference"])


def make_crf(tags, backend="auto", spread=1.0):
    crf = CRF(tags, backend=backend)
    for parameter in crf.parameters():
        parameter.data.normal_(std=spread)
    return crf


def make_crf_batch(crf, lengths, spread=1.0):
    """Return emissions and legal tags, with NaN and -100 at padding."""
    shape = len(lengths), max(lengths, default=0), crf.num_tags
    padding = torch.arange(shape[1]) >= torch.tensor(lengths)[:, None]
    tags = crf.viterbi(1000 * torch.randn(shape), lengths=lengths).masked_fill(padding, -100)
    return (spread * torch.randn(shape)).masked_fill(padding[..., None], math.nan), tags


def list_short_spans(lengths):
    return [(row, i, j) for row, n in enumerate(lengths) for i in range(min(n, 9)) for j in range(i + 1, min(n, 9) + 1)]


def compute_results(crf, emissions, tags, lengths):
    """Return all outputs of `crf`. Span probabilities use the best paths, since those of other paths are near zero."""
    emissions = emissions.clone().requires_grad_()
    losses, best_paths = crf.nll(emissions, tags, lengths=lengths), crf.viterbi(emissions, lengths=lengths)
    with torch.no_grad():
        marginals = crf.marginals(emissions, lengths=lengths)
    spans = crf.span_probabilities(emissions, best_paths, list_short_spans(lengths), lengths=lengths)
    return {"best": best_paths, "marginals": marginals, "spans": spans} | compute_loss_gradients(crf, emissions, losses)


def compute_loss_gradients(crf, emissions, losses):
    weights = torch.linspace(-1, 2, len(losses), dtype=losses.dtype, device=losses.device)
    return {"losses": losses, "gradients": torch.autograd.grad(losses, [emissions, *crf.parameters()], weights)}


def compute_by_enumeration(crf, emissions, tags, lengths, scheme=None):
    """Return the equivalent of `compute_results` in float64, by scoring every path."""
    crf, emissions = copy.deepcopy(crf).double(), emissions.double().requires_grad_()
    losses, best_paths, marginals, spans = [], torch.zeros_like(tags), torch.zeros_like(emissions), []
    for row, length in enumerate(lengths):
        if not length:
            losses.append(emissions.new_zeros(()))
            continue
        paths = list(itertools.product(range(crf.num_tags), repeat=length))
        paths = torch.tensor([path for path in paths if not scheme or is_legal(crf, path, scheme)])
        scores = crf.start_transitions[paths[:, 0]] + crf.end_transitions[paths[:, -1]]
        scores = scores + emissions[row, range(length), paths].sum(1)
        scores = scores + crf.transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        losses.append(-scores.log_softmax(0)[(paths == tags[row, :length]).all(1)][0])
        probabilities, best_paths[row, :length] = scores.detach().softmax(0), paths[scores.argmax()]
        marginals[row, :length] = torch.einsum("p,ptk->tk", probabilities, torch.eye(crf.num_tags).double()[paths])
        spans += [
            probabilities[(paths[:, i:j] == best_paths[row, i:j]).all(1)].sum()
            for _, i, j in list_short_spans([length])
        ]
    result = {"best": best_paths, "marginals": marginals, "spans": torch.stack(spans)}
    return result | compute_loss_gradients(crf, emissions, torch.stack(losses))


def is_legal(crf, path, scheme):
    names = [crf.tag_names[tag] for tag in path]
    return to_tags(to_spans(names, scheme), len(names), scheme) == names


def assert_results_close(actual, expected, tolerance=1e-5):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


@both_backends
@pytest.mark.parametrize(("names", "scheme"), [(1, None), (4, None), (BIO, "BIO"), (BIOES, "BIOES")])
@pytest.mark.parametrize(("emission_spread", "transition_spread"), [(1, 1), (100, 1), (1, 100), (1e4, 1e4)])
def test_crf_matches_enumeration(backend, names, scheme, emission_spread, transition_spread):
    crf, lengths = make_crf(names, backend, transition_spread), [4, 0, 1, 2, 4, 3]
    batch = *make_crf_batch(crf, lengths, emission_spread), lengths
    assert_results_close(
        compute_results(crf, *batch), compute_by_enumeration(crf, *batch, scheme), 1e-5 + 3e-7 * transition_spread
    )


@both_backends
@pytest.mark.parametrize("mask", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_crf_accepts_masked_emissions_and_transitions(backend, mask):
    crf, lengths = make_crf(BIOES, backend), [4] * 8
    crf.transitions.data[4, 4] = mask
    emissions, tags = make_crf_batch(crf, lengths)
    emissions[(torch.rand_like(emissions) < 0.6).scatter(2, tags[..., None], False)] = mask
    assert_results_close(
        compute_results(crf, emissions, tags, lengths), compute_by_enumeration(crf, emissions, tags, lengths, "BIOES")
    )


@both_backends
@pytest.mark.parametrize("gap", [50, 80, 100, 1e4])
def test_crf_constraint_forces_unlikely_tag(backend, gap):
    crf, emissions = make_crf(BIO, backend), torch.randn(2, 4, 5)
    emissions[0, 0, 2] = gap  # I-A cannot come first
    emissions[1, :2, 1:3] -= gap  # and here it must, after a B-A with a very low score
    emissions[1, 2, 2] += 3 * gap
    batch = emissions, torch.tensor([[0, 0, 0, 0], [0, 1, 2, 0]]), [4, 4]
    assert_results_close(compute_results(crf, *batch), compute_by_enumeration(crf, *batch, "BIO"), 1e-5 + 2e-7 * gap)


@pytest.mark.parametrize("names", [3, 16, 17, 33, 150, build_tag_set(map(str, range(10)), "BILOU")])
@pytest.mark.parametrize("spread", [1, 40])
def test_crf_kernels_match_reference_at_unaligned_sizes(names, spread):
    crf, lengths = make_crf(names), [67, 0, 1, 65, 2, 66, 30]
    emissions, tags = make_crf_batch(crf, lengths, spread)
    actual = compute_results(crf, emissions, tags, lengths)
    assert_results_close(actual, compute_results(crf.double(), emissions.double(), tags, lengths), 1e-4)


@both_backends
def test_crf_keeps_precision_over_long_sequences(backend):
    """Without transitions the steps are independent, so a softmax gives the expected values."""
    crf, emissions = CRF(5, learn_transitions=False, backend=backend), 50 + 5 * torch.randn(1, 10_000, 5)
    tags, probabilities = emissions.argmax(2), emissions.double().softmax(2)
    assert_results_close(crf.nll(emissions, tags), -probabilities.amax(2).log().sum(1))
    assert_results_close(crf.marginals(emissions), probabilities, 1e-4)
    assert crf.viterbi(emissions).equal(tags)


def test_marginals_do_not_drift_over_long_sequences():
    crf, emissions = make_crf(BIO), torch.randn(8, 1, 5).expand(8, 50_000, 5)  # every step rounds the same way
    with torch.no_grad():
        assert_results_close(crf.marginals(emissions)[:, :50], crf.marginals(emissions[:, :200].double())[:, :50])


def test_crf_matches_pytorch_crf():
    crf, reference, lengths = make_crf(9), torchcrf.CRF(9, batch_first=True), torch.tensor([20, 1, 7])
    reference.load_state_dict(crf.state_dict())
    emissions, tags = torch.randn(3, 20, 9, requires_grad=True), torch.randint(9, (3, 20))
    mask = torch.arange(20) < lengths[:, None]
    expected = compute_loss_gradients(reference, emissions, -reference(emissions, tags, mask, reduction="none"))
    assert_results_close(compute_loss_gradients(crf, emissions, crf(emissions, tags, lengths=lengths)), expected, 1e-4)
    assert crf.decode(emissions, lengths=lengths) == reference.decode(emissions, mask)
    assert crf.decode(emissions) == reference.decode(emissions, torch.ones_like(mask))


def test_crf_row_is_independent_of_batch_and_threads():
    crf, lengths = make_crf(40), [50, 3, 0, 41, 17] * 4
    emissions, tags = make_crf_batch(crf, lengths)
    emissions[1, 1] = math.nan
    batched = compute_results(crf, emissions, tags, lengths)

    def compute_row(row):
        return compute_results(
            crf, emissions[row, None, : lengths[row]], tags[row, None, : lengths[row]], [lengths[row]]
        )

    with ThreadPoolExecutor(4) as pool:
        for row, result in enumerate(pool.map(compute_row, range(len(lengths)))):
            for name in ("best", "marginals"):
                assert_close(result[name][0], batched[name][row, : lengths[row]], rtol=0, atol=0, equal_nan=True)
            assert_close(result["losses"][0], batched["losses"][row], rtol=0, atol=0, equal_nan=True)
    assert batched["losses"].isnan().tolist() == [row == 1 for row in range(len(lengths))]


@both_backends
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (2, 0), (2, 3)])
def test_crf_returns_zero_gradients_for_empty_inputs(backend, shape):
    crf, lengths = make_crf(BIO, backend), [0] * shape[0]
    result = compute_results(crf, torch.randn(*shape, 5), torch.full(shape, -100), lengths)
    expected = {"best": torch.zeros(shape), "marginals": torch.zeros(*shape, 5), "spans": torch.zeros(0)}
    gradients = [torch.zeros(*shape, 5), *map(torch.zeros_like, crf.parameters())]
    assert_results_close(result, expected | {"losses": torch.zeros(shape[0]), "gradients": gradients}, 0)
    assert crf.decode(torch.randn(*shape, 5), lengths=lengths) == [[]] * shape[0]


@both_backends
def test_decode_returns_legal_paths_for_any_emissions(backend):
    crf = make_crf(build_tag_set("ABCDE", "BIOES"), backend)
    values = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 0, 1])
    emissions = torch.cat([values[torch.randint(7, (50, 6, 21))], values[:, None, None].expand(7, 6, 21)])
    assert all(is_legal(crf, path, "BIOES") for path in crf.decode(emissions))


@both_backends
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_diverged_crf_has_non_finite_loss_but_decodes_in_range(backend, value):
    crf = make_crf(20, backend)
    emissions, tags = make_crf_batch(crf, [5, 3])
    crf.transitions.data.fill_(value)
    result = compute_results(crf, emissions, tags, [5, 3])
    assert not result["losses"].isfinite().any()
    assert 0 <= result["best"].min() <= result["best"].max() < 20


@both_backends
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_crf_confines_non_finite_emissions_to_their_row(backend, value):
    crf, lengths = make_crf(BIO, backend), [3, 3]
    emissions, tags = make_crf_batch(crf, lengths)
    emissions[0, 1] = value
    result = compute_results(crf, emissions, tags, lengths)
    for name in ("losses", "marginals"):
        assert result[name][0].isnan().all() and result[name][1].isfinite().all()


@pytest.mark.parametrize("tag_count", [1, 16, 21])
def test_crf_kernels_stay_in_bounds_and_read_no_uninitialized_values(tag_count, monkeypatch):
    crf, lengths, guarded_buffers = make_crf(tag_count), [70, 0, 1, 33] * 4, []
    batch = *make_crf_batch(crf, lengths, 40), lengths
    expected = compute_results(crf, *batch)

    def allocate_guarded_tensor(*shape):
        guarded_buffers.append(torch.full((math.prod(shape) + 128,), math.nan))
        guarded_buffers[-1][:64] = guarded_buffers[-1][-64:] = 7
        return guarded_buffers[-1][64:-64].view(shape)

    monkeypatch.setattr("rnnhub.kernels.cpu.crf.functional.allocate_tensor", allocate_guarded_tensor)
    monkeypatch.setattr("rnnhub.kernels.cpu.crf.functional.allocate_pooled_tensor", allocate_guarded_tensor)
    assert_results_close(compute_results(crf, *batch), expected, 0)
    assert {value for buffer in guarded_buffers for value in [*buffer[:64].tolist(), *buffer[-64:].tolist()]} == {7}


def test_decode_breaks_ties_identically_on_both_backends():
    emissions = torch.randint(2, (20, 9, 37)).float()
    crf, reference = (
        CRF(build_tag_set("ABCDEFGHI", "BMES"), learn_transitions=False, backend=b) for b in ("auto", "reference")
    )
    assert crf.decode(emissions) == reference.decode(emissions)
    assert crf.decode(torch.zeros(1, 3, 37)) == [[0, 0, 0]]


@both_backends
def test_impossible_span_has_zero_probability(backend):
    crf, emissions = make_crf(BIO, backend), torch.randn(1, 5, 5)
    emissions[0, 0, 1] = -math.inf  # with no B-A here, the following I-A is unreachable
    spans = torch.tensor([[0, 0, 2], [0, 0, 5], [0, 3, 5]])
    result = crf.span_probabilities(emissions, [[0, 2, 2, 3, 4]], spans)
    assert result[:2].tolist() == [0, 0]
    assert result[2] == crf.span_probabilities(emissions, [[0, 0, 0, 3, 4]], spans)[2] > 0
    assert not result.requires_grad


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_crf_computes_half_precision_in_float32(backend, dtype):
    crf, lengths = make_crf(BIO, backend).to(dtype), [30, 9]
    emissions, tags = make_crf_batch(crf, lengths)
    with torch.autocast("cpu", dtype):
        actual = compute_results(crf, emissions.to(dtype), tags, lengths)
    expected = compute_results(crf.float(), emissions.to(dtype).float(), tags, lengths)
    assert_results_close(actual.pop("gradients"), expected.pop("gradients"), 1e-2)
    assert_close(actual, expected)


def test_crf_accepts_strided_inputs_and_uint8_tags():
    crf, tags = make_crf(6), torch.randint(6, (7, 3)).T
    emissions = torch.randn(12, 7, 3).permute(2, 1, 0)[..., ::2]
    expected = compute_results(crf, emissions.contiguous(), tags.contiguous(), [7, 2, 5])
    crf.transitions.data = crf.transitions.data.T.contiguous().T
    assert_results_close(compute_results(crf, emissions, tags.to(torch.uint8), [7, 2, 5]), expected, 0)


def test_backward_ignores_later_changes_to_tags_and_lengths():
    crf, emissions = make_crf(4), torch.randn(2, 5, 4, requires_grad=True)
    tags, lengths = torch.randint(4, (2, 5)), torch.tensor([5, 2])
    expected = compute_loss_gradients(crf, emissions, crf.nll(emissions, tags, lengths=lengths))
    losses = crf.nll(emissions, tags, lengths=lengths)
    torch.autograd.grad(losses.sum(), emissions, retain_graph=True)
    tags.data.fill_(10**9)
    lengths.data.fill_(10**9)
    assert_results_close(compute_loss_gradients(crf, emissions, losses), expected, 0)


def test_crf_second_derivatives_match_marginal_gradients():
    crf, lengths = make_crf(BIO), [4, 0, 2]
    emissions, tags = make_crf_batch(crf, lengths)
    crf.end_transitions.requires_grad_(False)

    def compute_second_derivatives(emissions):
        losses = crf.nll(emissions.requires_grad_(), tags, lengths=lengths)
        (gradient,) = torch.autograd.grad(losses.sum(), emissions, create_graph=True)
        return torch.autograd.grad(gradient[..., 1].sum(), [emissions, crf.transitions])

    actual = compute_second_derivatives(emissions)
    assert_results_close(actual, compute_second_derivatives(emissions.detach().double()))
    marginals = crf.marginals(emissions, lengths=lengths)
    assert_results_close(actual, torch.autograd.grad(marginals[..., 1].sum(), [emissions, crf.transitions]))


def test_crf_supports_torch_func_and_torch_compile():
    crf = make_crf(BIO)
    emissions, tags = make_crf_batch(crf, [4, 2])

    def compute_loss(emissions):
        return crf.nll(2 * emissions, tags, lengths=[4, 2]).sum()

    expected = torch.autograd.grad(compute_loss(emissions.requires_grad_()), emissions)
    assert_results_close(torch.func.grad(compute_loss)(emissions), expected[0])
    assert_results_close(
        torch.autograd.grad(torch.compile(compute_loss, backend="eager")(emissions), emissions), expected
    )


def test_crf_without_transitions_applies_constraints():
    crf = CRF(["B-NOUN", "B-VERB", "I-NOUN"], learn_transitions=False).double()
    assert not crf.state_dict()
    assert crf.decode(torch.tensor([[[0.0, 1, 9], [0, 0, 5]]])) == [[0, 2]]


@pytest.mark.parametrize("learn_transitions", [True, False])
def test_crf_loads_from_meta_device(learn_transitions):
    crf, emissions = CRF(BIO, learn_transitions=learn_transitions), torch.randn(3, 8, 5)
    assert set(crf.state_dict()) <= {"transitions", "start_transitions", "end_transitions"}
    with torch.device("meta"):
        loaded = CRF(BIO, learn_transitions=learn_transitions)
    loaded.load_state_dict(crf.state_dict(), assign=True)
    assert loaded.to("cpu").decode(emissions) == crf.decode(emissions)


def test_crf_imports_compilers_lazily():
    script = """
import sys, torch
from rnnhub.nn import CRF
with torch.device("meta"):
    CRF(["B", "I", "O"])
assert "numba" not in sys.modules
CRF(3).decode(torch.zeros(1, 2, 3))
assert "torch._dynamo" not in sys.modules
print(sum(name.startswith("rnnhub_kernel_") for name in sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "1\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda crf, e: CRF(0), "positive number"),
        (lambda crf, e: CRF("BIO"), "list of their names"),
        (lambda crf, e: CRF([]), "list of their names"),
        (lambda crf, e: CRF(["O", "B-A", "I-A", "A"]), "'A' does not fit"),
        (lambda crf, e: CRF(3, backend="fast"), "Unknown backend"),
        (lambda crf, e: crf.decode(e[0]), r"\(batch, time, 5\)"),
        (lambda crf, e: crf.decode(e[..., :4]), r"got torch.float32 of shape \(1, 2, 4\)"),
        (lambda crf, e: crf.decode(e.long()), "floats"),
        (lambda crf, e: crf.decode(e.numpy()), "tensor"),
        (lambda crf, e: crf.decode(e.to("meta")), "on meta"),
        (lambda crf, e: crf.decode(e, lengths=[3]), "lengths"),
        (lambda crf, e: crf.marginals(e, lengths=[1, 1]), "lengths"),
        (lambda crf, e: crf.nll(e, [[0, 5]]), r"tags\[0, 1\] is 5"),
        (lambda crf, e: crf.nll(e, [[-100, 0]]), r"tags\[0, 0\] is -100"),
        (lambda crf, e: crf.nll(e, [[0]]), r"shape \(1, 2\)"),
        (lambda crf, e: crf.nll(e, [[0], [0, 0]]), r"shape \(1, 2\)"),
        (lambda crf, e: crf.nll(e, torch.zeros(1, 2)), "integers"),
        (lambda crf, e: crf.nll(e, [[0, 2]]), "step 1: 'I-A' cannot follow 'O'"),
        (lambda crf, e: crf.nll(e, [[3, 0]]), "'E-A' cannot follow the start"),
        (lambda crf, e: crf.nll(e, [[1, 3]], lengths=[1]), "the end cannot follow 'B-A'"),
        (lambda crf, e: crf.span_probabilities(e, [[0, 9]], [(0, 0, 1)]), "between 0 and 4"),
        (lambda crf, e: crf.span_probabilities(e, [[0, 0]], [(0, 1)]), r"shape \(n, 3\)"),
        (lambda crf, e: crf.span_probabilities(e, [[0, 0]], [(-1, 0, 1)]), "row -1"),
        (lambda crf, e: crf.span_probabilities(e, [[0, 0]], [(0, 1, 1)]), "empty"),
        (lambda crf, e: crf.span_probabilities(e, [[0, 0]], [(0, 0, 2)], lengths=[1]), "outside"),
        (lambda crf, e: setattr(crf.transitions, "data", torch.zeros(2, 2)) or crf.decode(e), r"shape \(5, 5\)"),
    ],
)
def test_crf_rejects_invalid_input_in_one_line(call, message):
    with pytest.raises(RnnhubError, match=message) as caught:
        call(CRF(BIOES), torch.zeros(1, 2, 5))
    assert "\n" not in str(caught.value)
