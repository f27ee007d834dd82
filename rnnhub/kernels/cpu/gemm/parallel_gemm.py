"""One GEMM partitioned by columns among threads, for batches too small to partition by sequence.

Each thread always gets the same columns, so its weights stay in its own cache. The leader thread posts a task to each
worker's mailbox, and executes any task that is still unclaimed itself. Unlike a barrier, this never waits for a
descheduled thread.
"""

from llvmlite import ir
from numba import types

from rnnhub.kernels.cpu.gemm.microkernel import PANEL_WIDTH, GemmShape, resolve_precision, round_rows, run_packed_gemm
from rnnhub.kernels.cpu.simd import (
    FLOAT,
    INT64,
    PROCESSOR,
    FloatPointer,
    IntPointer,
    call_llvm,
    define_intrinsic,
    float_pointer,
    int_pointer,
    jit,
)

MAILBOX_SIZE = 32  # int64 values: a status and a GEMM's arguments, on separate cache lines
IDLE, PENDING, RUNNING, STOPPED = range(4)
_IS_X86 = PROCESSOR[0].startswith("x86")

# The worker count, their mailboxes, the requested precision, and a workspace for the rounded left operand.
ThreadGroup = tuple[int, IntPointer, int, FloatPointer]


@define_intrinsic(types.int64(int_pointer))
def _get_status(builder: ir.IRBuilder, mailbox: ir.Value) -> ir.Value:
    return builder.load_atomic(mailbox, "acquire", 8)


@define_intrinsic(types.void(int_pointer, types.int64))
def _set_status(builder: ir.IRBuilder, mailbox: ir.Value, status: ir.Value) -> None:
    builder.store_atomic(status, mailbox, "release", 8)


@define_intrinsic(types.boolean(int_pointer))
def _claim_task(builder: ir.IRBuilder, mailbox: ir.Value) -> ir.Value:
    """Atomically change the status from PENDING to RUNNING, and return whether this thread did so."""
    return builder.extract_value(builder.cmpxchg(mailbox, INT64(PENDING), INT64(RUNNING), "acquire", "acquire"), 1)


@define_intrinsic(types.void())
def _pause_cpu(builder: ir.IRBuilder) -> None:
    if _IS_X86:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


_to_integer = define_intrinsic(types.int64(float_pointer))(lambda builder, pointer: builder.ptrtoint(pointer, INT64))
_to_floats = define_intrinsic(float_pointer(types.int64))(
    lambda builder, integer: builder.inttoptr(integer, FLOAT.as_pointer())
)


@jit
def run_parallel_gemm(
    thread_group: ThreadGroup,
    shape: GemmShape,
    left: FloatPointer,
    stride: int,
    packed: FloatPointer,
    out: FloatPointer,
    out_stride: int,
    accumulate: bool,
    reverse_panels: bool,
) -> None:
    """Execute `run_packed_gemm` for a row-major `left`, partitioned among the threads of `thread_group`."""
    worker_count, mailboxes, requested_precision, workspace = thread_group
    rows, columns, depth = shape
    precision = resolve_precision(depth, requested_precision)
    left, stride = round_rows(workspace, left, stride, rows, depth, precision)
    panel_count = (columns + PANEL_WIDTH - 1) // PANEL_WIDTH
    task_count = min(worker_count + 1, panel_count)
    for task in range(1, task_count):
        start = panel_count * task // task_count * PANEL_WIDTH
        end = min(columns, panel_count * (task + 1) // task_count * PANEL_WIDTH)
        mailbox = mailboxes + (task - 1) * MAILBOX_SIZE
        mailbox[1], mailbox[2], mailbox[3], mailbox[4], mailbox[5] = rows, end - start, depth, _to_integer(left), stride
        mailbox[6] = _to_integer(packed + start * (depth + 1))
        mailbox[7] = _to_integer(out + start)
        mailbox[8] = out_stride
        mailbox[9], mailbox[10], mailbox[11] = accumulate, reverse_panels, precision
        _set_status(mailbox, PENDING)
    leader_columns = min(columns, panel_count // task_count * PANEL_WIDTH)
    run_packed_gemm(
        (rows, leader_columns, depth), left, (stride, 1), packed, out, out_stride, accumulate, reverse_panels, precision
    )
    for task in range(1, task_count):
        _run_tasks_until(mailboxes + (task - 1) * MAILBOX_SIZE, IDLE)


@jit
def run_worker(mailbox: IntPointer) -> None:
    """Execute GEMM tasks from `mailbox` until its status is STOPPED."""
    _run_tasks_until(mailbox, STOPPED)


@jit
def stop_workers(thread_group: ThreadGroup) -> None:
    worker_count, mailboxes, _, _ = thread_group
    for worker in range(worker_count):
        _set_status(mailboxes + worker * MAILBOX_SIZE, STOPPED)


@jit
def _run_tasks_until(mailbox: IntPointer, expected_status: int) -> None:
    status = _get_status(mailbox)
    while status != expected_status:
        if status == PENDING and _claim_task(mailbox):
            left, packed, out = _to_floats(mailbox[4]), _to_floats(mailbox[6]), _to_floats(mailbox[7])
            shape, strides = (mailbox[1], mailbox[2], mailbox[3]), (mailbox[5], 1)
            run_packed_gemm(
                shape, left, strides, packed, out, mailbox[8], mailbox[9] != 0, mailbox[10] != 0, mailbox[11]
            )
            _set_status(mailbox, IDLE)
        else:
            _pause_cpu()
        status = _get_status(mailbox)
