"""The transfer text, and the cache of teacher outputs."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import rnnhub
from rnnhub.tasks.tagging.student import correct_attached_punctuation
from rnnhub.text.schemes import Span
from rnnhub.text.tokenizer import Tokenizer
from rnnhub.training.distillation import cache
from rnnhub.training.distillation.data import DistillationDataModule
from rnnhub.training.distillation.passages import MASK, HeldOutIndex, PassageAugmenter
from rnnhub.training.distillation.transformer import TransformerTeacher
from tests.helpers import make_reviews, make_sentences, run_cli, write_conll, write_csv, write_jsonl, write_lines
from tests.training.distillation.teachers import (
    QUICK_SETTINGS,
    copy_with_config,
    get_transformer_directory,
    make_texts,
    plan_distillation,
)

LONG_SENTENCE = "The old ferry left the harbour again before dawn."


def normalize_text(text):
    return "".join(filter(str.isalnum, text.lower()))


@pytest.fixture
def encoded_texts(monkeypatch):
    """The text of each encoded training example."""
    texts, encode = [], DistillationDataModule.encode_records

    def record_and_encode(self, records, context):
        texts.extend(record.text for record in records)
        return encode(self, records, context)

    monkeypatch.setattr(DistillationDataModule, "encode_records", record_and_encode)
    return texts


@pytest.fixture
def teacher_calls(monkeypatch):
    """The texts of each call to a transformer."""
    calls, run = [], TransformerTeacher.iter_outputs
    monkeypatch.setattr(
        TransformerTeacher, "iter_outputs", lambda self, texts: calls.append([*texts]) or run(self, texts)
    )
    return calls


@pytest.mark.parametrize(
    ("passage", "expected"),
    [
        ("it DOES N'T work", True),
        ("We tried. It doesn't work! Sad.", True),
        ("Buy it.", True),
        (f"They say that {LONG_SENTENCE.lower()[:-1]}, and sank.", True),
        ("我很喜欢。真的。", True),
        ("They buy it daily.", False),
        ("The old ferry left the harbour again.", False),
        ("...", False),
    ],
)
def test_held_out_index_matches_repeated_sentences(passage, expected):
    assert (passage in HeldOutIndex(["It doesn't work.", f"{LONG_SENTENCE} Buy it!", "我很喜欢！", "?"])) == expected


@pytest.mark.parametrize("in_sentences", [False, True])
def test_transfer_text_excludes_held_out_text_of_every_source(tmp_path, encoded_texts, in_sentences):
    """Cropping and swapping can reproduce the held-out single words."""
    held_out = {
        "data/validation.txt": ["great", "the", "We saw it today."],
        "data/test.txt": [LONG_SENTENCE, "awful"],
        "more/test.txt": ["Old and dull!"],
        "compared.txt": ["Near the superb old."],
    }
    leaks = ["WE SAW IT, today", f"And then {LONG_SENTENCE.lower()}", "It left. Old and dull.", "near the superb old"]
    train = ["the great", "the awful", "the lovely", "great the"]
    for name, lines in (held_out | {"data/train.txt": train + leaks, "more/train.txt": ["it saw", *leaks]}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / name, lines)
    settings = {"distill.texts": {str(tmp_path / "more"): 9}, "distill.compare": tmp_path / "compared.txt"}
    settings |= {"distill.copies": 50, "distill.sentences": in_sentences}
    student, data = plan_distillation(get_transformer_directory("classification"), tmp_path / "data", **settings)
    assert len(data.get_dataset("train", student.model)) >= len(encoded_texts) > 20
    assert {*train, "it saw", "lovely"} <= set(encoded_texts)
    trained_sentences = {
        normalize_text(sentence) for text in encoded_texts for sentence in [text, *re.split("[.!]", text)]
    }
    assert trained_sentences.isdisjoint(normalize_text(text) for texts in held_out.values() for text in texts)
    assert not any(normalize_text(LONG_SENTENCE) in text for text in trained_sentences)


@pytest.mark.parametrize("labeled_count", [0, 40, 100])
def test_transfer_text_excludes_automatic_holdout(tmp_path, encoded_texts, labeled_count):
    rows = [
        (f"{row} {text.replace('.', '')}", label if row < labeled_count else "")
        for row, (text, label) in enumerate(make_reviews(100))
    ]
    student, data = plan_distillation(get_transformer_directory("classification"), write_csv(tmp_path / "a.csv", rows))
    data.get_dataset("train", student.model)
    held_out = {normalize_text(record.text) for record in data.iter_records("validation")}
    assert len(held_out) == (labeled_count or 100) // 10
    assert held_out.isdisjoint(map(normalize_text, encoded_texts))
    assert {normalize_text(text) for text, _ in rows} - held_out <= {*map(normalize_text, encoded_texts)}
    assert data.has_gold("train") == bool(labeled_count)
    assert not labeled_count or len(data.gold.get_dataset("train", student.model)) == 0.9 * labeled_count


def test_transfer_text_drops_only_sentence_shared_with_holdout(tmp_path, encoded_texts):
    texts = [f"We saw {number} today." for number in range(20)]
    source = write_lines(tmp_path / "a.txt", [f"Hello there. {text}" for text in texts])
    student, data = plan_distillation(get_transformer_directory("classification"), source, **{"distill.copies": 1})
    data.get_dataset("train", student.model)
    assert len(encoded_texts) == 18
    assert set(encoded_texts) < set(texts)


def test_augmenter_masks_swaps_and_crops_words_and_swaps_entities():
    augmenter = PassageAugmenter({"saw": ["met"]}, {"LOC": ["New York"]}, "0")
    word_variants = {augmenter.augment_passage("We Saw it", []) for _ in range(400)}
    assert {"We Saw it", "We Met it", f"We {MASK} it", "Saw it", "We"} <= word_variants
    entity_variants = {augmenter.augment_passage("we saw Saw Mill.", [Span(7, 15, "LOC")]) for _ in range(400)}
    assert entity_variants <= {
        f"{a} {b} {c}." for a in ("we", MASK) for b in ("saw", "met", MASK) for c in ("Saw Mill", "New York")
    }
    assert {"we met Saw Mill.", "we saw New York."} <= entity_variants


def test_augmentation_swaps_entities_found_by_teacher(tmp_path, encoded_texts):
    source = write_lines(tmp_path / "a.txt", ["we saw Ada near Oslo .", "then Bo Lind left New York ."])
    student, data = plan_distillation(
        get_transformer_directory("tagging"), source, **{"distill.copies": 60, "data.validation_fraction": 0}
    )
    data.get_dataset("train", student.model)
    assert "we saw Bo Lind near New York ." in encoded_texts
    assert not any("saw Oslo" in text or "near Ada" in text for text in encoded_texts)


def test_recased_example_keeps_original_targets(tmp_path):
    source, settings = write_lines(tmp_path / "a.txt", ["we saw Ada"]), {"data.validation_fraction": 0}
    student, data = plan_distillation(
        get_transformer_directory("tagging"), source, **settings | {"distill.copies": 1, "distill.recased_copies": 1}
    )
    dataset = data.get_dataset("train", student.model)
    assert [dataset.get_value("ids", row).tolist() for row in (0, 1)] == student.model.tokenizer.encode_batch(
        ["we saw Ada", "WE SAW ADA"]
    )
    np.testing.assert_array_equal(dataset.get_value("targets", 0), dataset.get_value("targets", 1))


def test_initial_embeddings_preserve_teacher_similarities(tmp_path):
    directory, source = (
        get_transformer_directory("embedding"),
        write_lines(tmp_path / "a.txt", make_texts("embedding", 20)),
    )
    student, _ = plan_distillation(directory, source, **{"model.embedding_size": 32})
    teacher_table = load_file(directory / "model.safetensors")["embeddings.word_embeddings.weight"]
    student_table = student.model.encoder.embedding.weight.numpy(force=True)
    assert np.corrcoef(*((table[4:] @ table[4:].T).ravel() for table in (student_table, teacher_table)))[0, 1] > 0.9


def test_labeling_resumes_after_interruption(tmp_path, monkeypatch, teacher_calls, caplog):
    monkeypatch.setattr(cache, "CHUNK_CHARACTERS", 300)
    monkeypatch.setattr(cache, "LOG_INTERVAL_SECONDS", 0)
    caplog.set_level("INFO", "rnnhub")
    source = write_lines(tmp_path / "a.txt", make_texts("classification", 60))

    def build_examples(teacher=None, **settings):
        student, data = plan_distillation(teacher or get_transformer_directory("classification"), source, **settings)
        return data.get_dataset("train", student.model).values

    def write_chunk_or_interrupt(self, texts, directory):
        if len(teacher_calls) == 5:
            raise KeyboardInterrupt
        write_chunk(self, texts, directory)

    with monkeypatch.context() as patch:
        write_chunk = cache.TeacherCache._write_chunk
        patch.setattr(cache.TeacherCache, "_write_chunk", write_chunk_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            build_examples()
    assert re.search(r"has labeled \d+% of the text; [\d.]+ minutes remain", caplog.text)
    resumed, calls = build_examples(), [*teacher_calls]
    build_examples(**{"model.embeddings": None, "model.hidden_size": 8})
    assert teacher_calls == calls  # another student reuses the cached outputs

    teacher_calls.clear()
    np.testing.assert_equal(
        build_examples(copy_with_config("classification", tmp_path / "changed", note="new")), resumed
    )
    assert teacher_calls == calls


def test_training_after_prepare_runs_teacher_only_for_comparison(tmp_path, monkeypatch, teacher_calls):
    recipe = {
        "teacher": str(get_transformer_directory("tagging")),
        "data": {"source": write_conll(tmp_path / "a", make_sentences(30))},
    }
    assert rnnhub.prepare(recipe, QUICK_SETTINGS)["validation"] == 3
    teacher_calls.clear()
    encode = rnnhub.TaggingDataModule.encode_records

    def encode_only_for_comparison(self, records, context):
        assert "test" in self.sources
        return encode(self, records, context)

    monkeypatch.setattr(
        DistillationDataModule, "encode_records", lambda *_: pytest.fail("prepare should have cached this")
    )
    monkeypatch.setattr(rnnhub.TaggingDataModule, "encode_records", encode_only_for_comparison)
    rnnhub.train(recipe, tmp_path / "out", QUICK_SETTINGS)
    assert [*map(len, teacher_calls)] == [3]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["negative", "Positive", "NEUTRAL"], ("Positive", "negative", "NEUTRAL")),
        (["negative", "positive"], ("positive", "negative", "NEUTRAL")),
        (["0", "1", "2"], ("0", "1", "2")),
        (["0", "1"], None),  # these need not correspond to the teacher's first two labels
        (["1", "2", "3"], None),
        (["good", "bad"], None),
    ],
)
def test_gold_labels_must_match_teacher_labels(tmp_path, names, labels):
    source = write_csv(tmp_path / "a.csv", make_reviews(30, 0, dict.fromkeys(names, "ab")))
    if labels:
        assert plan_distillation(get_transformer_directory("classification"), source)[0].config.labels == labels
        return
    with pytest.raises(rnnhub.RnnhubError, match="a.csv has the label .* only POSITIVE, NEGATIVE, NEUTRAL. Rename"):
        plan_distillation(get_transformer_directory("classification"), source)
    assert (
        plan_distillation(get_transformer_directory("classification"), source, **{"distill.gold": False})[1].gold
        is None
    )


def test_numeric_gold_tags_are_rejected(tmp_path):
    source = write_conll(tmp_path / "a.conll", [([f"w{n}", "Ada"], ["0", "1"]) for n in range(20)])
    with pytest.raises(rnnhub.RnnhubError, match="has the label '[01]'"):
        plan_distillation(get_transformer_directory("tagging"), source)


def test_missing_label_column_is_reported(tmp_path, caplog):
    source = write_csv(tmp_path / "a.csv", make_reviews(30), ("text", "mood"))
    assert plan_distillation(get_transformer_directory("classification"), source, **{"data.label_column": "mood"})[
        1
    ].has_gold("train")
    assert "Found no labels" not in caplog.text
    plan_distillation(get_transformer_directory("classification"), source)
    assert re.search("Found no labels in a.csv.*set data.label_column", caplog.text)


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([{"text": " "}], [], "has no rows"),
        ([{"text": "a"}, {"text": "A!"}], [], "no text that is not also validation"),
        ([{"id": 1, "note": "a"}], [], "data.text_column"),
        ([{"text": "a"}], ["distill.copy=2"], "Did you mean 'distill.copies'"),
        ([{"text": "a"}], ["distill.texts=gone.txt"], "No such file"),
        ([{"text": "a"}], ["model.segments=4"], "model.segments does not apply"),
        ([{"text": "a"}], ["data.label_column=mood"], "no column 'mood'"),
    ],
)
def test_distill_reports_invalid_data_and_settings(tmp_path, rows, arguments, message):
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    outcome = run_cli(
        "distill", get_transformer_directory("classification"), source, *arguments, "--out", tmp_path / "out"
    )
    assert outcome.status == 1
    assert message in outcome.err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "teacher_tags", "expected"),
    [
        ("P. Simmons", "BBI", "BII"),
        ("1. Dionne Rose", "OBBI", "OOBI"),
        ("J.R. Ewing", "BBBBI", "BIIII"),
        ("Ada Bo & Co", "BBBI", "BBBI"),
        ("中国北京", "BIBI", "BIBI"),
    ],
)
def test_correct_attached_punctuation_fixes_tags_inside_words(text, teacher_tags, expected):
    (words,) = Tokenizer.train("character", [text], 100, False).encode_with_offsets([text])
    probabilities = np.eye(3, dtype=np.float32)[[*map("OBI".index, teacher_tags)]]
    correct_attached_punctuation(probabilities, words)
    assert "".join("OBI"[column] for column in probabilities.argmax(1)) == expected
    assert probabilities.sum(1) == pytest.approx(1)
