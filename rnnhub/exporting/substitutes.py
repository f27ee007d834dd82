"""Substitutes for a model's code during tracing: layers, loops, and operations that ONNX lacks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rnnhub.kernels import crf
from rnnhub.kernels.lengths import make_token_mask, resolve_lengths
from rnnhub.kernels.scan import StepFunction, scan
from rnnhub.nn.crf import CRF
from rnnhub.nn.hierarchy import Hierarchy
from rnnhub.nn.pooling import Pooling
from rnnhub.nn.recurrent import RecurrentStack
from rnnhub.nn.stack import LayerStack
from rnnhub.utils.errors import RnnhubError

LOOP_DOMAIN = "rnnhub"  # marks a Scan node whose body is not yet traced


class Operator(NamedTuple):
    """ONNX's recurrent operator for a cell."""

    name: str
    gates: tuple[int, ...]  # the cell's gate indices, in the operator's order
    options: Mapping[str, int] = {}
    activation: str | None = None
    negated: int | None = None  # a gate g that the operator uses as 1 - g


OPERATORS = {
    "lstm": Operator("LSTM", (0, 3, 1, 2)),
    "gru": Operator("GRU", (1, 0, 2), {"linear_before_reset_i": 1}),
    "gru-classic": Operator("GRU", (1, 0, 2), negated=1),
    "elman": Operator("RNN", (0,), activation="Tanh"),
    "elman-relu": Operator("RNN", (0,), activation="Relu"),
    "irnn": Operator("RNN", (0,), activation="Relu"),
}


def check_cells(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, RecurrentStack) and module.cell.name not in OPERATORS:
            raise RnnhubError(
                f"The cell {module.cell.name!r} cannot be exported: ONNX has operators only for {', '.join(OPERATORS)}."
            )


def make_traceable(model: nn.Module) -> nn.Module:
    """Modify `model` in place, after which it is usable only for tracing under `SubstitutionMode`."""
    for module in model.modules():
        module.__class__ = _LAYERS.get(type(module), type(module))
        if isinstance(module, RecurrentStack):
            module._run_layer = functools.partial(_emit_recurrent_layer, module)  # type: ignore[method-assign]
    return model.requires_grad_(False)


def _emit_node(
    name: str, options: dict[str, Any], inputs: Sequence[Tensor], examples: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Emit one ONNX node. The trace needs only its outputs' shapes and dtypes, which are those of `examples`."""

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
            return tuple(map(torch.zeros_like, examples))

        @staticmethod
        def symbolic(graph: Any, *values: Any) -> Any:
            outputs = graph.op(name, *values, outputs=len(examples), **options)
            for output, tensor in zip(outputs, examples, strict=True):
                output.setType(values[0].type().with_dtype(tensor.dtype).with_sizes([None] * tensor.dim()))
            return outputs

    return Node.apply(*inputs)


def _emit_recurrent_layer(
    stack: RecurrentStack, layer: int, x: Tensor, lengths: Tensor, states: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    operator, directions, size = OPERATORS[stack.cell.name], stack.get_weights(layer), stack.hidden_size

    def arrange_weights(*names: str) -> Tensor:
        """Concatenate the weights `names` into ONNX's layout: (directions, names * gates * size, ...)."""
        parts = [getattr(direction, name).split(size) for direction in directions for name in names]
        joined = torch.cat([-p[k] if k == operator.negated else p[k] for p in parts for k in operator.gates])
        return joined.reshape(len(directions), -1, *map(int, joined.shape[1:]))

    options: dict[str, Any] = {"hidden_size_i": size, **operator.options}
    options["direction_s"] = "bidirectional" if stack.bidirectional else "forward"
    if operator.activation:
        options["activations_s"] = [operator.activation] * len(directions)
    weights = arrange_weights("weight_ih"), arrange_weights("weight_hh"), arrange_weights("bias_ih", "bias_hh")
    # ONNX leaves the results for padding and empty sequences unspecified, so both are masked here.
    valid_mask = make_token_mask(lengths, x)[..., None]
    inputs = x.where(valid_mask, 0).transpose(0, 1), *weights, lengths.clamp(min=1).int(), *states
    output, *finals = _emit_node(operator.name, options, inputs, [states[0].expand(x.shape[1], -1, -1, -1), *states])
    output = output.permute(2, 0, 1, 3).reshape(*x.shape[:2], stack.output_size)
    finals = [new.where(lengths[:, None] > 0, old) for new, old in zip(finals, states, strict=True)]
    return output.where(valid_mask, 0), finals


class _Crf(CRF):
    def span_probabilities(self, emissions: Tensor, tags: Any, spans: Any, *, lengths: Any = None) -> Tensor:
        """Call the reference implementation without the input checks, which use NumPy."""
        parameters = crf.CRFParameters(self.transitions, self.start_transitions, self.end_transitions, self._allowed)
        return crf.compute_span_probabilities(parameters, emissions, tags, resolve_lengths(emissions, lengths), spans)


class _Hierarchy(Hierarchy):
    def forward(self, lower: LayerStack, pooling: Pooling, x: Tensor, segment_lengths: Any) -> Tensor:
        """Encode all segments as one batch, because the number of groups would depend on their lengths."""
        starts, lengths = segment_lengths.cumsum(1) - segment_lengths, segment_lengths.flatten()
        steps = (starts[..., None] + torch.arange(lengths.max().clamp(min=1))).clamp(max=x.shape[1] - 1)
        rows = x.shape[1] * torch.arange(x.shape[0])[:, None, None]
        vectors = pooling(lower(x.flatten(0, 1)[(rows + steps).flatten(0, 1)], lengths=lengths)[0], lengths)
        vectors = vectors.reshape(*segment_lengths.shape, lower.output_size)
        return self.pooling(*self._encode_upper(vectors, segment_lengths))


_LAYERS: dict[type, type] = {CRF: _Crf, Hierarchy: _Hierarchy}


class Loop(NamedTuple):
    step: StepFunction
    arguments: tuple[Tensor, ...]  # of its first step


class SubstitutionMode(TorchFunctionMode):
    """Replaces the `_OPERATIONS`, and emits each `scan` as one node whose "number" is its index in `loops`."""

    def __init__(self) -> None:
        super().__init__()
        self.loops: list[Loop] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is scan:
            return self._emit_scan(*args)
        if func not in _OPERATIONS:
            return func(*args, **kwargs or {})
        with self:  # a substitute may call other substituted operations
            return _OPERATIONS[func](*args, **kwargs or {})

    def _emit_scan(self, step: StepFunction, carry: Tensor, *sequences: Tensor) -> tuple[Tensor, ...]:
        self.loops.append(Loop(step, (carry, *(sequence[:, 0] for sequence in sequences))))
        examples, options = [carry, *scan(step, carry, *sequences)], {"number_i": len(self.loops) - 1}
        return _emit_node(f"{LOOP_DOMAIN}::Scan", options, [carry, *sequences], examples)[1:]


def _cummax(x: Tensor, dim: int) -> SimpleNamespace:
    x = x.transpose(1, dim)
    (values,) = scan(lambda maximum, item: (maximum.maximum(item),) * 2, x[:, 0], x)
    return SimpleNamespace(values=values.transpose(1, dim))


def _diff(x: Tensor, dim: int = -1) -> Tensor:
    before = (slice(None),) * (dim % x.dim())
    return x[*before, 1:] - x[*before, :-1]


def _nanmean(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return x.where(~x.isnan(), 0).sum(dim, keepdim) / (~x.isnan()).to(x.dtype).sum(dim, keepdim)


def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= x.dim()
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    indices = torch.arange(0, x.shape[dim] - size + 1, step)[:, None] + torch.arange(size)
    windows = x.index_select(dim, indices.flatten()).unflatten(dim, (-1, size))
    return windows.permute(*(axis for axis in range(windows.dim()) if axis != dim + 1), dim + 1)


def _sample_seeded_noise(shape: Sequence[int], *, generator: torch.Generator) -> Tensor:
    """Return the noise as a constant, since it is the same in every call."""
    return torch.tensor(torch.empty([*map(int, shape)]).normal_(generator=generator).tolist())


# Operations that torch's exporter lacks or miscompiles: it truncates floor division, and cannot multiply by a bool.
_OPERATIONS: dict[Any, Callable[..., Any]] = {
    Tensor.__floordiv__: lambda x, divisor: x.div(divisor, rounding_mode="floor"),
    Tensor.count_nonzero: lambda x, dim: (x != 0).long().sum(dim),
    Tensor.cummax: _cummax,
    Tensor.diff: _diff,
    Tensor.mul: lambda x, factor: torch.mul(x, int(factor) if isinstance(factor, bool) else factor),
    Tensor.nanmean: _nanmean,
    Tensor.unflatten: _unflatten,
    Tensor.unfold: _unfold,
    torch.randn: _sample_seeded_noise,
}
