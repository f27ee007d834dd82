"""Missing values (NaN) in numeric sequences."""

from typing import Literal

import torch
from torch import Tensor

RegressionLoss = Literal["mse", "mae"]


def fill_missing_values(x: Tensor) -> Tensor:
    """Forward-fill `x` (batch, time, columns). Leading NaNs take the column's first value, or else zero."""
    is_missing = x.isnan()
    if x.is_cpu and not is_missing.any():  # the check would synchronize a GPU
        return x
    steps = torch.arange(x.shape[1], device=x.device)[:, None]
    first = steps.where(~is_missing, x.shape[1] - 1).amin(1, keepdim=True)
    return x.gather(1, steps.where(~is_missing, first).cummax(1).values).nan_to_num(0)


def sum_errors(predictions: Tensor, targets: Tensor, loss: RegressionLoss) -> Tensor:
    """Sum the squared or absolute errors over the `targets` that are not NaN."""
    errors = (predictions - targets.nan_to_num(0)).where(~targets.isnan(), 0)
    return (errors.square() if loss == "mse" else errors.abs()).sum()
