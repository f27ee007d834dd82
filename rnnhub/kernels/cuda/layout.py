"""The partitioning of a cell's columns among a group of Triton programs, and the offsets of its slots."""

import functools
import itertools
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from rnnhub.kernels.compiler.cell import Cell
from rnnhub.kernels.compiler.program import Instruction, Reduce, RunGemm, compile_cell
from rnnhub.kernels.cuda import collectives
from rnnhub.kernels.cuda.device import DeviceProperties
from rnnhub.utils.errors import RnnhubError

ROWS: int = collectives.ROWS.value
MIN_DOT_SIZE = 16  # the minimum operand dimension of tl.dot
MAX_BLOCK_WIDTH = 64  # the sums of wider tiles overflow registers and shared memory
HEADER_SIZE = 32  # floats before a group's mailboxes: its barrier counter, in its own cache line


class Layout:
    """The layout of a cell's program on one device.

    Args:
        readout: the readout size, or 0 if the cell has none.
        dtype: the dtype of GEMM operands. Accumulators, states and the tape are float32.
        tf32: whether float32 operands may be truncated to TF32. If not, each GEMM takes three TF32 passes.
    """

    def __init__(
        self,
        cell: Cell,
        hidden: int,
        readout: int,
        directions: int,
        dtype: torch.dtype,
        tf32: bool,
        properties: DeviceProperties,
    ) -> None:
        self.cell, self.program, self.hidden, self.dtype = cell, compile_cell(cell), hidden, dtype
        self.sizes: dict[Any, int] = {"hidden": hidden, "readout": readout}
        self.precision = "tf32x3" if dtype == torch.float32 and not tf32 else "tf32"

        # Narrow tiles spread the weights over the most multiprocessors.
        width, multiprocessor_count = max(hidden, readout), max(1, properties.multiprocessor_count // directions)
        self.block = max(MIN_DOT_SIZE, next_power_of_2(cdiv(width, multiprocessor_count)))
        if self.block > MAX_BLOCK_WIDTH:
            max_width = MAX_BLOCK_WIDTH * multiprocessor_count
            raise RnnhubError(
                f"On this GPU the triton backend takes sizes up to {max_width} for this layer; got {width}."
            )
        self.group_size = cdiv(width, self.block)
        self.max_groups = multiprocessor_count // self.group_size
        self.warps = 4 if width <= 4 * MIN_DOT_SIZE else 8

        # Triton keeps resident weights in shared memory, which also stages a GEMM's rows and its partial sums.
        gates = sum(len(gemm.results) for gemm in self.program.gemms)
        column = self.warps * self.get_warp_depth(width, resident=True) * dtype.itemsize
        copies = 2 if self.precision == "tf32x3" else 1  # of each operand: its high bits and its low ones
        required_bytes = copies * (gates * self.block + ROWS) * column + 4 * self.warps * ROWS * self.block
        self.resident = required_bytes <= properties.shared_memory
        span = self.warps * self.get_warp_depth(width, self.resident)
        self.mailbox_pitch = cdiv(max(width, self.group_size * self.block), span) * span

        self.tape_pitch = self.group_size * self.block
        self.tape_stride = self.program.slots["tape"] * self.tape_pitch
        # Slots of `grads` are contiguous, so that one GEMM covers several gates.
        self.grads_widths: list[Any] = ["hidden"] * self.program.slots["grads"]
        for gemm in self.program.gemms:
            self.grads_widths[gemm.gradient.position] = gemm.results[0].width
        self.grads_columns = list(
            itertools.accumulate((self.sizes[slot_width] for slot_width in self.grads_widths), initial=0)
        )
        self.grads_stride = cdiv(self.grads_columns[-1], 16) * 16

        self.mailbox_count = max(_count_mailboxes(self.program.forward), _count_mailboxes(self.program.backward))
        self.exchange_stride = HEADER_SIZE + 2 * self.mailbox_count * ROWS * self.mailbox_pitch

    def get_warp_depth(self, width: int, resident: bool) -> int:
        """Return one warp's depth in a GEMM over `width` columns: its whole part if `resident`, else one block."""
        full_depth = max(MIN_DOT_SIZE, next_power_of_2(width) // self.warps)
        return full_depth if resident else min(full_depth, max(MIN_DOT_SIZE, 512 // self.block))


def _count_mailboxes(program: list[Instruction]) -> int:
    """Return an upper bound for one step: one mailbox per gate of each GEMM, and one per reduction."""
    gemms = sum(len(instruction.gemm.results) for instruction in program if isinstance(instruction, RunGemm))
    return gemms + sum(isinstance(instruction, Reduce) for instruction in program)


get_layout = functools.lru_cache(maxsize=256)(Layout)
