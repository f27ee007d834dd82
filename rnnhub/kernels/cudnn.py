"""A recurrent layer on torch's RNN operators, which use cuDNN on CUDA."""

import torch
from torch import Tensor

from rnnhub.kernels.compiler.cell import Cell, Weights
from rnnhub.kernels.transfer import to_device

# The built-in cells that torch has, and the `mode` of its modules for each.
MODES = {"elman": "RNN_TANH", "elman-relu": "RNN_RELU", "irnn": "RNN_RELU", "lstm": "LSTM", "gru": "GRU"}
MAX_STEPS = 2**16 - 1  # cuDNN rejects longer sequences


def is_supported(cell: Cell, x: Tensor, lengths: Tensor) -> bool:
    return cell.name in MODES and x.numel() > 0 and x.shape[1] <= MAX_STEPS and lengths.is_cpu


def run_layer(
    cell: Cell, x: Tensor, lengths: Tensor, states: list[Tensor], directions: list[Weights]
) -> tuple[Tensor, list[Tensor]]:
    """Run `reference.run_layer` for inputs that `is_supported` accepts."""
    batch, time = x.shape[:2]
    # torch's packing synchronizes with the GPU, so the indices are computed on the CPU and copied asynchronously.
    order, steps = lengths.argsort(descending=True, stable=True), torch.arange(time, device="cpu")[:, None]
    # An empty sequence takes one step on zeros, which is undone below.
    active_mask = steps < lengths[order].clamp(min=1)
    batch_sizes = active_mask.sum(1)
    indices = torch.cat([order, order.argsort(), lengths, (order * time + steps)[active_mask]])
    order, inverse_order, lengths, token_index = to_device(indices, x.device).tensor_split(
        [batch, 2 * batch, 3 * batch]
    )
    is_empty = (lengths == 0)[:, None]
    device_type, dtype = x.device.type, directions[0].weight_ih.dtype
    initial = [state.index_select(1, order).to(dtype) for state in states]
    # Any autocast runs cuDNN in float16. With bfloat16 no loss is scaled, so small gradients would round to zero.
    use_float16 = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == torch.float16
    with torch.autocast(device_type, enabled=use_float16):
        data, *final_states = getattr(torch, MODES[cell.name].lower())(
            x.where(~is_empty[..., None], 0).flatten(0, 1).index_select(0, token_index).to(dtype),
            batch_sizes[batch_sizes > 0],
            initial if cell.name == "lstm" else initial[0],
            _flatten_weights(directions),
            directions[0].bias_ih is not None,
            1,  # layers
            0.0,  # dropout
            torch.is_grad_enabled(),  # cuDNN saves activations for the backward pass only in training mode
            len(directions) == 2,
        )
    output = data.new_zeros(batch * time, data.shape[1]).index_copy(0, token_index, data).unflatten(0, (batch, time))
    final_states = [
        old.where(is_empty, new.index_select(1, inverse_order)) for old, new in zip(states, final_states, strict=True)
    ]
    return output.where(~is_empty[..., None], 0).to(dtype), final_states


def _flatten_weights(directions: list[Weights]) -> list[Tensor]:
    """Return the weights in torch's order, as views of one buffer in cuDNN's order: all matrices, then all biases."""
    tensors = [tensor for weights in directions for tensor in weights if tensor is not None]
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].dim())
    views = torch.cat([tensors[index].flatten() for index in order]).split([tensors[i].numel() for i in order])
    return [views[order.index(index)].view_as(tensor) for index, tensor in enumerate(tensors)]
