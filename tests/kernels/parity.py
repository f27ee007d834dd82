"""Helpers that compare a layer's outputs and gradients with the float64 reference loop."""

import contextlib
import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rnnhub.nn import list_cells

CELLS = list_cells()
RAGGED_LENGTHS = [5, 0, 7, 1, 7, 3]


class Batch(NamedTuple):
    x: Tensor
    states: list[Tensor]
    lengths: list[int]


def make_batch(layer, lengths=RAGGED_LENGTHS, time=None):
    """Return a random batch. Its states are positive, as a distribution or a normalizer must be."""
    x = torch.randn(len(lengths), max(lengths, default=0) if time is None else time, layer.input_size)
    state_count = layer.num_layers * (1 + layer.bidirectional)
    return Batch(x, [torch.rand(state_count, len(lengths), size) + 0.25 for size in layer.state_sizes], list(lengths))


def unpack_states(state):
    return list(state) if isinstance(state, tuple) else [state]


def pack_states(states):
    return states[0] if len(states) == 1 else tuple(states)


def run_packed(module, x, state, lengths):
    output, state = module(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False), state)
    return pad_packed_sequence(output, batch_first=True, total_length=x.shape[1])[0], state


def compute_outputs_and_gradients(module, batch, run=None, apply_layout=lambda tensor: tensor):
    """Return the output, final states and gradients by name. `apply_layout` sets each input's memory layout."""
    parameters = dict(module.named_parameters())
    first_parameter = next(iter(parameters.values()))
    x, *states = (
        apply_layout(tensor.to(first_parameter, copy=True)).requires_grad_() for tensor in (batch.x, *batch.states)
    )
    if run is None:
        y, final_state = module(x, pack_states(states), lengths=batch.lengths)
    else:
        y, final_state = run(module, x, pack_states(states), batch.lengths)
    outputs = {"output": y} | {f"final state {i}": state for i, state in enumerate(unpack_states(final_state))}
    inputs = {"input": x} | {f"state {i}": state for i, state in enumerate(states)} | parameters
    inputs = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    generator = torch.Generator().manual_seed(1)
    upstream = [
        apply_layout(torch.randn(output.shape, generator=generator, dtype=torch.float32).to(output))
        for output in outputs.values()
    ]
    gradients = torch.autograd.grad([*outputs.values()], [*inputs.values()], upstream, materialize_grads=True)
    return outputs | {f"gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


def make_reference_layer(layer):
    reference = copy.deepcopy(layer).to("cpu", torch.float64)
    reference.backend = "reference"
    return reference


def assert_close(actual, expected, tolerance=2e-5):
    """Assert that each tensor's error is within `tolerance` times its largest expected magnitude."""
    assert actual.keys() == expected.keys()
    for name, expected_tensor in expected.items():
        scale = max(expected_tensor.abs().max().item(), 0.1) if expected_tensor.numel() else 0
        torch.testing.assert_close(
            actual[name].to(expected_tensor),
            expected_tensor,
            rtol=0,
            atol=tolerance * scale,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def assert_matches_reference(layer, batch=None, tolerance=2e-5, **options):
    batch = batch or make_batch(layer)
    expected = compute_outputs_and_gradients(make_reference_layer(layer), batch)
    assert_close(compute_outputs_and_gradients(layer, batch, **options), expected, tolerance)
    with torch.no_grad():  # the inference path: no tape, and packed weights are cached
        output, _ = layer(
            batch.x.to(layer.weight_ih_l0), pack_states(_cast_to_layer(layer, batch.states)), lengths=batch.lengths
        )
    assert_close({"output": output}, {"output": expected["output"]}, tolerance)


def _cast_to_layer(layer, tensors):
    return [tensor.to(layer.weight_ih_l0) for tensor in tensors]


@contextlib.contextmanager
def use_threads(thread_count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
