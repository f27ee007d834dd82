"""Symbolic tracing of a cell's step, and the derivative of each operation.

A cell's function is called with `Value`s instead of tensors. The graph has few primitives; other operations are
composed of them.
"""

from collections.abc import Callable, Container, Sequence
from numbers import Real
from typing import Any, Literal, NoReturn

from rnnhub.utils.errors import RnnhubError

# A row has the layer's hidden size or its readout size. A constant has no width, and broadcasts to both.
Width = Literal["hidden", "readout"]
REDUCTIONS = ("sum", "mean", "max")


class Graph:
    """Values in creation order. Identical operations on identical operands are deduplicated."""

    def __init__(self) -> None:
        self.values: dict[tuple, Value] = {}
        self.is_tracing = True  # while the cell's function runs

    def add_node(self, op: str, *args: "Value", detail: Any = None, width: Width | None = None) -> "Value":
        key = (op, args, detail)
        if key not in self.values:
            self.values[key] = Value(self, op, args, detail, width)
        return self.values[key]

    def to_value(self, operand: Any) -> "Value":
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, Real):
            raise RnnhubError(f"it can combine its arguments and plain numbers, but not a {type(operand).__name__}")
        return self.add_node("constant", detail=float(operand))

    def apply_op(self, op: str, *operands: Any) -> "Value":
        """Add the element-wise operation `op` to the graph."""
        args = [self.to_value(operand) for operand in operands]
        widths = {arg.width for arg in args} - {None}
        if len(widths) > 1:
            raise RnnhubError("it mixes a hidden-sized value with a readout-sized one")
        return self.add_node(op, *args, width=widths.pop() if widths else None)


def _make_unary_method(op: str) -> Callable[["Value"], "Value"]:
    return lambda self: self.graph.apply_op(op, self)


def _make_binary_method(op: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.graph.apply_op(op, *((other, self) if reflected else (self, other)))


class Value:
    """A symbolic (batch, width) tensor, with the subset of the Tensor interface that kernels support."""

    def __init__(self, graph: Graph, op: str, args: tuple["Value", ...], detail: Any, width: Width | None) -> None:
        self.graph, self.op, self.args, self.detail, self.width = graph, op, args, detail, width
        self.name = f"v{len(graph.values)}"
        # A reduction is broadcast across the row, though as a tensor it would have one column.
        self.is_single_column: bool = op in (*REDUCTIONS, "constant") or (
            op in VJP_RULES and all(a.is_single_column for a in args)
        )
        # As a tensor it would be boolean; here it is 1.0 or 0.0.
        self.is_mask: bool = op in (">", ">=") or (op == "*" and all(a.is_mask for a in args))

    __add__ = __radd__ = add = _make_binary_method("+")
    __mul__ = __rmul__ = mul = _make_binary_method("*")
    __sub__ = sub = _make_binary_method("-")
    __truediv__ = div = _make_binary_method("/")
    __rsub__, __rtruediv__ = _make_binary_method("-", reflected=True), _make_binary_method("/", reflected=True)
    __gt__, __lt__ = _make_binary_method(">"), _make_binary_method(">", reflected=True)
    __ge__, __le__ = _make_binary_method(">="), _make_binary_method(">=", reflected=True)
    __abs__ = abs = _make_unary_method("absolute")
    tanh, sigmoid, softplus = _make_unary_method("tanh"), _make_unary_method("sigmoid"), _make_unary_method("softplus")
    exp = _make_unary_method("exp")
    log = _make_unary_method("log")
    sqrt = _make_unary_method("sqrt")
    detach = _make_unary_method("detach")
    maximum = _make_binary_method("maximum")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        """Compare by identity, except during tracing, where a cell would silently get a constant."""
        if self.graph.is_tracing:
            raise RnnhubError("it can compare only with <, <=, > and >=")
        return self is other

    def __neg__(self) -> "Value":
        return 0 - self

    def __pow__(self, exponent: float) -> "Value":
        if isinstance(exponent, Value) or exponent % 0.5:
            raise RnnhubError("it can raise only to a constant power that is a multiple of 0.5")
        if exponent < 0:
            return 1 / self**-exponent
        if exponent < 1:
            return self.sqrt() if exponent else self * 0 + 1
        if exponent == 1.5:  # at zero, the square root's infinite derivative must not reach the gradient
            nonzero = self.abs() > 0
            return self * self.where(nonzero, 1).sqrt() * nonzero
        return self if exponent == 1 else self * self ** (exponent - 1)

    pow = __pow__

    def where(self, condition: "Value", other: Any) -> "Value":
        return self.graph.apply_op("where", condition, self, other)

    def minimum(self, other: "Value") -> "Value":
        return -(-self).maximum(-other)

    def clamp(self, min: Any = None, max: Any = None) -> "Value":
        lower_clamped = self if min is None else self.graph.apply_op("where", self < min, min, self)
        return lower_clamped if max is None else self.graph.apply_op("where", lower_clamped > max, max, lower_clamped)

    def square(self) -> "Value":
        return self * self

    def rsqrt(self) -> "Value":
        return 1 / self.sqrt()

    def lerp(self, end: "Value", weight: Any) -> "Value":
        return self + weight * (end - self)

    def relu(self) -> "Value":
        return self.graph.apply_op("where", self <= 0, 0, self)

    def leaky_relu(self, negative_slope: float = 0.01) -> "Value":
        return self.where(self > 0, self * negative_slope)

    def silu(self) -> "Value":
        return self * self.sigmoid()

    def log_sigmoid(self) -> "Value":
        return -(-self).softplus()

    def sum(self, dim: int, keepdim: bool = False) -> "Value":
        return self._reduce("sum", dim, keepdim)

    def mean(self, dim: int, keepdim: bool = False) -> "Value":
        return self._reduce("mean", dim, keepdim)

    def softmax(self, dim: int) -> "Value":
        scaled = (self - self._reduce("max", dim, keepdim=True).detach()).exp()
        return scaled / scaled.sum(dim, keepdim=True)

    def _reduce(self, op: str, dim: int, keepdim: bool) -> "Value":
        if dim not in (-1, 1) or not keepdim:
            raise RnnhubError("it can reduce only with dim=-1 and keepdim=True")
        return self if self.is_single_column else self.graph.add_node(op, self, width=self.width)

    def __bool__(self) -> NoReturn:
        raise RnnhubError("it cannot branch on a value; use torch.where")

    def __getattr__(self, name: str) -> Callable[..., "Value"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return _get_method(name)  # raises an error that lists the supported methods

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple, kwargs: dict | None = None) -> "Value":
        """Map `torch.tanh(v)` and `F.relu(v)` to `v.tanh()` and `v.relu()`."""
        # torch.nn.functional forwards these default arguments, which do not apply here.
        defaults = {"inplace": False, "_stacklevel": 3, "dtype": None}
        options = {key: value for key, value in (kwargs or {}).items() if key not in defaults or defaults[key] != value}
        if function.__name__ == "where":  # the method takes its condition second
            args = (args[1] if len(args) > 1 else options.pop("input"), args[0], *args[2:])
        method = _get_method(function.__name__)
        graph = next(arg.graph for arg in (*args, *options.values()) if isinstance(arg, Value))
        return method(graph.to_value(args[0]), *args[1:], **options)


def _get_method(name: str) -> Callable[..., Value]:
    methods = {key: member for key, member in vars(Value).items() if callable(member) and not key.startswith("_")}
    if name not in methods:
        method_names = ", ".join(sorted(methods))
        raise RnnhubError(f"it uses {name!r}, and kernels support only arithmetic, comparisons and {method_names}")
    return methods[name]


def _compute_maximum_vjp(grad: Value, result: Value, a: Value, b: Value) -> tuple[Value, Value]:
    fraction = ((a > b) + (a >= b)) * 0.5  # a tie splits the gradient, as in torch
    return grad * fraction, grad * (1 - fraction)


# For each element-wise operation: (gradient of the result, result, operands...) -> gradient of each operand, or None.
VJP_RULES: dict[str, Callable[..., tuple[Value | None, ...]]] = {
    "+": lambda d, y, a, b: (d, d),
    "-": lambda d, y, a, b: (d, -d),
    "*": lambda d, y, a, b: (d * b, d * a),
    "/": lambda d, y, a, b: (d / b, -(d / b) * y),
    ">": lambda d, y, a, b: (None, None),
    ">=": lambda d, y, a, b: (None, None),
    "where": lambda d, y, c, a, b: (None, d.where(c, 0), d.graph.apply_op("where", c, 0, d)),
    "maximum": _compute_maximum_vjp,
    "absolute": lambda d, y, a: (d * ((a > 0) - (a < 0)),),
    "tanh": lambda d, y, a: (d * (1 - y * y),),
    "sigmoid": lambda d, y, a: (d * (y * (1 - y)),),
    "softplus": lambda d, y, a: (d * a.sigmoid(),),
    "exp": lambda d, y, a: (d * y,),
    "log": lambda d, y, a: (d / a,),
    "sqrt": lambda d, y, a: (d / (2 * y),),
    "detach": lambda d, y, a: (None,),
}


def compute_vjp(gradient: Value, value: Value) -> tuple[Value | None, ...]:
    """Return the gradients of the operands of `value`, given its `gradient`."""
    if value.op in REDUCTIONS:  # a broadcast sum or mean is its own transpose
        return (value.graph.add_node(value.op, gradient, width=value.width),)
    return VJP_RULES[value.op](gradient, value, *value.args)


def find_ancestors(values: Sequence[Value], known: Container[Value] = ()) -> list[Value]:
    """Return `values` and their ancestors in topological order, without traversing past `known`."""
    needed = set(values)
    all_values = list(values[0].graph.values.values())
    for value in reversed(all_values):
        if value in needed and value not in known:
            needed.update(value.args)
    return [value for value in all_values if value in needed]
