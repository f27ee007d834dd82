import gzip
import itertools

import datasets
import pytest

from rnnhub.data.columns import warn_once
from rnnhub.data.readers.translation import PairSettings, expand_parallel_files, read_pairs
from rnnhub.data.sources import open_splits
from rnnhub.utils.errors import RnnhubError
from tests.helpers import write_csv, write_jsonl, write_lines

PAIRS = [("Ein Hund, der rennt.", "A dog that runs."), ('"Nein", sagt er.', '"No," he says.'), ("NA", "null")]
DE_EN = {"source_language": "de", "target_language": "en"}
NESTED = [{"id": n, "translation": {"en": en, "de": de}} for n, (de, en) in enumerate(PAIRS)]
CHINESE = ["Hi.\t嗨。\tCC-BY 2.0", "Tom ran.\tTom跑了。\tCC-BY 2.0"]


def read_pair_texts(source, split="train", **settings):
    return [
        pair[1:] for pair in read_pairs(open_splits(expand_parallel_files(source))[split], PairSettings(**settings))
    ]


def write_parallel(directory, stem, pairs=PAIRS):
    german, english = zip(*pairs, strict=True)
    (directory / f"{stem}.en.gz").write_bytes(gzip.compress("\r\n".join(english).encode("utf-8-sig")))
    return write_lines(directory / f"{stem}.de", german)


def write_texts(directory, pattern):
    for language, lines in zip(("de", "en"), zip(*PAIRS, strict=True), strict=True):
        path = write_lines(directory / pattern.format(language), lines)
    return path


SOURCE_FORMATS = {
    "one of two languages": lambda directory: write_texts(directory, "{}.txt"),
    "a folder of languages": lambda directory: write_texts(directory, "{}.txt").parent,
    "a split's languages": lambda directory: write_texts(directory, "train_{}.txt").parent,
    "regions": lambda directory: write_csv(
        directory / "a.csv", [(0, *pair) for pair in PAIRS], ["de_id", "de-DE", "en_US"]
    ),
    "one of two files": lambda directory: write_parallel(directory, "news.de-en"),
    "a folder of two": lambda directory: write_parallel(directory, "news").parent,
    "a folder of splits": lambda directory: write_parallel(directory, "train").parent,
    "codes": lambda directory: write_csv(directory / "a.csv", [pair[::-1] for pair in PAIRS], ["EN", "DE"]),
    "names": lambda directory: write_csv(directory / "a.csv", PAIRS, ["Deutsch", "English"]),
    "roles": lambda directory: write_lines(directory / "a.tsv", map("\t".join, [("source", "target"), *PAIRS])),
    "flat": lambda directory: write_jsonl(directory / "a.jsonl", [row["translation"] for row in NESTED]),
    "nested": lambda directory: write_jsonl(directory / "a.jsonl", NESTED),
    "datasets": lambda _: datasets.Dataset.from_list(NESTED).cast_column(
        "translation", datasets.Translation(["de", "en"])
    ),
}


@pytest.mark.parametrize("source_format", SOURCE_FORMATS)
def test_read_pairs_matches_across_formats(tmp_path, source_format):
    source = SOURCE_FORMATS[source_format](tmp_path)
    assert read_pair_texts(source, **DE_EN) == PAIRS
    if source_format != "roles":
        assert read_pair_texts(source, source_language="en", target_language="de") == [pair[::-1] for pair in PAIRS]
        with pytest.raises(RnnhubError, match="Cannot tell what to translate: .* data.source_language"):
            read_pair_texts(source)
        with pytest.raises(RnnhubError, match="from de to fr"):
            read_pair_texts(source, source_language="de", target_language="fr")


def test_read_pairs_infers_second_of_two_columns(tmp_path):
    path = write_parallel(tmp_path, "train")
    assert read_pair_texts(path, source_language="de") == read_pair_texts(path, target_column="en") == PAIRS
    with pytest.raises(RnnhubError, match="are both 'de'"):
        read_pair_texts(path, source_language="de", target_language="de")


def test_read_pairs_keeps_first_row_without_header(tmp_path):
    path = write_lines(tmp_path / "a.txt", (f"{en}\t{de}\tCC-BY" for de, en in PAIRS))
    assert read_pair_texts(path, source_column=1, target_column=0) == PAIRS
    with pytest.raises(RnnhubError, match="data.source_column=0"):
        read_pair_texts(path, **DE_EN)


def test_read_pairs_detects_and_reports_chinese_column(tmp_path, caplog):
    warn_once.cache_clear()
    path, languages = write_lines(tmp_path / "a.tsv", CHINESE), {"source_language": "zh", "target_language": "en"}
    assert read_pair_texts(path, **languages) == [("嗨。", "Hi."), ("Tom跑了。", "Tom ran.")]
    assert "column 1 is translated to 0" in caplog.text
    assert read_pair_texts(path, source_language="en", target_language="zh")[0] == ("Hi.", "嗨。")
    for header in ("French\t中文\tnote", "foo\tbar\tnote"):
        with pytest.raises(RnnhubError, match="Cannot tell"):
            read_pair_texts(write_lines(path, [header, *CHINESE]), **languages)


def test_read_pairs_ignores_third_text_column_only_if_license(tmp_path):
    path, languages = tmp_path / "a.tsv", {"source_language": "zh", "target_language": "en"}
    for columns in itertools.permutations([("Hi.", "Run!"), ("嗨。", "跑！"), ("CC-BY 2.0 (France)", "CC0"), "12"]):
        write_lines(path, map("\t".join, zip(*columns, strict=True)))
        assert read_pair_texts(path, **languages) == [("嗨。", "Hi."), ("跑！", "Run!")]
    for credit in "Attribution: #538123", "Licence: cc by 2.0":
        write_lines(path, ["Greetings", "", f"{credit}\tHi.\t嗨。", f"{credit}\tRun!\t跑！"])
        assert read_pair_texts(path, **languages) == [("嗨。", "Hi."), ("跑！", "Run!")]
    with pytest.raises(RnnhubError, match="data.source_column=0"):
        read_pair_texts(write_lines(path, ["嗨。\tby Tom\tHi.", "跑！\tby Ann\tRun!"]), **languages)


def test_parallel_splits_are_found_by_name_and_extras_reported(tmp_path, caplog):
    for stem, pair in zip(("train", "val", "test"), PAIRS, strict=True):
        write_parallel(tmp_path, stem, [pair])
    extra = write_parallel(tmp_path, "test2017")
    assert [read_pair_texts(tmp_path, split, **DE_EN) for split in ("train", "validation", "test")] == [
        [pair] for pair in PAIRS
    ]
    assert "Skipping test2017.de, test2017.en.gz" in caplog.text
    assert read_pair_texts({"test": extra}, "test", **DE_EN) == PAIRS
    write_parallel(tmp_path, "dev")
    with pytest.raises(RnnhubError, match="validation could be any of dev.de, dev.en.gz, val.de"):
        read_pair_texts(tmp_path, **DE_EN)


def test_expand_parallel_files_selects_only_matching_files(tmp_path):
    path = write_parallel(tmp_path, "News")
    for other in ("News.pdf", "News.txt", "News.csv", "News.de.bak", "other.de"):
        write_lines(tmp_path / other, ["x"])
    assert read_pair_texts(path, **DE_EN) == PAIRS
    write_lines(tmp_path / "News.en", ["x"])
    with pytest.raises(RnnhubError, match="could be any of News.de, News.en, News.en.gz"):
        read_pair_texts(path, **DE_EN)


def test_catalog_corpora_are_read_without_warnings(tmp_path, monkeypatch, caplog):
    warn_once.cache_clear()
    monkeypatch.setenv("RNNHUB_DATA_DIR", str(tmp_path))
    for directory in ("multi30k", "tatoeba_cmn_eng"):
        (tmp_path / directory).mkdir()
    for stem in ("train", "test", "test2017", "test_mscoco"):
        write_parallel(tmp_path / "multi30k", stem)
    write_lines(tmp_path / "tatoeba_cmn_eng/train.tsv", CHINESE)
    assert read_pair_texts("multi30k", "test", **DE_EN) == PAIRS
    assert read_pair_texts("tatoeba", source_language="zh", target_language="en") == [
        ("嗨。", "Hi."),
        ("Tom跑了。", "Tom ran."),
    ]
    assert not caplog.text


def test_parallel_files_keep_lines_intact_and_require_equal_counts(tmp_path):
    pairs = [("ein\tHund\x85", 'a "dog'), ("", "lonely"), ("Katze", "cat")]
    path = write_parallel(tmp_path, "train", pairs)
    assert read_pair_texts(path, **DE_EN) == pairs
    write_lines(path, ["Hund", "Maus"])
    with pytest.raises(RnnhubError, match="train line 3 is missing from train.de"):
        read_pair_texts(path, **DE_EN)
