"""Vectorized elementary functions, accurate to a few float32 ULPs. The C library's are five times slower.

They are inexact at the ends of the range: `exp` overflows from 88.4, and subnormal inputs are approximated coarsely.
"""

import math

from rnnhub.kernels.cpu.simd import FloatVector, absolute, extract_exponent, jit_inline, shift_to_exponent, splat, where

# Adding this to a small float leaves its nearest integer, plus the exponent's bias, in the lowest bits.
ROUNDING_OFFSET = 1.5 * 2**23 + 127
# log(2) in two parts; the first is short enough for its products with exponents to be exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.12194440e-4


@jit_inline
def clip(x: FloatVector, low: float, high: float) -> FloatVector:
    """Clamp `x` to [low, high], preserving NaN."""
    x = where(x < low, splat(low), x)
    return where(x > high, splat(high), x)


@jit_inline
def maximum(a: FloatVector, b: FloatVector) -> FloatVector:
    """Return the lane-wise maximum, propagating NaN."""
    return where(a > b, a, where(a <= b, b, a + b))


@jit_inline
def exp(x: FloatVector) -> FloatVector:
    """Compute 2^n * exp(r) with |r| <= log(2) / 2, by Cephes' polynomial. At the clip limits, 2^n is 0 and inf."""
    x = clip(x, -88.0, 89.0)
    rounded = x * (1 / math.log(2)) + ROUNDING_OFFSET
    n = rounded - ROUNDING_OFFSET
    r = x - n * LN2_HIGH - n * LN2_LOW
    p = ((r * 1.9875691500e-4 + 1.3981999507e-3) * r + 8.3334519073e-3) * r + 4.1665795894e-2
    p = (((p * r + 1.6666665459e-1) * r + 0.5) * r + 1.0) * r + 1.0
    return p * shift_to_exponent(rounded)


@jit_inline
def log(x: FloatVector) -> FloatVector:
    """Compute n * log(2) + log(m) with m near 1, where the series of 2 * atanh((m - 1) / (m + 1)) is short."""
    n = clip(extract_exponent(x * math.sqrt(2)) - 127.0, -126.0, 127.0)
    m = x / shift_to_exponent(n + ROUNDING_OFFSET)
    z = (m - 1.0) / (m + 1.0)
    z2 = z * z
    result = ((((z2 * (2 / 9) + 2 / 7) * z2 + 2 / 5) * z2 + 2 / 3) * z2 + 2.0) * z + n * LN2_LOW + n * LN2_HIGH
    result = where(x < math.inf, result, x)
    return where(x < 0.0, splat(math.nan), where(x <= 0.0, splat(-math.inf), result))


@jit_inline
def tanh(x: FloatVector) -> FloatVector:
    """Compute Eigen's rational approximation, clipped where it reaches 1 (approximately, without FMA)."""
    x = clip(x, -7.9988117, 7.9988117)
    x2 = x * x
    p = ((x2 * -2.76076847742355e-16 + 2.00018790482477e-13) * x2 - 8.60467152213735e-11) * x2 + 5.12229709037114e-08
    p = ((p * x2 + 1.48572235717979e-05) * x2 + 6.37261928875436e-04) * x2 + 4.89352455891786e-03
    q = ((x2 * 1.19825839466702e-06 + 1.18534705686654e-04) * x2 + 2.26843463243900e-03) * x2 + 4.89352518554385e-03
    return x * p / q


@jit_inline
def sigmoid(x: FloatVector) -> FloatVector:
    return 1.0 / (1.0 + exp(0.0 - x))


@jit_inline
def softplus(x: FloatVector) -> FloatVector:
    """Compute log(1 + exp(x)) without overflow, and without rounding small results to zero."""
    small = exp(0.0 - absolute(x))
    rounded = 1.0 + small
    return where(x > 0.0, x, splat(0.0)) + log(rounded) + (small - (rounded - 1.0)) / rounded
