"""Fused softmax kernels (cross-entropy and top-k), which process each row while it is in the cache."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnhub.kernels import dense
from rnnhub.kernels.cpu.functions import clip, exp
from rnnhub.kernels.cpu.jobs import FLOAT_BYTES, FloatPointer, IntPointer, Kernel, choose_thread_count, get_address
from rnnhub.kernels.cpu.lanes import extract_scalar, fast_maximum, find_first_true, reduce_max, reduce_sum
from rnnhub.kernels.cpu.memory import allocate_tensor
from rnnhub.kernels.cpu.simd import LANES, jit, load, splat, store

MIN_EXPONENT = -60.0  # smaller exponents would lead to subnormal numbers, which are slow on some processors
MAX_TOP_K = 64  # `run_top_k` uses insertion sort, which is quadratic in k


class CrossEntropyJob(NamedTuple):
    rows: int
    columns: int
    logits: FloatPointer
    targets: IntPointer
    smoothing: FloatPointer  # (1,)
    losses: FloatPointer


@Kernel
def run_cross_entropy(job: CrossEntropyJob) -> None:
    smoothing, count = job.smoothing[0], job.columns
    for row in range(job.rows):
        logits, target = job.logits + row * count, job.targets[row]
        maximum, mean = _compute_max_and_mean(logits, count)
        expected_logit = logits[target] + smoothing * (mean - logits[target]) if smoothing else logits[target]
        total = _compute_shifted_exp(logits, logits, count, maximum)
        job.losses[row] = math.log(total) + (maximum - expected_logit)
        scale, uniform_mass = splat(1 / total), splat(smoothing / count)
        for j in range(0, count - count % LANES, LANES):
            store(logits + j, load(logits + j) * scale - uniform_mass)
        for j in range(count - count % LANES, count):
            logits[j] = logits[j] / total - smoothing / count
        logits[target] -= 1 - smoothing


class TopKJob(NamedTuple):
    rows: int
    columns: int
    logits: FloatPointer
    k: int
    values: FloatPointer  # (rows, k), initialized to minus infinity
    indices: IntPointer
    log_sums: FloatPointer  # (rows,)
    workspace: FloatPointer  # (columns,)


@Kernel
def run_top_k(job: TopKJob) -> None:
    count, vector_end = job.k, job.columns - job.columns % LANES
    for row in range(job.rows):
        logits, values, indices = job.logits + row * job.columns, job.values + row * count, job.indices + row * count
        for start in range(0, job.columns, LANES):
            if start < vector_end and find_first_true(load(logits + start) > values[count - 1]) == LANES:
                continue
            for j in range(start, min(start + LANES, job.columns)):
                position = count
                while position and logits[j] > values[position - 1]:
                    position -= 1
                for i in range(count - 1, position, -1):
                    values[i], indices[i] = values[i - 1], indices[i - 1]
                if position < count:
                    values[position], indices[position] = logits[j], j
        job.log_sums[row] = values[0] + math.log(_compute_shifted_exp(job.workspace, logits, job.columns, values[0]))


@jit
def _compute_max_and_mean(values: FloatPointer, count: int) -> tuple[float, float]:
    vector_end, maxima, sums = count - count % LANES, splat(-math.inf), splat(0.0)
    for j in range(0, vector_end, LANES):
        maxima, sums = fast_maximum(load(values + j), maxima), sums + load(values + j)
    maximum, total = extract_scalar(reduce_max(maxima)), extract_scalar(reduce_sum(sums))
    for j in range(vector_end, count):
        maximum, total = max(maximum, values[j]), total + values[j]
    return maximum, total / count


@jit
def _compute_shifted_exp(exponentials: FloatPointer, values: FloatPointer, count: int, maximum: float) -> float:
    """Write exp(values - maximum) to `exponentials`, and return their sum."""
    vector_end, sums = count - count % LANES, splat(0.0)
    for j in range(0, vector_end, LANES):
        exponential = exp(clip(load(values + j) - maximum, MIN_EXPONENT, 0.0))
        store(exponentials + j, exponential)
        sums = sums + exponential
    total = extract_scalar(reduce_sum(sums))
    for j in range(vector_end, count):
        exponentials[j] = math.exp(max(values[j] - maximum, MIN_EXPONENT))
        total += exponentials[j]
    return total


def compute_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """See `rnnhub.kernels.dense.compute_cross_entropy`."""
    (rows, columns) = logits.shape
    losses = allocate_tensor(len(logits))
    smoothing_tensor = allocate_tensor(1).fill_(smoothing)
    if len(invalid_targets := targets[(targets < 0) | (targets >= columns)]):
        raise IndexError(f"Target {int(invalid_targets[0])} is out of bounds.")
    start, targets_address = get_address(logits, rows, columns), get_address(targets, rows, dtype=torch.int64)
    jobs = [
        CrossEntropyJob(
            rows=size,
            columns=columns,
            logits=start + FLOAT_BYTES * row * columns,
            targets=targets_address + 8 * row,
            smoothing=smoothing_tensor.data_ptr(),
            losses=losses.data_ptr() + FLOAT_BYTES * row,
        )
        for row, size in _split_rows(rows, columns)
    ]
    run_cross_entropy(jobs, len(jobs))
    return losses


def find_top_k(logits: Tensor, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """See `rnnhub.kernels.dense.find_top_k`."""
    if count > MAX_TOP_K:
        return dense.find_top_k(logits, count)
    logits, (rows, columns) = logits.float().contiguous(), logits.shape
    values, indices = np.full((rows, count), -np.inf, np.float32), np.zeros((rows, count), np.int64)
    row_ranges, log_sums = _split_rows(rows, columns), np.empty(rows, np.float32)
    start, workspace = get_address(logits, rows, columns), allocate_tensor(len(row_ranges), columns)
    jobs = [
        TopKJob(
            rows=size,
            columns=columns,
            logits=start + FLOAT_BYTES * row * columns,
            k=count,
            values=values.ctypes.data + FLOAT_BYTES * row * count,
            indices=indices.ctypes.data + 8 * row * count,
            log_sums=log_sums.ctypes.data + FLOAT_BYTES * row,
            workspace=workspace.data_ptr() + FLOAT_BYTES * index * columns,
        )
        for index, (row, size) in enumerate(row_ranges)
    ]
    run_top_k(jobs, len(jobs))
    return values, indices, log_sums


def _split_rows(rows: int, columns: int) -> list[tuple[int, int]]:
    """Return each thread's first row and row count. An exponential costs about 16 multiplications."""
    size = max(1, -(-rows // choose_thread_count(16 * rows * columns)))
    return [(row, min(size, rows - row)) for row in range(0, rows, size)]
