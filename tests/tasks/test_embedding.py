"""Sentence encoders: their vectors, and the classifiers and taggers that start from them."""

import numpy as np
import pandas as pd
import pytest
import torch

import rnnhub
from rnnhub.data.readers.annotation import AnnotationProbe
from rnnhub.data.sources import open_splits
from rnnhub.tasks import TASKS
from rnnhub.text.tokenizer import Tokenizer
from tests.helpers import (
    CUES,
    LABELING_TASKS,
    TASK_DATA,
    TINY_MODEL,
    get_tiny_model_directory,
    has_converged,
    make_reviews,
    make_sentences,
    write_csv,
    write_jsonl,
    write_lines,
)

TEXTS = ["the great old", "", "we saw it awful today"]


@pytest.fixture(scope="module")
def encoder():
    return rnnhub.pipeline(get_tiny_model_directory("embedding"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """An untrained encoder. As in a distilled encoder, the tokenizer lowercases although `lowercase` is not set."""
    texts = [*(text for text, _ in make_reviews(60)), *(" ".join(words) for words, _ in make_sentences(60))]
    model_class, tokenizer = (
        TASKS["embedding"].load_class("Model"),
        Tokenizer.train("subword", texts, 300, True).with_case_marks(),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(model_class.config_class.parse(TINY_MODEL | {"case_marks": True}), tokenizer)
    model.save_pretrained(directory := tmp_path_factory.mktemp("encoder") / "base")
    return directory


def test_encode_returns_ordered_unit_vectors_and_zeros_for_blank(encoder):
    vectors = encoder.encode(TEXTS)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, [[0, 0, 1], [0, 0, 0], [1, 0, 0]], atol=0.3)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 0, 1], atol=1e-6)
    assert encoder.encode(iter(TEXTS)).tolist() == encoder(TEXTS) == vectors.tolist()
    np.testing.assert_allclose(encoder.encode(TEXTS[0]), vectors[0], atol=1e-6, strict=True)
    assert encoder.encode([]).shape == (0, 3)


def test_evaluate_returns_mean_cosine(tmp_path, encoder):
    texts, vectors = [text for text, _ in make_reviews(9, 1)], np.random.default_rng(0).normal(size=(9, 3))
    path = write_csv(tmp_path / "a.csv", zip(texts, vectors.tolist(), strict=True), ("text", "embedding"))
    cosines = (encoder.encode(texts) * vectors).sum(1) / np.linalg.norm(vectors, axis=1)
    assert rnnhub.evaluate(get_tiny_model_directory("embedding"), path)["cosine"] == pytest.approx(
        cosines.mean(), abs=1e-6
    )


@pytest.mark.parametrize("vector", [[0, 0, 0], [1, 2], "abc", [[1, 2, 3]], [1, None, 3], None], ids=str)
def test_evaluate_rejects_invalid_vector_with_location(tmp_path, vector):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "vector": [1, 2, 3]}, {"text": "b", "vector": vector}])
    with pytest.raises(rnnhub.RnnhubError, match=r"a.jsonl line 2 has .*numbers"):
        rnnhub.evaluate(get_tiny_model_directory("embedding"), path)


@pytest.mark.parametrize("task", LABELING_TASKS)
def test_finetune_infers_task_and_keeps_tokenization(tmp_path, base, task):
    entry = rnnhub.finetune(
        base, TASK_DATA[task](tmp_path, 120, 0), tmp_path / "out", {"optim.lr": 0.03, "trainer.max_epochs": 5}
    )
    assert entry.task == task
    assert has_converged(rnnhub.evaluate(tmp_path / "out", TASK_DATA[task](tmp_path, 60, 1)))
    tuned, texts = rnnhub.from_pretrained(tmp_path / "out"), ["We saw OSLO, near Ada."]
    assert tuned.tokenizer.encode_batch(texts) == rnnhub.from_pretrained(base).tokenizer.encode_batch(texts)
    assert tuned.config.case_marks


def test_finetune_reports_missing_label_column(tmp_path, base):
    for path in (
        write_lines(tmp_path / "a.txt", TEXTS),
        write_csv(tmp_path / "a.csv", make_reviews(30), ("text", "mood")),
    ):
        with pytest.raises(rnnhub.RnnhubError, match=r"has no column of labels.*data.label_column"):
            rnnhub.finetune(base, path, tmp_path / "out")
    rnnhub.finetune(base, path, tmp_path / "out", {"data.label_column": "mood", "trainer.max_epochs": 1})
    assert rnnhub.from_pretrained(tmp_path / "out").config.labels == tuple(CUES)


@pytest.mark.parametrize(
    ("name", "content", "annotation_type"),
    [
        ("a.txt", "We saw\n\nOslo\n", None),
        ("a.csv", "text\nWe saw\nOslo\n", None),
        ("a.csv", "Review,Sentiment\nWe saw,a\nOslo,\n", "labels"),
        ("a.txt", "text\tlabel\nWe saw\ta\nOslo\tb\n", "labels"),
        ("a.jsonl", '{"text": "We saw", "labels": ["a", "b"]}\n{"text": "Oslo", "labels": []}\n', "labels"),
        ("a.csv", "text,tags,category\nWe saw,vip urgent,a\nOslo,,b\n", "labels"),
        ("a.csv", "text,tags,intent\nWe saw,O O,a\nOslo,B-LOC,b\n", "tags"),
        ("a.txt", "We O\nsaw O\n\nOslo B-LOC\n", "tags"),
        ("a.tsv", "We\tO\nsaw\tO\n\nOslo\tB-LOC\n", "tags"),
        ("a.jsonl", '{"text": "We saw", "label": []}\n{"text": "Oslo", "label": [[0, 4, "LOC"]]}\n', "tags"),
        ("a.jsonl", '{"tokens": ["We", "saw"], "labels": ["O", "O"]}\n{"tokens": ["Oslo"], "labels": ["B"]}\n', "tags"),
        ("a.jsonl", '{"text": "We saw", "vector": [1]}\n{"text": "Oslo", "vector": [2]}\n', "vectors"),
    ],
)
def test_annotation_probe_detects_type_from_content(tmp_path, name, content, annotation_type):
    (tmp_path / name).write_text(content, "utf-8-sig", newline="\r\n")
    probe = AnnotationProbe(open_splits(tmp_path / name)["train"], {})
    assert (probe.annotation_type, [text for text in probe.iter_texts() if text]) == (
        annotation_type,
        ["We saw", "Oslo"],
    )


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
@pytest.mark.parametrize(
    ("columns", "task"),
    [
        ({"text": ["we saw", "it left", "we left"], "label": ["a", "b", "b"]}, "classification"),
        ({"tokens": ["we saw", "Oslo left", "we left"], "tags": ["O O", "B-LOC O", "O O"]}, "tagging"),
    ],
)
def test_finetune_accepts_binary_table_formats(tmp_path, suffix, columns, task):
    frame, path = pd.DataFrame(columns), tmp_path / f"a.{suffix}"
    (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(path, index=False)
    assert (
        rnnhub.finetune(get_tiny_model_directory("embedding"), path, tmp_path / "out", {"trainer.max_epochs": 1}).task
        == task
    )
