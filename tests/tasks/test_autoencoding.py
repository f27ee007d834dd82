import itertools
import json
import os
import signal

import numpy as np
import pytest
import sacrebleu
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rnnhub
from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.decoding.beam import BeamSearchConfig
from rnnhub.kernels.cpu.decode import program
from rnnhub.models import seq2seq
from rnnhub.tasks.autoencoding import model as autoencoding
from rnnhub.training.module import TaskModule
from tests.helpers import (
    fit_tiny_module,
    get_tiny_settings,
    make_data_module,
    make_tiny_module,
    run_cli,
    write_csv,
    write_lines,
)
from tests.processes import assert_same_weights, posix_only
from tests.synthetic.autoencoding import SLOTS, make_notes, write_autoencoding_data

CATS, HENS = "we saw old cats", "Ada fed wet hens"
NOISE = {"drop_tokens": 0.2, "swap_tokens": 0.2, "mask_tokens": 0.2}
SIZE = 24


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("autoencoder")
    torch.manual_seed(0)
    train_autoencoder(directory, vector_size=SIZE).save_pretrained(directory / "model")
    return directory / "model"


@pytest.fixture(scope="module")
def pipeline(model_directory):
    return rnnhub.pipeline(model_directory)


def train_autoencoder(directory, **settings):
    data = {"validation_fraction": 0, "batch_size": 8}
    return fit_tiny_module(
        "autoencoding", write_autoencoding_data(directory, 120), 10, data, hidden_size=48, lr=0.008, **settings
    )


def make_untrained_model(directory, **settings):
    module = make_tiny_module("autoencoding", vector_size=SIZE, **settings)
    module.build_model(make_data_module("autoencoding", write_autoencoding_data(directory, 40)))
    return module.model


def get_texts(results):
    return [result["reconstruction_text"] for result in results]


def test_decode_reconstructs_unseen_texts(pipeline):
    unseen = sorted({*map(" ".join, itertools.product(*SLOTS))} - {*make_notes(120)})
    vectors = pipeline.encode(unseen)
    assert (vectors.shape, vectors.dtype) == ((len(unseen), SIZE), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
    assert pipeline.decode(vectors) == pipeline.decode(vectors, num_beams=1) == get_texts(pipeline(unseen)) == unseen


def test_pipeline_accepts_single_multiple_and_empty_inputs(pipeline):
    assert pipeline(CATS) == pipeline([CATS]) == [{"reconstruction_text": CATS}]
    assert (pipeline.encode(CATS).shape, pipeline.encode(iter([CATS])).shape) == ((SIZE,), (1, SIZE))
    assert (pipeline.decode(pipeline.encode(CATS)), pipeline.decode(pipeline.encode([CATS]))) == (CATS, [CATS])
    assert pipeline.encode([]).shape == (0, SIZE)
    assert pipeline.decode(pipeline.encode([])) == pipeline.decode([]) == []


def test_blank_text_round_trips_through_zero_vector(pipeline):
    texts = ["", CATS, " \n", HENS]
    assert pipeline.encode(texts).any(1).tolist() == [False, True, False, True]
    assert pipeline.decode(pipeline.encode(texts)) == get_texts(pipeline(texts)) == ["", CATS, "", HENS]


def test_pipeline_is_batch_invariant(pipeline):
    texts = [CATS, "we", "", f"{HENS}. " * 30, "Ж hens " * 5]
    unbatched = np.stack([pipeline.encode(text) for text in texts])
    np.testing.assert_allclose(pipeline.encode(texts[::-1]), unbatched[::-1], atol=1e-5)
    np.testing.assert_allclose(
        [result["vector"] for result in pipeline(texts, output_vectors=True)], unbatched, atol=1e-5
    )
    vectors = np.random.default_rng(0).normal(size=(9, SIZE))
    assert pipeline.decode(vectors) == [pipeline.decode(vector) for vector in vectors]


def test_decode_ignores_vector_scale_and_container(pipeline):
    vector = pipeline.encode(HENS)
    forms = [vector.tolist(), vector.astype(np.float16), (vector * 500).astype(int), vector[::-1].copy()[::-1]]
    forms += [vector.astype(float) * 1e300, vector.astype(float) * 1e-300]
    forms.append(torch.tensor(vector, dtype=torch.bfloat16, requires_grad=True))
    assert {pipeline.decode(form) for form in forms} == {HENS}


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.ones(5), r"24 numbers.*shape \(5,\)"),
        (np.ones((SIZE, 2)), r"shape \(24, 2\)"),
        (np.ones((1, 1, SIZE)), r"shape \(1, 1, 24\)"),
        (3.0, r"shape \(\)"),
        (CATS, "got 'we saw"),
        (None, "got None"),
        (np.ones(SIZE, complex), "got array"),
        ([[1.0] * SIZE, [1.0]], "does not make an array"),
        ([[1.0] * SIZE, [1.0] * 23 + [np.nan]], "Vector 1 has nan at index 23"),
        (torch.full((SIZE,), torch.inf), "Vector 0 has inf at index 0"),
    ],
)
def test_decode_rejects_invalid_vectors(pipeline, vectors, message):
    with pytest.raises(rnnhub.RnnhubError, match=message):
        pipeline.decode(vectors)


@pytest.mark.parametrize("options", [{"num_beams": 0}, {"max_new_tokens": 0}, {"output_vectors": True}], ids=str)
def test_decode_rejects_invalid_options(pipeline, options):
    with pytest.raises(rnnhub.RnnhubError, match=next(iter(options))):
        pipeline.decode(np.ones(SIZE), **options)


def test_decode_stops_at_length_limit(tmp_path):
    model = make_untrained_model(tmp_path, tokenizer="word", max_length=9)
    model.bias.data[model.tokenizer.newline] = -30
    limits = [{}, {"max_new_tokens": 3}, {"max_new_tokens": 10**9}]
    assert [len(rnnhub.pipeline(model).decode(np.ones(SIZE), **limit).split()) for limit in limits] == [9, 3, 9]


def test_encode_rejects_non_finite_output(tmp_path):
    model = make_untrained_model(tmp_path)
    model.bottleneck.bias.data[0] = torch.nan
    with pytest.raises(rnnhub.RnnhubError, match="not finite"):
        rnnhub.pipeline(model).encode(CATS)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@torch.no_grad()
def test_compiled_beam_search_scores_equal_full_pass(tmp_path, monkeypatch, cell):
    model, compiled_steps, compile_decode_step = (
        make_untrained_model(tmp_path, cell=cell, decoder_layers=2).eval(),
        [],
        seq2seq.compile_decode_step,
    )
    monkeypatch.setattr(
        seq2seq,
        "compile_decode_step",
        lambda *args: compiled_steps.append(compile_decode_step(*args)) or compiled_steps[-1],
    )
    sources = model.tokenizer.encode_sentences([CATS, "hens"])
    beams = model.run_beam_search(model.encode(*pad_sequences(sources)), [3, 6], BeamSearchConfig(length_penalty=0))
    assert compiled_steps[0][0] is program.run_step
    for source, hypotheses in zip(sources, beams, strict=True):
        for tokens, score in hypotheses:
            losses = model.compute_token_nll(
                *pad_sequences([source]), *pad_sequences([[*tokens, model.tokenizer.newline]])
            )
            assert score == pytest.approx(-losses.sum().item(), abs=1e-3)


def test_long_text_is_encoded_and_decoded_by_sentence(pipeline):
    sentences = [f"{CATS}.", *[f"Bo met {'big ' * 8}dogs!"] * 9]
    sizes = [len(ids) for ids in pipeline.model.tokenizer.encode_sentences(sentences)]
    mean = np.average(pipeline.encode(sentences), 0, sizes)
    np.testing.assert_allclose(pipeline.encode("\n".join(sentences)), mean / np.linalg.norm(mean), atol=1e-5)
    assert get_texts(pipeline(" ".join(sentences))) == [" ".join(get_texts(pipeline(sentences)))]
    assert pipeline.model.split_texts([f"{CATS}.\n{HENS}."]) == [[f"{CATS}. {HENS}."]]


@given(text=st.text(st.sampled_from("aK. \n?猫<\ud83d") | st.characters(), max_size=30), repeat_count=st.integers(1, 9))
@settings(max_examples=25)
def test_split_texts_covers_text_within_max_length(pipeline, text, repeat_count):
    (pieces,) = pipeline.model.split_texts([text := text * repeat_count])
    assert "".join(pieces).replace(" ", "") == "".join(text.split())
    assert all(
        len(ids) <= pipeline.model.config.max_length for ids in pipeline.model.tokenizer.encode_sentences(pieces)
    )
    assert np.linalg.norm(pipeline.encode(text)) == pytest.approx(min(1, len(pieces)), abs=1e-5)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_approximates_float32(model_directory, pipeline, precision):
    half = rnnhub.pipeline(model_directory, precision=precision)
    np.testing.assert_allclose(half.encode([CATS, HENS]), pipeline.encode([CATS, HENS]), atol=0.02)
    assert get_texts(half([CATS, HENS])) == [CATS, HENS]


def test_cli_prints_texts_and_vectors(model_directory, pipeline):
    command = "predict", model_directory, CATS
    assert run_cli(*command).out == f"{CATS}\n"
    vector = json.loads(run_cli(*command, "decoding.output_vectors=true", "--json").out)["vector"]
    assert vector == pipeline.encode(CATS).tolist()
    assert json.loads(run_cli(*command, "decoding.output_vectors=true").out.split("\t")[1]) == vector
    assert "Did you mean 'decoding.num_beams'" in run_cli(*command, "decoding.num_beam=7").err


def test_evaluate_scores_pipeline_outputs(tmp_path, model_directory, pipeline):
    texts = [CATS, HENS, "we saw old wet cats today", "Ж"]
    report = rnnhub.evaluate(model_directory, write_csv(tmp_path / "a.csv", zip(texts), ["text"]))
    outputs = get_texts(pipeline(texts))
    assert 0 < report["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, [texts]).score)
    assert report["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, [texts]).score)
    assert (report["exact_match"], report["rows"]) == (0.5, 4)


def test_lowercase_model_is_scored_against_lowercase_references(tmp_path):
    module = train_autoencoder(tmp_path, lowercase=True)
    data = make_data_module("autoencoding", {"test": write_lines(tmp_path / "a.txt", [HENS.upper()])})
    assert module.score(data, "test")["exact_match"] == 1


def test_evaluate_splits_long_rows_and_skips_blank_rows(tmp_path, model_directory, caplog):
    path = write_lines(tmp_path / "a.txt", [CATS, "", " ", f"{HENS}. " * 30])
    assert rnnhub.evaluate(model_directory, path)["rows"] == 31
    assert "1 texts have more than model.max_length=64 tokens, and are cut" in caplog.text
    assert "(the first is a.txt line 4)" in caplog.text
    with pytest.raises(rnnhub.RnnhubError, match="a.txt has no rows"):
        rnnhub.evaluate(model_directory, write_lines(path, ["", " "]))


def test_denoising_corrects_swaps_and_predicts_without_noise(tmp_path, pipeline):
    module = train_autoencoder(tmp_path, swap_tokens=0.5)
    denoise = rnnhub.pipeline(module.model)
    assert get_texts(denoise(["saw we old cats", "Ada wet fed hens"])) == [CATS, HENS]
    assert np.ptp(denoise.encode([CATS] * 20), axis=0).max() < 1e-5
    similarities = [np.dot(*each.encode(["saw we cats old", CATS])) for each in (pipeline, denoise)]
    assert similarities[0] < similarities[1]


def test_noise_differs_between_epochs(tmp_path, monkeypatch):
    corrupted, corrupt = [], autoencoding.corrupt_tokens
    monkeypatch.setattr(autoencoding, "corrupt_tokens", lambda *args: corrupted.append(corrupt(*args)) or corrupted[-1])
    path = write_lines(tmp_path / "a.txt", [" ".join(make_notes(6))])
    fit_tiny_module("autoencoding", path, 3, {"validation_fraction": 0}, **NOISE)
    assert len(corrupted) == len({str(ids.tolist()) for ids, _ in corrupted}) == 3


@posix_only
def test_training_with_noise_resumes_exactly(tmp_path, monkeypatch):
    recipe = {"task": "autoencoding", "model": NOISE, "data": {"source": write_autoencoding_data(tmp_path, 30)}}
    overrides = get_tiny_settings("autoencoding") | {"trainer.max_epochs": 2, "data.batch_size": 8}
    rnnhub.train(recipe, tmp_path / "whole", overrides)
    training_step = TaskModule.training_step

    def interrupt_training_step(self, *args):
        if self.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return training_step(self, *args)

    monkeypatch.setattr(TaskModule, "training_step", interrupt_training_step)
    with pytest.raises(rnnhub.utils.errors.RunInterruptedError):
        rnnhub.train(recipe, tmp_path / "stopped", overrides)
    rnnhub.train(recipe, tmp_path / "stopped", overrides)
    assert_same_weights(tmp_path / "whole", tmp_path / "stopped")


@pytest.mark.parametrize("settings", [{}, {"tokenizer": "word", "embedding_size": "one-hot"}], ids=str)
def test_finetuning_keeps_outputs_and_learns_new_words(tmp_path, settings):
    train_autoencoder(tmp_path, **settings).save_pretrained(tmp_path / "base")
    new = write_lines(tmp_path / "new.txt", [note.replace("cats", "kühe") for note in make_notes(150, 1)])
    module = rnnhub.AutoencodingModule.from_pretrained(tmp_path / "base")
    module.build_model(make_data_module("autoencoding", new))
    base, adapted = map(rnnhub.pipeline, (tmp_path / "base", module.model))
    np.testing.assert_allclose(adapted.encode(make_notes(9)), base.encode(make_notes(9)), atol=1e-5)
    assert adapted(make_notes(9)) == base(make_notes(9))
    rnnhub.finetune(tmp_path / "base", new, tmp_path / "tuned", {"trainer.max_epochs": 6, "optim.lr": 0.008})
    assert get_texts(rnnhub.pipeline(tmp_path / "tuned")("we saw old kühe")) == ["we saw old kühe"]


def test_module_rejects_invalid_settings(model_directory):
    for invalid_settings in {"attention": "dot"}, {"drop_tokens": 1}, {"vector_size": 1}, {"embeddings": "glove.txt"}:
        with pytest.raises(rnnhub.RnnhubError, match=next(iter(invalid_settings))):
            make_tiny_module("autoencoding", **invalid_settings)
    with pytest.raises(rnnhub.RnnhubError, match="model.pooling is 'last'"):
        rnnhub.AutoencodingModule.from_pretrained(model_directory, pooling="mean")


def test_autoencoder_en_reconstructs_sentences():
    english, texts = rnnhub.pipeline("autoencoder-en"), ["I like this song.", "The train to the coast leaves at noon."]
    assert english.decode(english.encode(texts)) == texts
