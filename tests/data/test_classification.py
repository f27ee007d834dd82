from unittest.mock import Mock

import datasets
import pytest

from rnnhub import ClassificationDataModule, ClassificationModule, RnnhubError
from rnnhub.data.columns import warn_once
from rnnhub.data.readers.classification import LabeledTextSettings, read_labeled_texts
from rnnhub.data.sources import open_splits
from tests.helpers import write_csv


def read_labeled_rows(source, **settings):
    return [row[1:] for row in read_labeled_texts(open_splits(source)["train"], LabeledTextSettings(**settings))]


@pytest.fixture
def read_file(tmp_path):
    def read_file(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode())
        return read_labeled_rows(tmp_path / name, **settings)

    return read_file


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", "text,label\nNA,1\n,0\n", {}),
        ("a.csv", "id; Sentiment ;REVIEW\n7; 1,0 ;NA\n8;0,0;\n", {}),
        ("a.csv", "What they wrote,label\nNA,1.0\n,0.0\n", {}),
        ("a.csv", "text,label\nNA,1.000000e+00\n,0E+00\n", {}),
        ("a.csv", "1,NA\n0,\n", {"header": False, "label_column": 0}),
        ("a.csv", "a,b,c\nx,NA,1\ny,,0\n", {"text_column": "B", "label_column": "c"}),
        ("a.jsonl", '{"text": "NA", "label": 1.0}\n{"Text": null, "label": 0}\n', {}),
    ],
)
def test_read_labeled_texts_matches_across_formats(read_file, name, content, settings):
    assert read_file(name, content, **settings) == [("NA", "1"), ("", "0")]


def test_read_labeled_texts_normalizes_only_boolean_labels(read_file):
    rows = read_file("a.jsonl", "".join(f'{{"text": "a", "label": {x}}}\n' for x in ["true", '"TRUE"', '"1.10"', "-1"]))
    assert [label for _, label in rows] == ["true", "true", "1.10", "-1"]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", "text,labels\nx,a | b|a\ny,\n", {"label_separator": "|"}),
        ("a.csv", "text,a,b\nx,1,TRUE\ny,0.0,no\n", {"label_column": ["a", "b"]}),
        ("a.csv", "text,labels\nx,\"['a', 'b']\"\ny,[]\n", {}),
        ("a.csv", "text,labels\nx,['a' 'b']\ny,[]\n", {}),
        ("a.jsonl", '{"text": "x", "labels": ["a", " b"]}\n{"text": "y", "labels": []}', {}),
    ],
)
def test_read_labeled_texts_matches_across_multi_label_formats(read_file, name, content, settings):
    assert read_file(name, content, **settings) == [("x", ["a", "b"]), ("y", [])]


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.csv", "text,label\na,x\nb, \n", {}, "a.csv line 3 has no label"),
        ("a.csv", "good,pos\nbad,neg\n", {}, r"'good', 'pos'.*data.label_column.*data.header"),
        ("a.csv", "good,pos\nbad,neg\n", {"label_column": 1}, "data.header"),
        ("a.csv", "id,label\nx1,pos\n", {}, "data.text_column"),
        ("a.csv", "text,a\nx,2\n", {"label_column": ["a"]}, "a.csv line 2 has '2' in 'a'"),
        ("a.jsonl", '{"text": "a", "label": NaN}', {}, "a.jsonl line 1 has no label"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', {}, "a.jsonl line 2 has no 'label'"),
        ("a.jsonl", '{"text": "a", "label": [0, 1, 0]}', {}, "list of 0s and 1s"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', {}, "a.jsonl line 1 holds half of a character"),
    ],
)
def test_read_labeled_texts_reports_location_of_invalid_row(read_file, name, content, settings, message):
    with pytest.raises(RnnhubError, match=message):
        read_file(name, content, **settings)


def test_data_module_merges_full_width_and_punctuated_labels(tmp_path, caplog):
    warn_once.cache_clear()
    rows = [
        (f"text {n}", label) for n, label in enumerate(["bad", "bad", "Bad.", "ｂａｄ", "好", "好", "好。", ".", ".."])
    ]
    data = ClassificationDataModule(write_csv(tmp_path / "a.csv", rows, ["text", "label"]), validation_fraction=0)
    (module := ClassificationModule(hidden_size=4)).build_model(data)
    assert list(module.config.labels) == [".", "..", "bad", "好"]
    assert data.get_dataset("train", module.model).values["labels"].tolist() == [2, 2, 2, 2, 3, 3, 3, 0, 1]
    assert "Reading the label 'Bad.' as 'bad'" in caplog.text


def test_data_module_parses_once_and_repeats_warnings_from_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path))
    rows = [*((f"text {n}", n % 2) for n in range(20)), ("Total", 10)]
    path = write_csv(tmp_path / "a.csv", rows, ["text", "label"])
    for parse_count in 1, 0:
        warn_once.cache_clear()
        caplog.clear()
        data, module = ClassificationDataModule(path), ClassificationModule(hidden_size=4)
        data.read_records = Mock(wraps=data.read_records)
        module.build_model(data)
        assert [len(data.get_dataset(split, module.model)) for split in data.splits] == [18, 2]
        assert data.read_records.call_count == parse_count
        assert caplog.text.count("a.csv line 22, a row of totals") == 1


def test_read_labeled_texts_reads_class_directories(tmp_path):
    for name, text in {"pos/1.txt": "a\r\nb\r\n", "pos/.DS_Store": "x", "neg/old/2.txt": "", ".git/HEAD": "x"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    assert read_labeled_rows(tmp_path) == [("", "neg"), ("a\nb", "pos")]


def test_read_labeled_texts_rejects_unlabeled_dataset_row():
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, -1]})
    with pytest.raises(RnnhubError, match=r"row 2 has no label.*unlabeled"):
        read_labeled_rows(data.cast_column("label", datasets.ClassLabel(names=["neg"])))


@pytest.mark.parametrize(
    ("directory_name", "sizes", "class_count"),
    [
        ("atis", [4478, 500, 893], 21),
        ("snips", [13084, 700, 700], 7),
        ("smp2019", [2052, 269, 258], 22),
        ("chnsenticorp_hotel", [6204, 761, 800], 2),
        ("waimai_10k", [9562, 1215, 1210], 2),
        ("polarity_v2", [1600, 200, 200], 2),
        ("imdb_subset", [10000, 2000, 4000], 2),
    ],
)
def test_classification_corpora_have_expected_sizes(corpora, directory_name, sizes, class_count):
    split_sources = open_splits(corpora / directory_name).values()
    labels = [
        [row.label for row in read_labeled_texts(split_source, LabeledTextSettings())] for split_source in split_sources
    ]
    assert [len(split) for split in labels] == sizes
    assert len(set(labels[0])) == class_count
