"""Scans over time: a sequential one that an export can keep as a loop, and a log-depth one."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

StepFunction = Callable[..., tuple[Tensor, ...]]


def scan(step: StepFunction, carry: Tensor, *sequences: Tensor) -> tuple[Tensor, ...]:
    """Run `carry, *outputs = step(carry, *items)` along `sequences`, and stack each of the outputs.

    Sequences and outputs are (batch, time >= 1, ...). Besides its arguments, `step` may read only weights and
    constants.
    """
    if torch.jit.is_tracing() and torch.overrides.has_torch_function((carry,)):
        return handle_torch_function(scan, (carry,), step, carry, *sequences)
    steps = []
    for items in zip(*(sequence.unbind(1) for sequence in sequences), strict=True):
        carry, *outputs = step(carry, *items)
        steps.append(outputs)
    return tuple(torch.stack(output, dim=1) for output in zip(*steps, strict=True))


def compute_prefixes(combine: Callable[[Tensor, Tensor], Tensor], initial: Tensor, elements: Tensor) -> Tensor:
    """Compute the exclusive scan of an associative `combine`, in about 2 * log2(time) calls of it.

    Args:
        initial: (batch, 1, ...).
        elements: (batch, time, ...).

    Returns:
        (batch, time, ...): at step t, `initial` combined with the elements before t.
    """
    if (time := elements.shape[1]) == 1:
        return initial
    if time % 2:  # the last element is in no prefix, so any value completes its pair
        elements = torch.cat([elements, elements[:, -1:]], 1)
    even, odd = elements[:, ::2], elements[:, 1::2]
    prefixes = compute_prefixes(combine, initial, combine(even, odd))
    return torch.stack([prefixes, combine(prefixes, even)], 2).flatten(1, 2)[:, :time]
