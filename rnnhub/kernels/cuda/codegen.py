"""Generation of one Triton kernel that runs a cell's program over the whole time loop.

A group of Triton programs processes one direction of `ROWS` sequences, and each program owns some columns of every
slot. A slot is therefore a variable in registers; `tape` and `grads` are written to memory only for later kernels.
"""

import functools
import itertools
import linecache
import textwrap
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from triton import JITFunction, next_power_of_2

from rnnhub.kernels.compiler.codegen import generate_assignments, load_module
from rnnhub.kernels.compiler.program import Elementwise, Reduce, RunGemm, Slot
from rnnhub.kernels.compiler.trace import Width, find_ancestors
from rnnhub.kernels.cuda.layout import HEADER_SIZE, ROWS, Layout
from rnnhub.utils.cache import compute_digest

Mode = Literal["predict", "forward", "backward"]  # "predict" is the forward pass without a tape

# In the backward pass, `y`, `start` and `end` hold gradients. Rows and steps are int64, so no offset overflows.
_KERNEL_TEMPLATE = """\
import triton
import triton.language as tl

from rnnhub.kernels.cuda.functions import maximum, softplus, tanh
from rnnhub.kernels.cuda.collectives import (
    finish_reduction, grid_barrier, load_rows, load_weights, store_partial_reduction, store_tile, sum_over_warps
)


@triton.jit(do_not_specialize=["batch", "time"])
def run_time_loop(batch, time, lengths, exchange, y, tape, {arguments}):
    direction, directions = tl.program_id(2).to(tl.int64), tl.num_programs(2)
    columns = tl.program_id(0) * {layout.block} + tl.arange(0, {layout.block})[None, :]
    hidden, readout = columns < {layout.hidden}, columns < {layout.sizes[readout]}
    zeros = tl.full(({rows}, {layout.block}), 0.0, tl.float32)
    exchange += (direction * tl.num_programs(1) + tl.program_id(1)) * {layout.exchange_stride}
    arrival_count = exchange.to(tl.pointer_type(tl.int64))
    iteration = tl.full((), 0, tl.int64)
{prologue}
    for first in range(tl.program_id(1) * {rows}, batch, tl.num_programs(1) * {rows}):
        rows = first + tl.arange(0, {rows})[:, None].to(tl.int64)
        length = tl.load(lengths + rows, rows < batch, 0)
        steps = tl.max(length)
        stride = {forward} * (1 - 2 * direction)
        step = {first_step}
        token = rows * time + tl.where(direction == 0, step, length - 1 - step)
        active = (step >= 0) & (step < length)
{load_states}
{first_fetch}
        for _ in range(steps.to(tl.int32)):
{use_prefetched}
            current_token, was_active = token, active
            step += {forward}
            token += stride
            active = (step >= 0) & (step < length)
            # The next step's operands are prefetched while this step runs.
{fetch}
            # Steps alternate between two sets of mailboxes. No program can get two steps ahead of a reader.
            mailboxes = exchange + {header} + iteration % 2 * {mailboxes_size}
{step}
            iteration += 1
{store_states}
"""

_OPERATOR_TEMPLATES = {
    "constant": "zeros + float('{detail!r}')",
    ">": "({0} > {1}).to(tl.float32)",
    ">=": "({0} >= {1}).to(tl.float32)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "absolute": "tl.abs({0})",
} | {name: f"tl.{name}({{0}})" for name in ("exp", "log", "sqrt", "sigmoid")}


class _GateGemm(NamedTuple):
    """One gate of a GEMM: `target` receives `source` times that gate's weights."""

    source: Slot
    target: Slot
    width: Width | None  # of the source
    matrix: str
    row: str  # the gate's first row in the concatenated matrix of all directions
    shape: tuple[int, int]  # of the gate's weights


@functools.lru_cache(maxsize=256)
def get_kernel(layout: Layout, mode: Mode, bias: bool) -> JITFunction:
    """Return the kernel. Triton caches its binary on disk, keyed by its source and that of the functions it calls."""
    source = _SourceGenerator(layout, mode, bias).generate_source()
    name = f"rnnhub_triton_{compute_digest(source)}"
    linecache.cache[f"<{name}>"] = (len(source), None, source.splitlines(True), f"<{name}>")  # Triton reads it there
    return load_module(name, source, f"<{name}>").run_time_loop


class _SourceGenerator:
    def __init__(self, layout: Layout, mode: Mode, bias: bool) -> None:
        self.layout, self.mode, self.bias, self.backward = layout, mode, bias, mode == "backward"
        self.program = layout.program.backward if self.backward else layout.program.forward
        self.states = [state.width for state in layout.cell.step.states]
        self.prologue: list[str] = []
        self.mailboxes: dict[Slot | Reduce, int] = {}

    def generate_source(self) -> str:
        layout, states, fetches = self.layout, range(len(self.states)), self.generate_prefetches()
        arguments = ["grads" if self.backward else "inputs", "weight_hh", "bias_hh", "weight_readout", "bias_readout"]
        arguments += [f"{prefix}{index}" for prefix in ("start", "end") for index in states]
        fetch = [f"next_{name} = {load}" for name, load in fetches.items()]
        step = list(self.generate_step())  # which also fills the prologue
        return _KERNEL_TEMPLATE.format(
            layout=layout,
            rows=ROWS,
            header=HEADER_SIZE,
            mailboxes_size=layout.mailbox_count * ROWS * layout.mailbox_pitch,
            arguments=", ".join(arguments),
            forward=-1 if self.backward else 1,
            first_step="steps - 1" if self.backward else "tl.full((), 0, tl.int64)",
            prologue=_indent_lines(self.prologue, 1),
            load_states=_indent_lines(map(self.format_state_load, states), 2),
            first_fetch=_indent_lines(fetch, 2),
            use_prefetched=_indent_lines((f"{name} = next_{name}.to(tl.float32)" for name in fetches), 3),
            fetch=_indent_lines(fetch, 3),
            step=_indent_lines(step, 3),
            store_states=_indent_lines(map(self.format_state_store, states), 2),
        )

    def format_state_access(self, index: int) -> tuple[str, str]:
        """Return the offsets of state `index` in (directions, batch, size), and its mask."""
        width = self.states[index]
        return f"(direction * batch + rows) * {self.layout.sizes[width]} + columns", f"(rows < batch) & {width}"

    def format_state_load(self, index: int) -> str:
        offsets, mask = self.format_state_access(index)
        return f"state{index} = tl.load(start{index} + {offsets}, {mask}, 0.0).to(tl.float32)"

    def format_state_store(self, index: int) -> str:
        offsets, mask = self.format_state_access(index)
        return f"tl.store(end{index} + {offsets}, state{index}, {mask})"

    def format_output_address(self, token: str) -> str:
        return f"y + ({token} * directions + direction) * {self.layout.hidden} + columns"

    def format_tape_address(self, token: str, slot: Slot) -> str:
        column = slot.position * self.layout.tape_pitch
        return f"tape + (direction * batch * time + {token}) * {self.layout.tape_stride} + {column} + columns"

    def find_backward_slots(self) -> set[Slot]:
        """Return the tape slots that the backward program loads."""
        passes = [instruction for instruction in self.layout.program.backward if isinstance(instruction, Elementwise)]
        loads = (
            value_slots.get(v)
            for stores, value_slots in passes
            for v in find_ancestors([s.value for s in stores], value_slots)
        )
        return {slot for slot in loads if slot and slot.buffer == "tape"}

    def generate_prefetches(self) -> dict[str, str]:
        """Return the load expression of each variable that a step reads from memory."""
        if self.backward:
            loads = {
                _format_slot(slot): f"tl.load({self.format_tape_address('token', slot)}, active, 0.0)"
                for slot in sorted(self.find_backward_slots())
            }
            return loads | {"dy": f"tl.load({self.format_output_address('token')}, active & hidden, 0.0)"}
        gates, hidden = self.layout.cell.gates, self.layout.hidden
        inputs = f"inputs + (token * directions + direction) * {gates * hidden}"
        return {f"tape{k}": f"tl.load({inputs} + {k * hidden} + columns, active & hidden, 0.0)" for k in range(gates)}

    def generate_step(self) -> Iterator[str]:
        states = range(len(self.states))
        yield from (f"previous{i} = state{i}" for i in states)
        if self.backward:
            yield "state0 += dy"
        groups = [
            list(group)
            for _, group in itertools.groupby(self.program, lambda instruction: isinstance(instruction, Elementwise))
        ]
        barrier_count, barrier_index = sum(not isinstance(group[0], Elementwise) for group in groups), 0
        for group in groups:
            # The whole-row operations between two passes are independent, so they share one barrier.
            if operations := [instruction for instruction in group if not isinstance(instruction, Elementwise)]:
                barrier_index += 1
                yield from dict.fromkeys(
                    line for instruction in operations for line in self.generate_exchange(instruction)
                )
                index = f"iteration * {barrier_count} + {barrier_index}"
                yield f"grid_barrier(arrival_count, {index}, {self.layout.group_size})"
            for instruction in group:
                if isinstance(instruction, Elementwise):
                    yield from generate_assignments(instruction, _format_slot, _OPERATOR_TEMPLATES)
                    yield from (f"{_format_slot(slot)} = {value.name}" for value, slot, _ in instruction.stores)
                elif isinstance(instruction, RunGemm):
                    yield from self.generate_gemm(instruction)
                else:
                    yield from self.generate_reduction(instruction)
        yield from (f"state{i} = tl.where(was_active, state{i}, previous{i})" for i in states)
        yield from self.generate_stores()

    def generate_stores(self) -> Iterator[str]:
        layout = self.layout
        if self.backward:
            row = f"grads + (direction * batch * time + current_token) * {layout.grads_stride}"
            for index, width in enumerate(layout.grads_widths):
                yield f"tl.store({row} + {layout.grads_columns[index]} + columns, grads{index}, was_active & {width})"
            return
        yield f"tl.store({self.format_output_address('current_token')}, state0, was_active & hidden)"
        if self.mode == "forward":
            for slot in sorted(self.find_backward_slots() | {gemm.source for gemm in layout.program.gemms}):
                yield f"tl.store({self.format_tape_address('current_token', slot)}, {_format_slot(slot)}, was_active)"

    def format_mailbox(self, key: Slot | Reduce) -> str:
        """Return a mailbox's address. It holds float32 for a reduction, and the operand dtype for a GEMM."""
        address = (
            f"(mailboxes + {self.mailboxes.setdefault(key, len(self.mailboxes)) * ROWS * self.layout.mailbox_pitch})"
        )
        return address if isinstance(key, Reduce) else f"{address}.to(y.dtype)"

    def generate_exchange(self, operation: RunGemm | Reduce) -> Iterator[str]:
        pitch = self.layout.mailbox_pitch
        if isinstance(operation, Reduce):
            tile = f"{_format_slot(operation.source)}, {operation.width}"
            yield f"store_partial_reduction({self.format_mailbox(operation)}, {tile}, {pitch}, {operation.op == 'max'})"
            return
        for gate in self.split_by_gate(operation):
            mailbox = self.format_mailbox(gate.source)
            yield f"store_tile({mailbox}, {_format_slot(gate.source)}, columns, {gate.width}, {pitch})"

    def generate_reduction(self, operation: Reduce) -> Iterator[str]:
        layout = self.layout
        sizes = f"{layout.mailbox_pitch}, {layout.group_size}, {next_power_of_2(layout.group_size)}"
        total = f"finish_reduction({self.format_mailbox(operation)}, {sizes}, {operation.op == 'max'})"
        scale = f" / {layout.sizes[operation.width]}" if operation.op == "mean" else ""
        yield f"{_format_slot(operation.target)} = zeros + {total}{scale}"

    def split_by_gate(self, operation: RunGemm) -> Iterator[_GateGemm]:
        """Yield one GEMM per gate. Forward, they share a source; backward, they share a target."""
        gemm, source, target = operation
        height = self.layout.cell.get_weight_shapes(0, self.layout.sizes)[gemm.matrix][0]
        for gate, result in enumerate(gemm.results):
            shape = self.layout.sizes[result.width], self.layout.sizes[result.args[0].width]
            weights = gemm.matrix, f"(direction * {height} + {(gemm.first_gate + gate) * shape[0]})", shape
            if self.backward:
                yield _GateGemm(source.shift_by(gate), target, result.width, *weights)
            else:
                yield _GateGemm(source, target.shift_by(gate), result.args[0].width, *weights)

    def generate_gemm(self, operation: RunGemm) -> Iterator[str]:
        layout, gates = self.layout, list(self.split_by_gate(operation))
        width = layout.sizes[gates[0].width]
        depth, start = layout.get_warp_depth(width, layout.resident), "0" if layout.resident else "offset"
        lines = []
        for gate in gates:
            rows, sums = f"rows_{_format_slot(gate.source)}", f"sums_{_format_slot(gate.target)}"
            weights, mailbox = self.format_weight_load(gate, start, depth), self.format_mailbox(gate.source)
            lines += [
                f"{rows} = load_rows({mailbox}, {start}, {layout.mailbox_pitch}, {layout.warps}, {depth})",
                f"{sums} = tl.dot({rows}, {weights}, {sums}, input_precision={layout.precision!r})",
            ]
        targets = {_format_slot(gate.target): gate for gate in gates}
        yield from (f"sums_{name} = tl.full({layout.warps, ROWS, layout.block}, 0.0, tl.float32)" for name in targets)
        if not layout.resident:
            yield f"for offset in range(0, {width}, {layout.warps * depth}):"
        yield _indent_lines(dict.fromkeys(lines), 0 if layout.resident else 1)  # gates that share a source load it once
        assignment = "+=" if operation.gemm.accumulate and not self.backward else "="
        for name, gate in targets.items():
            yield f"{name} {assignment} sum_over_warps(sums_{name})"
            if self.bias and not self.backward:
                bias = f"tl.load(bias_{gate.matrix} + {gate.row} + columns, columns < {gate.shape[0]}, 0.0)"
                yield f"{name} += {self.hoist_load(f'{bias}.to(tl.float32)')}"

    def format_weight_load(self, gate: _GateGemm, start: str, depth: int) -> str:
        height, width = gate.shape
        matrix, shape = f"weight_{gate.matrix} + {gate.row} * {width}", f"{height}, {width}, {not self.backward}"
        tile = f"load_weights({matrix}, {start}, columns, {shape}, {self.layout.warps}, {depth})"
        return self.hoist_load(tile) if self.layout.resident else tile

    def hoist_load(self, expression: str) -> str:
        """Evaluate `expression` once before the loops, so that it stays on chip, and return its variable name."""
        name = f"hoisted{len(self.prologue)}"
        self.prologue.append(f"{name} = {expression}")
        return name


def _format_slot(slot: Slot) -> str:
    return f"{slot.buffer}{slot.position}"


def _indent_lines(lines: Iterable[str], level: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * level)
