"""Every task and cell exports, and its graphs match the model and its pipeline."""

import numpy as np
import onnx
import pytest
import torch

import rnnhub
from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.tasks import TASKS
from rnnhub.tasks.base.graphs import SampleInputs
from rnnhub.workflows.export import load_export_declaration
from tests.exporting.exported import COLUMNS, SETTINGS, TEXTS, make_random_model, read_export_metadata, run_graph
from tests.grids import sample_grid

pytestmark = pytest.mark.slow

RESIDUAL_BLOCKS = {"residual": True, "num_layers": 2, "conv_kernel_size": 4, "ffn_size": 9}
VARIANTS = [
    *((task, {}) for task in SETTINGS),
    *(("tagging", {"cell": cell, "num_layers": 2}) for cell in ("gru", "gru-classic", "elman", "elman-relu")),
    *(("language_modeling", {"cell": cell, "num_layers": 2}) for cell in ("gru-classic", "irnn")),
    ("tagging", {"intents": ["go", "stop"], "norm": "batch", "norm_position": "input"}),
    ("tagging", {"scheme": "plain", "crf": False, "bidirectional": False}),
    *(("classification", {"pooling": kind, "norm": "layer"}) for kind in ("last", "mean", "attention")),
    ("classification", {"multi_label": True, "embedding_size": "one-hot", "bidirectional": False, "pooling": "last"}),
    ("classification", {"segments": 3, "pooling": "last", "document_pooling": "max", "norm": "batch"}),
    ("classification", {"segments": "sentences", "pooling": "attention"}),
    ("language_modeling", {"tie_weights": False, "norm": "layer"}),
    *(("translation", {"attention": kind, "cell": "gru"}) for kind in ("additive", "dot", "none")),
    ("translation", {"feedforward_size": 12, "decoder_layers": 1, "attention_heads": 1, "embedding_size": "one-hot"}),
    ("autoencoding", {"cell": "lstm", "decoder_layers": 2, "pooling": "attention", "vector_size": 5}),
    ("speech", {"bidirectional": False, "cell": "gru"}),
    ("speech", {"bidirectional": False, "lookahead": 0, "stride": 1, "num_layers": 1, "mel_bins": 23}),
    ("signals", {"labels": [], "targets": COLUMNS, "segments": 4, "pooling": "mean"}),
    ("signals", {"columns": COLUMNS[1:], "pooling": "last"}),
    *(("forecasting", {"kind": kind, "centre": "mean"}) for kind in ("linear", "mlp", "latent")),
    ("forecasting", {"kind": "latent", "joint": True, "samples": 5}),
    ("forecasting", {"joint": True, "centre": "none", "cell": "lstm", "num_layers": 2}),
    *((task, RESIDUAL_BLOCKS) for task in ("tagging", "language_modeling", "translation", "forecasting")),
    ("classification", RESIDUAL_BLOCKS | {"segments": 3}),
    ("speech", RESIDUAL_BLOCKS | {"bidirectional": False, "cell": "gru"}),
]


@pytest.fixture(autouse=True)
def reference_backend(monkeypatch):
    monkeypatch.setenv("RNNHUB_BACKEND", "reference")


def test_export_cases_cover_all_tasks_except_trees():
    assert TASKS.keys() - SETTINGS.keys() == {"trees"}


@pytest.mark.parametrize(("task", "settings"), VARIANTS, ids=lambda value: str(value)[:70])
def test_graphs_are_standard_onnx_and_match_pytorch_and_metadata(tmp_path, capfd, task, settings):
    rnnhub.export(model := make_random_model(task, **settings), tmp_path)
    assert capfd.readouterr() == ("", "")
    for stem, graph in load_export_declaration(model)(model).graphs.items():
        onnx.checker.check_model(proto := onnx.load(path := tmp_path / f"{stem}.onnx"), full_check=True)
        assert [(opset.domain, opset.version) for opset in proto.opset_import] == [("", 17)]
        sample = SampleInputs([17, 2, 0, 40, 40, 9, 31], time=41, beams=5, seed=9)  # unlike the export's inputs
        inputs = {name: spec.sampler(sample, spec.axes).contiguous() for name, spec in graph.inputs.items()}
        actual = run_graph(path, **inputs)
        with torch.no_grad():
            expected = torch.utils._pytree.tree_leaves((graph.reference or graph.run)(*inputs.values()))
        torch.testing.assert_close([*map(torch.from_numpy, actual.values())], expected, rtol=1e-4, atol=1e-4)

        graph_metadata, sizes = read_export_metadata(tmp_path)["graphs"][path.name], {}
        for direction, arrays in (("inputs", inputs), ("outputs", actual)):
            for name, array in arrays.items():
                assert graph_metadata[direction][name]["type"] == str(np.asarray(array).dtype)
                for axis, size in zip(graph_metadata[direction][name]["shape"], array.shape, strict=True):
                    assert size == (sizes.setdefault(axis, size) if isinstance(axis, str) else axis), name


@pytest.mark.parametrize("segments", [None, 4, "sentences"])
def test_classifier_graph_matches_pipeline_scores(tmp_path, segments):
    rnnhub.export(model := make_random_model("classification", segments=segments), tmp_path)
    rows = model.encode(TEXTS)
    ids, lengths = pad_sequences([row["ids"] for row in rows])
    sizes = {"lengths": lengths}
    if segments == "sentences":
        sizes = {"segment_lengths": pad_sequences([row["segment_lengths"] for row in rows])[0]}
    actual = run_graph(tmp_path / "model.onnx", ids=ids, **sizes)["probabilities"]
    for row, labels in zip(actual, rnnhub.pipeline(model)(TEXTS, top_k=None), strict=True):
        scores = dict(zip(read_export_metadata(tmp_path)["labels"], row, strict=True))
        assert scores == pytest.approx({label["label"]: label["score"] for label in labels}, abs=1e-5)


def test_tagger_graph_matches_pipeline_intents(tmp_path):
    rnnhub.export(model := make_random_model("tagging", intents=["go", "stop", "wait"]), tmp_path)
    (words,), parsed = model.tokenizer.encode_with_offsets(TEXTS[:1]), rnnhub.pipeline(model).parse(TEXTS[0])
    starts = {"word_starts": [words.bounds[:-1]], "word_counts": [len(words.bounds) - 1]}
    (actual,) = run_graph(tmp_path / "model.onnx", ids=[words.ids], lengths=[len(words.ids)], **starts)[
        "intent_probabilities"
    ]
    assert read_export_metadata(tmp_path)["intents"][actual.argmax()] == parsed["intent"]
    assert actual.max() == pytest.approx(parsed["score"], abs=1e-5)


def test_language_model_graph_chunks_equal_whole_sequence(tmp_path):
    rnnhub.export(model := make_random_model("language_modeling", num_layers=2), tmp_path)
    ids, state, chunk_logits = (
        torch.randint(model.tokenizer.size, (2, 6)),
        dict.fromkeys("hc", torch.zeros(2, 2, 8)),
        [],
    )
    for chunk in ids.split([4, 1, 1], 1):
        actual = run_graph(tmp_path / "model.onnx", ids=chunk, lengths=[chunk.shape[1]] * 2, **state)
        state = {name: actual[f"next_{name}"] for name in state}
        chunk_logits.append(actual["logits"])
    np.testing.assert_allclose(np.concatenate(chunk_logits, 1), model(ids, torch.tensor([6, 6]))[0].detach(), atol=1e-5)


@pytest.mark.parametrize("task", ["translation", "autoencoding"])
def test_decoder_graph_steps_match_teacher_forcing(tmp_path, task):
    rnnhub.export(model := make_random_model(task, cell="lstm", decoder_layers=2), tmp_path)
    (ids, lengths), targets = (
        pad_sequences(model.tokenizer.encode_sentences(TEXTS)),
        torch.randint(model.tokenizer.size, (4, 3)),
    )
    source = {"ids": ids, "lengths": lengths}
    feed = run_graph(
        tmp_path / "start.onnx", **run_graph(tmp_path / "model.onnx", **source) if task == "autoencoding" else source
    )
    tokens = [read_export_metadata(tmp_path)["end_token"]] * 4
    for time, logits in enumerate(model(ids, lengths, targets, torch.full((4,), 3)).detach().unbind(1)):
        actual, feed["h"], feed["c"] = run_graph(tmp_path / "step.onnx", tokens=tokens, **feed).values()
        np.testing.assert_allclose(actual, logits, atol=1e-4)
        tokens = targets[:, time].contiguous()


def test_forecast_graph_with_scaling_matches_pipeline(tmp_path):
    rnnhub.export(model := make_random_model("forecasting", columns=COLUMNS[:1]), tmp_path)
    metadata, history = read_export_metadata(tmp_path), np.random.default_rng(0).uniform(0, 6, 30)
    history[-3] = np.nan
    mean, deviation = (metadata["columns"][0][key] for key in ("mean", "deviation"))
    for steps in (history, history[-7:]):  # longer than the window, and shorter
        actual = run_graph(tmp_path / "model.onnx", history=np.float32((steps - mean) / deviation)[None, :, None])
        level = metadata["levels"].index(0.8)
        bands = np.concatenate(
            [actual["forecast"][0], *(actual[bound][0, ..., level] for bound in ("lower", "upper"))], 1
        )
        np.testing.assert_allclose(bands * deviation + mean, rnnhub.pipeline(model)(steps, level=0.8), atol=1e-3)


def test_int8_export_has_quarter_size_and_matches_int8_storage(tmp_path):
    model = make_random_model("classification", embedding_size=128, hidden_size=128, storage="int8")
    sizes = [rnnhub.export(model, tmp_path / str(int8), int8=int8)[1].stat().st_size for int8 in (False, True)]
    assert 0.25 < sizes[1] / sizes[0] < 0.3
    ids, lengths = pad_sequences(model.tokenizer.encode_batch(TEXTS))
    actual = run_graph(tmp_path / "True" / "model.onnx", ids=ids, lengths=lengths)["probabilities"]
    unquantized, quantized = (
        variant.compute_probabilities(variant(ids, lengths)).detach().numpy()
        for variant in (model, model.copy_with_storage_dtype())
    )
    assert np.abs(actual - quantized).max() < 1e-5 < np.abs(actual - unquantized).max() < 1e-2


@pytest.mark.parametrize("task", SETTINGS)
def test_int8_export_quantizes_all_matrices(tmp_path, task):
    for path in rnnhub.export(make_random_model(task), tmp_path, int8=True):
        weights = onnx.load(path).graph.initializer if path.suffix == ".onnx" else []
        assert not [item.name for item in weights if len(item.dims) == 2 and item.data_type == onnx.TensorProto.FLOAT]


def test_export_leaves_training_model_unchanged(tmp_path):
    model = make_random_model("classification", dropout=0.5).train()
    module_types = [type(module) for module in model.modules()]
    rnnhub.export(model, tmp_path)
    assert [type(module) for module in model.modules()] == module_types
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("int8", sample_grid([False, True], False))
@pytest.mark.parametrize(
    "name",
    sample_grid(
        [entry.name for entry in rnnhub.list_models() if entry.task != "trees"],
        "ner-en",
        "sentiment-en",
        "translate-zh-en",
    ),
)
def test_bundled_model_export_matches_kernels(tmp_path, monkeypatch, name, int8):
    monkeypatch.delenv("RNNHUB_BACKEND")
    rnnhub.export(name, tmp_path, int8=int8)
    assert read_export_metadata(tmp_path)["about"]["terms"] == list(rnnhub.from_pretrained(name).about.terms)
