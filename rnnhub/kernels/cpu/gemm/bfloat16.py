"""bfloat16 GEMM operands, which processors with AVX-512 BF16 multiply at twice the speed of float32.

An operand is rounded to bfloat16, and each two adjacent elements along the depth are packed into 32 bits. One
instruction multiplies such pairs and accumulates them in float32. Everything else stays float32.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from llvmlite import ir

from rnnhub.kernels.cpu import simd
from rnnhub.kernels.cpu.simd import (
    INT32,
    INT_VECTOR,
    LANES,
    VECTOR,
    FloatPointer,
    call_llvm,
    define_intrinsic,
    jit,
    prefetch,
    store,
    vector,
)

IS_SUPPORTED = "+avx512bf16" in simd.FEATURES
PREFETCH_ROWS = 2  # the hardware prefetcher is too late for large row strides


def is_enabled() -> bool:
    return IS_SUPPORTED and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def _emit_instruction(builder: ir.IRBuilder, name: str, return_type: ir.Type, *operands: ir.Value) -> ir.Value:
    """Emit an AVX-512 BF16 instruction on integers, since llvmlite has no bfloat16 type.

    On other processors the callers are compiled but never executed, so this emits a constant.
    """
    return (
        call_llvm(builder, f"llvm.x86.avx512bf16.{name}.512", return_type, *operands)
        if IS_SUPPORTED
        else return_type(None)
    )


def emit_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    return _emit_instruction(
        builder, "dpbf16ps", VECTOR, total, *(builder.bitcast(operand, INT_VECTOR) for operand in (a, b))
    )


def _define_conversion(order: Iterable[int]) -> Callable[..., Any]:
    """Define an intrinsic that rounds two vectors to bfloat16, and packs their elements in `order`."""
    result_type, mask_type = (ir.VectorType(element_type, 2 * LANES) for element_type in (ir.IntType(16), INT32))
    shuffle_mask = mask_type([INT32(index) for index in order])

    def emit(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
        converted = _emit_instruction(builder, "cvtne2ps2bf16", result_type, second, first)
        return builder.bitcast(builder.shuffle_vector(converted, converted, shuffle_mask), VECTOR)

    return define_intrinsic(vector(vector, vector))(emit)


_convert_concatenated = _define_conversion(range(2 * LANES))
_convert_interleaved = _define_conversion(i // 2 + i % 2 * LANES for i in range(2 * LANES))


@jit
def convert_rows(target: FloatPointer, source: FloatPointer, stride: int, rows: int, depth: int) -> int:
    """Convert `source` (rows, depth), and return the row stride of `target`, which is `get_row_size(depth)`."""
    size = (depth + 2 * LANES - 1) // (2 * LANES) * LANES
    for row in range(rows):
        for k in range(0, depth, 2 * LANES):
            start = source + (row * stride + k)
            first, second = simd.load_masked(start, depth - k), simd.load_masked(start + LANES, depth - k - LANES)
            prefetch(start + PREFETCH_ROWS * stride)
            prefetch(start + (PREFETCH_ROWS * stride + LANES))
            store(target + (row * size + k // 2), _convert_concatenated(first, second))
    return size


@jit
def convert_columns(
    target: FloatPointer, target_stride: int, source: FloatPointer, stride: int, depth: int, columns: int
) -> None:
    """Convert `source` (depth, columns), which may alias `target`. Whole vectors are written."""
    prefetch_offset = (PREFETCH_ROWS + 1024 // (columns + 1)) * stride
    for k in range(0, depth, 2):
        for j in range(0, columns, LANES):
            start, count = source + (k * stride + j), columns - j
            first, second = simd.load_masked(start, count), simd.load_masked(start + stride, count * (k + 1 < depth))
            prefetch(start + prefetch_offset)
            prefetch(start + (prefetch_offset + stride))
            store(target + (k // 2 * target_stride + j), _convert_interleaved(first, second))


def get_row_size(depth: int) -> int:
    return -(-depth // (2 * LANES)) * LANES
