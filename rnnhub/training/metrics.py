"""Metrics whose states are counts and sums, so that their values do not depend on the world size."""

from collections.abc import Sequence
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from rnnhub.data.labels import NO_LABEL

NO_LABEL_NAME = "(none)"

LabelPair = tuple[int, int]  # a true label and the predicted one


class LabelMetrics(torchmetrics.Metric):
    """Precision, recall and F1 of labeled items (texts, words or entities), from their confusion matrix."""

    full_state_update = False
    confusion: Tensor  # (true, predicted), with a last row and column for NO_LABEL
    totals: Tensor  # the loss, its term count, the exactly matched rows, and the rows

    def __init__(self, labels: Sequence[str], **options: Any) -> None:
        super().__init__(**options)
        self.labels = list(labels)
        self.add_state("confusion", torch.zeros(len(labels) + 1, len(labels) + 1, dtype=torch.int64), "sum")
        self.add_state("totals", torch.zeros(4, dtype=torch.float64), "sum")

    def update(self, rows: Sequence[Sequence[LabelPair]], loss: float, term_count: int) -> None:
        """Add each example's pairs, and their loss, summed over `term_count` terms."""
        pairs = torch.tensor([pair for row in rows for pair in row], dtype=torch.int64).reshape(-1, 2)
        self.confusion.index_put_((pairs[:, 0], pairs[:, 1]), torch.ones((), dtype=torch.int64), accumulate=True)
        exact_count = sum(all(true == predicted for true, predicted in row) for row in rows)
        self.totals += torch.tensor([loss, term_count, exact_count, len(rows)], dtype=torch.float64)

    def subtract_rows(self, row_count: int) -> None:
        """Discount examples that continue another example's row. "exact_match" is then undefined."""
        self.totals[3] -= row_count

    def compute(self) -> dict[str, Any]:
        loss, term_count, exact_count, row_count = self.totals.tolist()
        confusion = self.confusion.cpu()
        counts = torch.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)])
        correct, true, predicted = counts[:, :-1].tolist()
        present = [index for index in range(len(self.labels)) if true[index] or predicted[index]]
        labels = {
            self.labels[i]: _compute_rates(correct[i], true[i], predicted[i]) | {"support": true[i]} for i in present
        }
        reported = present + [NO_LABEL] * bool(confusion[NO_LABEL].any() or confusion[:, NO_LABEL].any())
        return _compute_rates(sum(correct), sum(true), sum(predicted)) | {
            "macro_f1": sum(label["f1"] for label in labels.values()) / max(1, len(labels)),
            "exact_match": exact_count / max(1, row_count),
            "loss": loss / max(1, term_count),
            "rows": int(row_count),
            "labels": labels,
            "confusion": {
                "labels": [[*self.labels, NO_LABEL_NAME][index] for index in reported],
                "counts": confusion[reported][:, reported].tolist(),
            },
        }


class RegressionMetrics(torchmetrics.Metric):
    """The errors of a model and of a naive baseline in numeric columns. NaN targets are ignored."""

    full_state_update = False
    sums: Tensor  # (5, columns): the observation count, and the squared and absolute errors of model and baseline
    totals: Tensor  # the loss and the rows

    def __init__(self, names: Sequence[str], scales: Sequence[float], **options: Any) -> None:
        """`scales` converts each column's errors to its original unit."""
        super().__init__(**options)
        self.names, self.scales = list(names), list(scales)
        self.add_state("sums", torch.zeros(5, len(names), dtype=torch.float64), "sum")
        self.add_state("totals", torch.zeros(2, dtype=torch.float64), "sum")

    def update(self, targets: Tensor, predicted: Tensor, naive: Tensor, loss: float) -> None:
        """Add tensors of shape (batch, ..., columns). `loss` is summed over the observations."""
        observed = ~targets.isnan().cpu()
        errors, naive_errors = ((values - targets).cpu().double().where(observed, 0) for values in (predicted, naive))
        statistics = torch.stack([observed, errors.square(), errors.abs(), naive_errors.square(), naive_errors.abs()])
        self.sums += statistics.flatten(1, -2).sum(1)
        self.totals += torch.tensor([loss, len(targets)], dtype=torch.float64)

    def compute(self) -> dict[str, Any]:
        count, *sums = self.sums.sum(1).tolist()
        loss, row_count = self.totals.tolist()
        means = zip(("mse", "mae", "naive_mse", "naive_mae", "loss"), [*sums, loss], strict=True)
        column_sums = zip(self.names, self.scales, self.sums.T.tolist(), strict=True)
        columns = {
            name: {"rmse": scale * (squared / n) ** 0.5, "mae": scale * absolute / n, "support": int(n)}
            for name, scale, (n, squared, absolute, *_) in column_sums
            if n
        }
        return {name: total / max(1, count) for name, total in means} | {"rows": int(row_count), "columns": columns}


def _compute_rates(correct: int, true: int, predicted: int) -> dict[str, float]:
    return {
        "f1": 2 * correct / max(1, true + predicted),
        "precision": correct / max(1, predicted),
        "recall": correct / max(1, true),
    }
