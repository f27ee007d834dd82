"""Compilation of a cell's graph into programs for one forward step and one backward step.

A program alternates element-wise passes with operations on whole rows: GEMMs and reductions. Its values are stored in
slots of equal width, in three buffers:

- `tape`, one row per token: the activations that the forward step saves. The first slots hold the input projection.
- `grads`, one row per token: the gradient of each GEMM's result, from which the weight gradients are computed.
- `state`, one row per sequence: the states (or their gradients) in the first slots, followed by temporaries.

Programs are independent of sizes and of the device.
"""

import collections
import functools
import itertools
from typing import Literal, NamedTuple

from rnnhub.kernels.compiler.cell import READOUT, Cell
from rnnhub.kernels.compiler.trace import REDUCTIONS, VJP_RULES, Value, Width, compute_vjp, find_ancestors

Buffer = Literal["tape", "grads", "state"]


class Slot(NamedTuple):
    buffer: Buffer
    position: int

    def shift_by(self, count: int) -> "Slot":
        return Slot(self.buffer, self.position + count)


class Store(NamedTuple):
    value: Value
    slot: Slot
    width: Width | None


class Elementwise(NamedTuple):
    """A pass that computes values from those in `value_slots`, and stores them. All loads precede all stores."""

    stores: list[Store]
    value_slots: dict[Value, Slot]


class Gemm(NamedTuple):
    """Adjacent gates that project the same value, fused into one matrix multiplication."""

    matrix: str  # "hh" or "readout"
    first_gate: int  # an index among the gates in that matrix
    results: tuple[Value, ...]
    source: Slot
    target: Slot
    gradient: Slot
    accumulate: bool  # if the cell uses only x[k] + r[k], the result is added to x[k] in place


class RunGemm(NamedTuple):
    """An instruction that executes `gemm`, transposed in the backward program."""

    gemm: Gemm
    source: Slot
    target: Slot


class Reduce(NamedTuple):
    """An instruction that fills each row of `target` with the sum, mean or max of that row of `source`."""

    op: str
    width: Width | None
    source: Slot
    target: Slot


Instruction = Elementwise | RunGemm | Reduce


class Program(NamedTuple):
    forward: list[Instruction]
    backward: list[Instruction]
    gemms: list[Gemm]
    slots: dict[Buffer, int]


class _Barrier(NamedTuple):
    """A whole-row operation, which runs after `inputs` are stored and makes `outputs` available."""

    inputs: list[Store]
    instruction: RunGemm | Reduce
    outputs: dict[Value, Slot]


@functools.cache
def compile_cell(cell: Cell) -> Program:
    return _Compiler(cell).compile_program()


class _Compiler:
    def __init__(self, cell: Cell) -> None:
        self.cell, self.step = cell, cell.step
        self.graph = self.step.states[0].graph
        self.values = find_ancestors(self.step.new_states)
        self.slots: dict[Buffer, int] = {"tape": cell.gates, "grads": cell.gates, "state": len(self.step.states)}

    def compile_program(self) -> Program:
        step = self.step
        value_slots = {value: Slot("tape", gate) for gate, value in enumerate(step.inputs)}
        copies = self.copy_states(step.states, value_slots, "tape")
        barriers = self.plan_gemms({store.value: store for store in copies})
        gemms = [barrier.instruction.gemm for barrier in barriers if isinstance(barrier.instruction, RunGemm)]
        forward = self.schedule_instructions(
            copies + self.make_state_stores(step.new_states), barriers, value_slots, "tape"
        )

        value_slots = {value: slot for value, slot in value_slots.items() if slot.buffer == "tape"}
        seeds = [self.graph.add_node("gradient", state, width=state.width) for state in step.states]
        stores = self.copy_states(seeds, value_slots, "state")
        gradients, barriers = self.differentiate_step(seeds, gemms)
        stores += [Store(gradients[value], Slot("grads", gate), "hidden") for gate, value in enumerate(step.inputs)]
        stores += self.make_state_stores([gradients[state] for state in step.states])
        return Program(forward, self.schedule_instructions(stores, barriers, value_slots, "state"), gemms, self.slots)

    def allocate_slots(self, buffer: Buffer, count: int = 1) -> Slot:
        self.slots[buffer] += count
        return Slot(buffer, self.slots[buffer] - count)

    def copy_states(self, states: list[Value], value_slots: dict[Value, Slot], buffer: Buffer) -> list[Store]:
        """Copy the states in the first pass, so that any pass may overwrite their slots."""
        value_slots.update({state: Slot("state", index) for index, state in enumerate(states)})
        return [Store(state, self.allocate_slots(buffer), state.width) for state in states]

    def make_state_stores(self, values: list[Value]) -> list[Store]:
        return [Store(value, Slot("state", i), self.step.states[i].width) for i, value in enumerate(values)]

    def is_persistent(self, slot: Slot | None) -> bool:
        """Return whether the value in `slot` stays there until the end of the step."""
        return slot is not None and (slot.buffer != "state" or slot.position >= len(self.step.states))

    def find_gate_sum(self, gate: int) -> Value | None:
        """Return the value x[gate] + r[gate], if it is the only use of both operands."""
        if gate == READOUT:
            return None
        pair = {self.step.inputs[gate], self.step.projections[gate]}
        consumers = [value for value in self.values if pair & set(value.args)]
        only_summed = len(consumers) == 1 and consumers[0].op == "+" and set(consumers[0].args) == pair
        return consumers[0] if only_summed and not pair & set(self.step.new_states) else None

    def plan_gemms(self, saved: dict[Value, Store]) -> list[_Barrier]:
        def get_fusion_key(item: tuple[int, int]) -> tuple:
            """Return a key that is equal for gates that can share a GEMM."""
            position, gate = item
            return (
                gate == READOUT,
                gate - position,
                self.step.projections[gate].args[0],
                self.find_gate_sum(gate) is None,
            )

        barriers = []
        for _, group in itertools.groupby(enumerate(self.step.projections), get_fusion_key):
            gates = [gate for _, gate in group]
            results = tuple(self.step.projections[gate] for gate in gates)
            sums = [total for gate in gates if (total := self.find_gate_sum(gate)) is not None]
            source = results[0].args[0]
            if source not in saved:
                saved[source] = Store(source, self.allocate_slots("tape"), source.width)
            target = Slot("tape", gates[0]) if sums else self.allocate_slots("tape", len(gates))
            gradient = Slot("grads", gates[0]) if sums else self.allocate_slots("grads", len(gates))
            matrix, first = ("readout", 0) if gates[0] == READOUT else ("hh", self.cell.recurrent_gates.index(gates[0]))
            gemm = Gemm(matrix, first, results, saved[source].slot, target, gradient, bool(sums))
            outputs = {value: target.shift_by(i) for i, value in enumerate(sums or results)}
            barriers.append(_Barrier([saved[source]], RunGemm(gemm, gemm.source, target), outputs))
        return barriers

    def differentiate_step(self, seeds: list[Value], gemms: list[Gemm]) -> tuple[dict[Value, Value], list[_Barrier]]:
        """Return the reverse-mode gradient of every value, and the transposed GEMMs that they depend on."""
        gradients: dict[Value, Value] = collections.defaultdict(lambda: self.graph.to_value(0))
        barriers = []

        def accumulate(value: Value, gradient: Value | None) -> None:
            if gradient is not None:
                gradients[value] = gradients[value] + gradient if value in gradients else gradient

        for state, seed in zip(self.step.new_states, seeds, strict=True):
            accumulate(state, seed)
        # In reverse order, a GEMM's gradients are complete once its earliest result is reached.
        earliest = {next(v for v in self.values if v in gemm.results): gemm for gemm in gemms}
        for value in reversed(self.values):
            if gemm := earliest.get(value):
                gemm_inputs = [
                    Store(gradients[v], gemm.gradient.shift_by(i), v.width) for i, v in enumerate(gemm.results)
                ]
                source, target = value.args[0], self.allocate_slots("state")
                transposed = self.graph.add_node(
                    "transposed", value, *(operand_store.value for operand_store in gemm_inputs), width=source.width
                )
                barriers.append(_Barrier(gemm_inputs, RunGemm(gemm, gemm.gradient, target), {transposed: target}))
                accumulate(source, transposed)
            elif value in gradients and value.op not in ("input", "state", "constant", "project"):
                for operand, gradient in zip(value.args, compute_vjp(gradients[value], value), strict=True):
                    accumulate(operand, gradient)
        return gradients, barriers

    def schedule_instructions(
        self, stores: list[Store], barriers: list[_Barrier], value_slots: dict[Value, Slot], reduction_buffer: Buffer
    ) -> list[Instruction]:
        """Schedule each instruction as early as possible, and record each value's slot in `value_slots`."""
        stores = stores + [operand_store for barrier in barriers for operand_store in barrier.inputs]
        for value in find_ancestors([store.value for store in stores], value_slots):
            if value.op in REDUCTIONS and value not in value_slots:
                operand_store = Store(value.args[0], self.allocate_slots("state"), value.width)
                target = self.allocate_slots(reduction_buffer)
                barriers.append(
                    _Barrier(
                        [operand_store], Reduce(value.op, value.width, operand_store.slot, target), {value: target}
                    )
                )
                stores.append(operand_store)

        def is_computable(value: Value) -> bool:
            return all(
                v in value_slots or v.op in VJP_RULES or v.op == "constant"
                for v in find_ancestors([value], value_slots)
            )

        pending = {store.slot: store for store in stores}
        program: list[Instruction] = []
        while pending:
            ready = [pending.pop(slot) for slot, store in list(pending.items()) if is_computable(store.value)]
            assert ready, "every barrier makes some store computable"
            program.append(Elementwise(ready, dict(value_slots)))
            for value, slot, width in ready:
                if width == value.width and self.is_persistent(slot) and not self.is_persistent(value_slots.get(value)):
                    value_slots[value] = slot  # later passes load it from here, instead of computing it again
            blocked = [
                barrier
                for barrier in barriers
                if any(operand_store.slot in pending for operand_store in barrier.inputs)
            ]
            for barrier in barriers:
                if barrier not in blocked:
                    program.append(barrier.instruction)
                    value_slots.update(barrier.outputs)
            barriers = blocked
        return program
