import contextlib
import csv
import gzip
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.data.columns import Row, find_column, find_text_column, warn_once
from rnnhub.data.formats.tables import TableSettings, TextSettings, is_table, read_table

CLEAN = [{"text": "Good, really; good", "label": "NA"}, {"text": "null", "label": "neg"}]
CSV = 'text,label\n"Good, really; good",NA\nnull,neg\n'


@pytest.fixture(scope="module")
def read_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")

    def read_file(name, content, **settings):
        (directory / name).write_bytes(content.encode())
        return [row.cells for row in read_table(directory / name, TableSettings(**settings))]

    return read_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", 'sep=;\ntext;label\n"Good, really; good";NA\n;\n\nnull;neg'),
        ("a.csv", "Reviews of May\n\n" + CSV),
        ("a.csv", "Review,\n,\n" + CSV),
        ("a.csv", "Exported,2024-05-01\n" + CSV),
        ("a.csv", "Category,Kitchen\n" + CSV),
        ("a.csv", CSV + "\nTotal,2\n,\n"),
        ("a.csv", CSV.replace("null", "\ufefftext,label\nnull")),
        ("a.csv", CSV.replace("\n", ",,\n")),
        ("a.csv", CSV.replace("null", "text,label\nnull")),
        ("a.csv", 'label, text\nNA, "Good, really; good"\nneg, null\n'),
        ("a.csv", "text\tlabel\nGood, really; good\tNA\nnull\tneg\n"),
        ("a.tsv", 'text\tlabel\n"Good, really; good"\t"NA"\nnull\tneg\n'),
        ("a.tsv", CSV),
        ("a.jsonl", '{"text": "Good, really; good", "label": "NA"}\n\n{"text": "null", "label": "neg"}'),
        ("a.json", '{"text": "Good, really; good", "label": "NA"}\n{"text": "null", "label": "neg"}'),
        ("a.json", '\n[{"text": "Good, really; good",\n "label": "NA"},\n{"text": "null", "label": "neg"}]'),
    ],
)
def test_read_table_matches_across_formats(read_file, name, content):
    assert read_file(name, content) == CLEAN


@pytest.mark.parametrize("totals", ["Total;3;", "Grand Total:;;$1,204.50", ";合计;3"])
def test_read_table_skips_and_reports_final_totals_row(read_file, caplog, totals):
    warn_once.cache_clear()
    assert read_file("a.csv", f"a;b;c\nx;1;2\n{totals}\n") == [{"a": "x", "b": "1", "c": "2"}]
    assert "a.csv line 3, a row of totals" in caplog.text


@pytest.mark.parametrize(
    "rows", ["x,1|total,2", "x,y|Total,Summe", "Total,1|Total,2", "Total,1|x,2", "x,1|Total,", "x,1|y,0|Total,1"]
)
def test_read_table_keeps_other_rows_containing_total(read_file, rows):
    assert "|".join(",".join(row.values()) for row in read_file("a.csv", "a,b\n" + rows.replace("|", "\n"))) == rows


def test_read_table_requires_empty_row_below_title_of_one_column(read_file):
    assert read_file("a.csv", "Reviews\n\ntext\ngood\n") == [{"text": "good"}]
    assert read_file("a.csv", "words\n\ntext\n") == [{"words": "text"}]
    assert read_file("a.csv", "nouns\ncat\ntext\n") == [{"nouns": "cat"}, {"nouns": "text"}]


def test_read_table_requires_empty_row_below_title_without_header(read_file, caplog):
    warn_once.cache_clear()
    assert read_file("a.csv", "Reviews\n\ngood,pos\n", header=False) == [{"0": "good", "1": "pos"}]
    assert "a.csv line 1, a title" in caplog.text
    assert len(read_file("a.csv", '"two\nlines",\ngood,pos\n', header=False)) == 2


def test_read_table_reads_gzip_and_parquet(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(CLEAN), tmp_path / "a.parquet")
    for name, location in [("a.csv.gz", "a.csv.gz line 3"), ("a.parquet", "a.parquet row 2")]:
        assert is_table(tmp_path / name)
        assert list(read_table(tmp_path / name, TableSettings()))[1][:2] == (location, CLEAN[1])
    assert not is_table(tmp_path / "a.txt.gz")


def test_read_table_selects_workbook_sheet(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    workbook.active.append(["Read the other sheet"])
    sheet = workbook.create_sheet("May")
    for row in [["Reviews"], [], ["text", "label"], ["NA", 1], [], ["unfinished"]]:
        sheet.append(row)
    workbook.save(path)
    expected = [
        Row("a.xlsx row 4", {"text": "NA", "label": 1}, 4),
        Row("a.xlsx row 6", {"text": "unfinished", "label": ""}, 6),
    ]
    assert list(read_table(path, TableSettings())) == expected

    workbook.copy_worksheet(sheet).title = "June"
    workbook.save(path)
    with pytest.raises(RnnhubError, match=r"'May', 'June'.*data.sheet"):
        list(read_table(path, TableSettings()))
    assert list(read_table(path, TableSettings(sheet="june"))) == expected


def test_read_table_unescapes_crlf_in_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["A2"] = "text", "two_x000D_\nlines"
    workbook.save(tmp_path / "a.xlsx")
    assert [row.cells for row in read_table(tmp_path / "a.xlsx", TableSettings())] == [{"text": "two\r\nlines"}]


@pytest.mark.parametrize(
    "replacement", [(b"<sheetView ", b'<sheetView odd="1" '), (b'"rId1"', b'"none"'), (b"<row", b"<")]
)
def test_read_table_rejects_corrupted_workbook(tmp_path, replacement):
    workbook = openpyxl.Workbook()
    workbook.active.append(["text"])
    workbook.save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as original, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as corrupted:
        for name in original.namelist():
            corrupted.writestr(
                name, original.read(name) if "rels" in name else original.read(name).replace(*replacement)
            )
    with pytest.raises(RnnhubError, match="b.xlsx is corrupt"):
        list(read_table(tmp_path / "b.xlsx", TableSettings()))


def test_row_location_is_its_first_line(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'text,label\r\n"a\r\n\r\n""b""",x\r\nc,y\r\n')
    rows = [(row.location, row.cells["text"]) for row in read_table(tmp_path / "a.csv", TableSettings())]
    assert rows == [("a.csv line 2", 'a\r\n\r\n"b"'), ("a.csv line 5", "c")]


@pytest.mark.parametrize("texts", [['"Great', "b", "c"], ['"Great', "b", 'at 6"'], ['"Great" he said', '"b"', "c"]])
def test_read_table_keeps_rows_after_unbalanced_tsv_quote(read_file, texts):
    rows = read_file("a.tsv", "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    assert [row["text"] for row in rows] == texts


def test_read_table_supports_long_fields_and_duplicate_names(read_file):
    assert read_file("a.csv", f"text,note,note\n{'a' * 10**6},b,c") == [
        {"text": "a" * 10**6, "note": "b", "note (2)": "c"}
    ]


def test_read_table_settings_override_detection(read_file):
    assert read_file("a.csv", "good,1\nbad,0\n", header=False) == [{"0": "good", "1": "1"}, {"0": "bad", "1": "0"}]
    assert read_file("a.csv", "by,me\na,b\nc,d\n", header=2) == [{"a": "c", "b": "d"}]
    assert read_file("a.csv", "a:b\nc,d:e\n", delimiter=":") == [{"a": "c,d", "b": "e"}]
    assert read_file("a.csv", 'text,label\n"a,b\n', quoted=False) == [{"text": '"a', "label": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,b\nc,d,e\n", "a.csv line 3 has 3 fields, but a.csv line 1 has 2"),
        ("a.csv", "text,label\na,b,c\nd,e,f\n", "a.csv line 2 has 3 fields"),
        ("a.csv", "text,label\na,b\nc\n", "a.csv line 3 has 1 field"),
        ("a.csv", 'text,label\n"a,b\nc,d\n', r"a.csv line 2 opens a quote.*data.quoted"),
        ("a.tsv", 'text\n"a\nb"\n', r"a.tsv line 2 opens a quote.*data.quoted"),
        ("a.jsonl", '{"a": 1}\n{"a": \n', "a.jsonl line 2 is not valid JSON"),
        ("a.json", '[\n{"a": 1},\noops]', "a.json line 3 is not valid JSON"),
        ("a.json", "[1]", "a.json item 1 is not a JSON object"),
        ("a.xlsx", CSV, "not an xlsx file"),
        ("a.parquet", CSV, "not a Parquet file"),
        ("a.xls", CSV, "Save a.xls as .xlsx"),
    ],
)
def test_read_table_reports_location_of_error(read_file, name, content, message):
    with pytest.raises(RnnhubError, match=message):
        read_file(name, content)


def test_find_column_normalizes_names_and_rejects_ambiguity():
    candidates = ["label", "class", "topic"]
    assert find_column(["id", " Class "], None, candidates, "data.x") == " Class "
    assert find_column(["topic", "LABEL"], None, candidates, "data.x") == "LABEL"
    assert find_column(["My Label", "label"], "my_label", candidates, "data.x") == "My Label"
    for columns in (["class", "topic"], ["label", "label (2)"], ["a", "b"]):
        with pytest.raises(RnnhubError, match=rf"'{columns[0]}', '.*data.x"):
            find_column(columns, None, candidates, "data.x")


@pytest.mark.parametrize("first", ["Loved it!", "the plot was thin", "很好。"])
def test_read_table_keeps_the_first_text_of_a_headerless_column(tmp_path, first):
    (path := tmp_path / "a.csv").write_text(f"{first}\nDull\n", "utf-8")
    rows = list(read_table(path, TextSettings()))
    assert [row.cells[find_text_column(row, None, "data.text_column")] for row in rows] == [first, "Dull"]


@pytest.mark.parametrize("first", ["remarks", "Loved it", "What did you think of it?"])
def test_read_table_refuses_an_ambiguous_first_row_of_one_column(tmp_path, first):
    (path := tmp_path / "a.csv").write_text(f"{first}\nDull\n")
    with pytest.raises(RnnhubError, match=r"line 1 .* data.header=1 .* data.header=false"):
        list(read_table(path, TextSettings()))
    for settings, expected in ({"header": False}, [first]), ({"header": 1}, []), ({"text_column": first}, []):
        assert [text for row in read_table(path, TextSettings(**settings)) for text in row.cells.values()] == [
            *expected,
            "Dull",
        ]


@given(st.lists(st.text('ab ,;|"\r\n\x85', max_size=8), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_read_table_round_trips_csv_module_output(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *((text, "x") for text in texts)])
    assert [row.cells["text"] for row in read_table(path, TableSettings())] == texts


@given(st.text('a1 ,;\t"\n\r\0[]{}:'), st.sampled_from(["a.csv", "a.tsv", "a.json"]), st.sampled_from([None, False, 2]))
def test_read_table_reads_or_rejects_any_text(read_file, content, name, header):
    assert read_file(name, '{"a": "1"}' if name == "a.json" else "a\n1\n") == [{"a": "1"}]
    with contextlib.suppress(RnnhubError):
        read_file(name, content, header=header)
