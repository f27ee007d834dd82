"""Residual blocks and hidden states in the tasks' models."""

import numpy as np
import pytest
import torch

import rnnhub
from rnnhub import RnnhubError
from rnnhub.models.backbone import ResidualBackbone
from rnnhub.models.weight_transfer import transfer_weights
from rnnhub.tasks import TASKS
from rnnhub.tasks.speech.chunking import encode_chunks
from rnnhub.training.freezing import FrozenEntries
from rnnhub.training.resizing import resize_model
from tests import helpers
from tests.exporting.exported import make_random_model

BLOCKS = {"residual": True, "conv_kernel_size": 3, "ffn_size": 9}
LENGTHS = torch.tensor([6, 2])


def sample_ids(model):
    return torch.randint(model.tokenizer.size, (len(LENGTHS), 6))


@pytest.mark.parametrize("task", TASKS)
def test_residual_model_trains_and_reloads(task, tmp_path):
    module = helpers.fit_tiny_module(task, helpers.TASK_DATA[task](tmp_path, 24), epochs=1, **BLOCKS)
    assert any(isinstance(layer, ResidualBackbone) and layer.convolutions for layer in module.model.modules())
    module.model.save_pretrained(tmp_path / "model")
    inputs = helpers.make_inputs(task, ["we saw Ada", "it left"])
    expected, actual = (rnnhub.pipeline(model)(inputs) for model in (module.model, tmp_path / "model"))
    assert repr(actual) == repr(expected)  # the results hold arrays and data frames


def test_residual_language_model_steps_equal_forward():
    model = make_random_model("language_modeling", num_layers=2, **BLOCKS)
    ids, state = sample_ids(model), None
    for tokens, expected in zip(ids.T, model(ids, torch.tensor([6, 6]))[0].unbind(1), strict=True):
        logits, state = model.step(tokens, state)
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("task", ["translation", "autoencoding"])
def test_residual_decoder_steps_equal_forward(task):
    model = make_random_model(task, decoder_layers=2, **BLOCKS)
    ids, targets = sample_ids(model), sample_ids(model)
    expected, state = model(ids, LENGTHS, targets, torch.tensor([6, 6])), model.encode(ids, LENGTHS)
    for time, tokens in enumerate([torch.full((2,), model.tokenizer.newline), *targets.T[:-1]]):
        logits, state = model.step(tokens, state)
        torch.testing.assert_close(logits, expected[:, time], rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_speech_stream_with_convolutions_equals_whole_recording():
    model, features = make_random_model("speech", bidirectional=False, **BLOCKS), torch.randn(50, 16)
    chunks = encode_chunks(model, [block.numpy() for block in features.split([1, 7, 3, 20, 19])])
    np.testing.assert_allclose(np.concatenate(list(chunks)), model(features[None])[0][0], atol=1e-4)


@pytest.mark.parametrize("task", ["tagging", "classification", "embedding"])
def test_forward_returns_hidden_states(task):
    model = make_random_model(task, num_layers=3).train()
    bounds = [torch.tensor([[0, 2, 6], [0, 2, 2]])] if task == "tagging" else []
    inputs, encoder_outputs = [sample_ids(model), LENGTHS, *bounds], []
    torch.manual_seed(0)
    output, hidden_states = model(*inputs, output_hidden_states=True)
    model.encoder.register_forward_hook(lambda _, __, result: encoder_outputs.append(result[0]))
    torch.manual_seed(0)
    torch.testing.assert_close((output, hidden_states[-1]), (model(*inputs), encoder_outputs[0]))
    assert [hidden.shape for hidden in hidden_states] == [(2, 6, model.encoder.output_size)] * 3


def test_hierarchical_classifier_rejects_hidden_states():
    model = make_random_model("classification", segments=2)
    with pytest.raises(RnnhubError, match="flat encoder"):
        model(sample_ids(model), LENGTHS, output_hidden_states=True)


@pytest.mark.parametrize("segments", [None, 2])
def test_inspection_captures_residual_layer_inputs(segments):
    model = make_random_model("classification", num_layers=2, bidirectional=False, segments=segments, **BLOCKS)
    layer_outputs = []
    model.encoder.backbone.top_layer.register_forward_hook(lambda _, __, result: layer_outputs.append(result[0]))
    rnnhub.pipeline(model)("Oslo")
    expected = layer_outputs[0].flatten(0, 1)
    np.testing.assert_allclose(rnnhub.inspection.gates(model, "Oslo", layer=2).states["h"], expected, atol=1e-5)


def test_transfer_rejects_bidirectional_target_of_causal_residual_base():
    base, target = make_random_model("language_modeling", **BLOCKS), make_random_model("classification", **BLOCKS)
    with pytest.raises(RnnhubError, match=r"model\.bidirectional=false"):
        transfer_weights(base, target)


@pytest.mark.parametrize("task", ["language_modeling", "translation", "autoencoding"])
def test_resizing_keeps_one_hot_residual_weights(task):
    model = make_random_model(task, embedding_size="one-hot", **BLOCKS)
    original_size, expected = model.tokenizer.size, model.encoder.get_token_vectors().clone()
    resize_model(model, type(model)(model.config, model.tokenizer.extend_vocabulary(["猫狗"])), FrozenEntries())
    assert model.encoder.input_size == model.tokenizer.size > original_size
    torch.testing.assert_close(model.encoder.get_token_vectors()[:original_size], expected)
    inputs = [torch.full((2, 6), model.tokenizer.size - 1), LENGTHS] * (1 if task == "language_modeling" else 2)
    model(*inputs)[0].sum().backward()
    unused = {name for name, parameter in model.named_parameters() if parameter.grad is None}
    assert not {name for name in unused if "rnn" in name}
