"""Short English sentences from four domains: conversation, captions, encyclopedia articles and film reviews."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rnnhub.data.corpora.entry import Corpus, derive_corpus
from rnnhub.data.corpora.splitting import SPLITS, hash_text, join_lines, normalize_for_matching, read_corpus_lines
from rnnhub.text.sentences import split_sentences

MAX_CHARACTERS = 80
HELD_OUT_COUNT = 2000  # sentences in each of validation and test
_COMPLETE_SENTENCE = re.compile(r"[A-Z][^<>]* [^<>]*[.!?]")  # excludes headings, fragments and WikiText's <unk>


def build_corpus_entry(corpora: Mapping[str, Corpus]) -> Corpus:
    corpus = derive_corpus(
        *(corpora[name] for name in ("english_prose", "tatoeba", "multi30k")),
        name="english_sentences",
        title="Short English sentences",
        notes="",
        prepare=prepare_english_sentences,
    )
    return dataclasses.replace(  # the sources' notes describe content that is dropped
        corpus,
        notes=f"Sentences of up to {MAX_CHARACTERS} characters from Wikipedia, film reviews, Tatoeba and Multi30k's "
        "captions. Each split is drawn from the same split of its sources, and no sentence occurs twice, "
        "ignoring case and punctuation.",
    )


def prepare_english_sentences(prose: Path, tatoeba: Path, multi30k: Path) -> dict[str, str]:
    files, seen = {}, set[str]()
    for split in SPLITS:
        texts = [
            *_iter_complete_sentences(read_corpus_lines(prose, f"{split}.txt")),
            *(line.partition("\t")[0] for line in read_corpus_lines(tatoeba, f"{split}.tsv")),
            *read_corpus_lines(multi30k, f"{split}.en"),
        ]
        short_texts = {
            normalize_for_matching(text): " ".join(text.split()) for text in texts if len(text) <= MAX_CHARACTERS
        }
        unseen_texts = sorted((text for key, text in short_texts.items() if key and key not in seen), key=hash_text)
        files[f"{split}.txt"] = join_lines(unseen_texts if split == "train" else unseen_texts[:HELD_OUT_COUNT])
        seen.update(short_texts)
    return files


def _iter_complete_sentences(paragraphs: list[str]) -> Iterator[str]:
    return (
        text for paragraph in paragraphs for text in split_sentences(paragraph) if _COMPLETE_SENTENCE.fullmatch(text)
    )
