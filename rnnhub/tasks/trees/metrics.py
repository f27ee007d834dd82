"""The metrics of a model for trees."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnhub.data.labels import NO_LABEL
from rnnhub.training.metrics import LabelMetrics, LabelPair

RATE_METRICS = ("accuracy", "raw_text_accuracy", "node_accuracy", "phrase_recall")


class TreeMetrics(LabelMetrics):
    """The label metrics of the roots of the given trees, and each of `RATE_METRICS` that the data defines."""

    outcome_counts: Tensor  # (rates, 2): the correct and the total count

    def __init__(self, labels: Sequence[str], **options: Any) -> None:
        super().__init__(labels, **options)
        self.add_state("outcome_counts", torch.zeros(len(RATE_METRICS), 2, dtype=torch.int64), "sum")

    def update(self, rows: Sequence[Sequence[LabelPair]], loss: float, term_count: int) -> None:
        """Add rows that have a pair for each node of a tree, with the root's last."""
        super().update([[row[-1]] if row[-1][0] != NO_LABEL else [] for row in rows], loss, term_count)
        self.add_outcomes("accuracy", (true == predicted for *_, (true, predicted) in rows if true != NO_LABEL))
        self.add_outcomes(
            "node_accuracy", (true == predicted for row in rows for true, predicted in row if true != NO_LABEL)
        )

    def add_outcomes(self, name: str, outcomes: Iterable[bool]) -> None:
        outcomes = list(outcomes)
        self.outcome_counts[RATE_METRICS.index(name)] += torch.tensor([sum(outcomes), len(outcomes)])

    def compute(self) -> dict[str, Any]:
        outcome_counts = zip(RATE_METRICS, self.outcome_counts.tolist(), strict=True)
        return super().compute() | {name: correct / count for name, (correct, count) in outcome_counts if count}
