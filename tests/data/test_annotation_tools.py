"""Model-written files in the export formats of Label Studio, Prodigy, Doccano and fastText."""

import contextlib
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.data.readers.annotation import AnnotationProbe
from rnnhub.data.readers.classification import LabeledTextSettings, read_labeled_texts
from rnnhub.data.readers.tagging import TaggedTextSettings, read_tagged_texts
from rnnhub.data.sources import open_splits

OSLO = {"start": 3, "end": 7, "text": "Oslo", "labels": ["LOC"]}
SPANS = [("to Oslo", [(3, 7, "LOC")]), ("hello", [])]


@pytest.fixture(scope="module")
def write_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")

    def write_source(name, content):
        if name.endswith(".csv") and not isinstance(content, str):
            rows = [{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in content]
            content = pd.DataFrame(rows).to_csv(index=False)
        elif not isinstance(content, str):
            content = json.dumps(content) if name.endswith(".json") else "\n".join(map(json.dumps, content))
        (directory / name).write_bytes(content.encode())
        return open_splits(directory / name)["train"]

    return write_source


def read_labels(source, **settings):
    records = read_labeled_texts(source, LabeledTextSettings(**settings))
    return [(record.text, [record.label] if isinstance(record.label, str) else record.label) for record in records]


def read_spans(source, **settings):
    return [record[1:3] for record in read_tagged_texts(source, TaggedTextSettings(**settings))]


def make_result(name, **value):
    return {"from_name": name, "to_name": "text", "type": "labels" if "labels" in value else "choices", "value": value}


def make_task(text, *results, **flags):
    annotation = {"id": 1, "result": list(results), "was_cancelled": False, "ground_truth": False} | flags
    predictions = [{"result": [make_result("guess", choices=["wrong"])]}]
    return {"id": 1, "annotations": [annotation], "predictions": predictions, "data": {"reviewText": text}}


def make_minimal_row(text, annotation_id=1, **controls):
    return {"text": text, "id": 1, **controls, "annotator": 1, "annotation_id": annotation_id, "lead_time": 2.5}


def test_label_studio_full_export_reads_submitted_spans(write_source):
    relation = {"type": "relation", "from_id": "a", "to_id": "b"}
    tasks = [
        make_task("unseen") | {"annotations": []},
        make_task("to Oslo", make_result("names", **OSLO), relation),
        make_task("skipped", was_cancelled=True),
        make_task("hello"),
    ]
    source = write_source("a.json", tasks)
    assert read_spans(source) == SPANS
    assert AnnotationProbe(source, {}).annotation_type == "tags"
    assert sorted(AnnotationProbe(source, {}).iter_texts()) == ["hello", "skipped", "to Oslo", "unseen"]


def test_label_studio_full_export_prefers_ground_truth_to_other_labels(write_source):
    task = make_task("good", make_result("mood", choices=["neg"]))
    task["annotations"] += make_task("good", make_result("mood", choices=["pos"]), ground_truth=True)["annotations"]
    task["data"]["label"] = 0
    source = write_source(
        "a.json", [task, make_task("bad", make_result("mood", choices=["neg"])), make_task("no choice")]
    )
    assert read_labels(source) == [("good", ["pos"]), ("bad", ["neg"])]
    assert AnnotationProbe(source, {}).annotation_type == "labels"


def test_label_studio_multiple_controls_require_setting(write_source):
    results = make_result("mood", choices=["pos"]), make_result("intent", choices=["go"]), make_result("label", **OSLO)
    source = write_source("a.json", [make_task("to Oslo", *results)])
    with pytest.raises(RnnhubError, match=r"'mood', 'intent'.*data.label_column"):
        read_labels(source)
    assert read_labels(source, label_column="mood") == [("to Oslo", ["pos"])]
    assert [record[1:] for record in read_tagged_texts(source, TaggedTextSettings())] == [(*SPANS[0], "go")]


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_label_studio_minimal_export_reads_spans_and_choices(write_source, name):
    unannotated = make_minimal_row("unseen", annotation_id=None)
    rows = [unannotated, make_minimal_row("to Oslo", names=[OSLO]), make_minimal_row("hello")]
    assert read_spans(write_source(name, rows)) == SPANS
    rows = [unannotated, make_minimal_row("a", mood="x"), make_minimal_row("b")]
    assert read_labels(write_source(name, rows)) == [("a", ["x"])]
    rows.append(make_minimal_row("c", mood={"choices": ["x", "y"]}))
    assert read_labels(write_source(name, rows)) == [("a", ["x"]), ("b", []), ("c", ["x", "y"])]


def test_prodigy_spans_are_gold_only_if_accepted(write_source):
    span = {"start": 3, "end": 7, "token_start": 1, "token_end": 1, "label": "LOC"}
    rows = [
        {"text": "to Oslo", "spans": [span, {"start": 0, "end": 2, "label": "X", "answer": "reject"}]},
        {"text": "to Rome", "spans": [span], "answer": "reject"},
        {"text": "???", "answer": "ignore"},
        {"text": "hello", "tokens": [{"text": "hello", "id": 0}], "answer": "accept"},
    ]
    assert read_spans(write_source("a.jsonl", rows)) == SPANS
    with pytest.raises(RnnhubError, match="binary ner interface"):
        read_spans(write_source("a.jsonl", [row | {"_view_id": "ner"} for row in rows]))


def test_prodigy_accept_lists_are_labels(write_source):
    answers = [("a", ["X", "Y"], "accept"), ("b", [], "accept"), ("c", ["X"], "ignore")]
    rows = [{"text": text, "accept": accept, "answer": answer} for text, accept, answer in answers]
    assert read_labels(source := write_source("a.jsonl", rows)) == [("a", ["X", "Y"]), ("b", [])]
    assert AnnotationProbe(source, {}).annotation_type == "labels"


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ("a X accept, b X reject, c X ignore", [("a", ["X"]), ("b", [])]),
        ("a X accept, a Y accept, b X reject, b Y accept, c Y reject", [("a", ["X", "Y"]), ("b", ["Y"])]),
    ],
)
def test_prodigy_binary_answers_become_labels(write_source, name, answers, expected):
    rows = [dict(zip(["text", "label", "answer"], answer.split(), strict=True)) for answer in answers.split(",")]
    assert read_labels(write_source(name, rows)) == expected


def test_answer_column_filters_only_prodigy_rows(write_source):
    assert read_labels(write_source("a.csv", "text,topic,answer\na,X,accept\nb,Y,reject\n")) == [("a", ["X"])]
    assert len(read_labels(write_source("a.csv", "text,label,answer\na,X,reject\nb,Y,Paris\n"))) == 2
    source = write_source("a.csv", "text,answer\na,accept\nb,reject\n")
    assert read_labels(source, label_column="Answer") == [("a", ["accept"]), ("b", ["reject"])]


@pytest.mark.parametrize(("text_key", "extra"), [("text", {"Comments": []}), ("data", {})])
def test_doccano_json_skips_unannotated_examples(write_source, text_key, extra):
    def write_examples(*examples):
        return write_source("a.jsonl", [{"id": 1, text_key: text, "label": label} | extra for text, label in examples])

    assert read_labels(write_examples(("a", ["X"]), ("b", []), ("c", ["Y"]))) == [("a", ["X"]), ("c", ["Y"])]
    assert read_labels(write_examples(("a", ["X", "Y"]), ("b", []))) == [("a", ["X", "Y"]), ("b", [])]
    assert read_spans(write_examples(*SPANS)) == SPANS


def test_doccano_detection_excludes_other_tables_with_its_column_names(write_source):
    assert read_labels(write_source("a.csv", "id,data,review,label\n1,x,boa,X\n")) == [("boa", ["X"])]
    with pytest.raises(RnnhubError, match="data.text_column"):  # "data" is Portuguese and Italian for "date"
        read_labels(write_source("a.csv", "id,data,texto,label\n1,31/01/2024,boa,X\n"))
    spacy_row = {"text": "to Oslo", "entities": [[3, 7, "LOC"]], "cats": {"TRAVEL": 1.0}}
    assert read_spans(write_source("a.jsonl", [spacy_row])) == SPANS[:1]


def test_doccano_reads_joined_labels_relations_and_intents(write_source):
    source = write_source("a.csv", "id,text,label,Comments\n1,a,C##Java,\n2,b,C#,\n")
    assert read_labels(source) == [("a", ["C#", "Java"]), ("b", ["C#"])]
    entity = {"id": 0, "label": "LOC", "start_offset": 3, "end_offset": 7}
    rows = [{"id": 1, "text": "to Oslo", "entities": [entity], "relations": [], "Comments": []}]
    assert read_spans(write_source("a.jsonl", rows)) == SPANS[:1]
    source = write_source("a.jsonl", [{"id": 1, "text": "to Oslo", "cats": ["go"], "entities": [[3, 7, "LOC"]]}])
    assert [record[1:] for record in read_tagged_texts(source, TaggedTextSettings())] == [(*SPANS[0], "go")]


@pytest.mark.parametrize("name", ["cooking.train", "a.txt", "a.tsv", "a.csv"])
def test_fasttext_labels_are_read_at_any_position(write_source, name):
    source = write_source(name, '\n__label__x __label__y "Salt, or sugar?\r\n\r\nBoil it\t__label__x\r\n')
    assert read_labels(source) == [('"Salt, or sugar?', ["x", "y"]), ("Boil it", ["x"])]
    assert AnnotationProbe(source, {}).annotation_type == "labels"
    with pytest.raises(RnnhubError, match="line 2 has no label"):
        read_labels(write_source(name, "__label__x a\nb\n"))


KEYS = "text label spans accept answer data annotations result value type from_name choices start end labels cats"
JSON_VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.sampled_from(["", "a#b", "accept", "reject", "labels", "choices", "{", "[1]"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    "row",
    [
        make_task("to Oslo", make_result("names", **OSLO), make_result("mood", choices=["x"])),
        make_minimal_row("to Oslo", spans=[OSLO], label="x"),
        {"text": "to Oslo", "spans": [OSLO], "label": "x", "answer": "accept"},
        {"id": 1, "text": "to Oslo", "label": ["x"], "Comments": []},
    ],
)
@given(st.data())
def test_corrupted_export_is_read_or_rejected(write_source, row, data):
    assert read_labels(write_source("a.json", [row])) == [("to Oslo", ["x"])]
    source = write_source("a.json", [row | {data.draw(st.sampled_from(list(row))): data.draw(JSON_VALUES)}, row])
    for read in read_labels, read_spans:
        with contextlib.suppress(RnnhubError):
            assert len(read(source)) <= 2
