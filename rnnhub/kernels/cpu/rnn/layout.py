"""The memory layout and operation list of a cell's program at given sizes."""

import array
import functools
import itertools
from typing import Any, NamedTuple

from rnnhub.kernels.compiler.cell import Cell
from rnnhub.kernels.compiler.program import Instruction, Reduce, RunGemm, compile_cell
from rnnhub.kernels.cpu.cache import import_source
from rnnhub.kernels.cpu.gemm.microkernel import get_packed_size, round_up
from rnnhub.kernels.cpu.jobs import pack_records
from rnnhub.kernels.cpu.rnn import loop
from rnnhub.kernels.cpu.rnn.codegen import generate_elementwise_source
from rnnhub.kernels.cpu.simd import LANES

_BUFFERS = {"tape": loop.TAPE, "grads": loop.GRADS, "state": loop.STATE}
_REDUCTIONS = {"sum": loop.SUM, "mean": loop.MEAN, "max": loop.MAX}
_CACHE_LINE = 16  # floats


class MatrixLayout(NamedTuple):
    """The rows of `weight_<name>` that one GEMM uses."""

    name: str
    first_row: int
    gates: int
    width: int  # of a gate
    depth: int
    columns: int  # from the start of the first gate's slot to the end of the last gate
    source_column: int  # on the tape
    gradient_column: int


class CompiledPass(NamedTuple):
    """The compiled program of the forward or the backward pass."""

    elementwise: int  # the address of the generated function
    program: array.array
    operations: list[loop.Operation]
    offsets: list[int]  # the start of each packed matrix, followed by the total size


class Layout:
    def __init__(self, cell: Cell, input_size: int, hidden: int, readout: int) -> None:
        self.cell, self.program = cell, compile_cell(cell)
        self.input_size, self.hidden, self.readout = input_size, hidden, readout
        self.sizes: dict[Any, int] = {"hidden": hidden, "readout": readout}
        self.weight_shapes = cell.get_weight_shapes(input_size, self.sizes)
        self.state_sizes = [self.sizes[state.width] for state in cell.step.states]
        self.pitch = round_up(max(hidden, readout), LANES)

        tape, grads, state = (self.program.slots[buffer] * self.pitch for buffer in ("tape", "grads", "state"))
        self.input_column = tape
        self.tape_stride, self.grads_stride, self.state_stride = map(pad_stride, (tape + input_size, grads, state))

        self.matrices = [self._make_matrix_layout("ih", 0, cell.gates, hidden, self.input_column, 0)]
        for gemm in self.program.gemms:
            columns = gemm.source.position * self.pitch, gemm.gradient.position * self.pitch
            width = self.sizes[gemm.results[0].width]
            self.matrices.append(
                self._make_matrix_layout(gemm.matrix, gemm.first_gate, len(gemm.results), width, *columns)
            )
        self.work_per_token = sum(matrix.columns * matrix.depth for matrix in self.matrices)
        self.max_width = max(max(matrix.columns, matrix.depth) for matrix in self.matrices)
        self._forward: CompiledPass | None = None
        self._backward: CompiledPass | None = None

    def _make_matrix_layout(
        self, name: str, first_gate: int, gates: int, width: int, source: int, gradient: int
    ) -> MatrixLayout:
        depth, columns = self.weight_shapes[name][1], (gates - 1) * self.pitch + width
        return MatrixLayout(name, first_gate * width, gates, width, depth, columns, source, gradient)

    # Not cached_property, which holds a lock in Python 3.11 that a child forked during compilation would inherit.
    @property
    def forward(self) -> CompiledPass:
        if self._forward is None:
            shapes = [(matrix.depth, matrix.columns) for matrix in self.matrices]
            self._forward = self._compile_pass(self.program.forward, shapes, True)
        return self._forward

    @property
    def backward(self) -> CompiledPass:
        if self._backward is None:
            shapes = [(matrix.columns, matrix.depth) for matrix in self.matrices]
            self._backward = self._compile_pass(self.program.backward, shapes, False)
        return self._backward

    def _compile_pass(self, program: list[Instruction], shapes: list[tuple[int, int]], forward: bool) -> CompiledPass:
        offsets = list(itertools.accumulate((get_packed_size(*shape) for shape in shapes), initial=0))

        def make_operation(instruction: Instruction) -> loop.Operation:
            if not isinstance(instruction, RunGemm | Reduce):
                return loop.Operation(loop.ELEMENTWISE)
            source, target = instruction.source, instruction.target
            source_operand = (_BUFFERS[source.buffer], source.position * self.pitch)
            operands = (*source_operand, _BUFFERS[target.buffer], target.position * self.pitch)
            if isinstance(instruction, Reduce):
                return loop.Operation(_REDUCTIONS[instruction.op], *operands, columns=self.sizes[instruction.width])
            index = 1 + self.program.gemms.index(instruction.gemm)
            kind = loop.GEMM_ACCUMULATE if forward and instruction.gemm.accumulate else loop.GEMM
            return loop.Operation(kind, *operands, *shapes[index], offsets[index])

        function = import_source(generate_elementwise_source(program)).elementwise
        operations = [make_operation(instruction) for instruction in program]
        return CompiledPass(function.address, pack_records(operations), operations, offsets)


def pad_stride(columns: int) -> int:
    """Round `columns` up to an odd number of cache lines, so that rows map to different cache sets."""
    return (round_up(columns, _CACHE_LINE) // _CACHE_LINE | 1) * _CACHE_LINE


get_layout = functools.lru_cache(maxsize=256)(Layout)
