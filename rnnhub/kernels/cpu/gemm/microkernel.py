"""The GEMM microkernel, which accumulates a tile of the result in registers while it streams a panel of weights.

A packed matrix of `depth` rows is a sequence of contiguous panels, each `PANEL_WIDTH` columns wide: one row of biases,
then the weights. The last panel is zero-padded. Weights in bfloat16 or int8 occupy only the start of a panel.
"""

import itertools

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rnnhub.kernels.cpu import simd
from rnnhub.kernels.cpu.gemm import bfloat16, quantization
from rnnhub.kernels.cpu.simd import (
    INT64,
    LANES,
    VECTOR,
    FloatPointer,
    clear,
    copy,
    define_intrinsic,
    float_pointer,
    jit,
    jit_inline,
    load,
    store,
)
from rnnhub.kernels.precision import INT8_ENABLED

TILE_ROWS = 6
TILE_VECTORS = simd.REGISTERS // 8  # the tile takes three quarters of the registers; the operands get the rest
PANEL_WIDTH = TILE_VECTORS * LANES
BLOCK_ROWS = 96  # rows of the left operand that stay in the cache across all panels

# Each precision's value is the number of operand elements packed into 32 bits.
FLOAT32, BFLOAT16, INT8 = 1, 2, 4
MIN_INT8_DEPTH = 32  # shallower GEMMs are cheap, and may read raw features whose ranges one scale cannot cover
MAX_INT8_DEPTH = 2**16  # a longer sum could overflow 32 bits


def get_requested_precision(for_gradients: bool) -> int:
    if quantization.IS_SUPPORTED and not for_gradients and INT8_ENABLED.get():
        return INT8
    return BFLOAT16 if bfloat16.is_enabled() else FLOAT32


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def get_packed_size(depth: int, columns: int) -> int:
    return (depth + 1) * round_up(columns, PANEL_WIDTH)


_int = types.int64
GemmShape = tuple[int, int, int]  # rows, columns, depth


@define_intrinsic(
    types.void(_int, _int, _int, float_pointer, _int, _int, float_pointer, float_pointer, _int, types.boolean)
)
def _compute_tile(builder: ir.IRBuilder, precision: ir.Value, rows: ir.Value, *operands: ir.Value) -> None:
    """Compute one tile of at most TILE_ROWS x PANEL_WIDTH, with unrolled code for each precision and row count."""
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(precision, INT64(TILE_ROWS)), rows), done)
    for tile_precision, count in itertools.product(_MULTIPLY_ADD_EMITTERS, range(1, TILE_ROWS + 1)):
        switch.add_case(INT64(tile_precision * TILE_ROWS + count), block := builder.append_basic_block())
        builder.position_at_end(block)
        _emit_tile(builder, tile_precision, count, *operands)
        builder.branch(done)
    builder.position_at_end(done)


_MULTIPLY_ADD_EMITTERS = {FLOAT32: simd.emit_multiply_add} | {
    precision: module.emit_multiply_add
    for precision, module in {BFLOAT16: bfloat16, INT8: quantization}.items()
    if module.IS_SUPPORTED
}


def _emit_tile(builder: ir.IRBuilder, precision: int, rows: int, *operands: ir.Value) -> None:
    steps, left, row_stride, depth_stride, panel, out, out_stride, accumulate = operands
    multiply_add, header = _MULTIPLY_ADD_EMITTERS[precision], quantization.HEADER_SIZE * (precision == INT8)

    def offset_pointer(base: ir.Value, index: ir.Value, stride: ir.Value, offset: int = 0) -> ir.Value:
        return builder.gep(base, [builder.add(builder.mul(index, stride), INT64(offset))])

    def load_panel_row(index: ir.Value) -> dict[int, ir.Value]:
        return {
            j: simd.emit_load(builder, offset_pointer(panel, index, INT64(PANEL_WIDTH), PANEL_WIDTH + j))
            for j in columns
        }

    columns = range(0, PANEL_WIDTH, LANES)
    row_pointers = [offset_pointer(left, INT64(i), row_stride) for i in range(rows)]
    targets = {(i, j): offset_pointer(out, INT64(i), out_stride, j) for i in range(rows) for j in columns}
    initial = dict.fromkeys(columns, VECTOR(None)) if precision == INT8 else load_panel_row(INT64(-1))
    sums = {(i, j): cgutils.alloca_once_value(builder, initial[j]) for i, j in targets}
    for target in targets.values():
        simd.emit_prefetch(builder, target)
    with cgutils.for_range(builder, steps) as k:
        weights = load_panel_row(k.index)
        for i in range(rows):
            x = simd.emit_splat(builder, builder.load(offset_pointer(row_pointers[i], k.index, depth_stride, header)))
            for j in columns:
                builder.store(multiply_add(builder, x, weights[j], builder.load(sums[i, j])), sums[i, j])
    if precision == INT8:
        scales, biases = load_panel_row(steps), load_panel_row(INT64(-1))
        for (i, j), total in sums.items():
            builder.store(
                quantization.emit_dequantize(builder, builder.load(total), row_pointers[i], scales[j], biases[j]), total
            )
    with builder.if_then(accumulate):
        for key, target in targets.items():
            builder.store(builder.fadd(builder.load(sums[key]), simd.emit_load(builder, target)), sums[key])
    for key, target in targets.items():
        simd.emit_store(builder, target, builder.load(sums[key]))


_TILE_SIZE = TILE_ROWS * PANEL_WIDTH


@jit
def run_packed_gemm(
    shape: GemmShape,
    left: FloatPointer,
    strides: tuple[int, int],
    packed: FloatPointer,
    out: FloatPointer,
    out_stride: int,
    accumulate: bool,
    reverse_panels: bool,
    precision: int,
) -> None:
    """Compute `out = left @ packed + bias`. Both operands must already be rounded to `precision`.

    Args:
        left: (rows, depth), with the row and depth strides `strides`.
        packed: a packed (depth, columns) matrix, which includes the bias.
        out: (rows, columns).
        accumulate: whether to add to `out` instead of overwriting it.
        reverse_panels: whether to start at the last panel. Alternating it reuses the panels still in the cache.
    """
    rows, columns, depth = shape
    steps = (depth + precision - 1) // precision
    edge_tile = simd.allocate_on_stack(_TILE_SIZE)  # replaces `out` in a partial panel
    panel_count = (columns + PANEL_WIDTH - 1) // PANEL_WIDTH
    for block in range(0, rows, BLOCK_ROWS):
        end = min(rows, block + BLOCK_ROWS)
        for panel_index in range(panel_count):
            column = (panel_count - 1 - panel_index if reverse_panels else panel_index) * PANEL_WIDTH
            width = min(PANEL_WIDTH, columns - column)
            row = block
            while row < end:
                # Two tiles of 4 rows are faster than one of 6 and one of 2.
                height = (end - row + 1) // 2 if TILE_ROWS < end - row < TILE_ROWS + 3 else min(TILE_ROWS, end - row)
                target = out + (row * out_stride + column)
                tile, stride = (target, out_stride) if width == PANEL_WIDTH else (edge_tile, PANEL_WIDTH)
                left_rows, panel = left + row * strides[0], packed + column * (depth + 1)
                accumulate_tile = accumulate and width == PANEL_WIDTH
                _compute_tile(
                    precision, height, steps, left_rows, strides[0], strides[1], panel, tile, stride, accumulate_tile
                )
                if width < PANEL_WIDTH:
                    for i in range(height):
                        copy_or_add(target + i * out_stride, edge_tile + i * PANEL_WIDTH, width, accumulate)
                row += height


@jit_inline
def copy_or_add(target: FloatPointer, source: FloatPointer, count: int, accumulate: bool) -> None:
    """Set `target[:count]` to `source[:count]`, or add to it if `accumulate` is true."""
    vector_end = count - count % LANES
    for j in range(0, vector_end, LANES):
        store(target + j, load(target + j) + load(source + j) if accumulate else load(source + j))
    j = vector_end
    while j < count:
        target[j] = target[j] + source[j] if accumulate else source[j]
        j += 1


@jit
def pack_rows(
    packed: FloatPointer, depth: int, first: int, source: FloatPointer, stride: int, rows: int, columns: int
) -> None:
    """Copy `source` (rows, columns) into a packed matrix, starting at row `first`. Row -1 is the bias."""
    for row in range(rows):
        for column in range(0, columns, PANEL_WIDTH):
            target = packed + (column * (depth + 1) + (first + row + 1) * PANEL_WIDTH)
            if columns - column >= PANEL_WIDTH:
                copy(target, source + (row * stride + column), PANEL_WIDTH)
            else:
                clear(target, PANEL_WIDTH)
                copy(target, source + (row * stride + column), columns - column)


@jit
def clear_rows(packed: FloatPointer, depth: int, first: int, rows: int, columns: int) -> None:
    """Zero `rows` rows of a packed matrix, starting at row `first`."""
    for column in range(0, columns, PANEL_WIDTH):
        clear(packed + (column * (depth + 1) + (first + 1) * PANEL_WIDTH), rows * PANEL_WIDTH)


@jit
def pack_columns(target: FloatPointer, depth: int, source: FloatPointer, stride: int, count: int) -> None:
    """Transpose `source` (count <= LANES, depth) into the LANES panel columns that start at `target`."""
    vector_end = depth - depth % LANES if count == LANES else 0
    for k in range(0, vector_end, LANES):
        simd.transpose(target + k * PANEL_WIDTH, PANEL_WIDTH, source + k, stride)
    for k in range(vector_end, depth):
        clear(target + k * PANEL_WIDTH, LANES)
        for j in range(count):
            target[k * PANEL_WIDTH + j] = source[j * stride + k]


@jit_inline
def resolve_precision(depth: int, requested_precision: int) -> int:
    return (
        FLOAT32
        if requested_precision == INT8 and not MIN_INT8_DEPTH <= depth <= MAX_INT8_DEPTH
        else requested_precision
    )


@jit
def round_packed(packed: FloatPointer, depth: int, columns: int, precision: int) -> None:
    for column in range(0, columns, PANEL_WIDTH):
        weights = packed + (column * (depth + 1) + PANEL_WIDTH)
        if precision == BFLOAT16:
            bfloat16.convert_columns(weights, PANEL_WIDTH, weights, PANEL_WIDTH, depth, PANEL_WIDTH)
        elif precision == INT8:
            quantization.quantize_columns(weights, depth, PANEL_WIDTH)


@jit
def round_rows(
    workspace: FloatPointer, left: FloatPointer, stride: int, rows: int, depth: int, precision: int
) -> tuple[FloatPointer, int]:
    """Round `left` (rows, depth) to `precision`, and return its pointer and row stride.

    `workspace` must hold `bfloat16.get_row_size(depth)` floats per row.
    """
    if precision == FLOAT32:
        return left, stride
    if precision == BFLOAT16:
        return workspace, bfloat16.convert_rows(workspace, left, stride, rows, depth)
    size = (depth + LANES - 1) // LANES * LANES // INT8 + quantization.HEADER_SIZE
    for row in range(rows):
        quantization.quantize_row(workspace + row * size, left + row * stride, depth)
    return workspace, size
