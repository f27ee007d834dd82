"""Compiled decoding steps against the same steps in plain PyTorch."""

import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from rnnhub import RnnhubError
from rnnhub.decoding.beam import BeamSearchConfig
from rnnhub.kernels.cpu.decode import program
from rnnhub.models.seq2seq import UNUSED_TOKEN_BIAS
from rnnhub.nn import cells, int8, register_cell
from rnnhub.nn.decode_step import compile_decode_step
from rnnhub.tasks.language_modeling.model import LanguageModelingConfig, LanguageModelingModel
from rnnhub.tasks.language_modeling.pipeline import LanguageModelingPipeline
from rnnhub.tasks.translation.model import TranslationConfig, TranslationModel
from rnnhub.text.reversible import SentenceTokenizer
from tests.kernels.parity import CELLS, pack_states, unpack_states, use_threads
from tests.nn.test_cells import partly_used

TOKENIZER = SentenceTokenizer.train("character", ["".join(map(chr, range(0x4E00, 0x4E00 + 80)))], 100, False)
LENGTHS = torch.tensor([7, 1, 4])
# Row counts for which threads split each product, then the rows; more than a block; and zero. Sources drop out.
BEAMS_AND_SOURCES = [(1, None), (5, None), (13, [0, 2]), (110, None), (2, [1]), (1, [])]


def perturb_vectors(model):
    """Add noise to norms and biases, whose initial ones and zeros would hide errors."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def make_translation_model(**settings):
    sizes = {"embedding_size": 10, "hidden_size": 6, "decoder_size": 42, "attention_heads": 2, "feedforward_size": 19}
    return perturb_vectors(TranslationModel(TranslationConfig(**sizes | settings), TOKENIZER))


def make_language_model(**settings):
    sizes = {"embedding_size": 10, "hidden_size": 37, "num_layers": 2}
    return perturb_vectors(LanguageModelingModel(LanguageModelingConfig(**sizes | settings), TOKENIZER))


def make_initial_state(model):
    ids = torch.randint(TOKENIZER.size, (3, 7))
    return model.encode(ids, LENGTHS) if isinstance(model, TranslationModel) else model(ids, LENGTHS)[1]


@torch.no_grad()
def assert_steps_agree(model, is_compiled=True, tolerance=2e-4):
    state, actual, expected, beam_count, source_count = make_initial_state(model), [], [], 1, 3
    with use_threads(2):
        step, compiled_state = compile_decode_step(model, model.step, state)
        assert (step is program.run_step) == is_compiled
        for next_beam_count, kept_sources in BEAMS_AND_SOURCES:
            sources = (
                torch.arange(source_count) if kept_sources is None else torch.tensor(kept_sources, dtype=torch.int64)
            )
            rows = (
                beam_count * sources[:, None] + torch.randint(beam_count, (len(sources), next_beam_count))
            ).flatten()
            state, compiled_state = (
                item.select(rows, sources)
                if hasattr(item, "_fields")
                else pack_states([s[:, rows] for s in unpack_states(item)])
                for item in (state, compiled_state)
            )
            tokens, beam_count, source_count = torch.randint(TOKENIZER.size, rows.shape), next_beam_count, len(sources)
            (logits, compiled_state), (eager_logits, state) = step(tokens, compiled_state), model.step(tokens, state)
            actual.append(logits.float())  # compared at the end, in case a later step writes to it
            expected.append(eager_logits.float())
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("build_model", [make_translation_model, make_language_model])
@pytest.mark.parametrize("cell", CELLS)
def test_compiled_step_matches_eager_for_each_cell(build_model, cell):
    assert_steps_agree(build_model(cell=cell, readout_size=21))


def test_compiled_step_matches_eager_for_custom_cell(monkeypatch):
    monkeypatch.setattr(cells, "_CELLS", dict(cells._CELLS))
    register_cell("partly", gates=5)(partly_used)
    assert_steps_agree(make_translation_model(cell="partly"))


@pytest.mark.parametrize("attention", ["additive", "dot", "general", "none"])
@pytest.mark.parametrize("size", [6, 200])
def test_compiled_step_matches_eager_for_each_attention_type(attention, size):
    assert_steps_agree(make_translation_model(attention=attention, decoder_size=size))


@pytest.mark.parametrize("build_model", [make_translation_model, make_language_model])
@pytest.mark.parametrize(
    "settings",
    [
        {"embedding_size": "one-hot"},
        {"tie_weights": False, "num_layers": 1},
        {"norm": "layer", "norm_position": "input"},
        {"norm": "layer", "hidden_size": 200},
    ],
)
def test_compiled_step_matches_eager_for_model_variants(build_model, settings):
    assert_steps_agree(build_model(**settings))


@pytest.mark.parametrize("build_model", [make_translation_model, make_language_model])
def test_compiled_step_follows_precision_changes(build_model):
    model = build_model()
    with torch.autocast("cpu", torch.bfloat16):
        assert_steps_agree(model, tolerance=0.1)
    with int8():
        assert_steps_agree(model, tolerance=0.1)
    assert_steps_agree(model)
    assert_steps_agree(model.double(), is_compiled=False)


def test_compiled_step_is_cached_and_follows_model_changes(monkeypatch):
    model, compilations = make_translation_model(), []
    monkeypatch.setattr(
        program,
        "DecodeProgram",
        lambda *args, program_class=program.DecodeProgram: compilations.append(1) or program_class(*args),
    )
    assert_steps_agree(model)
    assert_steps_agree(model)
    assert len(compilations) == 1
    for parameter in (model.bias, model.encoder.embedding.weight, *model.decoder.parameters()):
        parameter.data.neg_()
        with torch.no_grad():
            state, tokens = make_initial_state(model), torch.arange(3)
            step, compiled_state = compile_decode_step(model, model.step, state)
            torch.testing.assert_close(
                step(tokens, compiled_state)[0], model.step(tokens, state)[0], rtol=2e-4, atol=2e-4
            )
    for module, name, value in [
        (model, "bias", nn.Parameter(torch.randn_like(model.bias))),
        (model.decoder.output_norm, "eps", 3.0),
        (model.decoder.feedforward, "2", nn.Identity().eval()),
    ]:
        setattr(module, name, value)
        assert_steps_agree(model)


def test_search_excludes_newly_unused_tokens():
    model = make_translation_model()
    with torch.no_grad():
        used_tokens = model.search([[5, 6, 1]], BeamSearchConfig())[0][0].tokens
        model.bias.data[used_tokens] = UNUSED_TOKEN_BIAS
        assert not {*used_tokens} & {*model.search([[5, 6, 1]], BeamSearchConfig())[0][0].tokens}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.decoder.feedforward, "2", nn.GELU().eval()),
        lambda model: setattr(model.decoder.feedforward, "2", nn.ReLU(inplace=True).eval()),
        lambda model: setattr(model.decoder.backbone.get_layer(1), "backend", "reference"),
        lambda model: model.decoder.output_norm.register_forward_hook(lambda _, __, output: 2 * output),
        lambda model: model.encoder.embedding.attach_basis(torch.randn(TOKENIZER.size, 4)),
        lambda model: model.decoder.output_norm.train(),
    ],
)
def test_unsupported_step_falls_back_to_eager(change):
    assert_steps_agree(model := make_translation_model())
    change(model)
    assert_steps_agree(model, is_compiled=False)


def test_decode_step_propagates_gradients():
    model = make_language_model()
    step, state = compile_decode_step(model, model.step, make_initial_state(model))
    step(torch.arange(3), state)[0].sum().backward()
    assert model.bias.grad.all()


@torch.no_grad()
def test_compiled_step_rejects_out_of_bounds_inputs():
    model = make_translation_model()
    step, compiled_state = compile_decode_step(model, model.step, state := make_initial_state(model))
    with pytest.raises(IndexError):
        step(torch.tensor([0, TOKENIZER.size, 0]), compiled_state)
    with pytest.raises(ValueError, match="broadcast"):
        step(torch.arange(4), compiled_state)
    with pytest.raises(IndexError):
        compiled_state.select(torch.tensor([3]))
    with pytest.raises(RnnhubError, match="shape"):
        compile_decode_step(
            model, model.step, state._replace(memories=[item.select(torch.arange(2)) for item in state.memories])
        )


def test_interleaved_streams_match_batched_generation():
    pipeline, prompts = LanguageModelingPipeline(make_language_model()), ["一丁", "七"]
    interleaved = [*zip(*(pipeline.stream(prompt, max_new_tokens=9) for prompt in prompts), strict=True)]
    streamed = [prompt + "".join(pieces) for prompt, *pieces in zip(prompts, *interleaved, strict=True)]
    assert streamed == [result["generated_text"] for (result,) in pipeline(prompts, max_new_tokens=9)]


def test_concurrent_searches_match_sequential_searches():
    model, sources = make_translation_model(decoder_size=120), [[[5 + n] * n + [1]] for n in range(8)]
    search = torch.no_grad()(functools.partial(model.search, settings=BeamSearchConfig()))
    with use_threads(2), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(search, sources)) == list(map(search, sources))


def test_compiled_step_does_not_keep_model_alive():
    assert_steps_agree(model := make_translation_model())
    model_reference = weakref.ref(model)
    del model
    gc.collect()
    assert model_reference() is None
