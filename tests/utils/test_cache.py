import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rnnhub.utils import checksums
from rnnhub.utils.atomic import write_atomically
from rnnhub.utils.cache import ENTRY_MARKER, MAX_UNUSED_DAYS, get_cache_entry, get_expiring_cache_entry
from rnnhub.utils.temporary import create_temporary_directory
from tests.corruption import zero_block


def test_cache_evicts_only_expired_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path))

    def get_entry(key, days=0):
        directory = get_expiring_cache_entry("data", key, lambda directory: (directory / "rows").write_text(key))
        os.utime(directory, (time.time() - days * 86_400,) * 2) if days else None
        return directory

    old, recent, used = get_entry("old"), get_entry("recent"), get_entry("used")
    for key, days in [
        ("old", MAX_UNUSED_DAYS + 1),
        ("recent", MAX_UNUSED_DAYS - 1),
        ("used", MAX_UNUSED_DAYS + 1),
        ("used", 0),
    ]:
        get_entry(key, days)
    new = get_entry("new")
    assert set(old.parent.glob("*/")) == {recent, used, new}
    assert (get_entry("old") / "rows").read_text() == "old"


def test_get_cache_entry_populates_once_and_atomically(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path))
    populated_directories = []

    def fail_midway(directory):
        (directory / "half").touch()
        raise ConnectionError

    def populate_entry(directory):
        populated_directories.append(directory)
        time.sleep(0.05)  # so that the other threads request the entry concurrently
        (directory / "whole").touch()

    with pytest.raises(ConnectionError):
        get_cache_entry("corpora", "key", fail_midway)
    with ThreadPoolExecutor(4) as pool:
        listings = pool.map(
            lambda key: [path.name for path in get_cache_entry("corpora", key, populate_entry).glob("[!.]*")],
            ["key"] * 4,
        )
    assert (list(listings), len(populated_directories)) == ([["whole"]] * 4, 1)


def test_unwritable_cache_falls_back_to_temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path / "file" / "cache"))
    directory = get_expiring_cache_entry("data", "key", lambda directory: (directory / "rows").write_text("3"))
    assert (directory / "rows").read_text() == "3"


def write_rows(directory):
    (directory / "rows").write_text("12345678")


def test_pruning_keeps_unmarked_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path))
    entry = get_expiring_cache_entry("data", "expired", write_rows)
    user_directories = [entry.with_name(name) for name in ("my_corpus", "0123456789abcdef0123", "notes.draft")]
    for directory in user_directories:
        directory.mkdir()
        write_rows(directory)
    user_directories.append(shutil.copytree(entry, entry.with_name("backup")))
    for directory in [entry, *user_directories]:
        os.utime(directory, (0, 0))
    get_expiring_cache_entry("data", "new", write_rows)
    assert not list(entry.parent.glob("expired*"))
    assert all((directory / "rows").read_text() == "12345678" for directory in user_directories)


@pytest.mark.parametrize("timestamp_resolution", [-1, 3600], ids=["old", "recent"])
@pytest.mark.parametrize("corrupt", [zero_block, os.unlink, lambda path: os.truncate(path, 4)])
@pytest.mark.parametrize("name", ["rows", ENTRY_MARKER])
def test_get_cache_entry_rebuilds_corrupt_entry(tmp_path, monkeypatch, name, corrupt, timestamp_resolution):
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path))
    monkeypatch.setattr(checksums, "TIMESTAMP_RESOLUTION_SECONDS", timestamp_resolution)
    entry = get_cache_entry("teacher", "key", write_rows)
    os.utime(entry / name, (0, 0))  # so that the corruption changes the timestamp, however soon it follows
    assert get_cache_entry("teacher", "key", pytest.fail) == entry
    corrupt(entry / name)
    assert (get_cache_entry("teacher", "key", write_rows) / "rows").read_text() == "12345678"
    assert get_cache_entry("teacher", "key", pytest.fail) == entry


KILLED_WRITER = """
import os, sys
from pathlib import Path
from rnnhub.utils import atomic, cache, temporary

def write_and_exit(directory):
    (directory / "partial").touch()
    with atomic.write_atomically(Path(sys.argv[1], "file")) as path, temporary.create_temporary_directory() as scratch:
        path.touch()
        (scratch / "partial").touch()
        os._exit(9)

cache.get_cache_entry("data", "killed", write_and_exit)
"""


def test_next_write_removes_temporary_files_of_killed_process(tmp_path, monkeypatch):
    for name in ("output", "system"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "system"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "output"], check=False).returncode == 9
    assert len(list(tmp_path.rglob(".rnnhub-tmp-*"))) == 3

    get_cache_entry("data", "another key", write_rows)
    with write_atomically(tmp_path / "output" / "another file") as path, create_temporary_directory():
        path.touch()
    assert not list(tmp_path.rglob(".rnnhub-tmp-*"))


def test_write_atomically_keeps_temporary_file_of_running_writer(tmp_path):
    with write_atomically(tmp_path / "file") as first:
        first.write_text("first")
        with write_atomically(tmp_path / "file") as second:
            second.write_text("second")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]
