"""Cache-blocked GEMM of unpacked matrices.

`torch.mm` runs at half this speed on some processors, and under autocast rounds its result to bfloat16.
"""

import math
from typing import NamedTuple

from rnnhub.kernels.cpu.gemm.bfloat16 import convert_columns, convert_rows
from rnnhub.kernels.cpu.gemm.microkernel import (
    BFLOAT16,
    FLOAT32,
    PANEL_WIDTH,
    TILE_ROWS,
    GemmShape,
    copy_or_add,
    pack_columns,
    pack_rows,
    round_up,
    run_packed_gemm,
)
from rnnhub.kernels.cpu.jobs import FLOAT_BYTES, FloatPointer, Kernel, choose_thread_count, choose_worker_count
from rnnhub.kernels.cpu.memory import allocate_pooled_tensor
from rnnhub.kernels.cpu.simd import LANES, clear, copy, jit

# The size of a block whose operands fit the L2 cache. In bfloat16 a block is twice as deep.
MAX_BLOCK_ROWS, MAX_BLOCK_COLUMNS, MAX_BLOCK_DEPTH = 480, 512, 256
_BFLOAT16_STRIDE = MAX_BLOCK_ROWS + LANES  # an odd number of cache lines
_PANEL_SIZE = (2 * MAX_BLOCK_DEPTH + 1) * PANEL_WIDTH
_WORKSPACE_SIZE = _PANEL_SIZE + MAX_BLOCK_DEPTH * _BFLOAT16_STRIDE


class GemmJob(NamedTuple):
    """A GEMM: `out (rows, columns) = left (rows, depth) @ right (depth, columns)`. Each operand has a unit stride."""

    rows: int
    columns: int
    depth: int
    left: FloatPointer
    left_row_stride: int
    left_depth_stride: int
    right: FloatPointer
    right_depth_stride: int
    right_column_stride: int
    out: FloatPointer
    out_stride: int
    use_bfloat16: int
    accumulate: int = 0
    bias: FloatPointer = 0  # (columns,)
    has_bias: int = 0
    row_sums: FloatPointer = 0  # (rows,): receives the row sums of `left`, whose row stride must then be 1
    has_row_sums: int = 0
    workspace: FloatPointer = 0  # for a packed panel of `right` and a bfloat16 block of `left`

    def split_work(self, count: int) -> list["GemmJob"]:
        """Split this job into at most `count` jobs. The summation order of each element is independent of `count`."""
        if self.columns > self.rows and not self.has_row_sums:
            size = round_up(-(-self.columns // count), PANEL_WIDTH)
            return [
                self._replace(
                    columns=min(size, self.columns - start),
                    right=self.right + FLOAT_BYTES * start * self.right_column_stride,
                    out=self.out + FLOAT_BYTES * start,
                    bias=self.bias + FLOAT_BYTES * start,
                )
                for start in range(0, self.columns, size)
            ]
        size = round_up(-(-max(1, self.rows) // count), TILE_ROWS)
        return [
            self._replace(
                rows=min(size, self.rows - start),
                left=self.left + FLOAT_BYTES * start * self.left_row_stride,
                out=self.out + FLOAT_BYTES * start * self.out_stride,
                row_sums=self.row_sums + FLOAT_BYTES * start,
            )
            for start in range(0, self.rows, size)
        ]


@Kernel
def run_gemm(job: GemmJob) -> None:
    rows = _choose_block_size(job.rows, MAX_BLOCK_ROWS, TILE_ROWS)
    columns = _choose_block_size(job.columns, MAX_BLOCK_COLUMNS, PANEL_WIDTH)
    depth = _choose_block_size(job.depth, 2 * MAX_BLOCK_DEPTH if job.use_bfloat16 else MAX_BLOCK_DEPTH, 2)
    if job.has_row_sums and not job.accumulate:
        clear(job.row_sums, job.rows)
    for column in range(0, max(job.columns, 1), columns):  # with no columns, one empty block writes the row sums
        for row in range(0, job.rows, rows):
            for k in range(0, max(job.depth, 1), depth):  # at depth 0, one empty block writes the bias
                shape = min(rows, job.rows - row), min(columns, job.columns - column), min(depth, job.depth - k)
                _compute_block(job, row, column, k, shape)


@jit
def _choose_block_size(count: int, max_size: int, multiple: int) -> int:
    """Return the multiple of `multiple` that splits `count` evenly into the fewest blocks of at most `max_size`."""
    block_count = max(1, (count + max_size - 1) // max_size) * multiple
    return max(1, (count + block_count - 1) // block_count) * multiple


@jit
def _compute_block(job: GemmJob, row: int, first_column: int, k: int, shape: GemmShape) -> None:
    rows, columns, depth = shape
    panel, converted = job.workspace, job.workspace + _PANEL_SIZE
    row_stride, depth_stride = job.left_row_stride, job.left_depth_stride
    left = job.left + (row * row_stride + k * depth_stride)
    if job.use_bfloat16 and depth_stride == 1:
        left, row_stride = converted, convert_rows(converted, left, row_stride, rows, depth)
    elif job.use_bfloat16:
        convert_columns(converted, _BFLOAT16_STRIDE, left, depth_stride, depth, rows)
        left, depth_stride = converted, _BFLOAT16_STRIDE
    if job.has_row_sums and not first_column:
        for i in range(k, k + depth):
            copy_or_add(job.row_sums + row, job.left + (row + i * job.left_depth_stride), rows, True)
    for column in range(first_column, first_column + columns, PANEL_WIDTH):
        width = min(PANEL_WIDTH, job.columns - column)
        right = job.right + (k * job.right_depth_stride + column * job.right_column_stride)
        clear(panel, PANEL_WIDTH)
        copy(panel, job.bias + column, width * (job.has_bias and not k))
        if job.right_column_stride == 1 and job.use_bfloat16:
            convert_columns(panel + PANEL_WIDTH, PANEL_WIDTH, right, job.right_depth_stride, depth, width)
        elif job.right_column_stride == 1:
            pack_rows(panel, depth, 0, right, job.right_depth_stride, depth, width)
        else:
            for j in range(0, PANEL_WIDTH, LANES):
                stride = job.right_column_stride
                pack_columns(
                    panel + (PANEL_WIDTH + j), depth, right + j * stride, stride, max(0, min(LANES, width - j))
                )
            if job.use_bfloat16:
                convert_columns(panel + PANEL_WIDTH, PANEL_WIDTH, panel + PANEL_WIDTH, PANEL_WIDTH, depth, PANEL_WIDTH)
        out, accumulate = job.out + (row * job.out_stride + column), k > 0 or job.accumulate != 0
        strides, precision = (row_stride, depth_stride), BFLOAT16 if job.use_bfloat16 else FLOAT32
        run_packed_gemm((rows, width, depth), left, strides, panel, out, job.out_stride, accumulate, False, precision)


def run_gemm_jobs(gemms: list[GemmJob]) -> None:
    multiply_count = sum(gemm.rows * gemm.columns * gemm.depth for gemm in gemms)
    thread_count = choose_thread_count(multiply_count)
    count = thread_count // math.gcd(thread_count, len(gemms))  # gives each thread the same number of jobs
    jobs = [job for gemm in gemms for job in gemm.split_work(count)]
    workspace = allocate_pooled_tensor(len(jobs) * _WORKSPACE_SIZE)
    jobs = [
        job._replace(workspace=workspace.data_ptr() + FLOAT_BYTES * _WORKSPACE_SIZE * index)
        for index, job in enumerate(jobs)
    ]
    run_gemm(jobs, choose_worker_count(multiply_count))
