"""Packing of weight matrices into the panel layout of `microkernel.run_packed_gemm`."""

import hashlib
import threading
from typing import NamedTuple

import numpy as np
from numba import carray, types
from torch import Tensor

from rnnhub.kernels.compiler.cell import Weights
from rnnhub.kernels.cpu.gemm.microkernel import (
    PANEL_WIDTH,
    clear_rows,
    get_packed_size,
    pack_columns,
    pack_rows,
    resolve_precision,
    round_packed,
    round_up,
)
from rnnhub.kernels.cpu.jobs import FLOAT_BYTES, FloatPointer, IntPointer, Kernel, choose_worker_count, get_address
from rnnhub.kernels.cpu.memory import allocate_pooled_tensor
from rnnhub.kernels.cpu.rnn.layout import CompiledPass, Layout
from rnnhub.kernels.cpu.simd import LANES, clear, copy, jit
from rnnhub.kernels.transfer import materialize_tensor

_HASH_KEYS = np.frombuffer(hashlib.shake_128().digest(4096), np.uint32) | np.uint32(1)  # arbitrary odd numbers


class PackingJob(NamedTuple):
    weight: FloatPointer  # (gates * width, depth)
    bias: FloatPointer  # (gates * width,)
    has_bias: int
    gates: int
    width: int
    depth: int
    pitch: int  # the distance between gates in the time loop's buffers
    packed: FloatPointer
    precision: int
    fingerprint: IntPointer = 0  # of the weights currently in `packed`
    check_fingerprint: int = 0


@Kernel
def pack_forward(job: PackingJob) -> None:
    """Pack the weight for `input @ weight.T`, unless its fingerprint is unchanged."""
    if job.check_fingerprint:
        rows = job.gates * job.width
        fingerprint = _hash_values(job.weight, rows * job.depth, _hash_values(job.bias, rows * job.has_bias, 0))
        fingerprint = fingerprint or 1  # 0 marks an empty buffer
        if fingerprint == job.fingerprint[0]:
            return
        job.fingerprint[0] = fingerprint
    columns = (job.gates - 1) * job.pitch + job.width
    for column in range(0, (columns + PANEL_WIDTH - 1) // PANEL_WIDTH * PANEL_WIDTH, LANES):
        gate, unit = divmod(column, job.pitch)
        count = max(0, min(LANES, job.width - unit)) if gate < job.gates else 0
        row = gate * job.width + unit
        target = job.packed + (column // PANEL_WIDTH * PANEL_WIDTH * (job.depth + 1) + column % PANEL_WIDTH)
        clear(target, LANES)
        copy(target, job.bias + row, count * job.has_bias)
        pack_columns(target + PANEL_WIDTH, job.depth, job.weight + row * job.depth, job.depth, count)
    round_packed(job.packed, job.depth, columns, resolve_precision(job.depth, job.precision))


@Kernel
def pack_backward(job: PackingJob) -> None:
    """Pack the weight for `gradient @ weight`."""
    rows = (job.gates - 1) * job.pitch + job.width
    for gate in range(job.gates):
        gap = job.pitch - job.width if gate else 1  # the bias row precedes the first gate
        clear_rows(job.packed, rows, gate * job.pitch - gap, gap, job.depth)
        source = job.weight + gate * job.width * job.depth
        pack_rows(job.packed, rows, gate * job.pitch, source, job.depth, job.width, job.depth)
    round_packed(job.packed, rows, job.depth, job.precision)


def pack_layer(layout: Layout, directions: list[Weights], precision: int, forward: bool) -> Tensor:
    compiled_pass, directions = layout.forward if forward else layout.backward, _materialize_weights(directions)
    packed = allocate_pooled_tensor(len(directions) * compiled_pass.offsets[-1])
    jobs = _make_packing_jobs(layout, compiled_pass, directions, packed, precision)
    (pack_forward if forward else pack_backward)(jobs, choose_worker_count(4 * packed.numel()))
    return packed


class CachedWeights:
    """Packed weights cached across calls. Each call fingerprints every matrix, and repacks those that changed."""

    def __init__(self, layout: Layout, directions: int, precision: int) -> None:
        self._layout, self._precision, self._lock = layout, precision, threading.Lock()
        self._packed = allocate_pooled_tensor(directions * layout.forward.offsets[-1])
        self._fingerprints = np.zeros((directions * len(layout.matrices), 1), np.int64)
        self._memory_layout: list[tuple | None] = []  # while it is unchanged, `_jobs` can be reused
        self._jobs: list[PackingJob] = []

    def refresh_weights(self, directions: list[Weights]) -> Tensor:
        with self._lock:
            if _describe_memory(directions) != self._memory_layout:
                directions = _materialize_weights(directions)
                jobs = _make_packing_jobs(self._layout, self._layout.forward, directions, self._packed, self._precision)
                self._jobs = [
                    job._replace(fingerprint=fingerprint.ctypes.data, check_fingerprint=True)
                    for job, fingerprint in zip(jobs, self._fingerprints, strict=True)
                ]
                self._memory_layout = _describe_memory(directions)
            pack_forward(self._jobs, choose_worker_count(4 * self._packed.numel()))
        return self._packed


def _describe_memory(directions: list[Weights]) -> list[tuple | None]:
    return [
        t if t is None else (t.data_ptr(), t.shape, t.dtype, t.is_contiguous(), t.is_neg())
        for weights in directions
        for t in weights
    ]


def _materialize_weights(directions: list[Weights]) -> list[Weights]:
    return [Weights._make([t if t is None else materialize_tensor(t) for t in weights]) for weights in directions]


def _make_packing_jobs(
    layout: Layout, compiled_pass: CompiledPass, directions: list[Weights], packed: Tensor, precision: int
) -> list[PackingJob]:
    jobs = []
    for direction, tensors in enumerate(directions):
        for matrix, offset in zip(layout.matrices, compiled_pass.offsets, strict=False):
            weight, bias = getattr(tensors, f"weight_{matrix.name}"), getattr(tensors, f"bias_{matrix.name}")
            rows, depth = layout.weight_shapes[matrix.name]
            job = PackingJob(
                weight=get_address(weight, rows, depth) + FLOAT_BYTES * matrix.first_row * depth,
                bias=packed.data_ptr() if bias is None else get_address(bias, rows) + FLOAT_BYTES * matrix.first_row,
                has_bias=bias is not None,
                gates=matrix.gates,
                width=matrix.width,
                depth=depth,
                pitch=layout.pitch,
                packed=packed.data_ptr() + FLOAT_BYTES * (direction * compiled_pass.offsets[-1] + offset),
                precision=precision,
            )
            jobs.append(job)
    return jobs


def pack_linear(weight: Tensor, bias: Tensor | None, precision: int) -> Tensor:
    (columns, depth), weight = weight.shape, materialize_tensor(weight)
    packed = allocate_pooled_tensor(get_packed_size(depth, columns))
    bias = weight.new_zeros(columns) if bias is None else materialize_tensor(bias)
    operands = get_address(weight, columns, depth), get_address(bias, columns), True
    sizes = 1, columns, depth, round_up(columns, LANES)
    pack_forward([PackingJob(*operands, *sizes, packed.data_ptr(), precision)], 1)
    return packed


class FingerprintJob(NamedTuple):
    values: FloatPointer
    size: int
    fingerprint: IntPointer


@Kernel
def run_fingerprint(job: FingerprintJob) -> None:
    job.fingerprint[0] = _hash_values(job.values, job.size, job.size)


def compute_fingerprints(tensors: list[Tensor]) -> bytes:
    tensors, fingerprints = [materialize_tensor(tensor) for tensor in tensors], np.empty(len(tensors), np.int64)
    base_address = fingerprints.ctypes.data
    jobs = [(get_address(t, *t.shape), t.numel(), base_address + 8 * index) for index, t in enumerate(tensors)]
    run_fingerprint(jobs, choose_worker_count(sum(size for _, size, _ in jobs)))
    return fingerprints.tobytes()


@jit
def _hash_values(values: FloatPointer, count: int, seed: int) -> int:
    """Compute a 64-bit hash of the bits of `values`, which is much faster than repacking them.

    The keys are pseudorandom because regular keys would collide on structured matrices, such as two permutations.
    """
    total = np.uint64(seed)
    for start in range(0, count, len(_HASH_KEYS)):
        total = (total ^ total >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
        bits = carray(values + start, min(len(_HASH_KEYS), count - start)).view(np.uint32)
        for index in range(len(bits)):
            total += np.uint64(bits[index]) * np.uint64(_HASH_KEYS[index])
    return types.int64(total)  # type: ignore[return-value]
