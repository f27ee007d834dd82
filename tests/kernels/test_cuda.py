"""The Triton kernels against the reference: on a GPU where there is one, and otherwise in Triton's interpreter."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton", reason="needs Triton, which is built for Linux only")

from benchmarks.gpu_layers import CapturedGraph
from rnnhub import RnnhubError
from rnnhub.kernels import dense
from rnnhub.kernels.compiler.cell import Cell
from rnnhub.kernels.cuda import dense as cuda_dense
from rnnhub.kernels.cuda import device
from rnnhub.kernels.cuda.device import DeviceProperties
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.nn import CRF, Recurrent
from rnnhub.text.schemes import build_tag_set
from tests.grids import sample_grid
from tests.kernels import simulator
from tests.kernels.parity import (
    CELLS,
    assert_close,
    assert_matches_reference,
    compute_outputs_and_gradients,
    make_batch,
    make_reference_layer,
)
from tests.nn import test_crf as crf_suite
from tests.nn.test_cells import GATES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
USER_CELLS = {function.__name__: Cell(function.__name__, function, gates) for function, gates in GATES.items()}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA GPU")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:All-NaN slice")]  # from the interpreter
HALF_DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]


@pytest.fixture(autouse=True)
def gpu_or_interpreter():
    with simulator.interpret_kernels() if DEVICE == "cpu" else contextlib.nullcontext():
        yield


def make_layer(cell, hidden_size=19, **settings):
    """Return a Triton layer. At 19 columns, two programs share each row and the second tile is mostly masked."""
    defaults = {"bidirectional": True, "readout_size": 4, "backend": "triton"}
    return Recurrent(USER_CELLS.get(cell, cell), 5, hidden_size, **defaults | settings).to(DEVICE)


def assert_kernels_match_reference(layer, lengths=(3, 0, 4, 1), tolerance=None):
    batch = make_batch(layer, lengths, time=max(lengths) + 1)
    x = batch.x.where(make_token_mask(torch.tensor(lengths), batch.x)[..., None], math.nan)
    with mock.patch.object(device, "launch_kernel", wraps=device.launch_kernel) as launch:
        assert_matches_reference(layer, batch._replace(x=x), tolerance or TOLERANCES[layer.weight_ih_l0.dtype])
    assert launch.call_count == 3 * layer.num_layers  # forward, backward, and forward without a tape


@pytest.mark.parametrize("cell", CELLS)
def test_layer_matches_reference_for_built_in_cells(cell):
    assert_kernels_match_reference(make_layer(cell))


@pytest.mark.parametrize("cell", USER_CELLS)
def test_layer_matches_reference_for_custom_cells(cell):
    assert_kernels_match_reference(make_layer(cell, readout_size=21, bias=False), [2, 0, 3])


@pytest.mark.parametrize(("hidden_size", "readout_size"), [(1, 1), (5, 37), (67, 16)])
@pytest.mark.parametrize(
    "cell", sample_grid(["gru-classic", "jordan", "normalized", "stages", "delayed_readout"], "jordan")
)
def test_layer_matches_reference_at_unaligned_sizes(cell, hidden_size, readout_size):
    assert_kernels_match_reference(make_layer(cell, hidden_size, readout_size=readout_size), tolerance=5e-4)


def test_layer_matches_reference_for_unidirectional_stack():
    assert_kernels_match_reference(make_layer("lstm", 7, num_layers=2, bidirectional=False))


def test_layer_accepts_only_empty_sequences():
    assert_kernels_match_reference(make_layer("gru"), [0, 0])


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("cell", ["lstm", "jordan"])
def test_layer_matches_reference_in_half_precision(cell, dtype):
    assert_kernels_match_reference(make_layer(cell).to(dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_autocast_keeps_state_in_float32(dtype):
    layer = make_layer("gru")
    with torch.autocast(DEVICE, dtype):
        assert_kernels_match_reference(layer, tolerance=TOLERANCES[dtype])
        output, state = layer(torch.randn(1, 1, 5, device=DEVICE))
    assert (output.dtype, state.dtype) == (dtype, torch.float32)


@pytest.mark.parametrize(
    ("cell", "hidden_size", "properties", "lengths"),
    [
        pytest.param(
            "gru", 19, DeviceProperties(2, 2**17), [1, 3] * 8 + [2, 0], id="several row groups per program group"
        ),
        pytest.param("gru", 19, DeviceProperties(4, 2**17), [1, 3] * 8 + [2, 0], id="several program groups"),
        pytest.param("jordan", 150, DeviceProperties(3, 0), [2, 3], id="streamed weights and wide tiles"),
    ],
)
def test_layer_matches_reference_on_smaller_gpus(cell, hidden_size, properties, lengths):
    with mock.patch.object(device, "get_properties", lambda _: properties):
        assert_kernels_match_reference(make_layer(cell, hidden_size, bidirectional=False), lengths)


def test_layer_rejects_hidden_size_above_gpu_limit():
    with (
        mock.patch.object(device, "get_properties", lambda _: DeviceProperties(2, 0)),
        pytest.raises(RnnhubError, match="up to 64"),
    ):
        make_layer("gru", 65)(torch.randn(1, 1, 5, device=DEVICE))


def test_kernels_reject_parameters_of_wrong_shape():
    layer, crf = make_layer("gru", 3), CRF(5, backend="triton").to(DEVICE)
    layer.weight_hh_l0.data, crf.transitions.data = torch.zeros(2, 2, 2, device=DEVICE)
    for run in (layer, crf.viterbi):
        with pytest.raises(RnnhubError, match=r"got \(2, 2\)"):
            run(torch.randn(1, 1, 5, device=DEVICE))


def test_backward_accepts_lazy_zero_gradients():
    layer, crf = make_layer("gru", 3), CRF(5, backend="triton").to(DEVICE)
    x = torch.randn(1, 2, 5, device=DEVICE, requires_grad=True)
    for output in (*layer(x), crf.nll(x, [[0, 1]])):
        assert not torch.autograd.grad(output.sgn().sum(), x, retain_graph=True)[0].any()


def test_layer_accepts_strided_tensors():
    layer = make_layer("lstm", 3)
    assert_matches_reference(
        layer, make_batch(layer, [2, 1]), 1e-4, apply_layout=lambda t: torch.stack([t, t], -1)[..., 0]
    )


def test_gradients_share_no_memory():
    layer = make_layer("lstm", 3)
    layer(torch.randn(1, 2, 5, device=DEVICE))[0].sum().backward()
    for parameter in layer.parameters():
        parameter.grad.zero_()
    for parameter in layer.parameters():
        parameter.grad += 1
    assert all((parameter.grad == 1).all() for parameter in layer.parameters())


def test_layer_second_derivatives_match_reference():
    def compute_penalty_gradient(layer, x):
        x = x.to(layer.weight_ih_l0).requires_grad_()
        (gradient,) = torch.autograd.grad(layer(x, lengths=[2, 1])[0].sum(), x, create_graph=True)
        return {"gradient": torch.autograd.grad(gradient.square().sum(), layer.weight_hh_l0)[0]}

    layer, x = make_layer("gru", 3), torch.randn(2, 2, 5)
    assert_close(
        compute_penalty_gradient(layer, x.clone()), compute_penalty_gradient(make_reference_layer(layer), x), 1e-4
    )


@needs_gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("cell", "hidden_size", "batch"),
    [("lstm", 256, 150), ("gru-classic", 300, 40), ("jordan", 128, 40), ("lstm", 1100, 20)],
)
def test_layer_is_correct_and_deterministic_at_large_sizes(cell, hidden_size, batch, dtype):
    """A race between programs would show as a difference between runs."""
    layer, lengths = make_layer(cell, hidden_size).to(dtype), torch.randint(30, (batch,)).tolist()
    assert_kernels_match_reference(layer, lengths)
    inputs = make_batch(layer, lengths)
    first = compute_outputs_and_gradients(layer, inputs)
    for _ in range(10):
        assert_close(compute_outputs_and_gradients(layer, inputs), first, 0)


def compute_crf_results(crf, emissions, tags, lengths):
    transitions = crf.transitions
    results = crf_suite.compute_results(crf, emissions.to(transitions), tags.to(transitions.device), lengths)
    gradients = results.pop("gradients")
    return results | {f"gradient {index}": gradient for index, gradient in enumerate(gradients)}


def make_crf_pair(names, spread=1.0):
    reference = crf_suite.make_crf(names, "reference", spread)
    crf = copy.deepcopy(reference).to(DEVICE)
    crf.backend = "triton"
    return crf, reference.double()


@pytest.mark.parametrize(
    ("names", "spread"),
    [(1, 1), (4, 1), (crf_suite.BIOES, 1), (crf_suite.BIO, 100), (72, 1), (build_tag_set("ABCDEFGHIJ", "BIOES"), 5)],
)
def test_crf_matches_reference(names, spread):
    (crf, reference), lengths = make_crf_pair(names, spread), [4, 0, 1, 2]
    emissions, tags = crf_suite.make_crf_batch(reference, lengths, spread)
    with mock.patch.object(device, "launch_kernel", wraps=device.launch_kernel) as launch:
        actual = compute_crf_results(crf, emissions, tags, lengths)
    assert launch.call_count == 5
    assert_close(actual, compute_crf_results(reference, emissions, tags, lengths), 1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_crf_confines_non_finite_emissions_to_their_row(value):
    crf, reference = make_crf_pair(crf_suite.BIO)
    emissions, tags = crf_suite.make_crf_batch(reference, [3, 3])
    emissions[0, 1] = value
    on_device = emissions.to(DEVICE)
    with torch.no_grad():
        assert crf.nll(on_device, tags).isnan().tolist() == [True, False]
        assert crf.marginals(on_device).isnan().flatten(1).sum(1).tolist() == [15, 0]
    paths = crf.decode(on_device)
    assert crf_suite.is_legal(crf, paths[0], "BIO")
    assert paths[1] == reference.decode(emissions)[1]


def test_crf_without_transitions_breaks_ties_toward_lowest_tag():
    crf = CRF(crf_suite.BIOES, learn_transitions=False, backend="triton")
    assert crf.decode(torch.zeros(2, 3, 5, device=DEVICE), lengths=[3, 1]) == [[0, 0, 0], [0]]


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_crf_loss_is_non_finite_for_unvalidated_invalid_tags(backend):
    """Tags on a GPU skip validation. In the first row, only the padding is invalid."""
    crf = CRF(["O", "B-A", "I-A"], backend=backend).to(DEVICE)
    tags = torch.tensor([[1, -100], [0, 2], [0, 3], [-1, 0]], device=DEVICE)
    with mock.patch("rnnhub.nn.crf._is_device_resident", return_value=True):
        losses = crf.nll(torch.randn(4, 2, 3, device=DEVICE), tags, lengths=[1, 2, 2, 2])
    assert losses.isfinite().tolist() == [True, False, False, False]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("class_count", [1, 50, cuda_dense.MAX_BLOCK_SIZE + 3])
@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
@pytest.mark.parametrize("implementation", [cuda_dense, dense], ids=["triton", "reference"])
def test_cross_entropy_matches_torch(implementation, dtype, class_count, smoothing):
    logits, targets = (3 * torch.randn(3, class_count)).to(dtype), torch.tensor([class_count - 1, -1, 0])
    float64_logits = logits.double().requires_grad_()
    losses = F.cross_entropy(float64_logits, targets, ignore_index=-1, reduction="none", label_smoothing=smoothing)
    expected = {"losses": losses, "gradient": torch.autograd.grad(losses.sum(), float64_logits)[0]}
    logits = logits.to(DEVICE)
    actual = {"losses": implementation.compute_cross_entropy(logits, targets.to(DEVICE), smoothing), "gradient": logits}
    assert_close(actual, expected, TOLERANCES[dtype])


def make_training_step(cell, backend, norm="layer"):
    """Return a function that computes a tagger's gradients from the lengths."""
    layer, crf = make_layer(cell, backend=backend, norm=norm), CRF(38, backend=backend).cuda()
    x, tags = torch.randn(3, 6, 5).cuda(), torch.randint(38, (3, 6)).cuda()

    def step(lengths):
        loss = crf.nll(layer(x, lengths=lengths)[0], tags, lengths=lengths).sum()
        return torch.autograd.grad(loss, [*layer.parameters(), *crf.parameters()])

    return step


@needs_gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(("cell", "norm"), [("lstm", "batch"), ("slstm", "layer")])
def test_training_step_has_no_host_synchronization(cell, norm, backend):
    step = make_training_step(cell, backend, norm)
    expected = step([6, 0, 2])
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step([6, 0, 2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)


@needs_gpu
def test_cuda_graph_replays_with_new_lengths():
    step, lengths = make_training_step("lstm", "triton"), torch.tensor([6, 6, 6]).cuda()
    replay = CapturedGraph(lambda: step(lengths))
    lengths.copy_(torch.tensor([2, 0, 5]))
    torch.testing.assert_close(replay(), step([2, 0, 5]))
