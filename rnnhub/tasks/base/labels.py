"""Class probabilities in the format of transformers' text-classification pipeline."""

from collections.abc import Sequence

from torch import Tensor

from rnnhub.tasks.base.options import TopK
from rnnhub.tasks.base.pipeline import Record


def select_labels(probabilities: Tensor, names: Sequence[str], top_k: TopK) -> list[Record] | list[list[Record]]:
    """Return `rank_labels`, or for the default `top_k`, each row's most probable label without a list around it."""
    if top_k == "default":
        return [best for (best,) in rank_labels(probabilities, names, 1)]
    return rank_labels(probabilities, names, top_k)


def rank_labels(probabilities: Tensor, names: Sequence[str], count: int | None) -> list[list[Record]]:
    """Return the `count` most probable labels, or all if it is None, for each row of `probabilities` (rows, labels)."""
    scores, order = (t[:, :count].tolist() for t in probabilities.sort(descending=True, stable=True))
    return [
        [{"label": names[label], "score": score} for label, score in zip(*row, strict=True)]
        for row in zip(order, scores, strict=True)
    ]


def format_label_columns(result: Record | list[Record]) -> Record:
    labels = [result] if isinstance(result, dict) else result
    return {
        "label": "|".join(label["label"] for label in labels),
        "score": "|".join(f"{label['score']:.4f}" for label in labels),
    }
