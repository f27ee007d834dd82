import itertools
import pickle
import subprocess
import sys

import datasets
import pytest

from rnnhub import RnnhubError
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.sources import open_splits


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: pytest.fail("asked the Hub"))


@pytest.fixture
def write_files(tmp_path):
    def write_files(*names, content=None):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content or f"text\n{name}\n")

    return write_files


def read_split_texts(source):
    split_sources = open_splits(source).items()
    return {
        split: [row.cells["text"] for row in split_source.iter_rows(TableSettings())]
        for split, split_source in split_sources
    }


def make_review_dataset(labels=(1, 0)):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"]))
    return datasets.Dataset.from_dict({"text": ["good", "bad"], "label": labels}, features)


def test_open_splits_treats_file_as_training_split(write_files, tmp_path):
    write_files("test.csv")
    assert read_split_texts("test.csv") == {"train": ["test.csv"]}
    assert open_splits(tmp_path / "test.csv")["train"].name == "test.csv"


def test_open_splits_finds_splits_in_directory(write_files, caplog):
    write_files(
        "d/en-train.csv", "d/Dev.csv", "d/test/a.csv", "d/test/b.csv", "d/README.md", "d/.train.csv", "d/latest.csv"
    )
    assert read_split_texts("d") == {
        "train": ["d/en-train.csv"],
        "validation": ["d/Dev.csv"],
        "test": ["d/test/a.csv", "d/test/b.csv"],
    }
    assert "Skipping latest.csv of d" in caplog.text


def test_open_splits_joins_shards_and_rejects_ambiguous_files(write_files):
    write_files("d/train-0-of-2.csv", "d/train-1-of-2.csv", "e/train.csv", "e/train_old.csv")
    assert read_split_texts("d") == {"train": ["d/train-0-of-2.csv", "d/train-1-of-2.csv"]}
    with pytest.raises(RnnhubError, match=r"train.csv, train_old.csv"):
        open_splits("e")


@pytest.mark.parametrize("source", ["d", "d/train.seq.in"])
def test_open_splits_joins_parallel_files(write_files, source):
    write_files("d/train.seq.in", content="a b\n")
    write_files("d/train.seq.out", content="O O\n\n")
    (row,) = open_splits(source)["train"].iter_rows(TableSettings())
    assert row.cells == {"text": "a b", "tags": "O O"}


def test_open_splits_joins_translations_and_reports_extra_test_sets(write_files, caplog):
    stems = ("train", "test", "test2017", "test_mscoco")
    for stem, language in itertools.product(stems, ["de", "en"]):
        write_files(f"d/{stem}.{language}", content=f"{stem} {language}")
    split_sources = open_splits("d")
    assert {
        split: [row.cells for row in split_source.iter_rows(TableSettings())]
        for split, split_source in split_sources.items()
    } == {split: [{"de": f"{split} de", "en": f"{split} en"}] for split in ("train", "test")}
    assert "Skipping test2017.de, test2017.en, test_mscoco.de, test_mscoco.en" in caplog.text


@pytest.mark.parametrize("names", ["test1.de test1.en test2.de test2.en", "train.csv train.tsv", "train.de train2.en"])
def test_open_splits_rejects_ambiguous_translation_files(write_files, names):
    write_files(*(f"d/{name}" for name in names.split()))
    with pytest.raises(RnnhubError, match="could be any of"):
        open_splits("d")


def test_open_splits_allows_class_named_dev(write_files):
    write_files("d/dev/1.txt", "d/sales/1.txt")
    assert [row.cells["label"] for row in open_splits("d")["train"].iter_rows(TableSettings())] == ["dev", "sales"]


def test_open_splits_accepts_mapping_of_splits(write_files):
    write_files("a.csv", "d/train.csv", "d/test.csv")
    source = {"train": make_review_dataset(), "dev": "a.csv", "test": "d"}
    assert read_split_texts(source) == {"train": ["good", "bad"], "validation": ["a.csv"], "test": ["d/test.csv"]}
    with pytest.raises(RnnhubError, match="Did you mean 'train'"):
        open_splits({"trian": "a.csv"})
    with pytest.raises(RnnhubError, match="d has no validation split"):
        open_splits({"validation": "d"})


def test_open_splits_prefers_catalog_corpus_to_local_directory(write_files, monkeypatch):
    write_files("wnut17/train.csv", "copies/wnut17/train.csv")
    monkeypatch.setenv("RNNHUB_DATA_DIR", "copies")
    assert read_split_texts("wnut17") == {"train": ["copies/wnut17/train.csv"]}
    assert read_split_texts("./wnut17") == {"train": ["wnut17/train.csv"]}


@pytest.mark.parametrize("source", ["d/trian", "dta/train.csv", "./a/b", "a/b/c", "conll", ""])
def test_open_splits_does_not_query_hub_for_mistyped_path(write_files, source):
    write_files("d/train.csv")
    with pytest.raises(RnnhubError, match="No such file or directory"):
        open_splits(source)


def test_open_splits_loads_hub_id(monkeypatch):
    def load_dataset(repo, config, revision):
        assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
        if (repo, config, revision) != ("owner/reviews", "en", "v1"):
            raise FileNotFoundError("not there\nmore detail")
        return datasets.DatasetDict(
            train=make_review_dataset(), dev=make_review_dataset(), unsupervised=make_review_dataset()
        )

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert list(open_splits("owner/reviews@v1", config="en")) == ["train", "validation"]
    with pytest.raises(RnnhubError, match=r"No such file or directory: 'owner/other'.*Hub: not there.$"):
        open_splits("owner/other")


def test_open_splits_maps_class_indices_to_names_in_every_storage_format():
    make_review_dataset().to_parquet("a.parquet")
    make_review_dataset().save_to_disk("saved")
    stream = datasets.IterableDatasetDict(train=make_review_dataset().to_iterable_dataset())
    for source in [make_review_dataset(), make_review_dataset().with_format("numpy"), stream, "a.parquet", "saved"]:
        split_source = pickle.loads(pickle.dumps(open_splits(source)["train"]))
        assert [row.cells["label"] for row in split_source.iter_rows(TableSettings())] == ["pos", "neg"]


def test_fingerprint_depends_on_data(write_files, tmp_path):
    def compute_fingerprints(labels):
        sources = [
            "a.csv",
            "classes",
            "parallel",
            make_review_dataset(labels),
            make_review_dataset(labels).to_iterable_dataset(),
        ]
        return [open_splits(source)["train"].compute_fingerprint() for source in sources]

    write_files("a.csv", "classes/pos/1.txt", "parallel/seq.in", "parallel/seq.out")
    before = compute_fingerprints([1, 0])
    assert compute_fingerprints([1, 0]) == before
    code = "from rnnhub.data.sources import open_splits; print(open_splits('a.csv')['train'].compute_fingerprint())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == before[0]

    write_files("a.csv", "parallel/seq.out", content="text\nb.csv\n")
    (tmp_path / "classes/pos").rename(tmp_path / "classes/neg")
    assert not set(compute_fingerprints([0, 1])) & set(before)


def test_open_splits_rejects_unsupported_sources(write_files, tmp_path):
    (tmp_path / "empty").mkdir()
    write_files("d/data/train.csv")
    for source, message in [("empty", "holds no data"), ("d", "train.csv is a table"), ([1], "from a list")]:
        with pytest.raises(RnnhubError, match=message):
            open_splits(source)
