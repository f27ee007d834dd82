"""Layers whose matrix products are quantized to int8."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnhub
from rnnhub.kernels.cpu.gemm import quantization
from rnnhub.kernels.cpu.gemm.microkernel import MAX_INT8_DEPTH, MIN_INT8_DEPTH
from rnnhub.nn import Recurrent, int8
from rnnhub.nn.linear import Linear
from tests.kernels.parity import CELLS, assert_close, compute_outputs_and_gradients, make_batch, use_threads

pytestmark = pytest.mark.skipif(not quantization.IS_SUPPORTED, reason="needs a processor with VNNI")


def quantize_rows(rows):
    if rows.shape[-1] < MIN_INT8_DEPTH:
        return rows.double()
    max_magnitudes = rows.double().abs().amax(-1, keepdim=True)
    return (rows.double() * (torch.tensor(127.0) / max_magnitudes.float())).round() * max_magnitudes / 127


@given(st.integers(1, 15), st.integers(1, 140), st.integers(1, 140))
@torch.no_grad()
def test_int8_step_matches_row_quantized_operands(batch_size, input_size, hidden_size):
    layer = Recurrent("elman", input_size, hidden_size)
    x, state = torch.randn(batch_size, input_size) * torch.rand(batch_size, 1) * 3, torch.randn(batch_size, hidden_size)
    w, u, b, c = layer.parameters()
    with int8():
        actual = layer(x[:, None], state[None])[0][:, 0]
    assert_close(
        {"h": actual},
        {"h": (quantize_rows(x) @ quantize_rows(w).T + b + quantize_rows(state) @ quantize_rows(u).T + c).tanh()},
    )


@pytest.mark.parametrize("cell", CELLS)
@torch.no_grad()
def test_int8_layer_is_close_to_float32_and_independent_of_batch_and_threads(cell):
    layer = Recurrent(cell, 77, 371, bidirectional=True)
    x, _, lengths = make_batch(layer, [6, 0, 3] * 10)
    unquantized = layer(x, lengths=lengths)[0]
    with int8():
        with use_threads(4):
            batched, unbatched = layer(x, lengths=lengths)[0], layer(x[2:3, :3])[0]
        with use_threads(1):
            assert torch.equal(layer(x, lengths=lengths)[0], batched)
    assert torch.equal(unbatched, batched[2:3, :3])
    assert 1e-4 < (batched - unquantized).norm() / unquantized.norm() < 0.03
    assert torch.equal(layer(x, lengths=lengths)[0], unquantized)


@pytest.mark.parametrize(("location", "value"), [("input", torch.nan), ("input", torch.inf), ("weight", torch.nan)])
@torch.no_grad()
def test_int8_propagates_nan_and_infinity(location, value):
    layer, x = Recurrent("elman", 50, 40), torch.randn(2, 1, 50)
    (x[0, 0] if location == "input" else layer.weight_ih_l0[0])[17] = value
    with int8():
        nan_mask = layer(x)[0][:, 0].isnan()
    nan_rows = nan_mask if location == "input" else nan_mask.T
    assert nan_rows[0].all() and not nan_rows[1:].any()


@pytest.mark.parametrize("depth", [MAX_INT8_DEPTH, MAX_INT8_DEPTH + 1000])
@torch.no_grad()
def test_int8_accumulator_does_not_overflow(depth):
    layer = Recurrent("elman-relu", depth, 1, bias=False)
    layer.weight_ih_l0.fill_(1)
    with int8():
        assert layer(torch.ones(1, 1, depth))[0].item() == pytest.approx(depth)


@torch.no_grad()
def test_int8_linear_is_independent_of_batch():
    layer, x = Linear(300, 200), torch.randn(400, 300)
    with int8():
        batched = layer(x)
        assert all(torch.equal(layer(x[rows]), batched[rows]) for rows in (5, slice(0), slice(1), slice(7, 30)))
    torch.testing.assert_close(batched, x @ layer.weight.T + layer.bias)


def test_int8_beam_search_is_independent_of_batch():
    translate = functools.partial(rnnhub.pipeline("translate-de-en", precision="int8"), num_return_sequences=2)
    texts = [
        f"{subject} spielen {complement}."
        for subject in ("Kinder", "Zwei alte Hunde")
        for complement in ("Ball", "an einem See")
    ]
    assert translate(texts) == [translate(text) for text in texts]


@torch.no_grad()
def test_int8_speech_model_is_independent_of_batch():
    model, lengths = rnnhub.from_pretrained("asr-en"), [301, 77, 150, 203]
    features = torch.randn(len(lengths), max(lengths), model.config.mel_bins) * 3 - 10
    with int8():
        for row, length, batched, steps in zip(features, lengths, *model(features, lengths), strict=True):
            assert torch.equal(model(row[None, :length])[0][0], batched[:steps])


def test_int8_does_not_affect_training():
    layer = Recurrent("lstm", 40, 40)
    batch = make_batch(layer)
    with int8():
        actual = compute_outputs_and_gradients(layer, batch)
    torch.testing.assert_close(actual, compute_outputs_and_gradients(layer, batch), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "text"), [("translate-de-en", "Zwei Kinder spielen am Strand."), ("translate-zh-en", "我不喜欢猫。")]
)
def test_int8_translation_equals_float32(name, text):
    unquantized, quantized = (rnnhub.pipeline(name, precision=precision)(text) for precision in ("float32", "int8"))
    assert quantized == unquantized


def test_pipeline_quantizes_only_with_int8_precision():
    model, text = rnnhub.from_pretrained("sentiment-en"), "It has its moments, but too few."
    unquantized, quantized = (rnnhub.pipeline(model, precision=precision) for precision in ("float32", "int8"))
    (expected,), (actual,) = unquantized(text), quantized(text)
    assert actual["label"] == expected["label"] and 0 < abs(actual["score"] - expected["score"]) < 0.01
    with int8():
        assert unquantized(text) == [expected]
