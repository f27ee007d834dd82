"""A context manager that enables int8 matrix products, as `torch.autocast` enables bfloat16 ones."""

import contextlib
import contextvars
from collections.abc import Iterator

INT8_ENABLED = contextvars.ContextVar("int8", default=False)


@contextlib.contextmanager
def int8(enabled: bool = True) -> Iterator[None]:
    """Quantize the GEMM operands of layers that need no gradient to int8, in this thread, if the CPU supports it.

    Args:
        enabled: False disables quantization inside an enclosing `int8` block.
    """
    token = INT8_ENABLED.set(enabled)
    try:
        yield
    finally:
        INT8_ENABLED.reset(token)
