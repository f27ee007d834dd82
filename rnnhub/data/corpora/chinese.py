"""The corpora of the ChineseNlpCorpus collection, and their splits."""

import csv
import dataclasses
import io
import re
from pathlib import Path

from rnnhub.data.corpora.entry import Corpus, GitHubSource, derive_corpus
from rnnhub.data.corpora.splitting import SPLITS, assign_split, join_lines, normalize_for_matching, read_corpus_lines

_COLLECTION = "SophonPlus/ChineseNlpCorpus", "a0b781d72158bde242c0626c9e354d2b328865ff"
_MSRA_TEST_SEGMENTS = 4631
_HEADER = "label,review"


def _prepare_msra(source: Path) -> dict[str, str]:
    """Hold out whole blocks for validation, since adjacent segments come from one article and share its names."""
    segments = re.split(r"\n\s*\n", join_lines(read_corpus_lines(source, "dh_msra.txt")).strip())
    splits: dict[str, list[str]] = {"train": [], "validation": [], "test": segments[-_MSRA_TEST_SEGMENTS:]}
    for index, segment in enumerate(segments[:-_MSRA_TEST_SEGMENTS]):
        splits["validation" if index // 100 % 10 == 9 else "train"].append(segment)
    return {f"{split}.conll": "".join(f"{segment}\n\n" for segment in rows) for split, rows in splits.items()}


def _prepare_reviews(source: Path) -> dict[str, str]:
    files = {split: io.StringIO() for split in SPLITS}
    with (source / "reviews.csv").open(encoding="utf-8-sig", newline="") as table:
        for row in csv.DictReader(table):
            if row["review"].strip():
                csv.writer(files[assign_split(normalize_for_matching(row["review"]), 10)]).writerow(
                    [row["label"], row["review"]]
                )
    return {f"{split}.csv": f"{_HEADER}\n{file.getvalue()}" for split, file in files.items()}


def _concatenate_reviews(*sources: Path) -> dict[str, str]:
    names = [f"{split}.csv" for split in SPLITS]
    return {
        name: join_lines([_HEADER, *(row for source in sources for row in read_corpus_lines(source, name)[1:])])
        for name in names
    }


_HOTEL = Corpus(
    name="chnsenticorp_hotel",
    title="ChnSentiCorp hotel reviews",
    language="zh",
    credit="Tan Songbo, from Ctrip",
    terms="The source states no licence.",
    license="unknown",
    notes="The split is rnnhub's own, and reviews that differ only in punctuation are in one split.",
    source=GitHubSource(*_COLLECTION, {"reviews.csv": "datasets/ChnSentiCorp_htl_all/ChnSentiCorp_htl_all.csv"}),
    prepare=_prepare_reviews,
    class_names={"0": "negative", "1": "positive"},
)
_WAIMAI = dataclasses.replace(
    _HOTEL,
    name="waimai_10k",
    title="Waimai food delivery reviews",
    credit="collected by ChineseNlpCorpus, which names no author",
    source=GitHubSource(*_COLLECTION, {"reviews.csv": "datasets/waimai_10k/waimai_10k.csv"}),
)

CHINESE_CORPORA = (
    Corpus(
        name="msra_ner",
        title="MSRA Chinese named entities",
        language="zh",
        credit="Levow 2006",
        terms="The source states no licence.",
        license="unknown",
        hub_id="msra_ner",
        notes="The standard test text. Validation is every tenth block of 100 training segments. "
        "The source cuts sentences at 100 characters, and 1 test segment also occurs in the training split.",
        source=GitHubSource(*_COLLECTION, {"dh_msra.txt": "dh_msra.txt"}, archive="datasets/dh_msra/dh_msra.zip"),
        prepare=_prepare_msra,
    ),
    _HOTEL,
    _WAIMAI,
    derive_corpus(
        _HOTEL,
        _WAIMAI,
        name="chinese_reviews",
        title="Chinese hotel and food delivery reviews",
        prepare=_concatenate_reviews,
        class_names=_HOTEL.class_names,
        evaluate_per_source=True,
    ),
)
