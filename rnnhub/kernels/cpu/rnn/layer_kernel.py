"""Partitioning of a ragged batch among threads, and allocation of the time loop's buffers."""

import functools
import itertools
import os

from torch import Tensor

from rnnhub.kernels.compiler.cell import Weights
from rnnhub.kernels.cpu.gemm import bfloat16, blocked_gemm
from rnnhub.kernels.cpu.gemm.microkernel import BFLOAT16, BLOCK_ROWS, FLOAT32, get_requested_precision
from rnnhub.kernels.cpu.gemm.parallel_gemm import MAILBOX_SIZE
from rnnhub.kernels.cpu.jobs import (
    FLOAT_BYTES,
    Kernel,
    choose_thread_count,
    choose_worker_count,
    get_address,
    pack_records,
)
from rnnhub.kernels.cpu.memory import allocate_pooled_tensor, allocate_tensor
from rnnhub.kernels.cpu.rnn import loop
from rnnhub.kernels.cpu.rnn.layout import CompiledPass, Layout
from rnnhub.kernels.cpu.rnn.packing import CachedWeights, pack_layer
from rnnhub.kernels.transfer import materialize_tensor
from rnnhub.utils.parallel.contention import monitor

LARGE_WEIGHT_COUNT = 2**17  # floats: half of a typical L2 cache
MIN_SHARD_ROWS = 12


class CPULayerKernel:
    """The `LayerKernel` of one batch on the CPU. Each direction splits the sequences into shards, one per thread."""

    def __init__(
        self,
        layout: Layout,
        time: int,
        lengths: Tensor,
        directions: int,
        weight_cache: dict | None,
        thread_count: int | None,
    ) -> None:
        """Plan the shards for `lengths` from `check_lengths`. A `thread_count` of None is automatic."""
        self.cell, self.weight_cache, self.precision = layout.cell, weight_cache, FLOAT32
        self.layout, self.time, self.lengths, self.directions = layout, time, lengths, directions
        length_list = lengths.tolist()
        self.batch, self.token_count = len(length_list), sum(length_list)
        self.multiply_count = directions * (self.token_count + 1) * layout.work_per_token
        self.thread_count = thread_count or choose_thread_count(self.multiply_count)
        sort_by_length = functools.partial(sorted, key=length_list.__getitem__, reverse=True)
        order = sort_by_length(range(self.batch))
        # Each shard reads all recurrent weights at every step, so large weights need several rows per shard.
        has_large_weights = layout.work_per_token - layout.matrices[0].columns * layout.input_size >= LARGE_WEIGHT_COUNT
        shard_count = min(
            -(-self.batch // MIN_SHARD_ROWS) if has_large_weights else self.batch, -(-self.thread_count // directions)
        )
        self.worker_count = (
            max(0, self.thread_count // (directions * shard_count) - 1) if has_large_weights and shard_count else 0
        )
        self.shards = []
        for shard in range(shard_count):  # serpentine assignment balances the token counts
            rows = sort_by_length(
                order[shard :: 2 * shard_count] + order[2 * shard_count - 1 - shard :: 2 * shard_count]
            )
            self.shards.append((pack_records([rows]), sum(map(length_list.__getitem__, rows))))
        self.chunk_rows = self.batch + BLOCK_ROWS * shard_count  # one chunk per shard
        self.tape_size = self._get_tape_size(self.token_count)

    def forward(
        self, x: Tensor, states: list[Tensor], directions: list[Weights], keep_tape: bool, tape: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        layout, x = self.layout, materialize_tensor(x)
        self.precision = get_requested_precision(for_gradients=keep_tape)
        if keep_tape or self.weight_cache is None:
            packed = pack_layer(layout, directions, self.precision, forward=True)
        else:
            arguments = layout, self.directions, self.precision
            key = os.getpid(), *arguments  # a forked child may inherit an entry that is locked and partly packed
            cached = self.weight_cache.get(key) or self.weight_cache.setdefault(key, CachedWeights(*arguments))
            packed = cached.refresh_weights(directions)
        if tape is None:
            tape = allocate_pooled_tensor(self.tape_size if keep_tape else self._get_tape_size(self.chunk_rows))
        y = allocate_pooled_tensor(self.batch, self.time, self.directions * layout.hidden)
        final_states = self._launch_kernel(
            loop.run_forward, layout.forward, packed, [x] * self.directions, y, states, tape, keep_tape
        )
        return y, final_states, tape

    def backward(
        self, tape: Tensor, dy: Tensor, d_final_states: list[Tensor], directions: list[Weights], needs_input_grad: bool
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        layout = self.layout
        get_address(tape, self.tape_size)  # a hook may have replaced it
        packed = pack_layer(layout, directions, self.precision, forward=False)
        grads = allocate_pooled_tensor(self.directions * self.token_count * layout.grads_stride)
        shape = (self.batch, self.time, layout.input_size)
        dxs = [allocate_pooled_tensor(*shape) for _ in directions] if needs_input_grad else []
        d_states = self._launch_kernel(
            loop.run_backward, layout.backward, packed, dxs, materialize_tensor(dy), d_final_states, tape, True, grads
        )
        return grads, d_states, (dxs[0].add_(dxs[1]) if len(dxs) == 2 else dxs[0]) if dxs else None

    def compute_weight_gradients(self, x: Tensor, tape: Tensor, grads: Tensor) -> list[list[Tensor | None]]:
        """Compute the weight gradients from the tape, which holds a copy of `x` in the token order of `grads`."""
        layout, jobs, results = self.layout, [], []
        for direction in range(self.directions):
            result = {f"weight_{name}": allocate_pooled_tensor(*shape) for name, shape in layout.weight_shapes.items()}
            result |= {f"bias_{name}": allocate_tensor(shape[0]) for name, shape in layout.weight_shapes.items()}
            results.append([result.get(name) for name in Weights._fields])
            tape_start = tape.data_ptr() + FLOAT_BYTES * direction * self.token_count * layout.tape_stride
            grads_start = grads.data_ptr() + FLOAT_BYTES * direction * self.token_count * layout.grads_stride
            for matrix in layout.matrices:
                weight, bias = (result[f"{prefix}_{matrix.name}"].data_ptr() for prefix in ("weight", "bias"))
                # Gates without padding are contiguous, so one GEMM covers them all.
                gates, width = (1, matrix.columns) if matrix.width == layout.pitch else (matrix.gates, matrix.width)
                for gate in range(gates):
                    row = matrix.first_row + gate * width
                    job = blocked_gemm.GemmJob(
                        rows=width,
                        columns=matrix.depth,
                        depth=self.token_count,
                        left=grads_start + FLOAT_BYTES * (matrix.gradient_column + gate * layout.pitch),
                        left_row_stride=1,
                        left_depth_stride=layout.grads_stride,
                        right=tape_start + FLOAT_BYTES * matrix.source_column,
                        right_depth_stride=layout.tape_stride,
                        right_column_stride=1,
                        out=weight + FLOAT_BYTES * row * matrix.depth,
                        out_stride=matrix.depth,
                        use_bfloat16=self.precision == BFLOAT16,
                        row_sums=bias + FLOAT_BYTES * row,
                        has_row_sums=True,
                    )
                    jobs.append(job)
        blocked_gemm.run_gemm_jobs(jobs)
        return results

    def _get_tape_size(self, rows: int) -> int:
        """Add one value per shard, so that a tape recomputed with another thread count fails the size check."""
        return self.directions * rows * self.layout.tape_stride + len(self.shards)

    def _launch_kernel(
        self,
        kernel: Kernel,
        compiled_pass: CompiledPass,
        packed: Tensor,
        xs: list[Tensor],
        y: Tensor,
        states: list[Tensor],
        tape: Tensor,
        keep_tape: bool = False,
        grads: Tensor | None = None,
    ) -> list[Tensor]:
        """Run `kernel` on every shard, and return the final values of `states`."""
        layout, y_stride = self.layout, self.directions * self.layout.hidden
        shapes = [(self.directions, self.batch, size) for size in layout.state_sizes]
        states, results = [materialize_tensor(state) for state in states], [allocate_tensor(*shape) for shape in shapes]
        state_pairs = zip(states, results, shapes, strict=True)
        state_pointers = pack_records(
            [(get_address(initial, *shape), final.data_ptr(), shape[2]) for initial, final, shape in state_pairs]
        )
        jobs: list[loop.LayerJob] = []
        y_start = get_address(y, self.batch, self.time, y_stride)
        rows = self.directions * self.chunk_rows
        row_size = bfloat16.get_row_size(layout.max_width) * (self.precision != FLOAT32)
        states_size, rounding_size = self.directions * self.batch * layout.state_stride, rows * row_size
        workspace = allocate_pooled_tensor(states_size + rounding_size + rows * layout.input_size * (grads is not None))
        state = workspace.data_ptr()
        rounding_buffer, chunk = state + FLOAT_BYTES * states_size, state + FLOAT_BYTES * (states_size + rounding_size)
        mailboxes = pack_records([[0] * MAILBOX_SIZE] * self.thread_count * bool(self.worker_count))
        tape_row = state_row = chunk_row = 0
        for direction, (order, token_count) in itertools.product(range(self.directions), self.shards):
            job = loop.LayerJob(
                sequence_count=len(order),
                worker_count=self.worker_count,
                mailboxes=mailboxes.buffer_info()[0] + 8 * MAILBOX_SIZE * self.worker_count * len(jobs),
                order=order.buffer_info()[0],
                lengths=self.lengths.data_ptr(),
                batch=self.batch,
                time=self.time,
                reverse=direction,
                x=get_address(xs[direction], self.batch, self.time, layout.input_size) if xs else 0,
                needs_input_grad=bool(xs),
                y=y_start + FLOAT_BYTES * direction * layout.hidden,
                y_stride=y_stride,
                state_pointers=state_pointers.buffer_info()[0],
                state_count=len(states),
                tape=tape.data_ptr() + FLOAT_BYTES * tape_row * layout.tape_stride,
                keep_tape=keep_tape,
                grads=0 if grads is None else grads.data_ptr() + FLOAT_BYTES * tape_row * layout.grads_stride,
                state=state + FLOAT_BYTES * state_row * layout.state_stride,
                chunk=chunk + FLOAT_BYTES * chunk_row * layout.input_size,
                weights=packed.data_ptr() + FLOAT_BYTES * direction * compiled_pass.offsets[-1],
                precision=self.precision,
                workspace=rounding_buffer + FLOAT_BYTES * chunk_row * row_size,
                elementwise=compiled_pass.elementwise,
                program=compiled_pass.program.buffer_info()[0],
                operation_count=len(compiled_pass.operations),
                input_size=layout.input_size,
                hidden=layout.hidden,
                readout=layout.readout,
                pitch=layout.pitch,
                gate_columns=layout.matrices[0].columns,
                input_column=layout.input_column,
                tape_stride=layout.tape_stride,
                grads_stride=layout.grads_stride,
                state_stride=layout.state_stride,
            )
            jobs.append(job)
            state_row += len(order)
            chunk_row += len(order) + BLOCK_ROWS
            tape_row = tape_row + token_count if keep_tape else chunk_row
        if not monitor.is_contended():  # workers spin; without them, each leader executes their tasks
            # Workers come last in the queue, so that their leaders are already running.
            addresses = [
                job.mailboxes + 8 * MAILBOX_SIZE * worker for job in jobs for worker in range(self.worker_count)
            ]
            jobs += [jobs[0]._replace(sequence_count=0, mailboxes=mailbox) for mailbox in addresses]
        kernel(jobs, choose_worker_count(self.multiply_count))
        return results
