"""`Recurrent.from_torch` and `to_torch`, with torch.nn as the reference."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rnnhub import RnnhubError
from rnnhub.nn import Hierarchy, Pooling, Recurrent

CONSTRUCTORS = [nn.LSTM, nn.GRU, nn.RNN, functools.partial(nn.RNN, nonlinearity="relu")]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("constructor", CONSTRUCTORS)
def test_from_torch_matches_source_on_same_input(constructor, batch_first):
    source = constructor(5, 7, 2, bidirectional=True, batch_first=batch_first)
    layer, x = Recurrent.from_torch(source), torch.randn(3, 4, 5, requires_grad=True)
    state = source(x.detach())[1]
    expected = source(x, state)
    expected_gradient = torch.autograd.grad(expected[0].square().sum(), x)
    for converted in layer, layer.to_torch():
        actual = converted(x, state)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(torch.autograd.grad(actual[0].square().sum(), x), expected_gradient)


def test_recurrent_time_major_lengths_match_packed_sequence():
    source, x, lengths = nn.LSTM(5, 7, bidirectional=True), torch.randn(4, 3, 5), [2, 4, 1]
    packed, expected_state = source(pack_padded_sequence(x, lengths, enforce_sorted=False))
    output, state = Recurrent.from_torch(source)(x, lengths=lengths)
    torch.testing.assert_close((output, state), (pad_packed_sequence(packed)[0], expected_state))
    assert output.is_contiguous()


def test_recurrent_shape_error_names_layout():
    with pytest.raises(RnnhubError, match=r"\(time, batch, 5\)"):
        Recurrent("gru", 5, 7, batch_first=False)(torch.zeros(4, 3, 6))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float64), ("cpu", torch.bfloat16), ("meta", torch.float32)]
)
def test_conversion_preserves_attributes(device, dtype, training):
    source = nn.RNN(5, 7, 2, "relu", bias=False, dropout=0.25, device=device, dtype=dtype).train(training)
    source.weight_hh_l1.requires_grad_(False)
    random_state = torch.get_rng_state()
    restored = (layer := Recurrent.from_torch(source)).to_torch()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (repr(restored), restored.nonlinearity) == (repr(source), "relu")

    def describe_module(module):
        parameters = {name: (p.device, p.dtype, p.requires_grad) for name, p in module.named_parameters()}
        return module.training, module.dropout, module.batch_first, parameters

    assert describe_module(layer) == describe_module(restored) == describe_module(source)


@pytest.mark.parametrize("reparametrize", [parametrizations.weight_norm, prune.identity])
def test_from_torch_rejects_reparametrized_weights(reparametrize):
    with pytest.raises(RnnhubError, match="weight_hh_l0.*Remove any pruning or parametrization"):
        Recurrent.from_torch(reparametrize(nn.GRU(5, 7), "weight_hh_l0"))


def test_hierarchy_accepts_time_major_lower_layer():
    time_major = Recurrent.from_torch(nn.GRU(3, 4))
    batch_major = copy.deepcopy(time_major)
    batch_major.batch_first = True
    hierarchy, arguments = Hierarchy(time_major), (Pooling("max", 4, False), torch.randn(2, 6, 3), [[4, 2], [3, 0]])
    torch.testing.assert_close(hierarchy(time_major, *arguments), hierarchy(batch_major, *arguments))
