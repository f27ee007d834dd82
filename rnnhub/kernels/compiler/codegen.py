"""Code generation shared by the CPU and CUDA kernels."""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

from rnnhub.kernels.compiler.program import Elementwise, Slot
from rnnhub.kernels.compiler.trace import Value, find_ancestors


def generate_assignments(
    instruction: Elementwise, format_load: Callable[[Slot], str], templates: Mapping[str, str]
) -> Iterator[str]:
    """Yield the statements that compute each value that `instruction` stores.

    Args:
        format_load: returns the expression that loads a slot.
        templates: format strings for the operations that need backend-specific syntax.
    """
    stores, value_slots = instruction
    for value in find_ancestors([store.value for store in stores], value_slots):
        expression = format_load(value_slots[value]) if value in value_slots else _format_expression(value, templates)
        yield f"{value.name} = {expression}"


def _format_expression(value: Value, templates: Mapping[str, str]) -> str:
    operands = [operand.name for operand in value.args]
    if value.op in templates:
        return templates[value.op].format(*operands, detail=value.detail)
    if value.op == "detach":
        return operands[0]
    return f"{value.op}({', '.join(operands)})" if value.op.isalpha() else f" {value.op} ".join(operands)


def load_module(name: str, source: str, filename: str) -> ModuleType:
    """Execute `source` as the module `name`. `filename` is never read, so its corruption cannot change a result."""
    module = sys.modules[name] = ModuleType(name)  # compilers look the module up while it loads
    try:
        exec(compile(source, filename, "exec"), vars(module))
    except BaseException:  # Ctrl-C during compilation must not leave a partial module
        del sys.modules[name]
        raise
    return module
