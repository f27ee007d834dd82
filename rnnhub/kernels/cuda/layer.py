"""A recurrent layer on CUDA: cuBLAS for the GEMMs over all tokens, and one Triton kernel for each pass over time.

Every buffer has one row per position of the padded batch, so no shape depends on the lengths.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from rnnhub.kernels import autograd
from rnnhub.kernels.compiler.cell import Cell, Weights
from rnnhub.kernels.cuda import device
from rnnhub.kernels.cuda.codegen import Mode, get_kernel
from rnnhub.kernels.cuda.layout import ROWS, Layout, get_layout
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.transfer import materialize_tensor, to_device


def run_layer(
    cell: Cell, x: Tensor, lengths: Tensor, states: list[Tensor], directions: list[Weights]
) -> tuple[Tensor, list[Tensor]]:
    """Run `reference.run_layer` for at least one sequence and step. The states keep the weights' dtype."""
    device_type, first = x.device.type, directions[0]
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else first.weight_ih.dtype
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    layout = get_layout(
        cell, states[0].shape[2], first.readout_size, len(directions), dtype, tf32, device.get_properties(x.device)
    )
    return autograd.run_layer(CUDALayerKernel(layout, x, lengths, directions), x, states, directions)


class CUDALayerKernel:
    """The `LayerKernel` of one batch on CUDA."""

    def __init__(self, layout: Layout, x: Tensor, lengths: Tensor, directions: list[Weights]) -> None:
        self.layout, self.cell, self.lengths = layout, layout.cell, to_device(lengths, x.device)
        self.batch, self.time, self.directions = len(x), x.shape[1], len(directions)
        self.dtype = directions[0].weight_ih.dtype
        shapes = self.cell.get_weight_shapes(x.shape[2], layout.sizes)
        with torch.no_grad():
            self.weights = Weights._make(
                self._concatenate_weights(name, directions, shapes) for name in Weights._fields
            )

    def _concatenate_weights(
        self, name: str, directions: list[Weights], shapes: dict[str, tuple[int, int]]
    ) -> Tensor | None:
        """Concatenate the tensor `name` of all directions along the rows, in the GEMM dtype."""
        if getattr(directions[0], name) is None:
            return None
        prefix, _, matrix = name.partition("_")
        shape = shapes[matrix] if prefix == "weight" else shapes[matrix][:1]
        return _concatenate_tensors(
            [device.prepare_operand(getattr(weights, name), *shape) for weights in directions], 0
        ).to(self.layout.dtype)

    def forward(
        self, x: Tensor, states: list[Tensor], directions: list[Weights], keep_tape: bool
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        layout = self.layout
        inputs = F.linear(x.to(layout.dtype), self.weights.weight_ih, self.weights.bias_ih).contiguous()
        y = inputs.new_zeros(self.batch, self.time, self.directions * layout.hidden)
        # The GEMMs for the weight gradients also read the padding rows, which must therefore be zero.
        tokens = self.batch * self.time if keep_tape else 0
        tape = inputs.new_zeros(self.directions, tokens, layout.tape_stride, dtype=torch.float32)
        return y, self._run_time_loop("forward" if keep_tape else "predict", y, tape, inputs, states), tape

    def backward(
        self, tape: Tensor, dy: Tensor, d_final_states: list[Tensor], directions: list[Weights], needs_input_grad: bool
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        grads = dy.new_zeros(self.directions, self.batch * self.time, self.layout.grads_stride)
        d_states = self._run_time_loop(
            "backward", materialize_tensor(dy), materialize_tensor(tape), grads, d_final_states
        )
        if not needs_input_grad:
            return grads, d_states, None
        weight = self.weights.weight_ih.unflatten(0, (self.directions, -1))
        dxs = torch.bmm(grads[..., : weight.shape[1]], weight)
        return grads, d_states, (dxs.sum(0) if self.directions > 1 else dxs).view(self.batch, self.time, -1)

    def compute_weight_gradients(self, x: Tensor, tape: Tensor, grads: Tensor) -> list[list[Tensor | None]]:
        layout = self.layout
        x = x.to(layout.dtype).where(make_token_mask(self.lengths, x)[..., None], 0)  # padding may hold NaN
        # For each matrix, its GEMMs: their first slot in `grads`, their gate count and their input.
        gemms = {"ih": [(0, self.cell.gates, x.flatten(0, 1).expand(self.directions, -1, -1))]}
        for gemm in layout.program.gemms:
            column, depth = gemm.source.position * layout.tape_pitch, layout.sizes[gemm.results[0].args[0].width]
            source = tape.narrow(2, column, depth).to(layout.dtype)
            gemms.setdefault(gemm.matrix, []).append((gemm.gradient.position, len(gemm.results), source))

        totals, gradients = grads.sum(1, dtype=self.dtype), {}
        for name, parts in gemms.items():
            columns = [slice(layout.grads_columns[slot], layout.grads_columns[slot + n]) for slot, n, _ in parts]
            blocks = [torch.bmm(grads[..., rows].mT, part[2]) for rows, part in zip(columns, parts, strict=True)]
            gradients[f"weight_{name}"] = _concatenate_tensors(blocks, 1).to(self.dtype).unbind()
            # Always a copy: two biases can have the same gradient, and clipping changes each in place.
            gradients[f"bias_{name}"] = torch.cat([totals[:, rows] for rows in columns], 1).unbind()
        return [
            [gradients[name][i] if name in gradients else None for name in Weights._fields]
            for i in range(self.directions)
        ]

    def _run_time_loop(
        self, mode: Mode, y: Tensor, tape: Tensor, tokens: Tensor, initial_states: list[Tensor]
    ) -> list[Tensor]:
        """Launch the time loop with the input projections or `grads` as `tokens`, and return the final states."""
        layout, weights = self.layout, self.weights
        group_count = min(cdiv(self.batch, ROWS), layout.max_groups)
        exchange = y.new_zeros(self.directions * group_count * layout.exchange_stride, dtype=torch.float32)
        final_states = [y.new_empty(state.shape, dtype=self.dtype) for state in initial_states]
        device.launch_kernel(
            get_kernel(layout, mode, weights.bias_ih is not None),
            y.device,
            (layout.group_size, group_count, self.directions),
            *(self.batch, self.time, self.lengths, exchange, y, tape, tokens),
            *(weights.weight_hh, weights.bias_hh, weights.weight_readout, weights.bias_readout),
            *(materialize_tensor(state) for state in initial_states),
            *final_states,
            num_warps=layout.warps,
            # Programs that wait for each other must all be running, even beside other streams' kernels.
            launch_cooperative_grid=layout.group_size > 1 and layout.mailbox_count > 0,
        )
        return final_states


def _concatenate_tensors(tensors: list[Tensor], dim: int) -> Tensor:
    """Concatenate `tensors`, without a kernel launch if there is only one."""
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]
