"""The drop-in layers against torch.nn."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import rnnhub.nn
from rnnhub.kernels import reference
from tests.kernels.parity import assert_close

LENGTHS = [3, 6, 1, 6]
LAYERS = {
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
    "gru": ("GRU", {}),
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 7}),
}
OPTIONS = {
    "default": {},
    "deep": {"num_layers": 3, "bidirectional": True, "batch_first": True},
    "no_bias": {"num_layers": 2, "bias": False},
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")


def make_layers(name, **options):
    """Return an rnnhub layer, and a float64 torch.nn layer with the same weights."""
    class_name, layer_options = LAYERS[name]
    expected = getattr(torch.nn, class_name)(5, 19, **layer_options, **options)
    layer = getattr(rnnhub.nn, class_name)(5, 19, **layer_options, **options)
    layer.load_state_dict(expected.state_dict())
    return layer, expected.double()


def compute_results(layer, layout, has_state=True, call=None):
    """Return the output, the final states and all gradients for seeded inputs, by name."""
    generator, dtype = torch.Generator().manual_seed(0), layer.weight_ih_l0.dtype

    def draw_tensor(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    batch_shape = () if layout == "unbatched" else (len(LENGTHS),)
    sizes = [layer.proj_size or 19, 19] if layer.mode == "LSTM" else [19]
    x = draw_tensor(*batch_shape, 6, 5) if layer.batch_first else draw_tensor(6, *batch_shape, 5)
    states = [draw_tensor(layer.num_layers * (1 + layer.bidirectional), *batch_shape, size) for size in sizes]
    leaves = {"input": x.requires_grad_()} | dict(layer.named_parameters())
    if has_state:
        leaves |= {f"state {index}": state.requires_grad_() for index, state in enumerate(states)}
    if layout in ("sorted", "unsorted"):
        lengths = sorted(LENGTHS, reverse=True) if layout == "sorted" else LENGTHS
        x = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=layout == "sorted")
    hx = (tuple(states) if layer.mode == "LSTM" else states[0]) if has_state else None
    output, final_state = (layer if call is None else call)(x, hx=hx)
    if isinstance(x, PackedSequence):
        assert isinstance(output, PackedSequence)
        torch.testing.assert_close(output[1:], x[1:])
        output = output.data
    assert isinstance(final_state, tuple) == (layer.mode == "LSTM")
    outputs = [output, *final_state] if isinstance(final_state, tuple) else [output, final_state]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), [draw_tensor(*tensor.shape) for tensor in outputs])
    return dict(enumerate(outputs)) | dict(zip(leaves, gradients, strict=True))


@pytest.mark.parametrize("layout", ["padded", "unbatched", "sorted", "unsorted"])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_torch_on_the_kernels(monkeypatch, name, options, layout):
    monkeypatch.delattr(reference, "run_layer")
    layer, expected = make_layers(name, **OPTIONS[options])
    for has_state in (True, False):
        assert_close(compute_results(layer, layout, has_state), compute_results(expected, layout, has_state))


@pytest.mark.parametrize(
    ("class_name", "arguments"),
    [
        ("RNN", (5, 8, 2, "relu", False, True, 0.5, True)),
        ("GRU", (5, 8, 2, False, True, 0.5, True)),
        ("LSTM", (5, 8, 2, True, True, 0.5, True, 3)),
    ],
)
def test_constructor_matches_torch_for_positional_arguments(class_name, arguments):
    layers = []
    for package in (rnnhub.nn, torch.nn):
        torch.manual_seed(0)
        layers.append(getattr(package, class_name)(*arguments, dtype=torch.float64))
    layer, expected = layers
    assert (repr(layer), layer.mode) == (repr(expected), expected.mode)
    assert list(layer.state_dict()) == list(expected.state_dict())
    torch.testing.assert_close(layer.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gru", "projected"])
def test_dropout_applies_between_layers_in_training_only(name):
    layer, expected = make_layers(name, num_layers=2, dropout=1.0)
    for is_training in (True, False):
        assert_close(*(compute_results(module.train(is_training), "unsorted") for module in (layer, expected)))


def test_dropout_matches_the_distribution_of_torch():
    layer, expected = make_layers("relu", num_layers=2, dropout=0.4)
    x = torch.randn(1, 1, 5).expand(1, 20_000, 5)
    statistics = [torch.std_mean(output[0], 0) for output in (layer(x)[0], expected(x.double())[0].float())]
    assert statistics[0][0].max() > 0.03
    torch.testing.assert_close(*statistics, rtol=0, atol=0.01)


@torch.no_grad()
def test_inference_follows_weight_changes_copies_and_pruning():
    layer, expected = make_layers("lstm")
    x = torch.randn(6, 2, 5)
    layer(x)
    for module in (layer, expected):
        module.weight_hh_l0.mul_(2)
    for clone in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(clone(x)[0], expected(x.double())[0].float())
    for module in (layer, expected):
        prune.l1_unstructured(module, "weight_ih_l0", 0.5)
    torch.testing.assert_close(layer(x)[0], expected(x.double())[0].float())


@pytest.mark.parametrize("name", LAYERS)
def test_other_devices_use_the_torch_operator(monkeypatch, name):
    monkeypatch.delattr(reference, "run_layer")
    layer, expected = make_layers(name, num_layers=2)
    x = torch.randn(6, 2, 5)
    shapes = [[tensor.shape for tensor in (output, *state)] for output, state in [expected(x.double())]]
    output, state = layer.to("meta")(x.to("meta"))
    assert [[tensor.shape for tensor in (output, *state)]] == shapes


@pytest.mark.parametrize(
    ("x", "hx", "message"),
    [
        (torch.zeros(5), None, "2 or 3 dimensions"),
        (torch.zeros(6, 2, 4), None, "input_size=5"),
        (torch.zeros(6, 2, 5, dtype=torch.int64), None, "dtype"),
        (torch.zeros(6, 2, 5), torch.zeros(1, 3, 19), "hx must have"),
        (torch.zeros(6, 2, 5), torch.zeros(1, 19), "hx must have"),
        (torch.zeros(6, 5), torch.zeros(1, 1, 19), "hx must have"),
        (torch.zeros(6, 2, 5), torch.zeros(1, 2, 19).double(), "dtype"),
    ],
)
def test_invalid_input_raises_the_exception_type_of_torch(x, hx, message):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        torch.nn.GRU(5, 19)(x, hx)
    with pytest.raises(expected.type, match=message):
        rnnhub.nn.GRU(5, 19)(x, hx)


def test_rnn_rejects_unknown_nonlinearity():
    with pytest.raises(ValueError, match="nonlinearity"):
        rnnhub.nn.RNN(5, 19, nonlinearity="gelu")
