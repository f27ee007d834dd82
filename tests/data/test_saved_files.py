"""Behavior common to all readers: encodings, gzip, workbooks and corrupted files."""

import contextlib
import csv
import gzip
import io
import re

import openpyxl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.data.formats.tables import TextSettings
from rnnhub.data.readers.classification import LabeledTextSettings, read_labeled_texts
from rnnhub.data.readers.forecasting import SeriesSettings, read_series
from rnnhub.data.readers.signals import SignalSettings
from rnnhub.data.readers.speech.utterances import SpeechSettings, read_utterances
from rnnhub.data.readers.tagging import TaggedTextSettings, read_tagged_texts
from rnnhub.data.readers.text import read_texts
from rnnhub.data.readers.translation import PairSettings, read_pairs
from rnnhub.data.readers.trees import TreebankSettings, read_trees
from rnnhub.data.sources import open_splits
from rnnhub.data.timeseries.sources import read_numeric_table, read_signals


def read_series_rows(source, settings):
    series = read_series(read_numeric_table(source, settings), settings)
    return [(series.name, *series.columns, series.values.tolist())]


READERS = {
    "labelled": (read_labeled_texts, LabeledTextSettings),
    "tagged": (read_tagged_texts, TaggedTextSettings),
    "pairs": (read_pairs, PairSettings),
    "texts": (read_texts, TextSettings),
    "trees": (lambda *args: [(t.location, t.detokenized.text) for t in read_trees(*args)], TreebankSettings),
    "speech": (lambda *args: [(u.location, u.transcript) for u in read_utterances(*args)], SpeechSettings),
    "series": (read_series_rows, SeriesSettings),
    "signals": (
        lambda *args: [(s.location, s.target, s.values.tolist()) for s in read_signals(*args)],
        SignalSettings,
    ),
}
# File name -> (content, expected record). Latin-1 and GBK both have é, as different bytes.
FILES = {
    "labelled.csv": ('text,label\n"NA, café",null\n', ("NA, café", "null")),
    "labelled.jsonl": ('\n{"text": "café", "label": 1}\n', ("café", "1")),
    "tagged.conll": ("NA O\ncafé B-X\n", (["NA", "café"], ["O", "B-X"], None)),
    "tagged.csv": ("tokens,tags\nNA café,O B-X\n", (["NA", "café"], ["O", "B-X"], None)),
    "tagged.json": ('[{"spans": [[0, 4, "X"]],\n"text": "café"}]', ("café", [(0, 4, "X")], None)),
    "pairs.csv": ("source,target\ncafé,null\n", ("café", "null")),
    "texts.csv": ("id,text\n1,café\n", ("café",)),
    "trees.txt": ("(1 (2 NA)\n  (2 café))\n", ("NA café",)),
    "trees.csv": ("id,tree\n1,(1 (2 NA) (2 café))\n", ("NA café",)),
    "speech.csv": ("file_name,text,offset\na.wav,café,0.5\n", ("café",)),
    "series.csv": ("date,v,note\n2024-01-01,1.5,café\n2024-01-02,-2,\n", ("v", [[1.5], [-2]])),
    "signals.csv": ("id,t,x,label\n1,1,1.5,café\n1,0,-2,\n", ("café", [[-2], [1.5]])),
}


@pytest.fixture(scope="module")
def read_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    (directory / "a.wav").touch()

    def read_file(name, content, **settings):
        (directory / name).write_bytes(content)
        reader, settings_class = READERS[name.partition(".")[0]]
        return [record[1:] for record in reader(open_splits(directory / name)["train"], settings_class(**settings))]

    return read_file


@pytest.mark.parametrize("name", FILES)
def test_readers_support_encodings_and_gzip(read_file, name):
    text, record = FILES[name]
    assert read_file(name, text.replace("\n", "\r\n").encode("utf-8-sig")) == [record]
    for encoding in ("gbk", "latin-1", "utf-16"):
        assert read_file(f"{name}.gz", gzip.compress(text.encode(encoding)), encoding=encoding) == [record]
    with pytest.raises(RnnhubError, match=rf"{name} line 2 is not valid utf-8. Set data.encoding"):
        read_file(name, text.encode("latin-1"))


def test_read_texts_supports_gzipped_gbk(read_file):
    assert read_file("texts.txt.gz", gzip.compress("NA\n好\n".encode("gbk")), encoding="gbk") == [("NA",), ("好",)]


def test_decoding_error_names_class_directory(tmp_path):
    for label, content in {"neg": b"tea", "pos": b"caf\xe9"}.items():
        (tmp_path / label).mkdir()
        (tmp_path / label / "1.txt").write_bytes(content)
    source = open_splits(tmp_path)["train"]
    assert [row.text for row in read_labeled_texts(source, LabeledTextSettings(encoding="latin-1"))] == ["tea", "café"]
    with pytest.raises(RnnhubError, match=r"pos.1.txt line 1 is not valid"):
        list(read_labeled_texts(source, LabeledTextSettings()))


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".csv")])
def test_readers_skip_workbook_title_and_totals(read_file, name):
    text, record = FILES[name]
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for row in [["May"], [], *csv.reader(text.splitlines()), ["Total", "1"]]:
        workbook.active.append([float(cell) if re.fullmatch(r"-?[\d.]+", cell) else cell for cell in row])
    workbook.save(buffer)
    assert read_file(name.replace(".csv", ".xlsx"), buffer.getvalue()) == [record]


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".csv")])
@pytest.mark.parametrize("dashes", ["-", "---"])
def test_readers_skip_row_of_dashes_below_header(read_file, name, dashes):
    text, record = FILES[name]
    header, _, rows = text.partition("\n")
    assert read_file(name, "\n".join([header, re.sub("[^,]+", dashes, header), rows]).encode()) == [record]


def test_readers_distinguish_dash_label_from_missing_unit(read_file):
    assert read_file("labelled.csv", b"text,label\nbad,-\ngood,+\n") == [("bad", "-"), ("good", "+")]
    assert read_file("signals.csv", b"id,t,x,label\n-,s,m/s,-\n1,0,2,a\n1,1,3,a\n") == [("a", [[2], [3]])]


def test_column_t_is_time_only_if_evenly_spaced(read_file):
    def encode_table(*columns):
        return "\n".join(",".join(map(str, row)) for row in zip(*columns, strict=True)).encode()

    ids, x, labels = ["ID", *"aaaabbbb"], ["X", *range(8)], ["LABEL", *"uuuuvvvv"]
    times, temperatures = ["T", 0.3, 0.2, 0.1, 0, 5, 6, 7, 8], ["T", 20, 21, 22, 23, 20, 21, 21, 22]
    result = read_file("signals.csv", encode_table(ids, times, x, labels))
    assert result == [("u", [[3], [2], [1], [0]]), ("v", [[4], [5], [6], [7]])]
    assert read_file("signals.csv", encode_table(ids, times, x, labels), time_column=False)[0][1][0] == [0.3, 0]
    assert read_file("signals.csv", encode_table(ids, temperatures, x, labels))[0][1][0] == [20, 0]
    assert read_file("series.csv", encode_table(times[:5], x[:5])) == [("X", [[3], [2], [1], [0]])]
    assert read_file("series.csv", encode_table(temperatures, x))[0][:2] == ("T", "X")
    assert read_file("series.csv", encode_table(temperatures[:5])) == [("T", [[20], [21], [22], [23]])]


def test_labels_are_unicode_normalized(read_file):
    assert read_file("labelled.csv", "text,label\na,caf\xe9\nb,cafe\u0301\n".encode()) == [("a", "café"), ("b", "café")]


FRAGMENTS = st.sampled_from([*'",;\t\n ()[]{}0-:.%²\0', "", "1e999", "9" * 400, "null", "Total", "\\ud800"])


@pytest.mark.parametrize("name", FILES)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 5), FRAGMENTS), min_size=1, max_size=3))
@example([])
def test_readers_read_or_reject_corrupted_file(read_file, name, edits):
    text = FILES[name][0]
    for start, length, fragment in edits:
        text = text[:start] + fragment + text[start + length :]
    with contextlib.suppress(RnnhubError) if edits else contextlib.nullcontext():
        assert read_file(name, text.encode()) == [FILES[name][1]] or edits
