import gzip
import subprocess
import sys

import pytest

from rnnhub import RnnhubError
from rnnhub.data.formats.files import read_lines


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", "好\n\nb\n".encode(), "utf-8"),
        ("a.txt", "\ufeff好\r\n\r\nb".encode(), "utf-8"),
        ("a.txt", "好\r\rb\r".encode(), "utf-8"),
        ("a.txt.gz", gzip.compress("好\n\nb\n".encode(), mtime=0), "utf-8"),
        ("a.txt", "好\n\nb\n".encode("gbk"), "gbk"),
        ("a.txt", "好\r\n\r\nb\r\n".encode("utf-16"), "utf-16"),
    ],
)
def test_read_lines_is_independent_of_encoding_newlines_and_compression(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    assert list(read_lines(tmp_path / name, encoding)) == [(1, "好"), (2, ""), (3, "b")]


def test_read_lines_keeps_unicode_separators_and_inner_bom(tmp_path):
    (tmp_path / "a").write_bytes("a\x85b\u2028c\x0cd\n\ufeffe\n".encode())
    assert list(read_lines(tmp_path / "a")) == [(1, "a\x85b\u2028c\x0cd"), (2, "\ufeffe")]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_read_lines_keeps_carriage_return_inside_line(tmp_path, ending):
    (tmp_path / "a").write_bytes(f"a\rb{ending}c\rd{ending}".encode())
    assert list(read_lines(tmp_path / "a")) == [(1, "a\rb"), (2, "c\rd")]


@pytest.mark.parametrize(
    ("name", "content", "encoding", "message"),
    [
        ("a.txt", b"fine\n" * 5000 + b"caf\xe9\n", "utf-8", r"a.txt line 5001 is not valid utf-8.*data.encoding"),
        ("a.txt", b"odd", "utf-16", "a.txt line 1 is not valid utf-16"),
        ("a.txt", b"a", "klingon", "Unknown encoding 'klingon' in data.encoding"),
        ("a.gz", b"plain", "utf-8", "a.gz is corrupt"),
        ("a.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], "utf-8", "a.gz is corrupt"),
    ],
    ids=["undecodable", "truncated", "encoding", "not-gzip", "cut-gzip"],
)
def test_read_lines_reports_cause_of_unreadable_content(tmp_path, name, content, encoding, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RnnhubError, match=message):
        list(read_lines(tmp_path / name, encoding))


def test_read_lines_rejects_missing_file_and_directory(tmp_path):
    with pytest.raises(RnnhubError, match=r"No such file: .*gone"):
        list(read_lines(tmp_path / "gone"))
    with pytest.raises(RnnhubError, match="is a directory"):
        list(read_lines(tmp_path))


def test_readers_import_no_heavy_library():
    code = "import sys; from rnnhub.data import sources; from rnnhub.data.readers import classification, tagging"
    code += "; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "lightning", "datasets", "pyarrow", "openpyxl", "huggingface_hub"} & set(loaded)
