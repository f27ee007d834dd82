"""SIMD vector and pointer types for Numba kernels.

Numba's autovectorizer reaches a quarter of the processor's throughput on these loops, so they use explicit vectors. All
of this is portable LLVM IR: only `LANES` and `REGISTERS` depend on the processor.
"""

import functools
import operator
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import ConcreteTemplate, Signature, infer_global
from numba.extending import intrinsic, lower_builtin, models, overload, register_model, type_callable

NUMBA_CONFIG: Any = numba.config  # its attributes are created at run time
_features = get_host_cpu_features() if NUMBA_CONFIG.CPU_FEATURES is None else NUMBA_CONFIG.CPU_FEATURES
FEATURES = set(_features.split(","))
PROCESSOR = (binding.get_process_triple(), NUMBA_CONFIG.CPU_NAME or binding.get_host_cpu_name(), _features)
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4
REGISTERS = 32 if "+avx512f" in FEATURES or PROCESSOR[0].startswith(("aarch64", "arm64")) else 16

_JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def jit(function: Callable[..., Any], inline: bool = False) -> Callable[..., Any]:
    """Define a function that only kernels call. Unlike `njit`, it is not recompiled for each constant argument."""

    @functools.wraps(function)
    def reject_python_call(*_: Any) -> NoReturn:
        raise TypeError(f"{function.__name__} can be called only from compiled code")

    options: Any = {"forceinline": inline, **_JIT_OPTIONS}
    overload(reject_python_call, jit_options=options, strict=False)(lambda *_: function)
    return reject_python_call


jit_inline = functools.partial(jit, inline=True)

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR, INT_VECTOR = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)


class Pointer(types.CPointer):
    """A C pointer: `p[i]` reads or writes an element, and `p + n` advances by `n` elements."""


class Vector(types.Type):
    """A vector of `LANES` float32 values. Arithmetic is lane-wise, and a comparison gives 1.0 or 0.0 per lane."""


register_model(Pointer)(models.PointerModel)
float_pointer, int_pointer, vector = Pointer(types.float32), Pointer(types.int64), Vector("Vector")
# Annotations for kernel arguments and job fields. A pointer is an integer address in Python.
FloatPointer = Annotated[Any, float_pointer]
IntPointer = Annotated[Any, int_pointer]
FloatVector = Annotated[Any, vector]
Emitter = Callable[..., ir.Value]  # takes an `ir.IRBuilder` and operands, and emits LLVM instructions


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, VECTOR)


def define_intrinsic(signature: Signature) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that makes `emit(builder, *arguments)`, which emits LLVM IR, callable from kernels."""

    def register_intrinsic(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate_ir(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == types.void else result

        # Numba casts the arguments to the signature's types, so an int literal or a float64 is accepted.
        infer_global(
            emit, types.Function(type(emit.__name__, (ConcreteTemplate,), {"key": emit, "cases": [signature]}))
        )
        lower_builtin(emit, *signature.args)(generate_ir)
        return emit

    return register_intrinsic


def call_llvm(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(undefined, scalar, INT32(0)), undefined, INT_VECTOR(None))


def emit_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(address, VECTOR.as_pointer()), align=4)


def emit_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, VECTOR.as_pointer()), align=4)


def emit_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, total)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Prefetch the cache line at `address`, which need not be valid."""
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))


prefetch = define_intrinsic(types.void(float_pointer))(lambda builder, address: emit_prefetch(builder, address))
load = define_intrinsic(vector(float_pointer))(lambda builder, address: emit_load(builder, address))
store = define_intrinsic(types.void(float_pointer, vector))(
    lambda builder, address, value: emit_store(builder, address, value)
)
splat = define_intrinsic(vector(types.float32))(lambda builder, scalar: emit_splat(builder, scalar))


@define_intrinsic(vector(vector, vector, vector))
def where(builder: ir.IRBuilder, condition: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_unordered("!=", condition, VECTOR(None)), if_true, if_false)


def _emit_lanes_below(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    lanes = INT_VECTOR([INT32(lane) for lane in range(LANES)])
    return builder.icmp_signed("<", lanes, emit_splat(builder, builder.trunc(count, INT32)))


@define_intrinsic(vector(vector, types.int64))
def mask_lanes(builder: ir.IRBuilder, value: ir.Value, count: ir.Value) -> ir.Value:
    """Return `value` with zeros from lane `count` on."""
    return builder.select(_emit_lanes_below(builder, count), value, VECTOR(None))


@define_intrinsic(vector(float_pointer, types.int64))
def load_masked(builder: ir.IRBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
    """Load the first `count` lanes and zero the others, without accessing their memory."""
    arguments = builder.bitcast(address, VECTOR.as_pointer()), INT32(4), _emit_lanes_below(builder, count), VECTOR(None)
    return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR, *arguments)


@define_intrinsic(vector(vector))
def sqrt(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.sqrt.v{LANES}f32", VECTOR, value)


@define_intrinsic(vector(vector))
def absolute(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.fabs.v{LANES}f32", VECTOR, value)


@define_intrinsic(vector(vector))
def shift_to_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return the float whose exponent field holds the lowest bits of `value`."""
    return builder.bitcast(builder.shl(builder.bitcast(value, INT_VECTOR), emit_splat(builder, INT32(23))), VECTOR)


@define_intrinsic(vector(vector))
def extract_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return floor(log2(value)) + 127, for a positive normal number."""
    return builder.sitofp(builder.lshr(builder.bitcast(value, INT_VECTOR), emit_splat(builder, INT32(23))), VECTOR)


@define_intrinsic(types.void(float_pointer, float_pointer, types.int64))
def copy(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
    cgutils.raw_memcpy(builder, target, source, count, 4)


@define_intrinsic(types.void(float_pointer, types.int64))
def clear(builder: ir.IRBuilder, target: ir.Value, count: ir.Value) -> None:
    cgutils.memset(builder, target, builder.mul(count, INT64(4)), 0)


@define_intrinsic(types.void(float_pointer, types.int64, float_pointer, types.int64))
def transpose(
    builder: ir.IRBuilder, target: ir.Value, target_stride: ir.Value, source: ir.Value, source_stride: ir.Value
) -> None:
    """Transpose a LANES x LANES block in registers, by interleaving its halves log2(LANES) times."""
    half = LANES // 2
    rows = [emit_load(builder, builder.gep(source, [builder.mul(INT64(i), source_stride)])) for i in range(LANES)]
    interleave_masks = [
        INT_VECTOR([INT32(start + i // 2 + i % 2 * LANES) for i in range(LANES)]) for start in (0, half)
    ]
    for _ in range(LANES.bit_length() - 1):
        rows = [
            builder.shuffle_vector(rows[i], rows[i + half], order) for i in range(half) for order in interleave_masks
        ]
    for i, row in enumerate(rows):
        emit_store(builder, builder.gep(target, [builder.mul(INT64(i), target_stride)]), row)


_intrinsic: Any = intrinsic  # Numba's own annotation counts the typing context among the caller's arguments


@_intrinsic(prefer_literal=True)
def allocate_on_stack(_: Any, count: Any) -> tuple[Signature, Emitter] | None:
    """Allocate a constant `count` of uninitialized floats, valid until the calling function returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate_ir(context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        buffer = cgutils.alloca_once(builder, FLOAT, size=count.literal_value)
        buffer.align = 64
        return buffer

    return float_pointer(count), generate_ir


@_intrinsic
def call_function(_: Any, address: Any, arguments: Any) -> tuple[Signature, Emitter]:
    """Call the C function at `address` with the tuple `arguments`."""

    def generate_ir(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], signature.as_pointer()), unpacked)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), generate_ir


@type_callable(operator.add)
def _infer_offset_type(_: Any) -> Callable[..., Pointer | None]:
    return lambda base, offset: base if isinstance(base, Pointer) and isinstance(offset, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _emit_offset(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


def _define_operator(function: Any, emit: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> None:
    """Define the operator `function` between two vectors, and between a vector and a scalar."""
    operands = (Vector, Vector), (Vector, types.Number), (types.Number, Vector)

    def infer_type(left: Any, right: Any) -> types.Type | None:
        return vector if any(isinstance(left, a) and isinstance(right, b) for a, b in operands) else None

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        left, right = (
            value
            if numba_type == vector
            else emit_splat(builder, context.cast(builder, value, numba_type, types.float32))
            for value, numba_type in zip(values, signature.args, strict=True)
        )
        return emit(builder, left, right)

    type_callable(function)(lambda _: infer_type)
    for pair in operands:
        lower_builtin(function, *pair)(generate_ir)


def _make_arithmetic_emitter(name: str) -> Emitter:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])  # lets a * b + c become one FMA


def _make_comparison_emitter(symbol: str) -> Emitter:
    return lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(symbol, a, b), VECTOR)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _make_arithmetic_emitter(_instruction))
for _name, _symbol in {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}.items():
    _define_operator(getattr(operator, _name), _make_comparison_emitter(_symbol))
