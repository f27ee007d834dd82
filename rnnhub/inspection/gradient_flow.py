"""Gradient norms through time, which show vanishing and exploding gradients."""

import copy
import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnhub.inspection.capture import capture_layers, load_model_copy
from rnnhub.inspection.options import check_range, seeded_rng
from rnnhub.kernels.compiler.cell import Cell
from rnnhub.nn.cells import list_cells
from rnnhub.nn.recurrent import Recurrent
from rnnhub.utils.errors import RnnhubError

SAMPLE_COUNT = 9  # sequences, or directions of the output; a curve is their median


class Gradients(NamedTuple):
    title: str
    # By panel and then by curve: the norm at each distance from 0, where it is 1. NaN is where float64 overflowed.
    norms: dict[str, dict[str, np.ndarray]]


@torch.inference_mode(False)  # this also enables gradients
def gradients(
    cells: Sequence[str | Cell] | str | Cell = (),
    *,
    steps: int = 100,
    hidden_size: int = 64,
    scales: Sequence[float] | float = (1, 8),
    seed: int = 0,
) -> Gradients:
    """Measure the gradient flow of untrained layers on random input.

    Args:
        cells: the cells to compare; all if empty.
        steps: the maximum distance in time.
        hidden_size: each layer's number of units.
        scales: factors on the recurrent weights, one panel each.
        seed: for the weights and the input.

    Returns:
        The relative gradient norms (steps + 1,), by panel and cell.
    """
    check_range("steps", steps, 2, 1000)
    check_range("hidden_size", hidden_size, 1, 512)
    scales = list(scales) if isinstance(scales, Iterable) else [scales]
    if not 1 <= len(scales) <= 4 or not all(isinstance(s, Real) and 0 < s < math.inf for s in scales):
        raise RnnhubError(f"Give one to four scales, each a positive number; got {scales!r:.60}.")
    panels: dict[str, dict[str, np.ndarray]] = {}
    for cell in [cells] if isinstance(cells, str | Cell) else cells or list_cells():
        with seeded_rng(seed):  # so that a cell's curve does not depend on the other cells
            x = torch.randn(SAMPLE_COUNT, steps + 1, hidden_size).double()
            probes = torch.randn(SAMPLE_COUNT, hidden_size)
            initialized = Recurrent(cell, hidden_size, hidden_size).double().requires_grad_(False)
        for scale in scales:
            rnn = copy.deepcopy(initialized)
            if (recurrent := rnn.get_weights(0)[0].weight_hh) is not None:
                recurrent *= scale
            panel = "Weights as initialised" if scale == 1 else f"Recurrent weights × {scale:g}"
            panels.setdefault(panel, {})[rnn.cell.name] = compute_gradient_norms(rnn, x, probes)
    return Gradients(f"Gradient against distance in time: untrained layers of {hidden_size} units", panels)


@torch.inference_mode(False)
def model_gradients(model: Any, input: Any, *, seed: int = 0) -> Gradients:
    """Measure the gradient flow of a trained model.

    Args:
        model: a model's name or directory, or a loaded model.
        input: one input of the model's pipeline. If the pipeline splits it, the longest part is used.
        seed: for the output directions.

    Returns:
        The relative gradient norms (time,) of each direction of each encoder layer.
    """
    model, name = load_model_copy(model)
    curves = {}
    for number, (rnn, call) in enumerate(capture_layers(model, name, input), 1):
        if len(x := max(call.rows, key=len)) < 2:
            continue
        with seeded_rng(seed):
            probes = torch.randn(SAMPLE_COUNT, rnn.hidden_size)
        for backward, direction in enumerate([", forward", ", backward"] if rnn.bidirectional else [""]):
            norms = compute_gradient_norms(rnn, x.repeat(SAMPLE_COUNT, 1, 1), probes, bool(backward))
            curves[f"layer {number}{direction}"] = norms
    if not curves:
        raise RnnhubError("The input has one step; gradient flow requires at least 2.")
    return Gradients(f"Gradient against distance in time: {name}", {"Trained weights": curves})


def compute_gradient_norms(rnn: Recurrent, x: Tensor, probes: Tensor, backward: bool = False) -> np.ndarray:
    """Compute the gradient norm of `probe . last output` at each input, relative to that at the last input.

    The gradient is taken at the inputs instead of the states, because inputs are comparable across cells.

    Args:
        x: (samples, time, input)
        probes: (samples, hidden)

    Returns:
        (time,): the median over samples, by distance.
    """
    x = x.detach().requires_grad_()
    output, _ = rnn(x)
    last = output[:, 0, rnn.hidden_size :] if backward else output[:, -1, : rnn.hidden_size]
    (gradient,) = torch.autograd.grad((last * probes).sum(), x)
    max_magnitude = gradient.abs().amax(2, keepdim=True).clamp(min=1e-300)  # unscaled squares could overflow float64
    norms = (gradient / max_magnitude).norm(dim=2) * max_magnitude[..., 0]
    norms = norms if backward else norms.flip(1)
    curve = (norms / norms[:, :1]).nanmedian(0).values
    return curve.where(curve.isfinite(), math.nan).numpy()


def fit_decay_rate(norms: np.ndarray) -> float:
    """Return the per-step factor that best fits the positive `norms`, or NaN if there are fewer than two."""
    distances = np.flatnonzero(norms > 0)
    return math.exp(np.polyfit(distances, np.log(norms[distances]), 1)[0]) if len(distances) > 1 else math.nan
