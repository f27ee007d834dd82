"""Windowed evaluation of a layer stack and its pooling, which equals a single call but bounds the memory.

A window's initial state is its left neighbor's final state in the forward direction, and its right neighbor's in the
backward direction. Sweeps over the windows alternate in direction, and each makes one more layer's states exact.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rnnhub.nn.pooling import Pooling
from rnnhub.nn.stack import LayerStack, State

WINDOW_STEPS = 2**13
MAX_UNWINDOWED_STEPS = 2**17  # above this, a bidirectional stack takes stateful_depth + 1 sweeps over windows
MAX_UNWINDOWED_TRAINING_STEPS = 2**15  # the backward pass stores several times more per step

# Maps a window of the input (1, time, ...), its lengths and an initial state to its output and final state.
EncodeFunction = Callable[[Tensor, Tensor, State | None], tuple[Tensor, State]]


def needs_windows(inputs: Tensor) -> bool:
    """Return whether `inputs` (batch, time, ...) is too long for one call. Compiled graphs never use windows."""
    if torch.compiler.is_compiling():
        return False
    return inputs.shape[1] > (MAX_UNWINDOWED_TRAINING_STEPS if torch.is_grad_enabled() else MAX_UNWINDOWED_STEPS)


def encode_and_pool(
    encode: EncodeFunction, stack: LayerStack, pooling: Pooling, inputs: Tensor, lengths: Tensor
) -> Tensor:
    """Map `inputs` (batch, time, ...) to vectors (batch, stack.output_size). `encode` must run `stack`."""
    if needs_windows(inputs):
        return pool_in_windows(encode, stack, pooling, inputs, lengths)
    return pooling(encode(inputs, lengths, None)[0], lengths)


def compute_attention(
    encode: EncodeFunction, stack: LayerStack, pooling: Pooling, inputs: Tensor, lengths: Tensor
) -> Tensor:
    """Compute each step's attention weight in `encode_and_pool`: (batch, time)."""
    if needs_windows(inputs):
        return attend_in_windows(encode, stack, pooling, inputs, lengths)
    return pooling.compute_attention_weights(encode(inputs, lengths, None)[0], lengths)


def run_checkpointed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` without storing activations; the backward pass recomputes them."""
    return checkpoint(function, *arguments, use_reentrant=False) if torch.is_grad_enabled() else function(*arguments)


def pool_in_windows(
    encode: EncodeFunction, stack: LayerStack, pooling: Pooling, inputs: Tensor, lengths: Tensor
) -> Tensor:
    """Compute `encode_and_pool` in windows, whatever the length."""

    def pool(output: Tensor, window_lengths: Tensor) -> tuple[Tensor, Tensor]:
        return pooling(output, window_lengths), pooling.compute_log_weight(output)

    rows = []
    for windows in _map_windows(encode, stack, pool, inputs, lengths):
        vectors, log_weights = map(torch.cat, zip(*windows, strict=True))
        rows.append(pooling.merge_windows(vectors, log_weights))
    return torch.stack(rows)


def attend_in_windows(
    encode: EncodeFunction, stack: LayerStack, pooling: Pooling, inputs: Tensor, lengths: Tensor
) -> Tensor:
    """Compute `compute_attention` in windows, whatever the length."""
    weights = torch.zeros(inputs.shape[:2], device=next(pooling.parameters()).device)
    rows = _map_windows(encode, stack, lambda x, _: pooling.scorer(x)[0, :, 0], inputs, lengths)
    for row, windows in enumerate(rows):
        scores = torch.cat(windows)
        weights[row, : len(scores)] = scores.float().softmax(0)
    return weights


def _map_windows(
    encode: EncodeFunction, stack: LayerStack, reduce: Callable[[Tensor, Tensor], Any], inputs: Tensor, lengths: Tensor
) -> Iterator[list[Any]]:
    """Yield, for each row, `reduce(output, lengths)` of each window. An empty row has one window of padding."""

    def run_window(window: Tensor, length: int, left: State | None, right: State | None) -> tuple[Any, State]:
        window_lengths = torch.tensor([min(length, window.shape[1])], device="cpu")
        output, state = encode(window, window_lengths, _merge_states(left, right) if stack.bidirectional else left)
        return reduce(output, window_lengths), state

    for row, length in zip(inputs, lengths.tolist(), strict=True):
        windows = row[None, : max(1, length)].split(WINDOW_STEPS, 1)
        results: dict[int, Any] = {}  # each window's result and final state, by index
        for sweep in range(stack.stateful_depth + 1 if stack.bidirectional and len(windows) > 1 else 1):
            for index in range(len(windows))[:: -1 if sweep % 2 else 1]:
                left, right = (results[i][1] if i in results else None for i in (index - 1, index + 1))
                outputs = run_checkpointed(run_window, windows[index], length, left, right)
                if not results:
                    # Small tensors allocated between the windows' large ones would fragment the heap without bound.
                    results = {neighbor: _zeros_like(outputs) for neighbor in range(len(windows))}
                results[index] = outputs if torch.is_grad_enabled() else _copy_into(results[index], outputs)
        yield [result for result, _ in results.values()]


def _zeros_like(value: Any) -> Any:
    """Return zeros like a tensor, or like nested tuples of tensors."""
    return tuple(map(_zeros_like, value)) if isinstance(value, tuple) else torch.zeros_like(value)


def _copy_into(target: Any, value: Any) -> Any:
    """Return `value`, copied into `target` where their shapes match."""
    if isinstance(value, tuple):
        return tuple(map(_copy_into, target, value))
    return target.copy_(value) if target.shape == value.shape else value


def _merge_states(left: Any, right: Any) -> Any:
    """Combine the forward directions of `left` with the backward directions of `right`. None means zeros."""
    if (reference := right if left is None else left) is None:
        return None
    if isinstance(reference, tuple):
        return tuple(_merge_states(left and left[index], right and right[index]) for index in range(len(reference)))
    is_forward = torch.arange(len(reference), device=reference.device)[:, None, None] % 2 == 0
    return torch.where(is_forward, 0 if left is None else left, 0 if right is None else right)
