"""The joint metrics of slots and intents."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnhub.data.labels import NO_LABEL
from rnnhub.training.metrics import LabelMetrics, LabelPair

INTENT_METRICS = ("intent_accuracy", "sentence_accuracy")


class JointMetrics(LabelMetrics):
    """A sentence is correct if its intent and all its slots are. Both accuracies are over the rows with an intent."""

    sentence_counts: Tensor  # the counts with an intent, with the correct intent, and with everything correct

    def __init__(self, labels: Sequence[str], **options: Any) -> None:
        super().__init__(labels, **options)
        self.add_state("sentence_counts", torch.zeros(3, dtype=torch.int64), "sum")

    def update(self, rows: Sequence[Sequence[LabelPair]], loss: float, term_count: int) -> None:
        """Add rows whose last pair is the intent."""
        super().update([row[:-1] for row in rows], loss, term_count)
        matches = [[true == predicted for true, predicted in row] for row in rows if row[-1][0] != NO_LABEL]
        self.sentence_counts += torch.tensor([len(matches), sum(row[-1] for row in matches), sum(map(all, matches))])

    def compute(self) -> dict[str, Any]:
        row_count, *correct_counts = self.sentence_counts.tolist()
        return super().compute() | {
            name: count / row_count for name, count in zip(INTENT_METRICS, correct_counts, strict=True) if row_count
        }
