import gzip

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
from sklearn.decomposition import PCA

import rnnhub
from rnnhub import RnnhubError
from rnnhub.data.formats.word_vectors import project_on_principal_components, read_word_vectors
from tests.helpers import make_data_module, make_quiet_trainer, make_tiny_module, write_classification_data, write_csv

GLOVE = "the 0.5 -1 2\nGreat 1e-1 0 3\nlovely 4 5 6\n"
VECTORS = {"the": [0.5, -1, 2], "Great": [0.1, 0, 3], "lovely": [4, 5, 6]}


def read_vectors(path, limit=10, required_words=(), lowercase=False):
    vectors = read_word_vectors(path, limit, set(required_words), lowercase)
    return {word: pytest.approx(vector.tolist()) for word, vector in vectors.items()}


def build_model_from_embeddings(source, directory, **settings):
    module = make_tiny_module("classification", embeddings=str(source), **settings)
    module.build_model(make_data_module("classification", write_classification_data(directory)))
    return module.model


@pytest.mark.parametrize(
    "text",
    [
        GLOVE,
        "3 3\n" + GLOVE.replace("\n", " \n"),
        "\ufeff" + GLOVE.replace("\n", "\r\n\r\n"),
        GLOVE.replace(" ", "\t"),
        GLOVE.replace(" ", "  "),
        GLOVE.replace("\n", "\n  "),
        "\n3 3\n" + GLOVE,
        GLOVE + ". . . 7 8 9\nthe 0 0 0\n",
    ],
    ids=["glove", "word2vec", "windows", "tabs", "aligned", "indented", "late header", "phrases and repeats"],
)
def test_read_word_vectors_matches_across_layouts(tmp_path, text):
    (path := tmp_path / "vectors.txt.gz").write_bytes(gzip.compress(text.encode()))
    assert read_vectors(path) == VECTORS


def test_read_word_vectors_keeps_only_required_words_past_limit(tmp_path):
    (path := tmp_path / "glove.txt").write_text(GLOVE)
    assert list(read_vectors(path, limit=1, required_words=["great"], lowercase=True)) == ["the", "great"]


@pytest.mark.parametrize("line", ["odd 1 2", "odd 1 2 x", "odd 1 2 nan", "odd 1 2 3 4"])
def test_read_word_vectors_reports_invalid_line(tmp_path, line):
    (path := tmp_path / "glove.txt").write_text(GLOVE + line)
    with pytest.raises(RnnhubError, match="glove.txt line 4 is not a word followed by 3 numbers"):
        read_vectors(path)


def test_read_word_vectors_rejects_empty_file(tmp_path):
    (path := tmp_path / "glove.txt").touch()
    with pytest.raises(RnnhubError, match="holds no word vectors"):
        read_vectors(path)


def test_principal_component_projection_matches_scikit_learn():
    table = (np.random.default_rng(0).standard_normal((300, 6)) * [6, 5, 4, 1, 1, 1]).astype(np.float32)
    table = np.concatenate([table, -table])  # zero mean, also after row normalization
    expected = PCA(6).fit_transform(table / np.linalg.norm(table, axis=1, keepdims=True))
    assert project_on_principal_components(table + 9) == pytest.approx(expected / expected.std(), abs=1e-3)


def test_embeddings_initialize_from_word_vectors(tmp_path):
    (path := tmp_path / "glove.txt").write_text("great 1 0 2\nlovely 1 0 2\nawful -1 3 0\nunused 0 1 1\n")
    model = build_model_from_embeddings(path, tmp_path)
    rows = dict(zip(model.tokenizer.tokens, model.encoder.embedding.weight.tolist(), strict=True))
    assert rows["great"] == rows["lovely"] != rows["awful"]
    assert {"unused", "dull"} <= rows.keys()
    assert model.config.embeddings == "glove.txt"


def test_embeddings_initialize_from_encoder_directory(tmp_path):
    tokens, table = ["[UNK]", "[CLS]", "[SEP]", "great", "aw", "##ful"], torch.randn(8, 20)
    (directory := tmp_path / "encoder").mkdir()
    tokenizers.BertWordPieceTokenizer({token: i for i, token in enumerate(tokens)}).save(
        str(directory / "tokenizer.json")
    )
    weights = {"bert.embeddings.word_embeddings.weight": table, "bert.embeddings.position.weight": torch.ones(8, 20)}
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    model = build_model_from_embeddings(directory, tmp_path, embedding_size=4)
    assert model.tokenizer.encode_batch(["Awful"]) == [[4, 5]]
    expected = project_on_principal_components(table[:6].numpy())[:, :4]
    assert model.encoder.embedding.compute_table().detach().numpy() == pytest.approx(
        expected / expected.std(), abs=1e-5
    )


def test_projection_generalizes_to_unseen_words_and_is_merged_on_save(tmp_path):
    """The label depends on one low-variance dimension of 30, which two principal components would discard."""
    vectors = np.random.default_rng(0).standard_normal((300, 30))
    vectors[:, 0] = 0.6 * np.sign(vectors[:, 0])
    (glove := tmp_path / "glove.txt").write_text(
        "".join(f"w{i} {' '.join(map(str, v))}\n" for i, v in enumerate(vectors))
    )
    rows = [(f"w{index}", str(vector[0] > 0).lower()) for index, vector in enumerate(vectors)]
    data = make_data_module("classification", write_csv(tmp_path / "seen.csv", rows[:200]))
    module = make_tiny_module(
        "classification", embeddings=str(glove), embedding_size=2, embedding_lr_scale=0, vocab_size=400
    )
    (trainer := make_quiet_trainer(max_epochs=15)).fit(module, data)
    module.save_pretrained(tmp_path / "model")
    trainer.save_checkpoint(tmp_path / "model.ckpt")

    assert rnnhub.evaluate(tmp_path / "model", write_csv(tmp_path / "unseen.csv", rows[200:]))["accuracy"] > 0.85
    saved = rnnhub.from_pretrained(tmp_path / "model").encoder.embedding
    assert saved.basis is None
    for model in module.model, type(module).load_from_checkpoint(tmp_path / "model.ckpt").model:
        torch.testing.assert_close(model.eval().encoder.embedding(torch.arange(301)), saved.weight)


def test_embeddings_initialize_from_hub_encoder(hugging_face, tmp_path):
    model = build_model_from_embeddings("sentence-transformers/all-MiniLM-L6-v2", tmp_path, embedding_size=64)
    great, excellent, tuesday = model.encoder.embedding(
        torch.tensor(model.tokenizer.encode_batch(["great excellent tuesday"])[0])
    )
    assert torch.cosine_similarity(great, excellent, 0) > torch.cosine_similarity(great, tuesday, 0) + 0.3


@pytest.mark.parametrize("name", ["./missing.txt", "vectors/glove.txt", "~missing.txt"])
def test_missing_embeddings_file_is_reported_without_hub_request(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args, **kwargs: pytest.fail("asked the Hub"))
    (tmp_path / "vectors").mkdir()
    with pytest.raises(RnnhubError, match="model.embeddings: no such file"):
        build_model_from_embeddings(name, tmp_path)


def test_pruned_embeddings_keep_token_vectors(tmp_path):
    tokens = ["[UNK]", "[CLS]", "[SEP]", *(f"w{index}" for index in range(400)), "great", "aw", "##ful"]
    (directory := tmp_path / "encoder").mkdir()
    tokenizers.BertWordPieceTokenizer({token: i for i, token in enumerate(tokens)}).save(
        str(directory / "tokenizer.json")
    )
    safetensors.torch.save_file({"wte.weight": torch.randn(len(tokens), 20)}, directory / "model.safetensors")
    unpruned, pruned = (
        build_model_from_embeddings(directory, tmp_path, pretrained_tokens=size) for size in (None, 256)
    )
    assert (unpruned.tokenizer.size, pruned.tokenizer.size) == (406, 256)
    vectors = [
        model.encoder.embedding.basis[model.tokenizer.encode_batch(["awful great w7"])[0]]
        for model in (unpruned, pruned)
    ]
    assert torch.equal(*vectors)
