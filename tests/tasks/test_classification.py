import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils.class_weight import compute_class_weight

import rnnhub
from rnnhub.tasks.classification.calibration import TemperatureSearch
from tests.helpers import (
    CUES,
    FILLERS,
    fit_tiny_module,
    get_tiny_model_directory,
    make_data_module,
    make_reviews,
    make_tiny_module,
    write_classification_data,
    write_csv,
    write_jsonl,
)


def make_mislabeled_reviews(rows, seed, labels=tuple(CUES)):
    rng = random.Random(seed)
    return [(text, rng.choice(labels) if rng.random() < 0.4 else label) for text, label in make_reviews(rows, seed)]


def make_multi_label_rows(rows, seed, noise=0.0):
    rng = random.Random(seed)
    for _ in range(rows):
        labels = rng.sample(list(CUES), rng.randint(0, 3))
        words = rng.choices(FILLERS, k=3) + [rng.choice(CUES[label]) for label in labels]
        yield {"text": " ".join(words), "labels": labels[rng.random() < noise :]}


def assert_scores_as_sklearn(report, true_labels, predicted, **names):
    expected = metrics.classification_report(true_labels, predicted, output_dict=True, zero_division=0, **names)
    assert 0.3 < report["accuracy"] == pytest.approx(metrics.accuracy_score(true_labels, predicted))
    assert 1 > report["macro_f1"] == pytest.approx(expected["macro avg"]["f1-score"])
    assert report["labels"] == {
        name: pytest.approx({key.removesuffix("-score"): value for key, value in row.items()})
        for name, row in expected.items()
        if name != "accuracy" and " avg" not in name
    }


def test_scores_equal_sklearn_with_unseen_label(tmp_path):
    rows, model = make_mislabeled_reviews(150, 1, [*CUES, "mixed"]), get_tiny_model_directory("classification")
    report = rnnhub.evaluate(model, write_csv(tmp_path / "test.csv", rows))
    texts, true_labels = zip(*rows, strict=True)
    predicted = [result["label"] for result in rnnhub.pipeline(model)(texts)]
    assert_scores_as_sklearn(report, true_labels, predicted)
    labels = [*CUES, "mixed"]
    counts = metrics.confusion_matrix(true_labels, predicted, labels=labels).tolist()
    assert report["confusion"] == {"labels": labels, "counts": counts}


def test_multi_label_model_predicts_and_scores_as_sklearn(tmp_path):
    fit_tiny_module(
        "classification", write_jsonl(tmp_path / "train.jsonl", make_multi_label_rows(200, 0))
    ).save_pretrained(tmp_path / "m")
    classify = rnnhub.pipeline(tmp_path / "m")
    assert {result["label"] for result in classify("we saw it great awful")} == {"negative", "positive"}
    assert classify(["we saw it"]) == [[]]

    rows = list(make_multi_label_rows(100, 1, noise=0.3))
    report, columns = rnnhub.evaluate(tmp_path / "m", write_jsonl(tmp_path / "test.jsonl", rows)), MultiLabelBinarizer()
    true_labels = columns.fit_transform(row["labels"] for row in rows)
    predicted = columns.transform([r["label"] for r in results] for results in classify([row["text"] for row in rows]))
    assert_scores_as_sklearn(report, true_labels, predicted, target_names=columns.classes_)
    assert report["f1"] == pytest.approx(metrics.f1_score(true_labels, predicted, average="micro"))
    with pytest.raises(
        rnnhub.RnnhubError, match=r"test.jsonl line \d+ has \d labels, but the model predicts exactly one"
    ):
        rnnhub.evaluate(get_tiny_model_directory("classification"), tmp_path / "test.jsonl")


def test_multi_label_setting_persists_until_labels_change(tmp_path):
    module = fit_tiny_module("classification", write_classification_data(tmp_path), epochs=1, multi_label=True)
    assert module.config.multi_label
    module.build_model(make_data_module("classification", write_classification_data(tmp_path, seed=1)))
    assert module.config.multi_label
    module.build_model(
        make_data_module("classification", write_csv(tmp_path / "b.csv", make_reviews(20, 0, {"a": "a", "b": "b"})))
    )
    assert not module.config.multi_label


@pytest.mark.parametrize("class_weights", ["balanced", {1: 3}])
def test_class_weighted_loss_equals_torch(tmp_path, class_weights):
    rows = [(text, int(index % 5 == 0)) for index, (text, _) in enumerate(make_reviews(50))]
    module = make_tiny_module("classification", class_weights=class_weights)
    module.build_model(data := make_data_module("classification", write_csv(tmp_path / "train.csv", rows)))
    balanced = compute_class_weight("balanced", classes=np.arange(2), y=[label for _, label in rows])
    weights = torch.tensor(balanced if class_weights == "balanced" else [1, 3], dtype=torch.float32)
    batch = next(iter(data.create_loader("train", module.model)))
    expected = F.cross_entropy(
        module(batch["ids"], batch["ids_lengths"]), batch["labels"][:, 0], weights, reduction="sum"
    )
    torch.testing.assert_close(module.compute_loss(batch), expected)
    assert next(iter(module.get_primary_metrics())) == "macro_f1"


def test_class_weights_validate_labels_and_reset_for_new_labels(tmp_path):
    with pytest.raises(rnnhub.RnnhubError, match="'positiv'. Did you mean 'positive'"):
        fit_tiny_module("classification", write_classification_data(tmp_path), class_weights={"positiv": 2})
    fit_tiny_module(
        "classification", write_classification_data(tmp_path), 1, class_weights={"positive": 2}
    ).save_pretrained(tmp_path / "m")
    module = rnnhub.ClassificationModule.from_pretrained(tmp_path / "m")
    module.build_model(
        make_data_module("classification", write_csv(tmp_path / "b.csv", make_reviews(20, 0, {"a": "a", "b": "b"})))
    )
    assert module.class_weights is None


def test_calibration_lowers_test_loss(tmp_path):
    train, validation = (write_csv(tmp_path / f"{seed}.csv", make_mislabeled_reviews(100, seed)) for seed in (0, 1))
    model = fit_tiny_module("classification", train, epochs=15, data={"validation": validation}).model
    texts, true_labels = zip(*make_mislabeled_reviews(300, 2), strict=True)

    def compute_loss():
        ranked = rnnhub.pipeline(model)(texts, top_k=None)
        return -np.mean(
            [np.log(r["score"]) for row, t in zip(ranked, true_labels, strict=True) for r in row if r["label"] == t]
        )

    calibrated = compute_loss()
    model.temperature.fill_(1)
    assert calibrated < 0.9 * compute_loss()


@pytest.mark.parametrize("multi_label", [False, True])
def test_temperature_search_recovers_true_temperature(multi_label):
    logits, temperature = 2 * torch.randn(4000, 3), TemperatureSearch()
    targets = logits.sigmoid().bernoulli() if multi_label else F.one_hot(logits.softmax(1).multinomial(1)[:, 0])
    temperature.update(2.5 * logits, targets, multi_label)
    assert temperature.compute() == pytest.approx(2.5, rel=0.1)


def test_temperature_search_limits_confidence_on_few_examples():
    temperature = TemperatureSearch()
    temperature.update(10 * torch.eye(2).repeat(4, 1), torch.eye(2).repeat(4, 1), False)
    assert torch.tensor(10 / temperature.compute()).sigmoid().item() == pytest.approx(9 / 10, abs=0.01)


def test_key_terms_rank_cue_words_first(tmp_path):
    classify = rnnhub.pipeline(
        fit_tiny_module("classification", write_classification_data(tmp_path, 300), pooling="attention").model
    )
    texts = [text for text, _ in make_reviews(30, 1)]
    cues = {cue for words in CUES.values() for cue in words}
    assert sum(terms[0]["word"] in cues for terms in classify.key_terms(texts, count=1)) >= 20
    terms, empty_terms = classify.key_terms(["the dullest the", ""])
    assert sorted(term["word"] for term in terms) == ["dullest", "the"]
    assert sum(term["score"] for term in terms) == pytest.approx(1)
    assert all("the dullest the"[term["start"] : term["end"]] == term["word"] for term in terms)
    assert empty_terms == []
    with pytest.raises(rnnhub.RnnhubError, match="count must be a positive integer"):
        classify.key_terms("dull", count="all")
    with pytest.raises(rnnhub.RnnhubError, match="model.pooling=attention"):
        rnnhub.pipeline(get_tiny_model_directory("classification")).key_terms("dull")


def test_labels_are_case_insensitive(tmp_path):
    rows = [(text, label.upper() if row % 4 == 0 else label) for row, (text, label) in enumerate(make_reviews(60))]
    path = write_csv(tmp_path / "train.csv", rows)
    assert fit_tiny_module("classification", path, epochs=1).config.labels == tuple(CUES)
    assert rnnhub.evaluate(get_tiny_model_directory("classification"), path)["accuracy"] == 1


@pytest.mark.parametrize(
    ("labels", "message"), [(["same"] * 20, "only the label 'same'"), (range(5000), "more than 4,096 different labels")]
)
def test_training_rejects_too_few_or_too_many_labels(tmp_path, labels, message):
    with pytest.raises(rnnhub.RnnhubError, match=message):
        fit_tiny_module("classification", write_csv(tmp_path / "train.csv", [("a text", label) for label in labels]))


def test_evaluate_rejects_disjoint_labels(tmp_path):
    path = write_csv(tmp_path / "test.csv", [("great", 1), ("awful", 0)])
    with pytest.raises(rnnhub.RnnhubError, match="has the labels 1, 0, but .* has negative, neutral, positive"):
        rnnhub.evaluate(get_tiny_model_directory("classification"), path)
