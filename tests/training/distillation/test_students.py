"""End-to-end distillation: the student's quality and its model card."""

import os
import re
import signal

import numpy as np
import pytest
import seqeval.metrics
import torch
import transformers
from huggingface_hub import ModelCard

import rnnhub
from rnnhub.hub.manifest import CARD_NAME, MODEL_FILE_NAMES
from rnnhub.training.module import TaskModule
from tests.helpers import (
    TASK_DATA,
    fit_tiny_module,
    get_tiny_model_directory,
    has_converged,
    make_reviews,
    make_sentences,
    run_cli,
    write_conll,
    write_csv,
    write_jsonl,
    write_lines,
)
from tests.processes import assert_same_weights, assert_succeeded, posix_only, run_process
from tests.training.distillation.teachers import (
    QUICK_SETTINGS,
    copy_with_config,
    get_transformer_directory,
    make_texts,
    plan_distillation,
    run_distillation,
    save_transformer,
)

pytestmark = pytest.mark.slow

DISTILLATION_TASKS = ("classification", "tagging", "embedding")
EDGE_CASE_TEXTS = ["\u200b", "👩‍👩‍👧", "上海，İ", "the " * 70]


def format_overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


@pytest.mark.parametrize("teacher", [get_transformer_directory, get_tiny_model_directory])
@pytest.mark.parametrize("task", DISTILLATION_TASKS)
def test_student_learns_from_unlabeled_text(tmp_path, task, teacher):
    source = write_lines(tmp_path / "a.txt", [*make_texts(task, 200), *EDGE_CASE_TEXTS, ""])
    entry = run_distillation(teacher(task), source, tmp_path / "out", **{"trainer.max_epochs": 6})
    (trial,) = entry.about.teacher.trials
    assert (entry.task, trial.teacher, trial.student) == (task, None, None)
    assert trial.agreement == entry.about.scores[0].value > 0.85
    assert entry.about.scores[0].dataset == "a.txt (labelled by the teacher)"
    if (task, teacher) != ("embedding", get_transformer_directory):
        assert has_converged(rnnhub.evaluate(tmp_path / "out", TASK_DATA[task](tmp_path, 60, 1)))
        return
    # A random teacher's vectors are all similar, so check that each text's nearest teacher vector is its own.
    texts, encoder = make_texts(task, 12, 1), transformers.pipeline("feature-extraction", str(teacher(task)))
    teacher_vectors = np.array([np.mean(states, 0) for (states,) in encoder(texts)])
    nearest = (
        rnnhub.pipeline(tmp_path / "out").encode(texts) @ teacher_vectors.T / np.linalg.norm(teacher_vectors, axis=1)
    ).argmax(1)
    assert (nearest == np.arange(12)).mean() > 0.7


def test_gold_weight_lets_labels_override_teacher(tmp_path):
    rows = [(text, "negative" if "great" in text else label) for text, label in make_reviews(120)]
    source = write_csv(tmp_path / "a.csv", [*rows, *((text, "") for text in make_texts("classification", 30, 1))])
    for weight, label in (0, "positive"), (30, "negative"):
        output_directory = tmp_path / str(weight)
        settings = {"distill.gold_weight": weight, "trainer.max_epochs": 8, "data.validation_fraction": 0}
        run_distillation(get_transformer_directory("classification"), source, output_directory, **settings)
        assert [
            prediction["label"]
            for prediction in rnnhub.pipeline(output_directory)(["we saw the great", "it left dull"])
        ] == [
            label,
            "negative",
        ]


def test_distill_command_reports_comparison_and_license_without_paths(tmp_path):
    (private := tmp_path / "rnnhub-private-data").mkdir()
    test = [(text, "neutral" if row < 9 else label) for row, (text, label) in enumerate(make_reviews(30, 1))]
    train, other = (
        write_csv(private / "a.csv", make_reviews(40)),
        write_lines(private / "b.txt", make_texts("tagging", 7)),
    )
    settings = {"data.test": write_csv(private / "test.csv", test), "distill.compare": other}
    settings |= {"distill.texts": write_lines(private / "c.txt", ["the old"])}
    command = [
        "distill",
        teacher := get_transformer_directory("classification"),
        train,
        *format_overrides(QUICK_SETTINGS | settings),
        "--out",
    ]
    first = run_cli(*command, output_directory := private / "out")
    assert first.status == 0, first.err

    texts, gold = zip(*test, strict=True)
    classifiers = transformers.pipeline("text-classification", str(teacher)), rnnhub.pipeline(output_directory)
    teacher_labels, student_labels = (
        np.array([prediction["label"].lower() for prediction in classify(list(texts))]) for classify in classifiers
    )
    scores = [
        f"{100 * np.mean(a == b):.2f}"
        for a, b in ((teacher_labels, gold), (student_labels, gold), (student_labels, teacher_labels))
    ]
    assert len(set(scores)) == 3
    card = ModelCard.load(output_directory / CARD_NAME)
    assert f"| test.csv test accuracy, 30 rows | {' | '.join(scores)} |" in card.text
    assert re.search(rf"^test.csv test accuracy, 30 rows +{' +'.join(scores)}$", first.out, re.MULTILINE)
    for text in first.out, card.text:
        assert all(row in text for row in ("b.txt train accuracy, 7 rows", "megabytes", "texts a second"))
    assert "The teacher is bert-classification (licence: cc-by-nc-4.0)" in card.text
    assert [name for name in MODEL_FILE_NAMES if b"rnnhub-private" in (output_directory / name).read_bytes()] == []
    size = sum(weight.numel() * 4 for weight in classifiers[0].model.parameters())
    assert rnnhub.from_pretrained(output_directory).about.teacher.size == size

    rerun = run_cli(*command, output_directory)
    assert (rerun.out, "trained already" in rerun.err) == (first.out, True)
    command[1] = copy_with_config("classification", private / teacher.name, note="new")
    assert "holds a different run" in run_cli(*command, output_directory).err

    tuned = rnnhub.finetune(output_directory, train, tmp_path / "tuned", {"trainer.max_epochs": 1})
    assert tuned.about.teacher is None
    assert "cc-by-nc-4.0" in "".join(tuned.about.terms)


def test_tagger_comparison_matches_seqeval_and_scores_spans(tmp_path):
    test = [
        (words, [tag.replace("PER", "LOC") for tag in tags] if "Ada" in words else tags)
        for words, tags in make_sentences(20, 1)
    ]
    spans = [{"text": f"   we saw {name} .", "spans": [[10, 14, "LOC"]]} for name in ("Oslo", "Lima")]
    settings = {"data.test": write_conll(tmp_path / "test.conll", test), "trainer.max_epochs": 3}
    settings |= {"distill.compare": write_jsonl(tmp_path / "spans.jsonl", spans), "card.splits": ["test"]}
    entry = run_distillation(
        teacher := get_tiny_model_directory("tagging"),
        TASK_DATA["tagging"](tmp_path, 60, 0),
        tmp_path / "out",
        **settings,
    )
    (words, gold), (test_trial, extra_trial) = zip(*test, strict=True), entry.about.teacher.trials
    for score, model in (test_trial.teacher, teacher), (test_trial.student, tmp_path / "out"):
        predicted = [*map(rnnhub.pipeline(model).tag, words)]
        assert 0 < score == round(seqeval.metrics.f1_score(list(gold), predicted), 4) < 1
    assert extra_trial.teacher == 1


@pytest.mark.parametrize(
    ("tags", "scheme", "labels"),
    [
        (["NN", "-LRB-", "VB"], "plain", ("-LRB-", "NN", "VB")),
        (["PER", "O", "LOC"], "BIO", ("LOC", "PER")),
        (["O", "B-X", "I-X", "L-X", "U-X"], "BILOU", ("X",)),
    ],
)
def test_student_adopts_teacher_tag_scheme(tmp_path, tags, scheme, labels):
    teacher = save_transformer(tmp_path / "teacher", "BertForTokenClassification", tags, initializer_range=0.5)
    student, data = plan_distillation(teacher, write_lines(tmp_path / "a.txt", make_texts("tagging", 40)))
    assert (student.config.scheme, student.config.labels) == (scheme, labels)
    assert student.compute_loss(next(iter(data.create_loader("train", student.model, training=True)))).isfinite()
    report = student.score(data, "validation")
    assert tuple(label for label, metrics in report["labels"].items() if metrics["support"]) == labels


def test_student_of_multi_label_teacher_is_multi_label(tmp_path):
    teacher = copy_with_config("classification", tmp_path / "teacher", problem_type="multi_label_classification")
    rows = [{"text": text, "labels": [label]} for text, label in make_reviews(120)]
    entry = run_distillation(
        teacher, write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", **{"trainer.max_epochs": 8}
    )
    assert (entry.about.teacher.metric, entry.about.teacher.trials[0].agreement > 0.85) == ("f1", True)
    assert rnnhub.from_pretrained(tmp_path / "out").config.multi_label


@pytest.mark.parametrize("settings", [{"segments": "sentences"}, {"embedding_size": "one-hot", "tokenizer": "word"}])
def test_distill_accepts_segmented_and_one_hot_teachers(tmp_path, settings):
    source = TASK_DATA["classification"](tmp_path, 30, 0)
    fit_tiny_module("classification", source, 1, **settings).save_pretrained(tmp_path / "teacher")
    (trial,) = run_distillation(
        tmp_path / "teacher",
        source,
        tmp_path / "out",
        **{"data.validation": TASK_DATA["classification"](tmp_path, 20, 1)},
    ).about.teacher.trials
    assert trial.teacher == round(rnnhub.evaluate(tmp_path / "teacher", tmp_path / "reviews-1.csv")["accuracy"], 4)


@pytest.mark.parametrize("task", DISTILLATION_TASKS)
def test_rank_gradients_sum_to_single_process_gradients(tmp_path, task):
    """With more ranks than gold labels or rows in a batch, some shards are empty."""
    student, data = plan_distillation(
        get_tiny_model_directory(task), TASK_DATA[task](tmp_path, 30, 0), **{"data.batch_size": 5}
    )
    weights = [weight for weight in student.parameters() if weight.requires_grad]

    def compute_gradients(rank, world_size):
        batch = next(iter(data.create_loader("train", student.model, training=True, rank=rank, world_size=world_size)))
        return torch.autograd.grad(student.train().compute_loss(batch) * batch["weight"] / world_size, weights)

    shard_gradients = zip(*(compute_gradients(rank, 6) for rank in range(6)), strict=True)
    torch.testing.assert_close([*map(sum, shard_gradients)], list(compute_gradients(0, 1)), rtol=1e-4, atol=1e-5)


@posix_only
def test_distill_resumes_exactly_after_repeated_interruptions(tmp_path, monkeypatch):
    settings = QUICK_SETTINGS | {"trainer.max_epochs": 2, "model.dropout": 0.2}
    command = [
        "distill",
        get_transformer_directory("tagging"),
        TASK_DATA["tagging"](tmp_path, 30, 0),
        *format_overrides(settings),
        "--out",
    ]
    assert run_cli(*command, tmp_path / "whole").status == 0
    training_step = TaskModule.training_step

    def interrupt_step(self, *args):
        if self.global_step % 2 == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return training_step(self, *args)

    monkeypatch.setattr(TaskModule, "training_step", interrupt_step)
    interruption_count = next(count for count in range(20) if run_cli(*command, tmp_path / "stopped").status == 0)
    assert interruption_count > 1
    assert_same_weights(tmp_path / "whole", tmp_path / "stopped")


@posix_only
def test_distill_on_two_ranks_matches_one_rank(tmp_path):
    settings = QUICK_SETTINGS | {"optim.optimizer": "sgd", "model.storage": "float32", "trainer.accelerator": "cpu"}
    command = [
        "distill",
        get_tiny_model_directory("tagging"),
        TASK_DATA["tagging"](tmp_path, 60, 0),
        *format_overrides(settings),
        "--out",
    ]
    assert run_cli(*command, tmp_path / "one").status == 0
    result = assert_succeeded(run_process("rnnhub", *command, tmp_path / "two", "trainer.devices=2"))
    assert result.stdout.count("texts a second") == 1
    assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=2e-5)
