"""The backbone against plain PyTorch, and its independence of batch, padding and chunking."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rnnhub import RnnhubError
from rnnhub.models.backbone import Backbone, BackboneConfig
from rnnhub.nn import Pooling, windows
from rnnhub.nn.stack import unpack_state

INPUT_SIZE, HIDDEN_SIZE, NUM_LAYERS = 5, 6, 2
LENGTHS = [9, 1, 0, 4]
BLOCKS = [
    {"residual": False},
    {"residual": True},
    {"residual": True, "conv_kernel_size": 3, "ffn_size": 7},
    {"residual": True, "conv_kernel_size": 4},
]
each_block = pytest.mark.parametrize("settings", BLOCKS, ids=lambda settings: "-".join(map(str, settings.values())))
each_direction = pytest.mark.parametrize("bidirectional", [False, True])


def build_backbone(**settings):
    config = BackboneConfig(hidden_size=HIDDEN_SIZE, num_layers=NUM_LAYERS, **settings)
    backbone = Backbone.from_config(config, INPUT_SIZE).eval()
    for parameter in backbone.parameters():  # norms and biases start as ones and zeros, which would hide errors
        parameter.data += 0.2 * torch.randn_like(parameter)
    return backbone


def make_padded_batch():
    x = torch.randn(len(LENGTHS), max(LENGTHS) + 2, INPUT_SIZE)
    for row, length in zip(x, LENGTHS, strict=True):
        row[length:] = torch.nan
    return x


def run_reference(weights, x, bidirectional, residual, conv_kernel_size=None, ffn_size=None):
    """Return each block's output for one unpadded sequence (time, size), using only torch.nn."""

    def get_affine(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def normalize(name, x):
        return F.layer_norm(x, x.shape[1:], *get_affine(name))

    def run_lstm(index, x):
        lstm = nn.LSTM(x.shape[1], HIDDEN_SIZE, bidirectional=bidirectional)
        keys = {key: f"{index}.{key}" if residual else key.replace("_l0", f"_l{index}") for key in lstm.state_dict()}
        return torch.func.functional_call(lstm, {key: weights[name] for key, name in keys.items()}, (x,))[0]

    outputs = []
    if not residual:
        return [x := run_lstm(index, x) for index in range(NUM_LAYERS)]
    x = F.linear(x, *get_affine("projection"))
    for index in range(NUM_LAYERS):
        y = normalize(f"norms.{index}", x)
        if size := conv_kernel_size:
            weight, bias = get_affine(f"convolutions.{index}")
            padding = (size // 2, (size - 1) // 2) if bidirectional else (size - 1, 0)
            y = F.conv1d(F.pad(y.T, padding), weight.T[:, None], bias, groups=x.shape[1]).T
        x = x + run_lstm(index, y)
        if ffn_size:
            y = F.linear(normalize(f"feedforwards.{index}.0", x), *get_affine(f"feedforwards.{index}.1"))
            x = x + F.linear(y.relu(), *get_affine(f"feedforwards.{index}.3"))
        outputs.append(x)
    return [*outputs[:-1], normalize(f"norms.{NUM_LAYERS}", x)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@each_block
@each_direction
def test_backbone_matches_torch_reference(settings, bidirectional):
    backbone, x = build_backbone(bidirectional=bidirectional, **settings), make_padded_batch()
    output, _, hidden_states = backbone(x, LENGTHS, output_hidden_states=True)
    weights, expected = dict(backbone.named_parameters()), torch.zeros(NUM_LAYERS, *output.shape)
    for row, length in enumerate(LENGTHS):
        if length:
            expected[:, row, :length] = torch.stack(run_reference(weights, x[row, :length], bidirectional, **settings))
    assert_close(torch.stack(hidden_states), expected)
    assert_close(backbone(x, LENGTHS)[0], expected[-1])
    probe = torch.randn_like(output)
    assert_close(*(torch.autograd.grad(y, list(weights.values()), probe) for y in (output, expected[-1])))


@each_block
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_backbone_steps_equal_whole_sequence(settings, cell):
    backbone, x, lengths = build_backbone(cell=cell, bidirectional=False, **settings), make_padded_batch(), LENGTHS
    expected = backbone(x, lengths)
    for chunk_size in (1, 4):
        outputs, state = [], None
        for start in range(0, x.shape[1], chunk_size):
            chunk = x[:, start : start + chunk_size]
            output, state = backbone(chunk, (torch.tensor(lengths) - start).clamp(0, chunk.shape[1]), state)
            outputs.append(output)
        assert_close((torch.cat(outputs, 1), state), expected)


@each_block
@each_direction
def test_backbone_row_is_independent_of_batch(settings, bidirectional):
    backbone, x = build_backbone(bidirectional=bidirectional, **settings), make_padded_batch()
    initial = [torch.randn(NUM_LAYERS * (1 + bidirectional), len(x), size) for size in backbone.state_sizes]
    output, state = backbone(x, LENGTHS, initial)
    for row, length in enumerate(LENGTHS):
        row_output, row_state = backbone(x[row, None, :length], None, [tensor[:, row, None] for tensor in initial])
        assert_close(row_output[0], output[row, :length])
        assert_close(unpack_state(row_state), [tensor[:, row, None] for tensor in state])


@each_block
@each_direction
def test_backbone_in_windows_equals_whole_sequence(settings, bidirectional, monkeypatch):
    backbone, x = build_backbone(bidirectional=bidirectional, **settings), torch.randn(2, 25, INPUT_SIZE)
    pooling, lengths = Pooling("mean", backbone.output_size, bidirectional), torch.tensor([25, 6])
    monkeypatch.setattr(windows, "WINDOW_STEPS", 4)
    with torch.no_grad():
        actual = windows.pool_in_windows(backbone, backbone, pooling, x, lengths)
        torch.testing.assert_close(actual, pooling(backbone(x, lengths)[0], lengths))


@each_block
def test_backbone_survives_copy_and_pickle(settings):
    backbone, x = build_backbone(**settings), make_padded_batch()
    for duplicate in (copy.deepcopy(backbone), pickle.loads(pickle.dumps(backbone))):
        assert_close(duplicate(x, LENGTHS), backbone(x, LENGTHS))


def test_backbone_rejects_state_without_convolution_context():
    backbone, x = build_backbone(residual=True, conv_kernel_size=3), torch.randn(2, 3, INPUT_SIZE)
    with pytest.raises(RnnhubError, match="state must be 3 tensor"):
        backbone(x, None, backbone(x)[1][:2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conv_kernel_size": 3}, "require model.residual=true"),
        ({"ffn_size": 8}, "require model.residual=true"),
        ({"residual": True, "norm": "batch"}, "cannot be batch"),
        ({"residual": True, "conv_kernel_size": 1}, "model.conv_kernel_size"),
    ],
)
def test_config_rejects_inconsistent_blocks(settings, message):
    with pytest.raises(RnnhubError, match=message):
        BackboneConfig.parse(settings, "model")


@each_direction
def test_residual_backbone_trains_under_autocast(bidirectional):
    backbone, x = build_backbone(bidirectional=bidirectional, **BLOCKS[2]), make_padded_batch()
    with torch.autocast("cpu", torch.bfloat16):
        output, _ = backbone(x, LENGTHS)
    torch.testing.assert_close(output, backbone(x, LENGTHS)[0], rtol=0.1, atol=0.1)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(output.sum(), backbone.parameters()))
