"""Vector operations on rows of tag scores. A row holds `pitch` floats: one per tag, padded to whole vectors."""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rnnhub.kernels.cpu import simd
from rnnhub.kernels.cpu.functions import exp, log
from rnnhub.kernels.cpu.lanes import emit_max, extract_scalar, fast_maximum, find_first_true, reduce_max, reduce_sum
from rnnhub.kernels.cpu.simd import (
    INT64,
    LANES,
    FloatPointer,
    FloatVector,
    define_intrinsic,
    float_pointer,
    jit,
    jit_inline,
    load,
    splat,
    store,
)

LOWEST = float(np.finfo(np.float32).min)  # unlike minus infinity, it can be subtracted from minus infinity
BLOCK_VECTORS = 8  # accumulators held in registers: enough independent sums to hide their latency


def _define_gemv(accumulate: Callable[..., ir.Value], initial: float) -> Callable[..., None]:
    """Define `run_gemv(out, row, stride, matrix, depth, pitch)`, the product of a row and a (depth, pitch) matrix.

    The elements of `row` are `stride` apart. `run_packed_gemm` would pad a small tag set to a whole panel.
    """

    @define_intrinsic(
        types.void(types.int64, float_pointer, float_pointer, types.int64, float_pointer, types.int64, types.int64)
    )
    def compute_block(builder: ir.IRBuilder, vectors: ir.Value, *operands: ir.Value) -> None:
        out, row, stride, matrix, depth, pitch = operands
        exit_block = builder.append_basic_block()
        switch = builder.switch(vectors, exit_block)
        for count in range(1, BLOCK_VECTORS + 1):
            switch.add_case(INT64(count), case := builder.append_basic_block())
            builder.position_at_end(case)
            start = simd.emit_splat(builder, simd.FLOAT(initial))
            totals = {INT64(i * LANES): cgutils.alloca_once_value(builder, start) for i in range(count)}
            with cgutils.for_range(builder, depth) as k:
                x = simd.emit_splat(builder, builder.load(builder.gep(row, [builder.mul(k.index, stride)])))
                weights = builder.gep(matrix, [builder.mul(k.index, pitch)])
                for column, total in totals.items():
                    weight = simd.emit_load(builder, builder.gep(weights, [column]))
                    builder.store(accumulate(builder, x, weight, builder.load(total)), total)
            for column, total in totals.items():
                simd.emit_store(builder, builder.gep(out, [column]), builder.load(total))
            builder.branch(exit_block)
        builder.position_at_end(exit_block)

    @jit
    def run_gemv(
        out: FloatPointer, row: FloatPointer, stride: int, matrix: FloatPointer, depth: int, pitch: int
    ) -> None:
        for j in range(0, pitch, BLOCK_VECTORS * LANES):
            compute_block(min(BLOCK_VECTORS, (pitch - j) // LANES), out + j, row, stride, matrix + j, depth, pitch)

    return run_gemv


# Starting just above zero avoids denormal sums, which are slow.
multiply_sum_product = _define_gemv(simd.emit_multiply_add, 2e-38)
multiply_max_plus = _define_gemv(lambda builder, x, y, best: emit_max(builder, builder.fadd(x, y), best), -math.inf)


@jit_inline
def find_max_of_sum(a: FloatPointer, b: FloatPointer, pitch: int) -> FloatVector:
    """Return max(a + b) in every lane, ignoring NaN. The result is at least LOWEST."""
    best = splat(LOWEST)
    for j in range(0, pitch, LANES):
        best = fast_maximum(load(a + j) + load(b + j), best)
    return reduce_max(best)


@jit_inline
def find_argmax_of_sum(a: FloatPointer, b: FloatPointer, pitch: int) -> int:
    """Return the first index of the maximum of a + b, or 0 if all elements are minus infinity or NaN."""
    best, index = find_max_of_sum(a, b, pitch), 0
    for j in range(pitch - LANES, -1, -LANES):  # no early exit, since its branch could not be predicted
        lane = find_first_true(load(a + j) + load(b + j) >= best)
        index = j + lane if lane < LANES else index
    return index


@jit
def compute_softmax_of_sum(out: FloatPointer, a: FloatPointer, b: FloatPointer, pitch: int) -> float:
    """Write softmax(a + b) to `out`, and return logsumexp(a + b)."""
    best = find_max_of_sum(a, b, pitch)
    for j in range(0, pitch, LANES):
        store(out + j, exp(load(a + j) + load(b + j) - best))
    return extract_scalar(log(normalize_row(out, pitch)) + best)


@jit_inline
def normalize_row(row: FloatPointer, pitch: int) -> FloatVector:
    """Divide `row` by its sum, and return the sum in every lane."""
    total = splat(0.0)
    for j in range(0, pitch, LANES):
        total = total + load(row + j)
    total = reduce_sum(total)
    for j in range(0, pitch, LANES):
        store(row + j, load(row + j) / total)
    return total


@jit_inline
def add_scaled(target: FloatPointer, source: FloatPointer, scale: float, pitch: int) -> None:
    for j in range(0, pitch, LANES):
        store(target + j, load(target + j) + load(source + j) * scale)


@jit
def transpose_table(target: FloatPointer, source: FloatPointer, pitch: int) -> None:
    """Transpose a (pitch, pitch) table."""
    for i in range(0, pitch, LANES):
        for j in range(0, pitch, LANES):
            simd.transpose(target + (j * pitch + i), pitch, source + (i * pitch + j), pitch)
