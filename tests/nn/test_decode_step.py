"""The compiled decoding step covers residual blocks, and every bundled model that decodes takes it."""

import logging

import pytest
import torch
from torch import nn

import rnnhub
from rnnhub.kernels.cpu.decode import program
from rnnhub.nn.decode_step import compile_decode_step
from tests.nn.test_decode_step_parity import (
    assert_steps_agree,
    make_initial_state,
    make_language_model,
    make_translation_model,
)

DECODE_CALLS = {
    "language_modeling": lambda pipeline: pipeline("The", max_new_tokens=3),
    "translation": lambda pipeline: pipeline("Hallo."),
    "autoencoding": lambda pipeline: pipeline.decode(pipeline.encode(["A dog runs."])),
}


@pytest.mark.parametrize("name", [entry.name for entry in rnnhub.list_models() if entry.task in DECODE_CALLS])
def test_bundled_model_takes_compiled_step(name, monkeypatch):
    pipeline, calls, run_step = rnnhub.pipeline(name), [], program.run_step
    monkeypatch.setattr(program, "run_step", lambda *args: calls.append(args) or run_step(*args))
    DECODE_CALLS[pipeline.model.task](pipeline)
    assert calls


@pytest.mark.parametrize("build_model", [make_translation_model, make_language_model])
@pytest.mark.parametrize(
    "settings",
    [{}, {"conv_kernel_size": 4, "ffn_size": 21}, {"conv_kernel_size": 2, "cell": "gru", "embedding_size": "one-hot"}],
    ids=str,
)
def test_compiled_step_matches_residual_blocks(build_model, settings):
    assert_steps_agree(build_model(residual=True, **settings))


def test_tracer_ignores_function_names(monkeypatch):
    from rnnhub.nn.attention import compute_context

    monkeypatch.setattr(compute_context.__wrapped__, "__name__", "renamed")
    assert_steps_agree(make_translation_model())


@torch.no_grad()
def test_fallback_logs_unsupported_operation(caplog):
    model = make_translation_model()
    model.decoder.feedforward[2] = nn.GELU().eval()
    with caplog.at_level(logging.INFO, "rnnhub"):
        step, _ = compile_decode_step(model, model.step, make_initial_state(model))
    assert step == model.step
    assert "gelu" in caplog.text
