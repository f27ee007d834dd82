"""The job record of the CRF kernels, and their workspace of rows padded to whole vectors."""

import math
from typing import Annotated, Any, NamedTuple

from numba import types

from rnnhub.kernels.cpu.crf.rows import LOWEST, transpose_table
from rnnhub.kernels.cpu.functions import exp
from rnnhub.kernels.cpu.jobs import FloatPointer, IntPointer
from rnnhub.kernels.cpu.lanes import fast_maximum
from rnnhub.kernels.cpu.simd import LANES, Pointer, clear, copy, jit, jit_inline, load, splat, store

TAPE_PARTS = 3  # see `get_tape`
_FivePointers = tuple[FloatPointer, FloatPointer, FloatPointer, FloatPointer, FloatPointer]


BytePointer = Annotated[Any, Pointer(types.uint8)]


class CRFJob(NamedTuple):
    """The sequences `first::stride` of a batch."""

    first: int
    workspace: FloatPointer  # `get_workspace_size` floats, private to this job
    stride: int
    batch: int
    time: int
    tags: int
    pitch: int  # `tags`, rounded up to whole vectors
    emissions: FloatPointer  # (batch, time, tags)
    lengths: IntPointer  # (batch,)
    transitions: FloatPointer  # (tags, tags)
    start: FloatPointer  # (tags,)
    end: FloatPointer  # (tags,)
    allowed: BytePointer  # (tags + 1, tags + 1)
    # Each kernel's docstring names which of the remaining fields it uses.
    paths: IntPointer = 0  # (batch, time)
    tape: FloatPointer = 0  # (batch, TAPE_PARTS, time, pitch)
    losses: FloatPointer = 0  # (batch,), or their gradient
    marginals: FloatPointer = 0  # (batch, time, tags), or the emissions' gradient
    parameter_gradients: FloatPointer = 0  # (stride, tags + 2, tags): per job, of transitions, start and end
    span_count: int = 0
    spans: IntPointer = 0  # (span_count, 3)
    span_probabilities: FloatPointer = 0  # (span_count,)


class Workspace(NamedTuple):
    """A job's workspace: five (pitch, pitch) tables, five rows, and one row per time step."""

    outgoing: FloatPointer  # the transitions, (from, to), with minus infinity at forbidden entries and padding
    incoming: FloatPointer  # the same, (to, from)
    exp_outgoing: FloatPointer  # exp(outgoing - max_incoming)
    exp_incoming: FloatPointer  # the same, (to, from)
    counts: FloatPointer  # the gradient of `incoming`
    start: FloatPointer
    end: FloatPointer
    max_incoming: FloatPointer  # the maximum transition score into each tag
    current: FloatPointer  # the row carried from one step to the next
    temporary: FloatPointer
    steps: FloatPointer  # (time, pitch)


def get_workspace_size(time: int, pitch: int) -> int:
    return (5 * pitch + 5 + time) * pitch


@jit_inline
def get_tape(job: CRFJob, row: int) -> tuple[FloatPointer, FloatPointer, FloatPointer]:
    """Return a sequence's log forward scores, their exponentials and the sums behind them, each (time, pitch)."""
    size = job.time * job.pitch
    scores = job.tape + row * TAPE_PARTS * size
    return scores, scores + size, scores + 2 * size


@jit_inline
def read_emissions(job: CRFJob, row: int, target: FloatPointer) -> None:
    for step in range(job.lengths[row]):
        store(target + ((step + 1) * job.pitch - LANES), splat(-math.inf))
        copy(target + step * job.pitch, job.emissions + (row * job.time + step) * job.tags, job.tags)


@jit
def read_parameters(job: CRFJob) -> Workspace:
    """Lay out the workspace, and copy the parameters into it. Nothing is cached, so nothing can be stale."""
    tags, pitch, table_size = job.tags, job.pitch, job.pitch * job.pitch
    tables: _FivePointers = _split_buffer(job.workspace, table_size)
    rows: _FivePointers = _split_buffer(job.workspace + 5 * table_size, pitch)
    workspace = Workspace(*tables, *rows, job.workspace + 5 * (table_size + pitch))
    for i in range(pitch):
        count = tags if i < tags else 0
        _read_allowed(
            workspace.outgoing + i * pitch, job.transitions + i * tags, job.allowed + i * (tags + 1), count, pitch
        )
        workspace.end[i] = job.end[i] if count and job.allowed[i * (tags + 1) + tags] else -math.inf
    _read_allowed(workspace.start, job.start, job.allowed + tags * (tags + 1), tags, pitch)
    transpose_table(workspace.incoming, workspace.outgoing, pitch)
    return workspace


@jit_inline
def _split_buffer(first: FloatPointer, size: int) -> _FivePointers:
    return first, first + size, first + 2 * size, first + 3 * size, first + 4 * size


@jit_inline
def _read_allowed(target: FloatPointer, scores: FloatPointer, allowed: BytePointer, count: int, pitch: int) -> None:
    for j in range(count):
        score = scores[j]  # an unconditional load keeps the loop branch-free
        target[j] = score if allowed[j] else types.float32(-math.inf)
    for j in range(count, pitch):
        target[j] = -math.inf


@jit
def read_exp_parameters(job: CRFJob) -> Workspace:
    """Run `read_parameters`, and also fill the exponentiated tables that the forward algorithm needs."""
    workspace, pitch = read_parameters(job), job.pitch
    for j in range(0, pitch, LANES):
        max_incoming = splat(LOWEST)
        for offset in range(j, pitch * pitch, pitch):
            max_incoming = fast_maximum(load(workspace.outgoing + offset), max_incoming)
        store(workspace.max_incoming + j, max_incoming)
        for offset in range(j, pitch * pitch, pitch):
            store(workspace.exp_outgoing + offset, exp(load(workspace.outgoing + offset) - max_incoming))
    transpose_table(workspace.exp_incoming, workspace.exp_outgoing, pitch)
    clear(workspace.counts, pitch * pitch)
    return workspace
