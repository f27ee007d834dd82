"""int8 GEMM operands, which processors with VNNI multiply at four times the speed of float32.

Each row of the left operand and each column of the weights has its own scale, so a row's result does not depend on its
batch. Four adjacent elements along the depth are packed into 32 bits. The instruction needs one unsigned operand, so
ZERO_POINT is added to the weights, and ZERO_POINT times the row's sum is subtracted from the result.

A quantized row holds its scale, that correction, and then its bytes. A panel's scales follow its last bytes.
"""

from llvmlite import ir
from numba import types

from rnnhub.kernels.cpu import simd
from rnnhub.kernels.cpu.functions import maximum
from rnnhub.kernels.cpu.lanes import extract_scalar, fast_maximum, reduce_max, reduce_sum
from rnnhub.kernels.cpu.simd import (
    INT32,
    INT_VECTOR,
    LANES,
    VECTOR,
    FloatPointer,
    absolute,
    define_intrinsic,
    float_pointer,
    jit,
    load,
    load_masked,
    splat,
    store,
    vector,
)

IS_SUPPORTED = {16: "+avx512vnni", 8: "+avxvnni"}.get(LANES) in simd.FEATURES
INT8_MAX, ZERO_POINT = 127, 128
HEADER_SIZE = 2  # floats before a row's bytes
ROUNDING_OFFSET = 1.5 * 2**23  # adding this to a small float leaves its nearest integer in the lowest bits
MIN_MAGNITUDE = 1e-30  # keeps the scale of an all-zero row positive


def emit_multiply_add(builder: ir.IRBuilder, row: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """Emit the int8 dot-product instruction. All three operands are integers bitcast to floats."""
    operands = (builder.bitcast(operand, INT_VECTOR) for operand in (total, weights, row))
    name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
    return builder.bitcast(simd.call_llvm(builder, name, INT_VECTOR, *operands), VECTOR)


def emit_dequantize(
    builder: ir.IRBuilder, total: ir.Value, row: ir.Value, scales: ir.Value, bias: ir.Value
) -> ir.Value:
    """Convert the integer sums in `total` to float32. `row` is the address of the row's header."""
    scale, correction = (
        simd.emit_splat(builder, builder.load(builder.gep(row, [INT32(i)]))) for i in range(HEADER_SIZE)
    )
    product = builder.fsub(builder.sitofp(builder.bitcast(total, INT_VECTOR), VECTOR), correction)
    return builder.fadd(builder.fmul(product, builder.fmul(scale, scales)), bias)


@define_intrinsic(types.void(float_pointer, vector))
def _store_low_bytes(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    low = builder.trunc(builder.bitcast(value, INT_VECTOR), ir.VectorType(ir.IntType(8), LANES))
    builder.store(low, builder.bitcast(address, low.type.as_pointer()), align=4)


@define_intrinsic(vector(vector, vector))
def _shift_in_low_bytes(builder: ir.IRBuilder, word: ir.Value, value: ir.Value) -> ir.Value:
    """Shift each lane of `word` right by a byte, and insert the lowest byte of `value` at the top."""
    word, value = (builder.bitcast(operand, INT_VECTOR) for operand in (word, value))
    return builder.bitcast(builder.or_(builder.lshr(word, INT_VECTOR(8)), builder.shl(value, INT_VECTOR(24))), VECTOR)


@jit
def quantize_row(target: FloatPointer, source: FloatPointer, depth: int) -> None:
    max_magnitude = splat(MIN_MAGNITUDE)
    for k in range(0, depth, LANES):
        max_magnitude = fast_maximum(absolute(load_masked(source + k, depth - k)), max_magnitude)
    max_magnitude = reduce_max(max_magnitude)
    factor, total = INT8_MAX / max_magnitude, splat(0.0)
    for k in range(0, depth, LANES):
        rounded = load_masked(source + k, depth - k) * factor + ROUNDING_OFFSET
        _store_low_bytes(target + (HEADER_SIZE + k // 4), rounded)
        total = total + (rounded - ROUNDING_OFFSET)  # this also propagates NaN to the result
    target[0], target[1] = extract_scalar(max_magnitude / INT8_MAX), extract_scalar(reduce_sum(total) * ZERO_POINT)


@jit
def quantize_columns(weights: FloatPointer, depth: int, columns: int) -> None:
    """Quantize a contiguous (depth, columns) panel in place."""
    for j in range(0, columns, LANES):
        max_magnitude = splat(MIN_MAGNITUDE)
        for k in range(depth):
            max_magnitude = maximum(max_magnitude, absolute(load(weights + (k * columns + j))))
        factor, steps = INT8_MAX / max_magnitude, (depth + 3) // 4
        for step in range(steps):
            word = splat(0.0)
            for k in range(4 * step, 4 * step + 4):
                row = load_masked(weights + (k * columns + j), LANES * (k < depth))
                word = _shift_in_low_bytes(word, row * factor + (ROUNDING_OFFSET + ZERO_POINT))
            store(weights + (step * columns + j), word)
        store(weights + (steps * columns + j), max_magnitude / INT8_MAX)
