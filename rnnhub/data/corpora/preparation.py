"""Conversion of a public source's files to the files of a corpus's splits."""

import base64
import itertools
import json
import re
import zipfile
from pathlib import Path

from rnnhub.data.corpora.entry import REPOSITORY_ARCHIVE
from rnnhub.data.corpora.splitting import (
    SPLITS,
    hash_text,
    join_lines,
    normalize_for_matching,
    read_corpus_lines,
    split_by_group,
)
from rnnhub.utils.errors import RnnhubError

_VERSE = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U0003ffff，。；！？]+")
_MIN_COUPLET_LENGTH = 10  # shorter sentences recur in unrelated poems
# The first ten hexadecimal digits of each sampled review's SHA-1, in the sample's order.
IMDB_SAMPLE = Path(__file__).with_name("imdb_sample.txt")
# In base64, two bits per labeled review, lowest first: 0 excludes it, and 1 to 3 is its split. The order is that
# of IMDB_DIRECTORIES, and within each that of the reviews' numbers.
IMDB_SUBSET = Path(__file__).with_name("imdb_subset.txt")
IMDB_DIRECTORIES, IMDB_DIRECTORY_SIZE = ("train/neg", "train/pos", "test/neg", "test/pos"), 12_500


def prepare_tiny_shakespeare(source: Path) -> dict[str, str]:
    text = (source / "input.txt").read_text("utf-8")
    return {"train.txt": text[:1_003_854], "validation.txt": text[1_003_854:1_059_623], "test.txt": text[1_059_623:]}


def prepare_tang_poems(source: Path) -> dict[str, str]:
    try:
        import opencc
    except ImportError:
        raise RnnhubError(
            "Preparing tang_poems needs OpenCC, for simplified characters: pip install opencc==1.4.2. "
            "Or set RNNHUB_DATA_DIR to a directory that contains tang_poems/."
        ) from None
    simplify = opencc.OpenCC("t2s").convert
    poems: dict[str, str] = {}
    for file in sorted(source.glob("[0-9]*.json")):
        for entry in json.loads(file.read_bytes()):
            if _VERSE.fullmatch(poem := simplify("".join(entry["paragraphs"]))):
                poems.setdefault(normalize_for_matching(poem), poem)

    def get_keys(poem: str) -> list[str]:
        return [poem, *(couplet for couplet in re.split("[。！？]", poem) if len(couplet) >= _MIN_COUPLET_LENGTH)]

    splits = split_by_group(list(poems.values()), get_keys, get_name=str, modulus=25)
    return {f"{split}.txt": join_lines(lines) for split, lines in splits.items()}


def prepare_tatoeba(source: Path) -> dict[str, str]:
    splits = split_by_group(
        read_corpus_lines(source, "cmn.txt"),
        get_keys=lambda line: map(normalize_for_matching, line.split("\t")[:2]),
        get_name=lambda line: line.partition("\t")[0],
        modulus=20,
    )
    return {f"{split}.tsv": join_lines(lines) for split, lines in splits.items()}


def prepare_imdb_unlabeled(source: Path) -> dict[str, str]:
    with zipfile.ZipFile(source / REPOSITORY_ARCHIVE) as archive:
        files = [name for name in archive.namelist() if re.search(r"/aclImdb/train/unsup/.+\.txt$", name)]
        reviews = {
            compute_review_id(text): text for name in files if (text := archive.read(name).decode().rstrip("\r\n"))
        }
    sample = IMDB_SAMPLE.read_text("ascii").split()
    if missing_count := sum(review_id not in reviews for review_id in sample):
        raise RnnhubError(
            f"The download of imdb_unlabelled lacks {missing_count:,} of its {len(sample):,} reviews. "
            "Set RNNHUB_DATA_DIR to a directory that contains imdb_unlabelled/train.txt, with one review per line."
        )
    return {"train.txt": join_lines(reviews[review_id] for review_id in sample)}


def prepare_imdb_subset(source: Path) -> dict[str, str]:
    codes = (byte >> shift & 3 for byte in base64.b64decode(IMDB_SUBSET.read_bytes()) for shift in (0, 2, 4, 6))
    review_keys = itertools.product(IMDB_DIRECTORIES, map(str, range(IMDB_DIRECTORY_SIZE)))
    pending_splits = {review_key: SPLITS[code - 1] for review_key, code in zip(review_keys, codes, strict=True) if code}
    rows: dict[str, list[dict[str, str]]] = {split: [] for split in SPLITS}
    with zipfile.ZipFile(source / REPOSITORY_ARCHIVE) as archive:
        for name in archive.namelist():
            match = re.search(r"/aclImdb/((\w+/(pos|neg))/(\d+)_\d+)\.txt$", name)
            if match and (split := pending_splits.pop((match[2], match[4]), None)):
                text = archive.read(name).decode().rstrip("\r\n")
                rows[split].append({"id": match[1], "label": match[3], "text": text})
    if pending_splits:
        raise RnnhubError(
            f"The download of imdb_subset lacks {len(pending_splits):,} of its reviews. "
            "Set RNNHUB_DATA_DIR to a directory that contains imdb_subset/, with a file for each split."
        )
    shuffled = {split: sorted(split_rows, key=lambda row: hash_text(row["id"])) for split, split_rows in rows.items()}
    return {f"{split}.jsonl": join_lines(map(json.dumps, split_rows)) for split, split_rows in shuffled.items()}


def compute_review_id(review: str) -> str:
    return f"{hash_text(review):040x}"[:10]
