"""Temperature scaling (Guo et al. 2017), which calibrates a classifier's probabilities with one parameter."""

import torch
import torchmetrics
from torch import Tensor

TEMPERATURES = [2 ** (step / 16) for step in range(-32, 49)]  # from 1/4 to 8


class TemperatureSearch(torchmetrics.Metric):
    """A grid search, because sums of losses take constant memory and can be added across ranks."""

    full_state_update = False
    losses: Tensor  # (temperatures, 2): against the true labels, and against uniformly random labels
    row_count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("losses", torch.zeros(len(TEMPERATURES), 2, dtype=torch.float64), "sum")
        self.add_state("row_count", torch.zeros((), dtype=torch.int64), "sum")

    def update(self, logits: Tensor, targets: Tensor, multi_label: bool) -> None:
        """Add `logits` and their 0/1 `targets`, both (batch, labels)."""
        logits, targets = logits.cpu().double(), targets.cpu().double()
        if multi_label:  # each label is a binary classification
            logits, targets = torch.stack([logits, 0 * logits], -1), torch.stack([targets, 1 - targets], -1)
        for index, temperature in enumerate(TEMPERATURES):
            nll = -(logits / temperature).log_softmax(-1)
            self.losses[index] += torch.stack([(nll * targets).sum(), nll.mean(-1).sum()])
        self.row_count += len(logits)

    def compute(self) -> float:
        # Labels are smoothed as in Platt scaling, so that a few correct rows do not give probabilities of 1.
        smoothing = 2 / (self.row_count.item() + 2)
        return TEMPERATURES[int(((1 - smoothing) * self.losses[:, 0] + smoothing * self.losses[:, 1]).argmin())]
