"""Horizontal operations across the lanes of one vector."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from rnnhub.kernels.cpu.simd import INT32, INT64, INT_VECTOR, LANES, VECTOR, Emitter, define_intrinsic, vector


def emit_max(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _define_reduction(combine: Emitter) -> Callable[..., Any]:
    """Define an intrinsic that reduces a vector's lanes with `combine`, and broadcasts the result."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        for bit in range(LANES.bit_length() - 1):
            shuffle_mask = INT_VECTOR([INT32(lane ^ 1 << bit) for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, shuffle_mask))
        return value

    return define_intrinsic(vector(vector))(emit)


fast_maximum = define_intrinsic(vector(vector, vector))(
    emit_max
)  # one instruction; returns the second operand if either is NaN
reduce_max, reduce_sum = _define_reduction(emit_max), _define_reduction(ir.IRBuilder.fadd)
extract_scalar = define_intrinsic(types.float32(vector))(
    lambda builder, value: builder.extract_element(value, INT32(0))
)


@define_intrinsic(types.int64(vector))
def find_first_true(builder: ir.IRBuilder, condition: ir.Value) -> ir.Value:
    """Return the index of the first nonzero lane, or LANES if there is none."""
    bits = builder.bitcast(builder.fcmp_unordered("!=", condition, VECTOR(None)), ir.IntType(LANES))
    return builder.zext(builder.cttz(bits, ir.IntType(1)(0)), INT64)
