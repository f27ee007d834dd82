"""Traces a model's decoding step on one row into instructions for `interpreter`.

With one row, every value is a vector that reshaping does not change, so a value is identified by its storage address.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnhub.kernels.cpu.decode import interpreter
from rnnhub.kernels.cpu.decode.interpreter import Instruction
from rnnhub.kernels.cpu.gemm.microkernel import get_requested_precision, round_up
from rnnhub.kernels.cpu.jobs import FLOAT_BYTES
from rnnhub.kernels.cpu.rnn import loop
from rnnhub.kernels.cpu.rnn.layout import get_layout
from rnnhub.kernels.cpu.rnn.packing import pack_layer, pack_linear
from rnnhub.kernels.cpu.simd import LANES
from rnnhub.utils.torch_internals import tree_leaves

_METADATA_QUERIES = {
    Tensor.__len__,
    Tensor.dim,
    Tensor.size,
    Tensor.numel,
    Tensor.element_size,
    Tensor.is_floating_point,
}
_VIEWS = {
    *(Tensor.__getitem__, Tensor.view, Tensor.reshape, Tensor.expand),
    *(Tensor.flatten, Tensor.unflatten, Tensor.transpose),
}


class DecodeStepTracer(TorchFunctionMode):
    """Records the operations that depend on the token or the state, and copies their weights.

    `handlers` maps each supported function object to a method that takes its result and its arguments. Any other
    function raises NotImplementedError.
    """

    def __init__(self, token: Tensor, states: list[Tensor], memories: list[Tensor]) -> None:
        super().__init__()
        self.instructions: list[Instruction] = []
        self.weights: list[Tensor] = []
        self.attention_specs: list[tuple[list[int], int, int]] = []  # (indices into `memories`, head count, head size)
        self.operand_ids: set[int] = set()
        self.precision, self.column_count, self.vocab_size = get_requested_precision(for_gradients=False), 0, 0
        self._token, self._memories = token, memories
        self._registers: dict[int, tuple[int | None, Tensor]] = {
            _get_storage_address(t): (None, t) for t in (token, *memories)
        }
        for state in states:
            self._assign_column(state, self.column_count)
            self.column_count += state.numel()
        self.state_size = self.column_count
        self.handlers: dict[Callable, Callable[..., None]] = {
            F.embedding: self._record_embedding,
            F.one_hot: self._record_one_hot,
            F.layer_norm: self._record_layer_norm,
            F.linear: self.record_linear,
            torch.cat: self._record_cat,
            **dict.fromkeys([Tensor.to, Tensor.float], self._record_cast),
            **dict.fromkeys([Tensor.add, torch.add], self._record_add),
            **dict.fromkeys([Tensor.mul, torch.mul], self._record_mul),
            **dict.fromkeys([Tensor.relu, torch.relu, F.relu], self._record_relu),
        }

    def __torch_function__(self, function: Callable, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        operands = tree_leaves((args, kwargs))
        self.operand_ids.update(map(id, operands))
        is_query = isinstance(function, types.MethodWrapperType) or function in _METADATA_QUERIES  # such as `.shape`
        if is_query or not any(map(self._is_dynamic, operands)):
            return result
        try:
            if function in _VIEWS:
                _require(self._is_dynamic(result))
            else:
                self.handlers[function](result, *args, **kwargs)
        except (KeyError, TypeError, AttributeError, NotImplementedError) as error:
            raise NotImplementedError(f"{function!r} is not supported with these arguments") from error
        return result

    def get_column(self, value: Tensor) -> int:
        start, _ = self._registers.get(_get_storage_address(value), (None, None))
        if start is None or not value.is_contiguous():
            raise NotImplementedError
        return start + int(value.storage_offset())

    def concatenate(self, values: list[Tensor]) -> int:
        """Emit copies of `values` into consecutive columns, and return the first column."""
        start = target = self._allocate_columns(sum(value.numel() for value in values))
        for value in values:
            self.instructions.append(Instruction(interpreter.COPY, target, value.numel(), self.get_column(value)))
            target += value.numel()
        return start

    def _is_dynamic(self, value: Any) -> bool:
        return isinstance(value, Tensor) and _get_storage_address(value) in self._registers

    def _allocate_columns(self, width: int) -> int:
        self.column_count = (start := round_up(self.column_count, LANES)) + width
        return start

    def _assign_column(self, value: Tensor, column: int) -> int:
        _require(value.is_contiguous())
        # The reference to `value` prevents reuse of its address.
        self._registers[_get_storage_address(value)] = column - int(value.storage_offset()), value
        return column

    def _emit_instruction(self, opcode: int, result: Tensor, *operands: Tensor, **fields: int) -> None:
        sources, width = [self.get_column(operand) for operand in operands], result.numel()
        self.instructions.append(
            Instruction(opcode, self._assign_column(result, self._allocate_columns(width)), width, *sources, **fields)
        )

    def _retain_weights(self, weights: Tensor) -> int:
        self.weights.append(weights)
        return weights.data_ptr()

    def _pack_constants(self, *parts: Tensor | float) -> int:
        _require(not any(map(self._is_dynamic, parts)))
        tensors = [torch.as_tensor(part, dtype=torch.float32, device="cpu").flatten() for part in parts]
        return self._retain_weights(torch.cat(tensors))

    def _read_token(self, ids: Tensor, vocab_size: int) -> None:
        is_token = _get_storage_address(ids) == _get_storage_address(self._token) and ids.numel() == 1
        _require(is_token and not self.vocab_size)
        self.vocab_size = vocab_size

    def _record_embedding(self, result: Tensor, ids: Tensor, table: Tensor, *, max_norm: Any, **_: Any) -> None:
        _require(max_norm is None)
        self._read_token(ids, len(table))
        self._emit_instruction(interpreter.EMBED, result, weights=self._pack_constants(table))

    def _record_one_hot(self, result: Tensor, ids: Tensor, num_classes: int) -> None:
        self._read_token(ids, result.numel())
        self._emit_instruction(interpreter.ONE_HOT, result)

    def _record_cast(self, result: Tensor, x: Tensor, dtype: torch.dtype = torch.float32) -> None:
        _require(dtype == torch.float32)
        self._assign_column(result, self.get_column(x))

    def _record_cat(self, result: Tensor, values: list[Tensor], dim: int = 0) -> None:
        _require(result.shape[:dim].numel() == 1)
        self._assign_column(result, self.concatenate(values))

    def _record_add(self, result: Tensor, x: Tensor, y: Tensor) -> None:
        _require(x.numel() == y.numel() == result.numel())
        self._emit_instruction(interpreter.ADD, result, x, y)

    def _record_mul(self, result: Tensor, x: Tensor, factor: float) -> None:
        _require(isinstance(factor, int | float))
        self._emit_instruction(interpreter.SCALE, result, x, weights=self._pack_constants(factor))

    def _record_relu(self, result: Tensor, x: Tensor, inplace: bool = False) -> None:
        _require(not inplace)
        self._emit_instruction(interpreter.RELU, result, x)

    def _record_layer_norm(self, result: Tensor, x: Tensor, _: Any, weight: Tensor, bias: Tensor, eps: float) -> None:
        _require(x.numel() == weight.numel() == bias.numel())
        self._emit_instruction(interpreter.NORM, result, x, weights=self._pack_constants(weight, bias, eps))

    def record_linear(self, result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        _require(x.numel() == weight.shape[1] and not self._is_dynamic(weight) and not self._is_dynamic(bias))
        address = self._retain_weights(pack_linear(weight, bias, self.precision))
        self._emit_instruction(loop.GEMM, result, x, depth=x.numel(), weights=address)

    def record_attention(
        self, result: Tensor, queries: Tensor, memory: tuple[Tensor, ...], vector: Tensor | None
    ) -> None:
        indices, (_, heads, _, size) = {id(tensor): index for index, tensor in enumerate(self._memories)}, queries.shape
        _require(queries.numel() == result.numel() == heads * size and all(id(tensor) in indices for tensor in memory))
        opcode = interpreter.DOT_ATTENTION if vector is None else interpreter.ADDITIVE_ATTENTION
        weights = 0 if vector is None else self._pack_constants(vector)
        self._emit_instruction(opcode, result, queries, other=len(self.attention_specs), depth=size, weights=weights)
        self.attention_specs.append(([indices[id(tensor)] for tensor in memory], heads, size))

    def record_convolution(
        self, result: tuple[Tensor, Tensor], x: Tensor, lengths: Tensor, state: Tensor, weight: Tensor, bias: Tensor
    ) -> None:
        """Append `x` to the causal context. That window without its first step is the new context."""
        _require(len(state) == 1 and lengths.tolist() == [1] and x.shape[1] == 1)
        (output, new_state), size, window = result, x.numel(), self.concatenate([state, x])
        self._assign_column(new_state, window + size)
        target, weights = self._assign_column(output, self._allocate_columns(size)), self._pack_constants(weight, bias)
        self.instructions.append(Instruction(interpreter.CONVOLVE, target, size, window, 0, len(weight), weights))

    def record_recurrent_layer(
        self, result: Any, backend: str, cell: Any, x: Tensor, lengths: Tensor, states: list, directions: list, _: Any
    ) -> None:
        """Emit the cell's forward program, with its tape and state in the registers."""
        _require(backend == "auto" and len(directions) == 1 and lengths.tolist() == [1] and x.shape[1] == 1)
        layout = get_layout(cell, x.numel(), states[0].numel(), directions[0].readout_size)
        packed = self._retain_weights(pack_layer(layout, directions, self.precision, forward=True))
        tape, state = self._allocate_columns(layout.tape_stride), self._allocate_columns(layout.state_stride)
        (output, finals), emit, forward_pass = result, self.instructions.append, layout.forward
        emit(Instruction(loop.GEMM, tape, layout.matrices[0].columns, self.get_column(x), 0, x.numel(), packed))
        for index, (initial, final) in enumerate(zip(states, finals, strict=True)):
            slot = self._assign_column(final, state + index * layout.pitch)
            emit(Instruction(interpreter.COPY, slot, initial.numel(), self.get_column(initial)))
        self._assign_column(output, state)
        starts, passes = {loop.TAPE: tape, loop.STATE: state}, (forward_pass.elementwise, layout.pitch)
        for index, op in enumerate(forward_pass.operations):
            if op.kind == loop.ELEMENTWISE:
                emit(Instruction(op.kind, state, layout.hidden, tape, index, layout.readout, 0, *passes))
            else:
                source, target = starts[op.source] + op.source_column, starts[op.target] + op.target_column
                emit(Instruction(op.kind, target, op.columns, source, 0, op.depth, packed + FLOAT_BYTES * op.weights))


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _require(condition: bool) -> None:
    if not condition:
        raise NotImplementedError
