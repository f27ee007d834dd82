"""The `torch.library` operators, and `torch.compile(fullgraph=True)` of the layers that use them."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from rnnhub.kernels import ops, reference
from rnnhub.kernels.cpu import jobs
from rnnhub.kernels.cpu.rnn.layout import get_layout
from rnnhub.nn import CRF, LSTM, Recurrent, cells
from rnnhub.nn import ops as nn_ops
from rnnhub.nn.ctc_loss import compute_ctc_loss
from rnnhub.nn.linear import linear
from rnnhub.nn.output_loss import compute_output_loss
from rnnhub.utils.errors import RnnhubError
from tests.kernels.parity import (
    assert_close,
    assert_matches_reference,
    compute_outputs_and_gradients,
    make_batch,
    use_threads,
)
from tests.nn.test_torch_layers import OPTIONS, compute_results, make_layers

TAG_NAMES = ["O", "B-X", "I-X"]
TAGS = [[1, 2, 0, 1], [0, -100, -100, -100], [-100] * 4]
LENGTHS = [4, 1, 0]
SPANS = [(0, 0, 2), (1, 0, 1)]
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def compile_function(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


def call_layer(layer, x, state, lengths):
    return layer(x, state, lengths=lengths)


def make_leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def compute_gradients(loss, leaves):
    return loss, *torch.autograd.grad(loss, leaves)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_recurrent_layer_passes_opcheck(dtype):
    inputs = make_leaves((3, 4, 5), (1, 3, 6), (18, 5), (18, 6), dtype=dtype)
    tape_stride = get_layout(cells.gru, 5, 6, 0).tape_stride if dtype == torch.float32 else 0
    options = [True] * 4 + [False] * 4, cells.gru.key, "auto", tape_stride, None
    torch.library.opcheck(ops.recurrent_layer, (inputs, torch.tensor(LENGTHS), *options))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nll", "viterbi", "marginals", "span_probabilities"])
def test_crf_passes_opcheck(method):
    inputs, allowed = make_leaves((3, 4, 3), (3, 3), (3,), (3,)), torch.ones(4, 4, dtype=torch.bool)
    spans = torch.tensor(SPANS) if method == "span_probabilities" else None
    arguments = inputs, allowed, torch.tensor(LENGTHS), torch.tensor(TAGS), spans, method, "auto", TAG_NAMES
    torch.library.opcheck(nn_ops.crf, arguments)


@pytest.mark.slow
def test_dense_and_loss_operators_pass_opcheck():
    targets = torch.tensor([[1, 2], [2, 0]])
    log_probs = torch.randn(2, 5, 3).log_softmax(2).requires_grad_()
    torch.library.opcheck(ops.validate_lengths, (torch.tensor(LENGTHS, dtype=torch.int32), 3, 4))
    torch.library.opcheck(ops.gemm, (*make_leaves((3, 4), (4, 5), (5,)), None))
    torch.library.opcheck(nn_ops.ctc_loss, (log_probs, torch.tensor([5, 3]), targets, torch.tensor([2, 1])))
    torch.library.opcheck(nn_ops.output_loss, (*make_leaves((2, 2, 4), (3, 4), (3,)), targets, 0.1, None))


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "dtype"), [("lstm", torch.float32), ("jordan", torch.float64)])
def test_compiled_recurrent_matches_reference_for_ragged_batches(cell, dtype):
    layer = Recurrent(cell, 5, 19, num_layers=2, bidirectional=True, readout_size=4).to(dtype)
    for lengths in ([3, 0, 5], [2, 6]):
        assert_matches_reference(layer, make_batch(layer, lengths), run=compile_function(call_layer))


@pytest.mark.parametrize("options", [{"norm": "layer"}, {"backend": "reference"}], ids=str)
def test_compiled_recurrent_matches_eager_with_options(options):
    layer = Recurrent("gru", 5, 19, **options)
    batch = make_batch(layer, [2, 0, 1])
    assert_close(
        compute_outputs_and_gradients(layer, batch, compile_function(call_layer)),
        compute_outputs_and_gradients(layer, batch),
    )


def test_compiled_recurrent_takes_new_lengths_without_recompiling_or_recomputing(monkeypatch):
    monkeypatch.delattr(reference, "run_layer")
    monkeypatch.delattr(ops, "differentiate_function")
    layer, compiled = Recurrent("gru", 5, 19), compile_function(call_layer)
    for stance, lengths in [("default", [3, 0, 5]), ("fail_on_recompile", [1, 5, 4])]:
        batch = make_batch(layer, lengths)._replace(lengths=torch.tensor(lengths))
        with torch.compiler.set_stance(stance):
            assert_close(
                compute_outputs_and_gradients(layer, batch, compiled), compute_outputs_and_gradients(layer, batch), 0
            )
    with pytest.raises(RnnhubError, match="between 0 and the 5 steps"):
        compute_outputs_and_gradients(layer, batch._replace(lengths=torch.tensor([1, 6, 4])), compiled)


def test_compiled_recurrent_allows_a_new_thread_count_before_backward(monkeypatch):
    monkeypatch.setattr(jobs, "MIN_WORK_PER_THREAD", 1)
    layer, x = Recurrent("gru", 5, 19), torch.randn(3, 4, 5)
    expected = compute_gradients(layer(x, lengths=[4, 2, 3])[0].square().sum(), [*layer.parameters()])
    with use_threads(2):
        loss = compile_function(layer)(x, lengths=[4, 2, 3])[0].square().sum()
    with use_threads(1):
        torch.testing.assert_close(compute_gradients(loss, [*layer.parameters()]), expected)


def test_compiled_recurrent_keeps_autocast_and_follows_weight_changes():
    layer, compiled = Recurrent("gru", 5, 19), compile_function(call_layer)
    batch = make_batch(layer)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(
            compute_outputs_and_gradients(layer, batch, compiled), compute_outputs_and_gradients(layer, batch), 0
        )
    with torch.no_grad():
        for _ in range(2):
            layer.weight_hh_l0.data.mul_(2)
            torch.testing.assert_close(compiled(layer, batch.x, None, None), layer(batch.x))


@pytest.mark.parametrize(
    ("name", "layout"), [("relu", "unbatched"), ("gru", "sorted"), ("lstm", "unsorted"), ("projected", "padded")]
)
def test_compiled_torch_layer_matches_torch(name, layout):
    layer, expected = make_layers(name, **OPTIONS["deep"])
    for has_state in (True, False) if layout == "sorted" else (True,):  # without a state, the batch size is data
        actual = compute_results(layer, layout, has_state, compile_function(layer))
        assert_close(actual, compute_results(expected, layout, has_state))


@pytest.mark.parametrize("learn_transitions", [True, False])
def test_compiled_crf_matches_eager(learn_transitions):
    crf, (emissions,) = CRF(TAG_NAMES, learn_transitions=learn_transitions), make_leaves((3, 4, 3))

    def run_methods(emissions, tags):
        loss = crf(emissions, tags, lengths=LENGTHS).square().sum() + crf.marginals(emissions)[..., 0].sum()
        return loss, crf.viterbi(emissions), crf.span_probabilities(emissions, tags, SPANS, lengths=LENGTHS)

    compiled, outputs = compile_function(run_methods), []
    for function in (compiled, run_methods):
        loss, paths, probabilities = function(emissions, torch.tensor(TAGS))
        assert not probabilities.requires_grad
        outputs.append((paths, probabilities, compute_gradients(loss, [emissions, *crf.parameters()])))
    torch.testing.assert_close(*outputs)
    with pytest.raises(RnnhubError, match="'I-X' cannot follow the start"):
        compiled(emissions, torch.full((3, 4), 2))


def test_compiled_linear_and_losses_match_torch():
    x, weight, bias = leaves = make_leaves((2, 64, 256), (256, 256), (256,))
    targets, lengths = torch.randint(1, 256, (2, 64)), (torch.tensor([64, 40]), torch.tensor([9, 3]))

    def compute_loss(x):
        log_probs = linear(x / 16, weight, bias).log_softmax(2)
        ctc_loss = compute_ctc_loss(log_probs, lengths[0], targets, lengths[1])
        return ctc_loss + 2 * compute_output_loss(x / 16, weight, bias, targets)

    logits = F.linear(x.double() / 16, weight.double(), bias.double())
    expected = F.ctc_loss(logits.log_softmax(2).transpose(0, 1), targets, *lengths, reduction="sum")
    expected = expected + 2 * F.cross_entropy(logits.mT, targets, reduction="sum")
    losses = compile_function(compute_loss)(x), expected
    assert_close(*(dict(enumerate(compute_gradients(loss, leaves))) for loss in losses))


@pytest.mark.slow
def test_tagger_compiles_with_the_default_backend():
    lstm, layer, crf = LSTM(5, 8, batch_first=True), Recurrent("gru", 8, 3), CRF(TAG_NAMES)
    (x,) = make_leaves((3, 4, 5))
    leaves = [x, *lstm.parameters(), *layer.parameters(), *crf.parameters()]

    def compute_loss(x, tags, lengths):
        return crf(layer(lstm(x)[0], lengths=lengths)[0] * 2, tags, lengths=lengths).sum()

    arguments = x, torch.tensor(TAGS), torch.tensor(LENGTHS)
    losses = compile_function(compute_loss, "inductor")(*arguments), compute_loss(*arguments)
    torch.testing.assert_close(*(compute_gradients(loss, leaves) for loss in losses))


@pytest.mark.slow
def test_operators_are_imported_by_compilation_only():
    code = """
import sys, torch, rnnhub.nn
layer, x = rnnhub.nn.GRU(5, 19), torch.randn(4, 3, 5)
expected = layer(x)
assert "rnnhub.kernels.ops" not in sys.modules and "torch._dynamo" not in sys.modules
torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
