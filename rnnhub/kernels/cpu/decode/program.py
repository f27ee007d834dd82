"""Runs a traced decoding step on any number of rows in one compiled call, without gradients."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnhub.kernels.cpu.decode import interpreter
from rnnhub.kernels.cpu.decode.tracer import DecodeStepTracer
from rnnhub.kernels.cpu.gemm import bfloat16
from rnnhub.kernels.cpu.gemm.microkernel import BLOCK_ROWS
from rnnhub.kernels.cpu.gemm.parallel_gemm import MAILBOX_SIZE
from rnnhub.kernels.cpu.jobs import FLOAT_BYTES, choose_thread_count, choose_worker_count, get_address, pack_records
from rnnhub.kernels.cpu.memory import allocate_pooled_tensor, allocate_tensor
from rnnhub.kernels.cpu.rnn import loop
from rnnhub.kernels.cpu.rnn.layer_kernel import MIN_SHARD_ROWS
from rnnhub.kernels.cpu.rnn.layout import pad_stride
from rnnhub.kernels.cpu.rnn.packing import compute_fingerprints
from rnnhub.kernels.transfer import materialize_tensor
from rnnhub.utils.parallel.contention import monitor

__all__ = ["DecodeProgram", "DecodeStepTracer", "compute_fingerprints", "run_step", "start_decoding"]

MIN_POOLED_LOGITS = 2**17  # floats; a larger tensor may be allocated from the OS at every step
WEIGHT_LOAD_COST = 4  # loading a weight from the shared cache costs about this many multiplications


class DecodeProgram:
    """A traced step. It is immutable, so threads can share it."""

    def __init__(self, tracer: DecodeStepTracer, logits: Tensor, states: list[Tensor]) -> None:
        self.state_size, self.vocab_size = tracer.state_size, logits.numel()
        self.attention_specs = tracer.attention_specs
        if sum(state.numel() for state in states) != self.state_size or not tracer.vocab_size:
            raise NotImplementedError("the step must embed its token and preserve the state's size")
        # `job_fields` are the trailing fields of `interpreter.DecodeJob`.
        results = self.state_size, tracer.concatenate(states), self.vocab_size, tracer.get_column(logits)
        self.stride, self.tokens = pad_stride(tracer.column_count), np.arange(tracer.vocab_size)
        self.weights, self.code = tracer.weights, pack_records(tracer.instructions)
        code_address = self.code.buffer_info()[0]
        self.job_fields = code_address, len(tracer.instructions), tracer.precision, self.stride, *results
        gemms = [op for op in tracer.instructions if op.kind in (loop.GEMM, loop.GEMM_ACCUMULATE)]
        self.work = sum(op.width * op.depth for op in gemms)
        self.scratch_size = BLOCK_ROWS * bfloat16.get_row_size(max((op.depth for op in gemms), default=0))


class DecodeState(NamedTuple):
    """A `decoding.beam.BeamState` whose `select` reorders only indices."""

    context: "_DecodeContext"
    values: Tensor  # (any, state_size)
    rows: np.ndarray  # (rows,): indices into `values`
    sources: np.ndarray  # (rows,): indices into the attention memories

    def select(self, rows: Tensor, sources: Tensor | None = None) -> "DecodeState":
        indices = rows.numpy()
        return DecodeState(self.context, self.values, self.rows[indices], self.sources[indices])


def start_decoding(program: DecodeProgram, states: list[Tensor], memories: list[Tensor]) -> DecodeState:
    """Return the initial state from `states`, each (sources, size). A decoding run is not thread-safe."""
    values = torch.cat(states, 1).float()
    get_address(values, sources := len(values), program.state_size)
    return DecodeState(_DecodeContext(program, sources, memories), values, np.arange(sources), np.arange(sources))


def run_step(tokens: Tensor, state: DecodeState) -> tuple[Tensor, DecodeState]:
    """Decode one token per row, as a `decoding.sampling.Scorer`."""
    context, program, rows = state.context, state.context.program, len(state.rows)
    indices, vocab_size = np.empty((rows, 3), np.int64), program.vocab_size
    new_values = allocate_tensor(rows, program.state_size)
    indices[:, 0], indices[:, 1], indices[:, 2] = program.tokens[tokens.numpy()], state.rows, state.sources
    logits = (allocate_tensor if rows * vocab_size < MIN_POOLED_LOGITS else allocate_pooled_tensor)(rows, vocab_size)
    if rows:
        context.run_rows(rows, indices.ctypes.data, state.values.data_ptr(), new_values.data_ptr(), logits.data_ptr())
    return logits, DecodeState(context, new_values, np.arange(rows), state.sources)


class _DecodeContext:
    """The data that the steps of one decoding run share: attention memories and per-thread workspaces."""

    def __init__(self, program: DecodeProgram, sources: int, memories: list[Tensor]) -> None:
        self.program, self.thread_count, self.flip = program, torch.get_num_threads(), False
        self.memories, records = [materialize_tensor(memory.float()) for memory in memories], []
        for indices, heads, size in program.attention_specs:
            keys, values, mask = (self.memories[index] for index in indices)
            length = keys.shape[2]
            addresses = [get_address(tensor, sources, heads, length, size) for tensor in (keys, values)]
            mask_address = get_address(mask, sources, 1, 1, length)
            records.append(interpreter.MemoryPointers(addresses[0], addresses[1], mask_address, length))
        self.records, self.mailboxes = pack_records(records), np.zeros(MAILBOX_SIZE * self.thread_count, np.int64)
        registers = BLOCK_ROWS * program.stride
        workspace_size = registers + pad_stride(max([program.scratch_size, *(record.length for record in records)]))
        self.workspace = allocate_pooled_tensor(self.thread_count * workspace_size)
        starts = [self.workspace.data_ptr() + FLOAT_BYTES * workspace_size * i for i in range(self.thread_count)]
        self.workspace_addresses = [(start, start + FLOAT_BYTES * registers) for start in starts]
        self.mailbox_address = self.mailboxes.ctypes.data

    def run_rows(self, rows: int, *arrays: int) -> None:
        """Shard the rows over threads if they amortize loading every weight; otherwise split each GEMM."""
        work = max(rows, WEIGHT_LOAD_COST) * self.program.work
        thread_count, self.flip = min(self.thread_count, choose_thread_count(work)), not self.flip
        is_sharded = rows >= thread_count * MIN_SHARD_ROWS
        shard_count, worker_count = (thread_count, 0) if is_sharded else (1, thread_count - 1)
        shared = *arrays, self.flip, self.records.buffer_info()[0], *self.program.job_fields
        jobs = []
        for shard in range(shard_count):
            start, end = rows * shard // shard_count, rows * (shard + 1) // shard_count
            jobs.append((start, end, worker_count, self.mailbox_address, *self.workspace_addresses[shard], *shared))
        if worker_count and not monitor.is_contended():  # workers spin-wait; the main thread can run their tasks
            for worker in range(worker_count):
                jobs.append((0, 0, 0, self.mailbox_address + 8 * MAILBOX_SIZE * worker, 0, 0, *shared))
        self.mailboxes.fill(0)
        interpreter.run_instructions(jobs, choose_worker_count(work) if len(jobs) > 1 else 1)
