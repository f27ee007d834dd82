"""Generation of one Numba function from a program's element-wise passes."""

from collections.abc import Iterator

from rnnhub.kernels.compiler.codegen import generate_assignments
from rnnhub.kernels.compiler.program import Elementwise, Instruction, Slot

_HEADER_TEMPLATE = """\
from math import inf, nan

from numba import cfunc, int64, void

from rnnhub.kernels.cpu.functions import exp, log, maximum, sigmoid, softplus, tanh
from rnnhub.kernels.cpu.simd import LANES, absolute, float_pointer, mask_lanes, load, splat, sqrt, store, where


@cfunc(void(*[int64] * 5, *[float_pointer, int64] * 3), cache=True, error_model="numpy")
def elementwise(
    index, rows, pitch, hidden, readout, tape_rows, tape_stride, grads_rows, grads_stride, state_rows, state_stride
):
"""

_PASS_TEMPLATE = """\
    if index == {index}:
        for row in range(rows):
            for j in range(0, pitch, LANES):
                tape = tape_rows + (row * tape_stride + j)
                grads = grads_rows + (row * grads_stride + j)
                state = state_rows + (row * state_stride + j)
"""


def generate_elementwise_source(program: list[Instruction]) -> str:
    """Return the source of a module whose `elementwise(index, ...)` runs `program[index]` on `rows` rows.

    Slots are `pitch` floats apart.
    """
    source = _HEADER_TEMPLATE
    for index, instruction in enumerate(program):
        if isinstance(instruction, Elementwise):
            source += _PASS_TEMPLATE.format(index=index) + "".join(
                f"{' ' * 16}{line}\n" for line in _generate_lines(instruction)
            )
    return source


def _generate_lines(instruction: Elementwise) -> Iterator[str]:
    yield from generate_assignments(
        instruction, lambda slot: f"load({_format_address(slot)})", {"constant": "splat({detail!r})"}
    )
    for value, slot, width in instruction.stores:
        # A GEMM over several slots also reads the padding between them, which must therefore be zero.
        yield f"store({_format_address(slot)}, mask_lanes({value.name}, {width} - j))"


def _format_address(slot: Slot) -> str:
    return f"{slot.buffer} + {slot.position} * pitch"
