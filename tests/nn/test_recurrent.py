"""`Recurrent` as a torch module: its arguments, its precisions, and its use with other PyTorch features."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from rnnhub import RnnhubError
from rnnhub.nn import Recurrent
from tests.kernels.parity import (
    CELLS,
    assert_close,
    assert_matches_reference,
    compute_outputs_and_gradients,
    make_batch,
    make_reference_layer,
    run_packed,
)

LENGTHS = [4, 0, 2]


@pytest.fixture
def layer():
    return Recurrent("lstm", 5, 7, 2, bidirectional=True)


@pytest.fixture
def x():
    return torch.randn(3, 4, 5)


def compute_output(layer, x):
    return layer(x.to(layer.weight_ih_l0), lengths=LENGTHS)[0]


def assert_same_as_reference(compute, layer, x):
    """Assert that `compute(function, x)` is the same for `layer` and for its float64 reference."""
    reference = make_reference_layer(layer)
    expected = compute(lambda x: compute_output(reference, x), x.double())
    assert_close({"result": compute(lambda x: compute_output(layer, x), x)}, {"result": expected})


def test_recurrent_defaults_to_zero_state_and_full_lengths(layer, x):
    zeros = torch.zeros(4, 3, 7)
    torch.testing.assert_close(layer(x), layer(x, (zeros, zeros), lengths=[4, 4, 4]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "lengths",
    [
        (4, 0, 2),
        np.array(LENGTHS, np.uint8),
        np.array([2, 0, 4])[::-1],
        torch.tensor(LENGTHS, dtype=torch.int32),
        torch.tensor([4, 9, 0, 9, 2])[::2],
        list(torch.tensor(LENGTHS)),
    ],
)
def test_recurrent_accepts_lengths_of_any_integer_type(layer, x, lengths):
    assert torch.equal(layer(x, lengths=lengths)[0], compute_output(layer, x))


@pytest.mark.parametrize(
    "lengths",
    [
        [5, 1, 1],
        [-1, 1, 1],
        [2**32 + 1, 1, 1],
        [2**70, 1, 1],
        [1, 1],
        [],
        3,
        [1.0, 2, 3],
        [[1], [2], [3]],
        [[1], 2, 3],
        [None] * 3,
        "123",
        torch.ones(3, 4, dtype=torch.bool),
        torch.ones(3),
        np.array([2**63, 1, 1], np.uint64),
    ],
)
def test_recurrent_rejects_invalid_lengths(layer, x, lengths):
    with pytest.raises(RnnhubError, match=r"\Alengths must .*\Z"):
        layer(x, lengths=lengths)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(4, 5),), r"\(batch, time, 5\); got \(4, 5\)"),
        ((torch.zeros(3, 4, 6),), r"got \(3, 4, 6\)"),
        ((np.zeros((3, 4, 5)),), "got ndarray"),
        ((torch.zeros(3, 4, 5).double(),), "got torch.float64"),
        ((torch.zeros(3, 4, 5).long(),), "got torch.int64"),
        ((torch.zeros(3, 4, 5, device="meta"),), "on meta"),
        ((torch.zeros(3, 4, 5), torch.zeros(4, 3, 7)), "state must be 2"),
        ((torch.zeros(3, 4, 5), (torch.zeros(4, 1, 7),) * 2), "state must be 2"),
        ((torch.zeros(3, 4, 5), (np.zeros((4, 3, 7)),) * 2), "ndarray"),
        ((torch.zeros(3, 4, 5), (torch.zeros(4, 3, 7).double(),) * 2), "got torch.float64"),
    ],
)
def test_recurrent_rejects_invalid_inputs_and_states(layer, arguments, message):
    with pytest.raises(RnnhubError, match=rf"\A.*{message}.*\Z"):
        layer(*arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input_size", 0),
        ("hidden_size", 2.5),
        ("num_layers", -1),
        ("readout_size", 0),
        ("dropout", 1.5),
        ("dropout", "0.1"),
        ("weight_dropout", float("nan")),
        ("norm", "group"),
        ("norm_position", None),
        ("backend", "fast"),
    ],
)
def test_recurrent_rejects_invalid_settings(name, value):
    with pytest.raises(RnnhubError, match=name):
        Recurrent("gru", **{"input_size": 2, "hidden_size": 3, name: value})


@pytest.mark.parametrize(
    ("torch_class", "options"),
    [(nn.LSTM, {"bidirectional": True}), (nn.GRU, {"bias": False}), (nn.RNN, {}), (nn.RNN, {"nonlinearity": "relu"})],
)
def test_torch_conversion_round_trips(torch_class, options):
    original = torch_class(5, 7, 2, batch_first=True, dropout=0.5, **options).eval()
    original.weight_hh_l1.requires_grad_(False)
    layer = Recurrent.from_torch(original)
    restored = layer.to_torch()
    batch = make_batch(layer, [3, 1, 4])
    expected = compute_outputs_and_gradients(original, batch, run_packed)
    assert_close(compute_outputs_and_gradients(layer, batch), expected)
    assert_close(compute_outputs_and_gradients(restored, batch, run_packed), expected, tolerance=0)
    assert (type(restored), restored.dropout, restored.batch_first) == (torch_class, 0.5, True)
    assert len({module.weight_ih_l0.data_ptr() for module in (original, layer, restored)}) == 3


def test_recurrent_initialization_matches_torch():
    actual = Recurrent("lstm", 5, 7, 2, bidirectional=True)
    torch.manual_seed(0)
    assert_close(actual.state_dict(), nn.LSTM(5, 7, 2, bidirectional=True).state_dict())


@pytest.mark.parametrize(
    "convert",
    [
        lambda: Recurrent.from_torch(nn.LSTM(2, 3, proj_size=1)),
        lambda: Recurrent.from_torch(nn.LSTMCell(2, 3)),
        lambda: Recurrent("mingru", 2, 3).to_torch(),
        lambda: Recurrent("gru", 2, 3, norm="layer").to_torch(),
    ],
)
def test_torch_conversion_rejects_unsupported_layers(convert):
    with pytest.raises(RnnhubError, match="torch"):
        convert()


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("cell", CELLS)
def test_recurrent_under_autocast_is_close_to_float32(cell, backend):
    layer = Recurrent(cell, 5, 7, 2, bidirectional=True, backend=backend)
    batch = make_batch(layer)

    def run_layer(layer, x, state, lengths):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x.bfloat16(), state, lengths=lengths)

    # Rounding can switch a ReLU's branch, and that unit's gradient.
    assert_close(
        compute_outputs_and_gradients(layer, batch, run_layer),
        compute_outputs_and_gradients(layer, batch),
        0.3 if cell in ("elman-relu", "irnn") else 0.05,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.half, 4e-3), (torch.bfloat16, 3e-2), (torch.double, 1e-14)])
def test_recurrent_matches_reference_in_other_dtypes(layer, dtype, tolerance):
    layer.to(dtype)
    assert {tensor.dtype for tensor in compute_outputs_and_gradients(layer, make_batch(layer)).values()} == {dtype}
    assert_matches_reference(layer, tolerance=tolerance)


@pytest.mark.parametrize("dtype", [torch.half, torch.double])
def test_kernels_ignore_default_dtype_and_device(layer, x, dtype):
    def compute():
        output = compute_output(layer, x)
        with torch.no_grad():
            inferred = compute_output(layer, x)
        return output, inferred, torch.autograd.grad(output.sum(), [*layer.parameters()])

    try:
        torch.set_default_dtype(dtype)
        with torch.device("meta"):
            actual = compute()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, compute(), rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [".", "weight", "_l0", "_reverse"])
def test_recurrent_supports_frozen_parameters(layer, frozen):
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(frozen not in f".{name}")
    assert_matches_reference(layer)


def test_recurrent_supports_tied_and_parametrized_weights(layer):
    layer.weight_hh_l0_reverse = layer.weight_hh_l0
    assert_matches_reference(weight_norm(layer, "weight_hh_l1"))


def test_repeated_backward_is_unaffected_by_other_calls():
    layer, x = Recurrent("lstm", 5, 70), torch.randn(9, 30, 5)  # large enough for its tape to use pooled memory
    loss = layer(x)[0].square().sum()
    first = torch.autograd.grad(loss, [*layer.parameters()], retain_graph=True)
    layer(-x)[0].sum().backward()
    torch.testing.assert_close(torch.autograd.grad(loss, [*layer.parameters()]), first, rtol=0, atol=0)


def test_backward_rejects_weight_modified_in_place(layer, x):
    output = compute_output(layer, x)
    layer.weight_hh_l0.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def compute_gradient(function, x, **options):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sin().sum(), x, **options)[0]


def compute_tangent(function, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "output changed in place": lambda f, x: compute_gradient(lambda x: f(x).mul_(3), x),
    "create_graph": lambda f, x: compute_gradient(lambda x: compute_gradient(f, x, create_graph=True), x),
    "batched gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "forward mode": compute_tangent,
    "func.grad": lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
    "func.vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, -x])),
    "func.jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "make_fx": lambda f, x: make_fx(f)(x)(-x),
    "inference_mode": lambda f, x: torch.inference_mode()(f)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_recurrent_supports_torch_transforms(layer, x, transform):
    assert_same_as_reference(TRANSFORMS[transform], layer, x)


@pytest.mark.parametrize("cell", CELLS)
def test_second_derivatives_match_reference_for_each_cell(cell, x):
    assert_same_as_reference(TRANSFORMS["create_graph"], Recurrent(cell, 5, 7), x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recurrent_supports_activation_checkpointing(layer, x, reentrant):
    def compute_gradients(function):
        layer.zero_grad()
        function(x.requires_grad_()).sin().sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    checkpointed = compute_gradients(lambda x: checkpoint(compute_output, layer, x, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, compute_gradients(lambda x: compute_output(layer, x)), rtol=0, atol=0)


def test_functional_call_uses_given_weights(layer, x):
    other = Recurrent("lstm", 5, 7, 2, bidirectional=True)
    with torch.no_grad():
        expected = layer(x)
        torch.testing.assert_close(torch.func.functional_call(layer, other.state_dict(), x), other(x))
        torch.testing.assert_close(layer(x), expected)


def test_recurrent_supports_torch_compile(layer):
    compiled = torch.compile(lambda layer, x, state, lengths: layer(x * 1, state, lengths=lengths), backend="eager")
    for lengths in ([3, 0, 5], [2, 6]):
        assert_matches_reference(layer, make_batch(layer, lengths), run=compiled)


@pytest.mark.parametrize("copy_layer", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@torch.no_grad()
def test_copy_after_inference_is_equal_and_independent(layer, x, copy_layer):
    expected = compute_output(layer, x)
    clone = copy_layer(layer)
    layer.weight_hh_l0.zero_()
    assert not torch.equal(compute_output(layer, x), expected)
    assert torch.equal(compute_output(clone, x), expected)
