"""Compiles a model's decoding step, whose arithmetic costs less than the overhead of Python and small torch calls."""

import contextvars
import functools
import itertools
import logging
import weakref
from collections.abc import Callable
from operator import attrgetter, is_not
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from rnnhub.kernels.dispatch import select_decode_implementation
from rnnhub.kernels.precision import INT8_ENABLED
from rnnhub.utils.torch_internals import has_forward_hooks, list_modules, list_own_tensors, tree_map

logger = logging.getLogger(__name__)

StepFunction = Callable[[Tensor, Any], tuple[Tensor, Any]]

_is_tracing = contextvars.ContextVar("is_tracing", default=False)
_compiled_steps: weakref.WeakKeyDictionary[nn.Module, dict] = weakref.WeakKeyDictionary()


class _CompiledStep(NamedTuple):
    program: Any  # None if the step cannot be traced
    guards: list[Any]  # every module's attributes and weights at trace time, compared by identity
    weights: list[Tensor]  # the weights that the step used
    fingerprints: bytes


def compile_decode_step(model: nn.Module, step: StepFunction, state: Any) -> tuple[StepFunction, Any]:
    """Compile `step` for one decoding run.

    The program is cached until a module's attributes change, or the values of a weight that it uses.

    Args:
        model: the only object that `step` may depend on.
        step: a `decoding.sampling.Scorer` that computes each row independently.
        state: nested tuples and lists of tensors with one row per source: layer states (layers, rows, size),
            vectors (rows, size), and attention memories, which are four-dimensional and constant.

    Returns:
        The compiled step and its form of `state`, or `step` and `state` unchanged if it cannot be compiled.
    """
    modules, tensors = list_modules(model), _flatten_state(state)
    if torch.is_grad_enabled() or has_forward_hooks(modules) or any(map(attrgetter("training"), modules)):
        return step, state
    weights = list_own_tensors(modules)
    guards = [*weights, *itertools.chain.from_iterable(map(dict.values, map(vars, modules)))]
    cache = _compiled_steps.setdefault(model, {})
    key = step.__qualname__, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"), INT8_ENABLED.get()
    if (cached := cache.get(key)) and (len(guards) != len(cached.guards) or any(map(is_not, guards, cached.guards))):
        cached = None
    if not all(tensor.is_floating_point() for tensor in tensors):
        return step, state
    if not (kernels := select_decode_implementation(*cached.weights if cached else weights)):
        return step, state
    if not cached or kernels.compute_fingerprints(cached.weights) != cached.fingerprints:
        program, operand_ids = _trace_step(kernels, step, state)
        weights = [weight for weight in weights if id(weight) in operand_ids]
        cached = cache[key] = _CompiledStep(program, guards, weights, kernels.compute_fingerprints(weights))
    if cached.program is None:
        return step, state
    states, memories = _split_memories(tensors)
    states = [tensor.transpose(0, 1).flatten(1) if tensor.dim() == 3 else tensor for tensor in states]
    return kernels.run_step, kernels.start_decoding(cached.program, states, memories)


def trace_as_primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make the tracer record a call of `function` as one operation. `_trace_step` must assign it a handler."""

    @functools.wraps(function)
    def call_primitive(*args: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_tracing.get():
            return function(*args)
        return handle_torch_function(function, (), *args)

    return call_primitive


def _trace_step(kernels: ModuleType, step: StepFunction, state: Any) -> tuple[Any, set[int]]:
    """Return the program, or None if `step` cannot be traced, and the `id` of every operand."""
    from rnnhub.nn.attention import compute_context  # these modules import this one
    from rnnhub.nn.convolution import convolve_depthwise
    from rnnhub.nn.linear import linear
    from rnnhub.nn.recurrent import run_layer

    state = tree_map(lambda t: (t[:, :1] if t.dim() == 3 else t[:1]).contiguous().clone(), state)
    token = torch.zeros(1, dtype=torch.int64, device="cpu")
    tracer = kernels.DecodeStepTracer(token, *_split_memories(_flatten_state(state)))
    primitives = {
        linear: tracer.record_linear,
        run_layer: tracer.record_recurrent_layer,
        compute_context: tracer.record_attention,
        convolve_depthwise: tracer.record_convolution,
    }
    tracer.handlers |= {primitive.__wrapped__: handler for primitive, handler in primitives.items()}  # type: ignore[attr-defined]
    reset_token = _is_tracing.set(True)
    try:
        with tracer:
            logits, state = step(token, state)
        return kernels.DecodeProgram(tracer, logits, _split_memories(_flatten_state(state))[0]), tracer.operand_ids
    except NotImplementedError as error:
        logger.info("The decoding step cannot be compiled, so it runs in PyTorch: %s", error)
        return None, set()
    finally:
        _is_tracing.reset(reset_token)


def _flatten_state(state: Any) -> list[Tensor]:
    """Return the tensors of `state`, faster than torch's `tree_leaves`."""
    return [state] if isinstance(state, Tensor) else [leaf for part in state for leaf in _flatten_state(part)]


def _split_memories(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return [t for t in tensors if t.dim() < 4], [t for t in tensors if t.dim() == 4]
