"""Intent accuracy of a linear probe on an autoencoder's vectors, on SNIPS, against two baselines.

Run from the repository's root: python -m benchmarks.autoencoding [MODEL]
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import rnnhub
from rnnhub.data.corpora import locate
from rnnhub.data.corpora.splitting import SPLITS, read_corpus_lines

INVERSE_REGULARIZATION_STRENGTHS = (0.01, 0.1, 1.0)


def average_embeddings(model: Any, texts: list[str]) -> np.ndarray:
    table = model.encoder.embedding.weight.numpy(force=True)
    return np.stack([table[ids[:-1]].mean(0) for ids in model.tokenizer.encode_sentences(texts)])


def fit_linear_probe(encode: Callable[[list[str]], np.ndarray]) -> tuple[int, float, float]:
    """Return the feature size, and the validation and test accuracy of the best classifier on validation."""
    directory = locate("snips")
    train, validation, test = (
        (encode(read_corpus_lines(directory, f"{split}.seq.in")), read_corpus_lines(directory, f"{split}.label"))
        for split in SPLITS
    )
    classifiers = (
        make_pipeline(StandardScaler(), LogisticRegression(C=inverse, max_iter=1000)).fit(*train)
        for inverse in INVERSE_REGULARIZATION_STRENGTHS
    )
    best = max(classifiers, key=lambda classifier: classifier.score(*validation))
    return train[0].shape[1], best.score(*validation), best.score(*test)


def main(name: str = "autoencoder-en") -> None:
    model = rnnhub.from_pretrained(name)
    torch.manual_seed(0)
    encoders = {
        "the autoencoder's vector": rnnhub.pipeline(model).encode,
        "the mean of its token embeddings": functools.partial(average_embeddings, model),
        "the same encoder, untrained": rnnhub.pipeline(type(model)(model.config, model.tokenizer)).encode,
    }
    print("| features | size | validation accuracy | test accuracy |\n| --- | --- | --- | --- |")
    for label, encode in encoders.items():
        size, validation, test = fit_linear_probe(encode)
        print(f"| {label} | {size} | {100 * validation:.1f} | {100 * test:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
