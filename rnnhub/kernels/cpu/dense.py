"""Compiled versions of the functions in `rnnhub.kernels.dense`. Autocast rounds only the GEMM operands."""

from torch import Tensor

from rnnhub.kernels import transfer
from rnnhub.kernels.cpu.gemm import bfloat16
from rnnhub.kernels.cpu.gemm.blocked_gemm import GemmJob, run_gemm_jobs
from rnnhub.kernels.cpu.jobs import get_address
from rnnhub.kernels.cpu.memory import allocate_pooled_tensor
from rnnhub.kernels.cpu.softmax import compute_cross_entropy, find_top_k

__all__ = ["accumulate_gradients", "compute_cross_entropy", "find_top_k", "multiply_matrices"]


def multiply_matrices(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    left, right = _to_gemm_operand(left), _to_gemm_operand(right)
    out = allocate_pooled_tensor(len(left), right.shape[1])
    job = _make_job(left, right, out, transposed=not left.is_contiguous())
    if bias is not None:
        bias = _to_gemm_operand(bias)
        job = job._replace(bias=get_address(bias, job.columns), has_bias=True)
    run_gemm_jobs([job])
    return out


def accumulate_gradients(d_weight: Tensor, d_bias: Tensor, d_output: Tensor, inputs: Tensor) -> None:
    left, right = transfer.materialize_tensor(d_output.float()).T, _to_gemm_operand(inputs)
    job = _make_job(left, right, d_weight, transposed=True)
    run_gemm_jobs([job._replace(accumulate=True, row_sums=get_address(d_bias, job.rows), has_row_sums=True)])


def _to_gemm_operand(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float32, in row-major or column-major layout."""
    return (
        transfer.materialize_tensor(tensor.t().float()).t()
        if tensor.t().is_contiguous()
        else transfer.materialize_tensor(tensor.float())
    )


def _make_job(left: Tensor, right: Tensor, out: Tensor, transposed: bool) -> GemmJob:
    (rows, depth), columns = left.shape, right.shape[1]
    operands = (
        *_get_operand_layout(left, rows, depth, transposed),
        *_get_operand_layout(right, depth, columns, not right.is_contiguous()),
    )
    return GemmJob(rows, columns, depth, *operands, get_address(out, rows, columns), columns, bfloat16.is_enabled())


def _get_operand_layout(matrix: Tensor, rows: int, columns: int, transposed: bool) -> tuple[int, int, int]:
    """Return the address, row stride and column stride of `matrix`."""
    return (
        (get_address(matrix.T, columns, rows), 1, rows)
        if transposed
        else (get_address(matrix, rows, columns), columns, 1)
    )
