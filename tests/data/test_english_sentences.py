import itertools

import pytest

from rnnhub.data.corpora import locate, sentences
from rnnhub.data.corpora.splitting import SPLITS, normalize_for_matching, read_corpus_lines
from tests.helpers import write_lines


def test_prepare_english_sentences_filters_and_deduplicates_by_split(tmp_path):
    prose = f"A heading\nIt was good. The <unk> ran. It was {'very ' * 20}long. Was it?"
    sources = {
        "train": (prose, "Hi.\t嗨。\tcredit\nIt was GOOD!\t好。\tcredit", "A  dog runs\n@@"),
        "validation": ("Was it! It is new.", "Go.\t走。\tcredit", "A dog runs."),
        "test": ("It is new. It is last.", "Hi!\t嗨！\tcredit", "A cat sits."),
    }
    for split, contents in sources.items():
        for suffix, content in zip(("txt", "tsv", "en"), contents, strict=True):
            write_lines(tmp_path / f"{split}.{suffix}", [content])
    assert {
        name: sorted(text.splitlines()) for name, text in sentences.prepare_english_sentences(*[tmp_path] * 3).items()
    } == {
        "train.txt": ["A dog runs", "Hi.", "It was GOOD!", "Was it?"],
        "validation.txt": ["Go.", "It is new."],
        "test.txt": ["A cat sits.", "It is last."],
    }


@pytest.mark.slow
def test_english_sentences_have_expected_sizes_and_no_duplicates(corpora):
    splits = [read_corpus_lines(locate("english_sentences"), f"{split}.txt") for split in SPLITS]
    assert [len(lines) for lines in splits] == [88_478, 2000, 2000]
    assert len({*map(normalize_for_matching, itertools.chain(*splits))}) == 92_478
