"""Slices of the loss surface: around a model's weights, and the cliff of a one-unit network."""

import itertools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnhub.data.splits import SPLIT_NAMES
from rnnhub.inspection.capture import load_model_copy
from rnnhub.inspection.options import check_range, seeded_rng
from rnnhub.nn.cells import elman
from rnnhub.tasks import TASKS
from rnnhub.utils.errors import RnnhubError
from rnnhub.workflows.evaluation_data import create_evaluation_datamodule, extract_data_settings

TARGET = 0.5  # for the single unit's final state
START = (1.17, 0.1)  # a (weight, bias) from which gradient descent reaches the cliff
LEARNING_RATE, CLIP_NORM, UPDATE_COUNT = 0.01, 1, 60


class Surface(NamedTuple):
    title: str
    axes: dict[str, np.ndarray]  # the two coordinates, by name
    losses: np.ndarray  # (first coordinate, second)
    paths: dict[str, np.ndarray]  # points to mark, each (points, 3): both coordinates and the loss


@torch.no_grad()
def surface(
    model: Any,
    data: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    split: str | None = None,
    points: int = 15,
    radius: float = 1.0,
    seed: int = 0,
) -> Surface:
    """Evaluate one batch's mean loss, without dropout or label smoothing, in a random plane through the weights.

    Args:
        model: a model's name or directory, or a loaded model.
        data: a data source.
        settings: how to read and batch it, such as `{"data.batch_size": 64}`.
        split: if None, the validation split, or else the first split.
        points: the grid points per axis.
        radius: the maximum offset. At 1, each matrix row moves by its own norm.
        seed: for the plane's directions.

    Returns:
        The losses (points, points) and their coordinates.
    """
    check_range("points", points, 3, 101)
    if not isinstance(radius, Real) or not 0 < radius < math.inf:
        raise RnnhubError(f"radius must be a positive number; got {radius!r}.")
    model, name = load_model_copy(model)
    if not (matrices := [parameter for parameter in model.parameters() if parameter.dim() > 1]):
        raise RnnhubError(f"There are no weights in {name}, so it has no loss surface.")
    with seeded_rng(seed):
        planes = [(matrix.clone(), _sample_direction(matrix), _sample_direction(matrix)) for matrix in matrices]
    task = TASKS[model.task]
    source = create_evaluation_datamodule(task, data, extract_data_settings(settings, "inspect"))
    split = split or ("validation" if "validation" in source.splits else source.splits[0])
    split = SPLIT_NAMES.get(split.lower(), split)
    batch = next(iter(source.create_loader(split, model, training=True)))
    if hasattr(model.config, "label_smoothing"):
        model.config = model.config.replace(label_smoothing=0)
    module = task.load_class("Module")().set_model(model).eval()

    def compute_loss_at(a: float, b: float) -> float:
        for matrix, (center, first, second) in zip(matrices, planes, strict=True):
            matrix.copy_(center).add_(first, alpha=a).add_(second, alpha=b)
        with seeded_rng(seed):  # a stochastic loss must use the same samples at every point
            return float(module.compute_loss(batch) * batch["weight"])

    offsets = np.linspace(-radius, radius, points)
    losses = np.reshape([compute_loss_at(a, b) for a, b in itertools.product(offsets, repeat=2)], (points, points))
    if not (np.isfinite(losses) & (losses != 0)).any():
        raise RnnhubError(
            f"The loss of {name} on {source.get_split_name(split)} is 0 or undefined everywhere. Do the labels match?"
        )
    return Surface(
        f"The loss of {name} on a batch of {source.get_split_name(split)}" + f" ({split})" * (len(source.splits) > 1),
        {"first random direction": offsets, "second random direction": offsets},
        losses,
        {"the model's weights": np.array([[0, 0, compute_loss_at(0, 0)]])},
    )


def _sample_direction(matrix: Tensor) -> Tensor:
    """Sample a direction with the row norms of `matrix` (Li et al. 2018), so that scales are comparable."""
    rows = torch.randn_like(matrix).flatten(1)
    return (rows * (matrix.flatten(1).norm(dim=1) / rows.norm(dim=1))[:, None]).view_as(matrix)


def cliff(*, steps: int = 50) -> Surface:
    """Compute the loss surface of one Elman unit without input (after Pascanu et al. 2013).

    Args:
        steps: the sequence length.

    Returns:
        The squared error by weight and bias, and gradient descent paths with and without clipping.
    """
    check_range("steps", steps, 1, 200)
    weights, biases = np.linspace(0.7, 1.4, 80), np.linspace(-0.3, 0.9, 240)
    grid = torch.cartesian_prod(torch.from_numpy(weights), torch.from_numpy(biases))
    return Surface(
        f"The cliff: one tanh unit whose state is to be {TARGET} after {steps} steps",
        {"recurrent weight": weights, "bias": biases},
        _compute_error(grid, steps).view(len(weights), len(biases)).numpy(),
        {
            "gradient descent": _run_gradient_descent(steps, math.inf),
            f"clipped to norm {CLIP_NORM}": _run_gradient_descent(steps, CLIP_NORM),
        },
    )


def _compute_error(points: Tensor, steps: int) -> Tensor:
    """Compute the squared errors (n,) at `points` (n, 2), each a weight and a bias."""
    weight, bias = points.unbind(1)
    states = [torch.zeros_like(bias)]
    for _ in range(steps):
        states = elman([bias], lambda _, state: weight * state, states)
    return (states[0] - TARGET).square()


@torch.inference_mode(False)
def _run_gradient_descent(steps: int, clip_norm: float) -> np.ndarray:
    point, path = torch.tensor([START], dtype=torch.float64, requires_grad=True), []
    optimizer = torch.optim.SGD([point], LEARNING_RATE)
    for _ in range(UPDATE_COUNT):
        optimizer.zero_grad()
        (error := _compute_error(point, steps)).backward()
        path.append([*point[0].tolist(), error.item()])
        torch.nn.utils.clip_grad_norm_(point, clip_norm)
        optimizer.step()
    return np.array(path)
