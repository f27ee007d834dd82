"""`rnnhub finetune base-en` against TF-IDF with logistic regression, on corpora that base-en has not seen.

Run from the repository's root: python -m benchmarks.fine_tuning [ROWS...]
"""

import random
import re
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import rnnhub

CORPORA = ("sst2", "imdb_subset", "atis", "snips")


def load_table(corpus: str, split: str) -> pd.DataFrame:
    """Return texts and labels: whole sentences only for SST-2's training split, and intents for slot corpora."""
    if corpus in ("sst2", "imdb_subset"):
        rows = [(row.text, row.label) for row in rnnhub.ClassificationDataModule(corpus).iter_records(split)]
        if (corpus, split) == ("sst2", "train"):
            rows = [row for row in rows if re.fullmatch(r"[A-Z].*[.!?]", row[0])]
    else:
        rows = [(" ".join(row.words), row.intent) for row in rnnhub.TaggingDataModule(corpus).iter_records(split)]
    random.Random(0).shuffle(rows)
    return pd.DataFrame(rows, columns=["text", "label"])


def score_tfidf(train: pd.DataFrame, validation: pd.DataFrame) -> float:
    """Return the accuracy of word unigrams and bigrams, with the regularization that is best on `validation`."""
    models = (
        make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LogisticRegression(C=c, max_iter=300))
        for c in (1, 10, 100)
    )
    return max(model.fit(train.text, train.label).score(validation.text, validation.label) for model in models)


def score_finetuned(train: pd.DataFrame, validation: pd.DataFrame) -> float:
    with tempfile.TemporaryDirectory() as directory:
        train.to_csv(file := Path(directory, "train.csv"), index=False)
        rnnhub.finetune("base-en", file, out := Path(directory, "model"))
        predictions = [result["label"] for result in rnnhub.pipeline(out)(validation.text.tolist())]
    return (validation.label == predictions).mean()


def main() -> None:
    print("| corpus | rows | TF-IDF | base-en | seconds |\n" + "| --- " * 5 + "|")
    for corpus in CORPORA:
        rows, validation = load_table(corpus, "train"), load_table(corpus, "validation")
        for count in map(int, sys.argv[1:] or (200, 3000)):
            tfidf_accuracy, start = score_tfidf(rows[:count], validation), time.perf_counter()
            finetuned_accuracy, seconds = score_finetuned(rows[:count], validation), time.perf_counter() - start
            print(
                f"| {corpus} | {count:,} | {tfidf_accuracy:.1%} | {finetuned_accuracy:.1%} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
