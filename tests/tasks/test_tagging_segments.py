"""Training and evaluation split texts as prediction does."""

import pytest

import rnnhub
from rnnhub.tasks.tagging import segments
from tests.helpers import (
    get_tiny_model_directory,
    make_data_module,
    make_sentences,
    make_tiny_module,
    write_conll,
    write_jsonl,
)
from tests.tasks.test_tagging import assert_scores_as_seqeval

LIST_ROW = {"text": "we saw Bo\nLind\tOslo", "spans": [[7, 9, "PER"], [10, 14, "PER"], [15, 19, "LOC"]]}
MULTILINE_ROW = {"text": "we saw Bo\nLind", "spans": [[7, 14, "PER"]]}


def prepare_examples(tmp_path, rows):
    module = make_tiny_module("tagging")
    data = make_data_module("tagging", write_jsonl(tmp_path / "train.jsonl", rows), validation_fraction=0)
    module.build_model(data)
    examples = data.get_dataset("train", module.model)
    tags = [[module.model.tags[tag] for tag in examples.get_value("tags", row)] for row in range(len(examples))]
    return module, data, tags


def test_tagging_data_has_one_example_for_each_line(tmp_path):
    module, _, tags = prepare_examples(tmp_path, [LIST_ROW])
    assert module.config.split_lines
    assert tags == [["O", "O", "S-PER"], ["S-PER"], ["S-LOC"]]


def test_tagging_data_with_multiline_spans_disables_split_lines(tmp_path, caplog):
    module, _, tags = prepare_examples(tmp_path, [MULTILINE_ROW])
    assert tags == [["O", "O", "B-PER", "E-PER"]]
    assert "model.split_lines is set to false" in caplog.text
    assert not module.config.split_lines


def test_tagging_data_with_intents_ends_spans_at_line_breaks(tmp_path):
    rows = [row | {"intent": intent} for intent in "ab" for row in [MULTILINE_ROW, *[LIST_ROW] * 5]]
    module, data, tags = prepare_examples(tmp_path, rows)
    assert tags[:2] == [["O", "O", "S-PER", "S-PER"], ["O", "O", "S-PER", "S-PER", "S-LOC"]]
    assert data.get_dataset("train", module.model).get_value("is_line_start", 1).tolist() == [0, 0, 0, 1, 1]
    assert module.compute_loss(next(iter(data.create_loader("train", module.model)))) < 1000


def test_tagging_evaluation_matches_pipeline_on_multiline_texts(tmp_path, caplog):
    rows, ner = (
        [LIST_ROW, MULTILINE_ROW, {"text": "we saw Oslo\n\nLima", "spans": [[7, 11, "LOC"]]}],
        get_tiny_model_directory("tagging"),
    )
    predicted = [{(e["start"], e["end"], e["entity_group"]) for e in rnnhub.pipeline(ner)(r["text"])} for r in rows]
    correct_count = sum(len(spans & {*map(tuple, row["spans"])}) for spans, row in zip(predicted, rows, strict=True))
    report = rnnhub.evaluate(ner, write_jsonl(tmp_path / "test.jsonl", rows))
    assert correct_count
    assert report["rows"] == len(rows)
    assert report["recall"] == pytest.approx(correct_count / 5)
    assert report["precision"] == pytest.approx(correct_count / sum(map(len, predicted)))
    assert "1 spans cross a line break" in caplog.text


def test_tagging_evaluation_matches_pipeline_on_long_sentence(tmp_path, monkeypatch):
    model = get_tiny_model_directory("tagging")
    monkeypatch.setattr(segments, "MAX_SEGMENT_CHARACTERS", 14)
    tagged = [tuple([item for part in column for item in part] for column in zip(*make_sentences(60, 1), strict=True))]
    assert_scores_as_seqeval(model, write_conll(tmp_path / "long.conll", tagged), tagged)
