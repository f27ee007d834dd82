"""Classifiers with a hierarchical encoder."""

import functools
import random
import sys
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnhub
from rnnhub.tasks.classification.model import ClassificationConfig, ClassificationModel
from rnnhub.text.reversible import ReversibleTokenizer
from rnnhub.text.tokenizer import Tokenizer
from tests.helpers import (
    CUES,
    FILLERS,
    fit_tiny_module,
    get_tiny_model_directory,
    has_converged,
    make_data_module,
    make_reviews,
    run_cli,
    write_classification_data,
    write_csv,
)
from tests.processes import assert_same_weights, assert_succeeded, posix_only, run_process, write_recipe

WORDS = [word for word in FILLERS if word.isalpha()]
FRAGMENTS = st.sampled_from(
    ["We saw", ". It", "<br />", "\r\n", " Zu\u0308rich", "👩‍👩‍👧", "\u200b", "上海。", "İ", "\ud83d", "a1…", " "]
)
TEXTS = st.lists(FRAGMENTS | st.text(max_size=4), max_size=12).map("".join)


def make_documents(rows, seed=0):
    """Return (text, label, sentence that contains the cue word) tuples."""
    rng, results = random.Random(seed), []
    for row in range(rows):
        label = list(CUES)[row % len(CUES)]
        sentences = [["Then", *rng.choices(WORDS, k=rng.randint(1, 4))] for _ in range(rng.randint(3, 6))]
        (key := rng.choice(sentences)).insert(rng.randint(1, len(key)), rng.choice(CUES[label]))
        text = "".join(" ".join(words) + "." + rng.choice([" ", "<br />", "\n"]) for words in sentences)
        results.append((text, label, " ".join(key) + "."))
    return results


def write_document_data(directory, rows=200, seed=0):
    return write_csv(directory / f"documents-{seed}.csv", [row[:2] for row in make_documents(rows, seed)])


@functools.cache
def make_untrained_pipeline(segments, tokenizer_class=Tokenizer, **settings):
    tokenizer = tokenizer_class.train("subword", [text for text, *_ in make_documents(20)], 300, False)
    sizes = {"embedding_size": 4, "hidden_size": 4, "labels": ("a", "b"), "pooling": "attention"}
    config = ClassificationConfig(**sizes | settings, segments=segments)
    return rnnhub.pipeline(ClassificationModel(config, tokenizer))


def test_key_sentences_and_terms_rank_cues_first(tmp_path):
    module = fit_tiny_module(
        "classification", write_document_data(tmp_path, 300), 8, segments="sentences", pooling="attention"
    )
    module.save_pretrained(tmp_path / "model")
    assert "and one more layer over the sentences" in (tmp_path / "model" / "README.md").read_text("utf-8")
    classify, (texts, labels, keys) = rnnhub.pipeline(tmp_path / "model"), zip(*make_documents(40, 1), strict=True)
    assert tuple(result["label"] for result in classify(texts)) == labels
    # Chance accuracy is about 25% for sentences and 5% for words.
    sentences, terms = classify.key_sentences(texts, count=1), classify.key_terms(texts, count=1)
    assert sum(best["sentence"] == key for (best,), key in zip(sentences, keys, strict=True)) >= 26
    assert sum(best["word"] in CUES[label] for (best,), label in zip(terms, labels, strict=True)) >= 20


@pytest.mark.parametrize("tokenizer_class", [Tokenizer, ReversibleTokenizer])
@pytest.mark.parametrize("segments", ["sentences", 3])
@given(text=TEXTS)
def test_key_sentences_and_terms_have_valid_offsets_and_scores(segments, tokenizer_class, text):
    classify = make_untrained_pipeline(segments, tokenizer_class)
    sentences, terms = classify.key_sentences(text, count=999), classify.key_terms(text, count=999)
    for key, results in ("sentence", sentences), ("word", terms):
        assert all(text[item["start"] : item["end"]] == item[key] == item[key].strip() for item in results)
        assert [item["score"] for item in results] == sorted((item["score"] for item in results), reverse=True)
        # Punctuation and a reversible tokenizer's spaces also receive attention weight.
        only_words = tokenizer_class is Tokenizer and not any(unicodedata.category(c)[0] == "P" for c in text)
        if results and (key == "sentence" or only_words):
            assert sum(item["score"] for item in results) == pytest.approx(1, abs=1e-5)
    assert bool(sentences) == bool(classify.model.encode([text])[0]["ids"])


def test_key_sentence_score_is_sum_of_term_scores():
    classify, text = make_untrained_pipeline("sentences"), "We saw it<br />\u200b<br />你好\nThen left again"
    terms, sentences = classify.key_terms(text, count=99), classify.key_sentences(text)
    assert {item["sentence"] for item in sentences} == {"We saw it", "你好", "Then left again"}
    for item in sentences:
        term_scores = [term["score"] for term in terms if item["start"] <= term["start"] < item["end"]]
        assert sum(term_scores) == pytest.approx(item["score"], abs=1e-6)


def test_key_terms_skip_punctuation_and_merge_cases():
    terms = make_untrained_pipeline("sentences").key_terms("Great, GREAT! “great” 😊。", count=99)
    assert sorted(term["word"].lower() for term in terms) == ["great", "😊"]


def test_fixed_segments_are_measured_in_tokens():
    results = make_untrained_pipeline(2).key_sentences(" we saw. it  near\ntoday", count=9)
    assert [item["sentence"] for item in sorted(results, key=lambda item: item["start"])] == [
        "we saw",
        ". it",
        "near\ntoday",
    ]


@pytest.mark.parametrize("segments", ["sentences", 4])
def test_pipeline_is_batch_invariant(segments):
    classify = make_untrained_pipeline(segments, norm="batch")
    texts = ["", "<br />", " ".join(WORDS * 30), "Go. " * 200, *(text for text, *_ in make_documents(5))]
    for predict in (functools.partial(classify, top_k=None), classify.key_sentences, classify.key_terms):
        batched, unbatched = (
            [[item["score"] for item in row] for row in rows] for rows in (predict(texts), map(predict, texts))
        )
        assert batched == [pytest.approx(row, abs=1e-5) for row in unbatched]


def test_flat_classifier_initializes_lower_level(tmp_path):
    fit_tiny_module("classification", write_classification_data(tmp_path), 1, pooling="attention").save_pretrained(
        tmp_path / "flat"
    )
    module = rnnhub.ClassificationModule.from_pretrained(tmp_path / "flat", segments="sentences")
    module.build_model(make_data_module("classification", write_classification_data(tmp_path)))
    for weight in module.model.hierarchy.rnn.parameters():
        torch.nn.init.zeros_(weight)
    (flat := rnnhub.from_pretrained(tmp_path / "flat")).temperature.fill_(1)
    texts = [text.replace(".", "") for text, _ in make_reviews(10, 1)]  # one sentence per text
    assert rnnhub.pipeline(module.model)(texts) == [pytest.approx(item) for item in rnnhub.pipeline(flat)(texts)]


@pytest.mark.parametrize(("base", "segments"), [("classification", 5), ("language_modeling", "sentences")])
def test_finetuning_adds_and_removes_upper_level(tmp_path, base, segments):
    settings = {"task": "classification", "optim.lr": 0.03, "trainer.max_epochs": 10}
    levels = {"model.segments": segments, "model.document_pooling": "max"}
    rnnhub.finetune(
        get_tiny_model_directory(base), write_classification_data(tmp_path, 300), tmp_path / "model", settings | levels
    )
    assert has_converged(rnnhub.evaluate(tmp_path / "model", write_classification_data(tmp_path, 60, 1)))
    assert rnnhub.ClassificationModule.from_pretrained(tmp_path / "model").config.segments == segments
    assert rnnhub.ClassificationModule.from_pretrained(tmp_path / "model", segments=None).model.hierarchy is None


@posix_only
@pytest.mark.exhaustive
def test_two_ranks_match_single_process_weights(tmp_path):
    rows = [row[:2] for row in make_documents(40)] + [("", "neutral")]  # the last batch has one row, for two ranks
    settings = dict.fromkeys(["model.dropout", "model.embedding_dropout", "model.weight_dropout"], 0)
    settings |= {"model.segments": "sentences", "data.validation_fraction": 0, "optim.optimizer": "sgd"}
    settings |= {"trainer.accelerator": "cpu", "trainer.precision": "32-true"}
    train = ["train", *write_recipe(tmp_path, "classification", write_csv(tmp_path / "train.csv", rows), **settings)]
    assert run_cli(*train, "--out", tmp_path / "one").status == 0
    assert_succeeded(
        run_process(sys.executable, "-m", "rnnhub", *train, "trainer.devices=2", "--out", tmp_path / "two")
    )
    assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=2e-5)


def test_dataset_cache_separates_flat_and_hierarchical_models(tmp_path):
    data = make_data_module("classification", write_document_data(tmp_path, 20))
    flat, hierarchical = (
        data.get_dataset("train", make_untrained_pipeline(segments).model) for segments in (None, "sentences")
    )
    assert "segment_lengths" not in flat.bounds
    assert hierarchical.get_value("segment_lengths", 0).sum() == len(hierarchical.get_value("ids", 0))


@pytest.mark.parametrize("segments", ["sentence", 0, True, 2.5, [3], 10**30])
def test_module_rejects_invalid_segments(segments):
    with pytest.raises(rnnhub.RnnhubError, match="model.segments: it must be sentences, a positive number of tokens"):
        rnnhub.ClassificationModule(segments=segments)


def test_unsupported_operation_error_names_setting():
    with pytest.raises(rnnhub.RnnhubError, match="model.document_pooling needs model.segments"):
        rnnhub.ClassificationModule(document_pooling="max")
    with pytest.raises(rnnhub.RnnhubError, match="model.segments=sentences"):
        make_untrained_pipeline(None).key_sentences("Go.")
    with pytest.raises(rnnhub.RnnhubError, match=r"with model.document_pooling=attention\."):
        make_untrained_pipeline(3, document_pooling="last").key_sentences("Go.")
    with pytest.raises(rnnhub.RnnhubError, match="with model.pooling=attention and model.document_pooling=attention"):
        make_untrained_pipeline(3, pooling="max", document_pooling="last").key_terms("Go.")
    with pytest.raises(rnnhub.RnnhubError, match="count must be a positive integer"):
        make_untrained_pipeline(3).key_sentences("Go.", count=0)
    with pytest.raises(rnnhub.RnnhubError, match="needs the segment_lengths"):
        make_untrained_pipeline("sentences").model(torch.ones(1, 2, dtype=torch.int64), torch.tensor([2]))
