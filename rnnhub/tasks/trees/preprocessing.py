"""The conversion of a tree's words, labels and structure to a model's inputs and targets."""

import itertools
from collections.abc import Sequence

import numpy as np

from rnnhub.data.formats.bracketed_trees import Node, escape_label
from rnnhub.text.tokenizer import Tokenizer


def tokenize_words(tokenizer: Tokenizer, sentences: list[list[str]]) -> list[tuple[list[int], list[int]]]:
    """Return each sentence's token ids, and the token count of each of its words."""
    unique_words = list(set(itertools.chain(*sentences)))
    word_to_ids = dict(zip(unique_words, tokenizer.encode_batch(unique_words), strict=True))
    rows = ([word_to_ids[word] for word in words] for words in sentences)
    return [(list(itertools.chain(*row)), list(map(len, row))) for row in rows]


def match_label(labels: Sequence[str], label: str) -> str:
    """Return the one of `labels` for a label in a tree, where "very positive" must be written very_positive."""
    matches = (candidate for candidate in labels if escape_label(candidate).casefold() == label.casefold())
    return label if label in labels else next(matches, label)


def compute_split_targets(nodes: list[Node]) -> np.ndarray:
    """Return the start, gap and end of each binary split, (words - 1, 3). Children are split off from the left."""
    splits = [(nodes[child].start, nodes[child].end, node.end) for node in nodes for child in node.children[:-1]]
    return np.array(splits, np.int32).reshape(-1, 3)
