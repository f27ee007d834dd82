"""The values that the figures show, against independent references."""

import collections
import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rnnhub
from rnnhub import RnnhubError, inspection
from rnnhub.inspection import frequencies, heat_maps
from rnnhub.inspection.activations import compute_activations
from rnnhub.inspection.gradient_flow import compute_gradient_norms, fit_decay_rate
from rnnhub.kernels.compiler.cell import Cell
from rnnhub.nn import Recurrent
from rnnhub.tasks import TASKS
from rnnhub.text.ngrams import fit_zipf
from tests.helpers import (
    TASK_DATA,
    get_tiny_model_directory,
    make_data_module,
    make_reviews,
    make_tiny_module,
    write_csv,
    write_lines,
)

CELLS = ["elman", "elman-relu", "irnn", "jordan", "lstm", "gru", "gru-classic", "mingru", "slstm"]
TEXT = "we saw it near the old , great today"


def assert_close(actual, reference, tolerance=1e-9):
    np.testing.assert_allclose(actual, torch.as_tensor(reference).detach(), rtol=tolerance, atol=tolerance)


def make_classifier(directory, **settings):
    module = make_tiny_module("classification", **settings)
    module.build_model(make_data_module("classification", write_csv(directory / "reviews.csv", make_reviews(40))))
    return module.model.eval()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("torch_class", [torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU])
def test_gradient_norms_match_torch_jacobian(torch_class, backward):
    reference = torch_class(3, 4, batch_first=True, bidirectional=True).double()
    x, probes = torch.randn(3, 6, 3).double(), torch.randn(3, 4).double()
    curves = []
    for row, probe in zip(x, probes, strict=True):
        jacobian = torch.autograd.functional.jacobian(lambda x: reference(x)[0], row)  # (time, unit, time, input)
        norms = torch.einsum("u,uti->ti", probe, jacobian[0, 4:] if backward else jacobian[-1, :4].flip(1)).norm(dim=1)
        curves.append((norms / norms[0]).numpy())
    assert_close(compute_gradient_norms(Recurrent.from_torch(reference), x, probes, backward), np.median(curves, 0))


def test_gradients_of_linear_cell_match_analytic_rate_without_overflow():
    linear = Cell("linear", lambda x, r, h: x[0] + r[0], 1, lambda weights: torch.nn.init.eye_(weights.weight_hh))
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        panels = inspection.gradients(linear, steps=200, hidden_size=4, scales=(0.125, 1, 8)).norms
    for scale, curves in zip((0.125, 1, 8), panels.values(), strict=True):
        assert_close(np.log(curves["linear"]), np.arange(201) * math.log(scale))
        assert fit_decay_rate(curves["linear"]) == pytest.approx(scale)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_gradients_vanish_at_initialization_and_explode_with_large_weights():
    default_norms, scaled_norms = inspection.gradients(steps=30).norms.values()
    assert set(CELLS) <= set(default_norms)
    assert (
        fit_decay_rate(default_norms["elman"])
        < fit_decay_rate(default_norms["lstm"])
        < 0.8
        < fit_decay_rate(default_norms["irnn"])
        <= 1
        < fit_decay_rate(scaled_norms["elman"])
    )
    assert_close(inspection.gradients("gru", steps=30).norms["Weights as initialised"]["gru"], default_norms["gru"])


def test_model_gradients_decay_with_forget_gate(tmp_path):
    model = make_classifier(tmp_path, cell="mingru", tokenizer="word")
    with torch.no_grad():
        for weights, forget_gate in zip(model.encoder.rnn.get_weights(0), (0.9, 0.3), strict=True):
            weights.weight_ih[:16] = 0
            weights.bias_ih[:16] = math.log((1 - forget_gate) / forget_gate)
    with torch.no_grad():
        (curves,) = inspection.model_gradients(model, TEXT).norms.values()
    assert_close(curves["layer 1, forward"], 0.9 ** np.arange(9), 1e-6)
    assert_close(curves["layer 1, backward"], 0.3 ** np.arange(9), 1e-6)


def shift_right(series):
    return np.vstack([0 * series[:1], series[:-1]])


# Each cell's output from the gates and the states that are shown for it.
OUTPUT_EQUATIONS = {
    "lstm": lambda i, f, g, o, h, c: o * np.tanh(f * shift_right(c) + i * g),
    "slstm": lambda i, f, g, o, h, c, n, m: o * (f * shift_right(c) + i * g) / (f * shift_right(n) + i),
    "gru": lambda reset, forget_gate, candidate, h: forget_gate * shift_right(h) + (1 - forget_gate) * candidate,
    "gru-classic": lambda reset, update, candidate, h: (1 - update) * shift_right(h) + update * candidate,
    "mingru": lambda update, candidate, h: (1 - update) * shift_right(h) + update * candidate,
    "jordan": lambda h, y: h * y.sum(1, keepdims=True),
}


@pytest.mark.parametrize("cell", CELLS)
def test_activations_reproduce_layer_output(cell):
    rnn, x = Recurrent(cell, 3, 5, readout_size=2).double(), 2 * torch.randn(7, 3).double()
    gates, states = compute_activations(rnn, x)
    assert_close(OUTPUT_EQUATIONS.get(cell, lambda h: h)(*gates.values(), *states.values()), rnn(x[None])[0][0])


def test_lstm_gate_names_match_torch():
    reference, x = torch.nn.LSTM(3, 5, batch_first=True).double(), torch.randn(7, 3).double()
    gates, _ = compute_activations(Recurrent.from_torch(reference), x)
    previous = F.pad(reference(x)[0], (0, 0, 1, -1))
    preactivations = F.linear(x, reference.weight_ih_l0, reference.bias_ih_l0) + F.linear(
        previous, reference.weight_hh_l0, reference.bias_hh_l0
    )
    for name, preactivation in zip(
        ("input gate", "forget gate", "candidate", "output gate"), preactivations.chunk(4, 1), strict=True
    ):
        assert_close(gates[name], preactivation.tanh() if name == "candidate" else preactivation.sigmoid())


def test_activations_include_custom_cell_gates():
    def custom_cell(x, r, out, memory):
        memory = (x[0] + r[0]).sigmoid() * memory + (x[1] + r[1]) * F.relu(x[2])
        return (memory - memory.mean(-1, keepdim=True)).abs().clamp(max=2).tanh(), memory

    rnn, x = Recurrent(Cell("own", custom_cell, gates=4), 3, 5).double(), torch.randn(7, 3).double()
    gates, states = compute_activations(rnn, x)
    assert list(gates) == ["gate 0 (sigmoid)", "gate 1 (before any activation)", "gate 2 (relu)"]
    forget_gate, candidate, input_gate = gates.values()
    assert_close(forget_gate * shift_right(states["memory"]) + candidate * input_gate, states["memory"])
    assert_close(states["out"], rnn(x[None])[0][0])


@pytest.mark.parametrize(
    "settings", [{}, {"embedding_size": "one-hot"}, {"norm": "layer"}, {"norm": "batch", "norm_position": "input"}]
)
def test_top_layer_states_equal_encoder_output(tmp_path, settings):
    model = make_classifier(tmp_path, num_layers=2, tokenizer="word", **settings)
    for norm in model.encoder.rnn.norms:
        torch.nn.init.normal_(next(norm.parameters()))
    ids, lengths = torch.tensor(model.tokenizer.encode_batch([TEXT])), torch.tensor([9])
    activations = [inspection.gates(model.train(), TEXT, layer=2, backward=backward) for backward in (False, True)]
    assert model.training
    assert not model.encoder.rnn._forward_pre_hooks
    assert activations[0].tokens == TEXT.split()
    output = torch.from_numpy(np.hstack([direction.states["h"] for direction in activations])).float()[None]
    output = model.encoder.rnn.norms[1](output, lengths) if settings.get("norm") == "layer" else output
    assert_close(output.detach(), model.eval().encoder(ids, lengths)[0], 1e-5)


def test_gates_reset_state_for_each_translated_sentence():
    activations = inspection.gates("translate-zh-en", "你好。我喜欢猫。")
    second = inspection.gates("translate-zh-en", "我喜欢猫。")
    assert "".join(activations.tokens) == " 你好。\n 我喜欢猫。\n"
    assert_close(activations.states["c"][activations.starts[1] :], second.states["c"])


def test_gates_warn_for_chunked_audio_but_not_for_prompt(caplog):
    assert inspection.gates("lm-poems-zh", "明月").tokens == ["\n", "明", "月"]
    assert not caplog.text
    noise = np.random.default_rng(0).normal(0, 0.1, 45 * 16_000).astype(np.float32)
    assert inspection.gates("asr-commands-en", {"raw": noise, "sampling_rate": 16_000}).tokens is None
    assert "only the first is shown" in caplog.text


def test_translation_attention_aligns_target_with_source():
    (result,) = inspection.attention("translate-zh-en", "你喜欢猫吗？").maps
    assert_close(result.values.sum(1), np.ones(len(result.rows)), 1e-5)
    assert result.columns[result.values[result.rows.index(" cats")].argmax()] == "猫"


def test_pooling_weights_reproduce_pooled_vector(tmp_path):
    model = make_classifier(tmp_path, pooling="attention", tokenizer="word")
    ((tokens, weights, _),) = inspection.attention(model, TEXT).levels
    ids, lengths = torch.tensor(model.tokenizer.encode_batch([TEXT])), torch.tensor([9])
    pooled = torch.tensor(weights) @ model.encoder(ids, lengths)[0]
    assert tokens == TEXT.split()
    assert_close(model.head(pooled).detach(), model(ids, lengths), 1e-5)


def test_hierarchical_attention_keeps_sentence_order(tmp_path):
    model = make_classifier(tmp_path, pooling="attention", tokenizer="word", segments="sentences")
    text = "great .\n" + "we saw it again " * 40 + ".\n" + "dull today .\n" * 3
    words, sentences = inspection.attention(model, text).levels
    assert (words.labels, words.starts, sentences.labels) == (text.split(), [0, 2, 163, 166, 169], list("12345"))
    ids, sizes = torch.tensor(model.tokenizer.encode_batch([text])), np.diff([*words.starts, 172])
    expected = model.compute_token_attention(ids, torch.tensor([172]), torch.from_numpy(sizes)[None])[0]
    assert_close(words.shares * sentences.shares.repeat(sizes), expected, 1e-6)

    lower, upper = (inspection.gates(model, text, layer=layer) for layer in (1, 2))
    assert (lower.tokens, lower.starts, len(upper.states["h"])) == (words.labels, words.starts, 5)


def test_transitions_sum_to_crf_path_score():
    crf, (rows, columns, values) = rnnhub.from_pretrained("ner-en").crf, inspection.transitions("ner-en").scores

    def sum_transitions(path):
        transitions = zip(["(start)", *path], [*path, "(end)"], strict=True)
        return sum(values[rows.index(previous), columns.index(following)] for previous, following in transitions)

    def compute_log_likelihood(path):
        return -crf.nll(torch.zeros(1, 3, crf.num_tags), [[crf.tag_names.index(tag) for tag in path]]).item()

    first, second = ["B-PER", "E-PER", "S-LOC"], ["S-ORG", "O", "O"]
    assert sum_transitions(first) - sum_transitions(second) == pytest.approx(
        compute_log_likelihood(first) - compute_log_likelihood(second), abs=1e-4
    )
    assert math.isnan(sum_transitions(["B-PER", "I-LOC", "E-LOC"]))
    assert math.isnan(sum_transitions(["O", "O", "B-PER"]))


def test_transitions_filter_labels_or_warn_of_truncation(monkeypatch, caplog):
    assert set(inspection.transitions("ner-en", "PER").scores.rows) == {"(start)", "O", *(f"{k}-PER" for k in "BIES")}
    monkeypatch.setattr(heat_maps, "MAX_TAGS", 5)
    assert inspection.transitions("ner-en").scores.values.shape == (6, 6)
    assert "first 5 of 17 tags" in caplog.text


def test_surface_equals_loss_of_perturbed_weights(tmp_path):
    data, model = (
        write_csv(tmp_path / "one.csv", make_reviews(1)),
        rnnhub.from_pretrained(get_tiny_model_directory("classification")),
    )
    result, ((text, label),) = inspection.surface(model, data, points=3, radius=0.7, seed=3), make_reviews(1)
    assert result.paths["the model's weights"][0, 2] == pytest.approx(result.losses[1, 1])

    perturbed, ids = copy.deepcopy(model), torch.tensor(model.tokenizer.encode_batch([text]))
    torch.manual_seed(3)
    for matrix in (parameter.data for parameter in perturbed.parameters() if parameter.dim() == 2):
        first, second = (F.normalize(torch.randn_like(matrix)) * matrix.norm(dim=1, keepdim=True) for _ in range(2))
        matrix += 0.7 * (second - first)
    for candidate, loss in ((model, result.losses[1, 1]), (perturbed, result.losses[0, 2])):
        expected = F.cross_entropy(
            candidate(ids, torch.tensor([ids.shape[1]]))[0], torch.tensor(candidate.config.labels.index(label))
        )
        assert loss == pytest.approx(expected.item(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_surface_has_minimum_at_trained_weights(tmp_path, task):
    losses = inspection.surface(
        get_tiny_model_directory(task), TASK_DATA[task](tmp_path, 64, 1), points=3, radius=2
    ).losses
    assert losses.argmin() == 4


@pytest.mark.parametrize("task", TASKS)
def test_gates_support_each_task(tmp_path, task):
    data = make_data_module(task, TASK_DATA[task](tmp_path, 64, 1))
    result = inspection.gates(get_tiny_model_directory(task), data.get_sample(next(data.iter_records("train")))[0])
    assert all(0 <= gate.min() < gate.max() <= 1 for name, gate in result.gates.items() if name.endswith("gate"))
    assert result.states["h"].std(0).max() > 0


def test_cliff_matches_torch_loss_and_converges_only_with_clipping():
    result, unit = inspection.cliff(), torch.nn.RNN(1, 1, bias=False).double()
    weights, biases = result.axes.values()
    for row in (0, 45, -1):
        unit.weight_ih_l0.data.fill_(1)
        unit.weight_hh_l0.data.fill_(weights[row])
        last = unit(torch.from_numpy(biases)[None, :, None].expand(50, -1, -1))[0][-1, :, 0]
        assert_close(result.losses[row], (last - 0.5) ** 2)
    unclipped, clipped = result.paths.values()
    assert unclipped[-1, 2] > unclipped[0, 2] > 100 * clipped[-1, 2]
    assert np.linalg.norm(np.diff(clipped[:, :2], axis=0), axis=1).max() <= 0.01 < np.diff(unclipped[:, 1]).max() / 50


@pytest.mark.parametrize("exponent", [0.8, 1.0, 1.4])
def test_zipf_recovers_synthetic_exponent(tmp_path, exponent):
    weights = np.arange(1, 1001) ** -exponent
    lines = np.random.default_rng(0).choice(1000, (3000, 20), p=weights / weights.sum())
    path = write_lines(tmp_path / "zipf.txt", (" ".join(f"w{word}" for word in line) for line in lines))
    assert inspection.zipf(path).rankings[1].fit.exponent == pytest.approx(exponent, abs=0.02)


def test_fit_zipf_recovers_exact_power_law():
    fit = fit_zipf(np.append(1e6 * np.arange(1, 101) ** -1.2, [4, 1, 1])[::-1])
    assert fit == pytest.approx((1.2, 1e6, 100))
    assert fit_zipf(np.array([9, 8, 7])) is None


def test_zipf_ngram_counts_match_counter(tmp_path):
    words = [*np.random.default_rng(0).choice(["ab", "cd", "ef"], 200), *["ab", "cd", "ef"] * 40, "月", "光"]
    path = write_csv(tmp_path / "a.csv", [("x", ", ".join(words[:-2]).upper()), ("y", "月光。")], ("id", "body"))
    for n, ranking in inspection.zipf(path, {"data.text_column": "body"}).rankings.items():
        counts = collections.Counter(" ".join((words + words)[start : start + n]) for start in range(len(words)))
        assert ranking.counts.tolist() == sorted(counts.values(), reverse=True)
        assert counts[ranking.examples[1]] == ranking.counts[0]


def test_zipf_excludes_tags_and_truncates_long_corpus(tmp_path, monkeypatch, caplog):
    path = write_lines(tmp_path / "a.conll", ["Ada B-PER", "left O", "today O", "again O"])
    with pytest.raises(RnnhubError, match="--task"):
        inspection.zipf(path)
    assert inspection.zipf(path, task="tagging").rankings[1].counts.tolist() == [1] * 4
    monkeypatch.setattr(frequencies, "MAX_WORDS", 3)
    assert inspection.zipf(path, task="tagging").rankings[1].counts.sum() == 3
    assert "first 3 words" in caplog.text
