"""The compiled time loop, shared by all cells, which runs a cell's program at each step of a ragged batch.

A job processes one direction of a shard of sequences, sorted by decreasing length, so the active sequences are always
the first rows. Their tokens are stored on the tape in time-major order, without padding.
"""

from typing import Annotated, Any, NamedTuple

from rnnhub.kernels.cpu.gemm.microkernel import BLOCK_ROWS, copy_or_add
from rnnhub.kernels.cpu.gemm.parallel_gemm import ThreadGroup, run_parallel_gemm, run_worker, stop_workers
from rnnhub.kernels.cpu.jobs import FloatPointer, IntPointer, Kernel, make_record_type
from rnnhub.kernels.cpu.simd import Pointer, call_function, clear, copy, jit, jit_inline

ELEMENTWISE, GEMM, GEMM_ACCUMULATE, SUM, MEAN, MAX = range(6)
TAPE, GRADS, STATE = range(3)


class Operation(NamedTuple):
    """An instruction of the cell's program, with concrete sizes and offsets."""

    kind: int
    source: int = 0  # TAPE, GRADS or STATE
    source_column: int = 0
    target: int = 0
    target_column: int = 0
    depth: int = 0
    columns: int = 0
    weights: int = 0  # the offset of its matrix in the packed weights


class StatePointers(NamedTuple):
    """The initial and final values of one state, each (directions, batch, size)."""

    initial: FloatPointer
    final: FloatPointer
    size: int


class LayerJob(NamedTuple):
    """One direction of one shard. In the backward pass, `x`, `y` and `state_pointers` hold gradients."""

    sequence_count: int  # 0 marks a worker job, which executes GEMM tasks from `mailboxes`
    worker_count: int
    mailboxes: IntPointer
    order: IntPointer  # the batch index of each sequence
    lengths: IntPointer  # of the whole batch
    batch: int
    time: int
    reverse: int
    x: FloatPointer  # (batch, time, input_size)
    needs_input_grad: int  # backward only
    y: FloatPointer  # (batch, time, y_stride), starting at this direction's columns
    y_stride: int
    state_pointers: Annotated[Any, Pointer(make_record_type(StatePointers))]
    state_count: int
    tape: FloatPointer
    keep_tape: int  # if false, the tape holds only one chunk
    grads: FloatPointer
    state: FloatPointer
    chunk: FloatPointer  # backward only: (BLOCK_ROWS + sequence_count, input_size)
    weights: FloatPointer  # packed, the input's matrix first
    precision: int
    workspace: FloatPointer  # for one GEMM's left operand in bfloat16 or int8
    elementwise: int  # the address of the cell's generated function
    program: Annotated[Any, Pointer(make_record_type(Operation))]
    operation_count: int
    input_size: int
    hidden: int
    readout: int
    pitch: int
    gate_columns: int
    input_column: int  # the tape column of the token's input
    tape_stride: int
    grads_stride: int
    state_stride: int


@Kernel
def run_forward(job: LayerJob) -> None:
    if not job.sequence_count:
        run_worker(job.mailboxes)
        return
    _copy_states(job, False)
    _clear_padding(job, job.y, job.y_stride, job.hidden)
    t = start = 0
    while t < job.lengths[job.order[0]]:
        # The inputs of several steps are projected together, and used while they are still in the cache.
        tape = job.tape + (start * job.tape_stride if job.keep_tape else 0)
        end, token_count = _copy_chunk(job, t, tape + job.input_column, job.tape_stride, False)
        shape = (token_count, job.gate_columns, job.input_size)
        inputs, stride = tape + job.input_column, job.tape_stride
        run_parallel_gemm(_get_thread_group(job), shape, inputs, stride, job.weights, tape, stride, False, False)
        while t < end:
            rows = _count_active_rows(job, t)
            _run_step(job, rows, tape, job.grads, t % 2 == 1)
            for row in range(rows):
                output = job.y + _get_token_index(job, row, t) * job.y_stride
                copy_or_add(output, job.state + row * job.state_stride, job.hidden, False)
            tape = tape + rows * job.tape_stride
            t += 1
        start += token_count
    stop_workers(_get_thread_group(job))
    _copy_states(job, True)


@Kernel
def run_backward(job: LayerJob) -> None:
    if not job.sequence_count:
        run_worker(job.mailboxes)
        return
    _copy_states(job, False)
    start = 0
    for row in range(job.sequence_count):
        start += job.lengths[job.order[row]]
    for t in range(job.lengths[job.order[0]] - 1, -1, -1):
        rows = _count_active_rows(job, t)
        start -= rows
        for row in range(rows):
            output = job.y + _get_token_index(job, row, t) * job.y_stride
            copy_or_add(job.state + row * job.state_stride, output, job.hidden, True)
        _run_step(job, rows, job.tape + start * job.tape_stride, job.grads + start * job.grads_stride, t % 2 == 1)
    _copy_states(job, True)
    if job.needs_input_grad:
        _compute_input_gradient(job)
    stop_workers(_get_thread_group(job))


@jit
def _compute_input_gradient(job: LayerJob) -> None:
    _clear_padding(job, job.x, job.input_size, job.input_size)
    t = start = 0
    while t < job.lengths[job.order[0]]:
        end, token_count = _find_chunk_end(job, t)
        shape, grads = (token_count, job.input_size, job.gate_columns), job.grads + start * job.grads_stride
        run_parallel_gemm(
            _get_thread_group(job), shape, grads, job.grads_stride, job.weights, job.chunk, job.input_size, False, False
        )
        _copy_chunk(job, t, job.chunk, job.input_size, True)
        t, start = end, start + token_count


@jit
def _run_step(job: LayerJob, rows: int, tape: FloatPointer, grads: FloatPointer, reverse_panels: bool) -> None:
    buffers, strides = (tape, grads, job.state), (job.tape_stride, job.grads_stride, job.state_stride)
    for index in range(job.operation_count):
        op = job.program[index]
        source, target = buffers[op.source] + op.source_column, buffers[op.target] + op.target_column
        source_stride, target_stride = strides[op.source], strides[op.target]
        if op.kind == ELEMENTWISE:
            sizes = (index, rows, job.pitch, job.hidden, job.readout)
            call_function(
                job.elementwise, (*sizes, tape, strides[TAPE], grads, strides[GRADS], job.state, strides[STATE])
            )
        elif op.kind <= GEMM_ACCUMULATE:
            shape = (rows, op.columns, op.depth)
            packed = job.weights + op.weights
            accumulate = op.kind == GEMM_ACCUMULATE
            run_parallel_gemm(
                _get_thread_group(job),
                shape,
                source,
                source_stride,
                packed,
                target,
                target_stride,
                accumulate,
                reverse_panels,
            )
        else:
            for row in range(rows):
                reduce_row(op.kind, source + row * source_stride, target + row * target_stride, op.columns)


@jit_inline
def reduce_row(kind: int, source: FloatPointer, target: FloatPointer, width: int) -> None:
    result = source[0]
    for j in range(1, width):
        result = max(result, source[j]) if kind == MAX else result + source[j]
    for j in range(width):
        target[j] = result / width if kind == MEAN else result


@jit_inline
def _get_thread_group(job: LayerJob) -> ThreadGroup:
    return job.worker_count, job.mailboxes, job.precision, job.workspace


@jit_inline
def _count_active_rows(job: LayerJob, t: int) -> int:
    """Return the number of sequences longer than `t`."""
    rows = job.sequence_count
    while rows and job.lengths[job.order[rows - 1]] <= t:
        rows -= 1
    return rows


@jit_inline
def _get_token_index(job: LayerJob, row: int, t: int) -> int:
    """Return the index of step `t` of sequence `row` in the flattened (batch, time) axes."""
    sequence = job.order[row]
    return sequence * job.time + (job.lengths[sequence] - 1 - t if job.reverse else t)


@jit
def _find_chunk_end(job: LayerJob, t: int) -> tuple[int, int]:
    """Return the end step and token count (< BLOCK_ROWS + sequence_count) of the chunk that starts at step `t`."""
    token_count = 0
    while token_count < BLOCK_ROWS and t < job.lengths[job.order[0]]:
        token_count += _count_active_rows(job, t)
        t += 1
    return t, token_count


@jit
def _copy_chunk(job: LayerJob, start: int, chunk: FloatPointer, stride: int, write_back: bool) -> tuple[int, int]:
    """Copy the tokens of the chunk at step `start` from `job.x` to `chunk`, or back if `write_back` is true."""
    end, token_count = _find_chunk_end(job, start)
    for t in range(start, end):
        for row in range(_count_active_rows(job, t)):
            token = job.x + _get_token_index(job, row, t) * job.input_size
            copy_or_add(token if write_back else chunk, chunk if write_back else token, job.input_size, False)
            chunk = chunk + stride
    return end, token_count


@jit
def _copy_states(job: LayerJob, write_back: bool) -> None:
    for row in range(job.sequence_count):
        for index in range(job.state_count):
            state_pointers = job.state_pointers[index]
            state_slot = job.state + (row * job.state_stride + index * job.pitch)
            offset = (job.reverse * job.batch + job.order[row]) * state_pointers.size
            if write_back:
                copy(state_pointers.final + offset, state_slot, state_pointers.size)
            else:
                clear(state_slot, job.pitch)
                copy(state_slot, state_pointers.initial + offset, state_pointers.size)


@jit
def _clear_padding(job: LayerJob, padded: FloatPointer, stride: int, width: int) -> None:
    for row in range(job.sequence_count):
        sequence = job.order[row]
        for t in range(job.lengths[sequence], job.time):
            clear(padded + (sequence * job.time + t) * stride, width)
