"""Word and character error rates, as jiwer defines them."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torchmetrics
from torch import Tensor


def compute_edit_distance(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    """Compute the Levenshtein distance by the method of Myers (1999), with a column's deltas as bit vectors."""
    match_masks: dict[Hashable, int] = {}
    for index, item in enumerate(first):
        match_masks[item] = match_masks.get(item, 0) | 1 << index
    vertical_positive = column_mask = (1 << len(first)) - 1
    vertical_negative = 0
    for item in second:
        matches = match_masks.get(item, 0) | vertical_negative
        diagonal_zero = (((matches & vertical_positive) + vertical_positive) ^ vertical_positive) | matches
        horizontal_positive = (vertical_negative | ~(diagonal_zero | vertical_positive)) << 1 | 1
        horizontal_negative = (vertical_positive & diagonal_zero) << 1
        vertical_positive = (horizontal_negative | ~(diagonal_zero | horizontal_positive)) & column_mask
        vertical_negative = horizontal_positive & diagonal_zero & column_mask
    return len(second) + vertical_positive.bit_count() - vertical_negative.bit_count()


class ErrorRates(torchmetrics.Metric):
    full_state_update = False
    counts: Tensor  # word errors, words, character errors, characters, exact matches and rows
    losses: Tensor  # the sum, and its term count

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("counts", torch.zeros(6, dtype=torch.int64), "sum")
        self.add_state("losses", torch.zeros(2, dtype=torch.float64), "sum")

    def update(self, transcripts: Sequence[str], references: Sequence[str], loss: float, term_count: int) -> None:
        for transcript, reference in zip(transcripts, references, strict=True):
            words = compute_edit_distance(reference.split(), transcript.split()), len(reference.split())
            self.counts += torch.tensor(
                [*words, compute_edit_distance(reference, transcript), len(reference), transcript == reference, 1]
            )
        self.losses += torch.tensor([loss, term_count], dtype=torch.float64)

    def compute(self) -> dict[str, Any]:
        word_errors, words, character_errors, characters, exact, rows = self.counts.tolist()
        loss, term_count = self.losses.tolist()
        rates = {"wer": word_errors / max(1, words), "cer": character_errors / max(1, characters)}
        return rates | {"accuracy": exact / max(1, rows), "loss": loss / max(1, term_count), "rows": rows}
