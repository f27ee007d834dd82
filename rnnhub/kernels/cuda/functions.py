"""Element-wise functions that Triton lacks, or that treat NaN differently there."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def tanh(x: tensor) -> tensor:
    """Compute tanh, by a series near zero, where the exponential form loses precision to cancellation."""
    x2 = x * x
    series = x + x * x2 * (((x2 * (62 / 2835) - 17 / 315) * x2 + 2 / 15) * x2 - 1 / 3)
    return tl.where(x2 < 0.0625, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def softplus(x: tensor) -> tensor:
    """Compute log(1 + exp(x)) without overflow, and without rounding small results to zero."""
    small = tl.exp(-tl.abs(x))
    rounded = 1.0 + small
    return tl.where(x > 0.0, x, 0.0) + tl.log(rounded) + (small - (rounded - 1.0)) / rounded


@triton.jit
def maximum(a: tensor, b: tensor) -> tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
