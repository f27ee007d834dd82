"""The interpreter of traced decoding steps. Each row has a register array, in which every value has its own columns."""

import math
from typing import Annotated, Any, NamedTuple

from rnnhub.kernels.cpu.functions import tanh
from rnnhub.kernels.cpu.gemm.microkernel import BLOCK_ROWS
from rnnhub.kernels.cpu.gemm.parallel_gemm import run_parallel_gemm, run_worker, stop_workers
from rnnhub.kernels.cpu.jobs import FloatPointer, IntPointer, Kernel, make_record_type
from rnnhub.kernels.cpu.lanes import extract_scalar, reduce_sum
from rnnhub.kernels.cpu.rnn.loop import ELEMENTWISE, GEMM_ACCUMULATE, MAX, reduce_row
from rnnhub.kernels.cpu.simd import LANES, Pointer, call_function, clear, copy, jit, load_masked, mask_lanes, splat

COPY, EMBED, ONE_HOT, ADD, SCALE, RELU, NORM, CONVOLVE, DOT_ATTENTION, ADDITIVE_ATTENTION = range(MAX + 1, MAX + 11)


class Instruction(NamedTuple):
    """One operation. `kind` is an opcode above or of `loop`. A cell's element-wise pass has the tape as its source."""

    kind: int
    target: int  # a column
    width: int  # of the target
    source: int = 0
    other: int = 0  # the column of a second operand, or the index of an element-wise pass or of a memory
    depth: int = 0  # a GEMM's inner size, a head's size, a cell's readout size or a convolution's kernel size
    weights: FloatPointer = 0
    elementwise: int = 0
    pitch: int = 0


class MemoryPointers(NamedTuple):
    keys: FloatPointer  # (sources, heads, length, size)
    values: FloatPointer
    mask: FloatPointer  # (sources, length)
    length: int


class DecodeJob(NamedTuple):
    """The rows `start:stop` for one thread. A job without rows is a GEMM worker that polls `mailboxes`."""

    start: int
    stop: int
    worker_count: int
    mailboxes: IntPointer
    registers: FloatPointer  # (BLOCK_ROWS, stride)
    scratch: FloatPointer  # for a GEMM's rounded operand, or a head's scores
    indices: IntPointer  # (rows, 3): each row's token, its row in `states`, and its source index
    states: FloatPointer  # (any, state_size), copied to the first columns
    new_states: FloatPointer  # (rows, state_size), copied from `new_state_column`
    logits: FloatPointer  # (rows, vocab_size)
    flip: int
    memories: Annotated[Any, Pointer(make_record_type(MemoryPointers))]
    program: Annotated[Any, Pointer(make_record_type(Instruction))]
    instruction_count: int
    precision: int
    stride: int
    state_size: int
    new_state_column: int
    vocab_size: int
    logits_column: int


@Kernel
def run_instructions(job: DecodeJob) -> None:
    if job.start == job.stop:
        run_worker(job.mailboxes)
        return
    thread_group, stride = (job.worker_count, job.mailboxes, job.precision, job.scratch), job.stride
    for start in range(job.start, job.stop, BLOCK_ROWS):
        rows, indices = min(BLOCK_ROWS, job.stop - start), job.indices + 3 * start
        for row in range(rows):
            copy(job.registers + row * stride, job.states + indices[3 * row + 1] * job.state_size, job.state_size)
        for index in range(job.instruction_count):
            op = job.program[index]
            source, target = job.registers + op.source, job.registers + op.target
            if op.kind == ELEMENTWISE:
                sizes = (op.other, rows, op.pitch, op.width, op.depth)
                call_function(op.elementwise, (*sizes, source, stride, source, stride, target, stride))
            elif op.kind <= GEMM_ACCUMULATE:
                shape, add = (rows, op.width, op.depth), op.kind == GEMM_ACCUMULATE
                run_parallel_gemm(thread_group, shape, source, stride, op.weights, target, stride, add, job.flip != 0)
            else:
                for row in range(rows):
                    _run_row(op, job.registers + row * stride, indices + 3 * row, job.memories, job.scratch)
        for row in range(rows):
            registers = job.registers + row * stride
            copy(job.new_states + (start + row) * job.state_size, registers + job.new_state_column, job.state_size)
            copy(job.logits + (start + row) * job.vocab_size, registers + job.logits_column, job.vocab_size)
    stop_workers(thread_group)


@jit
def _run_row(op: Instruction, registers: Any, indices: Any, memories: Any, scratch: Any) -> None:
    source, other, target, width = registers + op.source, registers + op.other, registers + op.target, op.width
    if op.kind <= MAX:
        reduce_row(op.kind, source, target, width)
    elif op.kind <= EMBED:
        copy(target, source if op.kind == COPY else op.weights + indices[0] * width, width)
    elif op.kind == ONE_HOT:
        clear(target, width)
        target[indices[0]] = 1
    elif op.kind == ADD:
        for j in range(width):
            target[j] = source[j] + other[j]
    elif op.kind == SCALE:
        for j in range(width):
            target[j] = source[j] * op.weights[0]
    elif op.kind == RELU:
        for j in range(width):
            target[j] = 0 if source[j] < 0 else source[j]
    elif op.kind == CONVOLVE:
        copy(target, op.weights + op.depth * width, width)  # the bias follows the taps
        for tap in range(op.depth):
            for j in range(width):
                target[j] += source[tap * width + j] * op.weights[tap * width + j]
    elif op.kind == NORM:
        _apply_layer_norm(source, target, width, op.weights)
    else:
        _apply_attention(op, source, target, memories[op.other], indices[2], scratch)


@jit
def _apply_layer_norm(source: Any, target: Any, width: int, weights: Any) -> None:
    """Normalize `source` into `target`. `weights` holds the gains, the biases and epsilon."""
    sums = squares = splat(0.0)
    for j in range(0, width, LANES):
        sums = sums + load_masked(source + j, width - j)
    mean = extract_scalar(reduce_sum(sums)) / width
    for j in range(0, width, LANES):
        centered = mask_lanes(load_masked(source + j, width - j) - mean, width - j)
        squares = squares + centered * centered
    scale = 1 / math.sqrt(extract_scalar(reduce_sum(squares)) / width + weights[2 * width])
    for j in range(width):
        target[j] = (source[j] - mean) * scale * weights[j] + weights[width + j]


@jit
def _apply_attention(
    op: Instruction, queries: Any, contexts: Any, memory: MemoryPointers, source: int, scores: Any
) -> None:
    size, length, mask = op.depth, memory.length, memory.mask + source * memory.length
    scale = 1 / math.sqrt(size) if op.kind == DOT_ATTENTION else 1.0
    clear(contexts, op.width)
    for head in range(0, op.width, size):
        offset, max_score, total = (source * op.width + head) * length, -math.inf, 0.0
        for t in range(length):
            sums = splat(0.0)
            for j in range(0, size, LANES):
                query = load_masked(queries + (head + j), size - j)
                key = load_masked(memory.keys + (offset + t * size + j), size - j)
                if op.kind == DOT_ATTENTION:
                    sums = sums + query * key
                else:
                    sums = sums + tanh(query + key) * load_masked(op.weights + (head + j), size - j)
            scores[t] = extract_scalar(reduce_sum(sums)) * scale + mask[t]
            max_score = max(max_score, scores[t])
        for t in range(length):
            scores[t] = math.exp(scores[t] - max_score)
            total += scores[t]
        for t in range(length):
            scores[t] /= total
            weight, value, context = scores[t], memory.values + (offset + t * size), contexts + head
            for j in range(size):
                context[j] += weight * value[j]
