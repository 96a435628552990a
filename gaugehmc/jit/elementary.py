"""exp, log, sin, cos and their relatives from arithmetic alone, good to two or three roundings.

LLVM would call the C library for them one lane at a time. They are only ever traced: the argument
reductions rely on the graph fusing `a - k*b`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from manifolds.tracing import Array
from manifolds.tracing.special import polynomial

# Adding this rounds to an integer, and leaves that integer in the low bits of the sum.
_ROUNDER = 1.5 * 2.0**52

# Constants as sums of doubles.
_LOG_2 = (0.6931471805599453, 2.3190468138462996e-17)
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)

# (eʳ - 1 - r)/r² for |r| ≤ log(2)/2, through 10 Chebyshev points (mpmath.chebyfit).
_EXP = (
    0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062,
    0.0013888888917213717, 0.00019841269863053618, 2.4801521295954376e-05, 2.7557268459997064e-06,
    2.7620088445409746e-07, 2.510038549551032e-08,
)  # fmt: skip

MAX_ANGLE = 2.0**48
"""Sine and cosine are NaN beyond this, where neighbouring doubles are 1/16 radian apart."""


def _bits(x: float) -> int:
    return int(np.float64(x).view(np.int64))


def _reduce(x: Array, period: Sequence[float], rounder: float = _ROUNDER) -> tuple[Array, Array]:
    """k + rounder and x - k·period, for the nearest integer k."""
    shifted = rounder + x * (1 / period[0])
    for part in period:
        x = x - (shifted - rounder) * part
    return shifted, x


def _clipped(x: Array, low: float, high: float) -> Array:
    """Each of these choices is one instruction, and keeps a NaN."""
    x = np.where(x < low, low, x)
    return np.where(x > high, high, x)


def _power_of_two(biased: Array) -> Array:
    """2ᵏ from an integer whose low bits are k + 1023."""
    return (biased << 52).view(np.float64)


def exp(x: Array) -> Array:
    shifted, r = _reduce(_clipped(x, -746.0, 710.0), _LOG_2, _ROUNDER + 2 * 1023)
    # 2ᵏ in two halves, each of which is a normal number even where the result is not.
    both = shifted.view(np.int64)
    first, second = both >> 1, both - (both >> 1)
    return polynomial(r, [1.0, 1.0, *_EXP]) * _power_of_two(first) * _power_of_two(second)


def expm1(x: Array) -> Array:
    shifted, r = _reduce(_clipped(x, -40.0, 710.0), _LOG_2)
    near = r + r * r * polynomial(r, [1 / math.factorial(k) for k in range(2, 15)])
    half = _power_of_two(shifted.view(np.int64) + 1022)  # 2ᵏ itself may overflow
    return np.where(shifted == _ROUNDER, near, 2 * (half - 0.5 + half * near))


def tanh(x: Array) -> Array:
    grown = expm1(2 * np.minimum(np.abs(x), 20.0))
    return np.where(x < 0, -grown, grown) / (grown + 2)


def log(x: Array) -> Array:
    subnormal = x < 2.0**-1022
    bits = np.where(subnormal, x * 2.0**54, x).view(np.int64)
    # x = 2ᵏ(1 + f) with 1 + f between √½ and √2; then log(1 + f) = 2 atanh s.
    exponent = (bits - _bits(math.sqrt(0.5))) >> 52
    f = (bits - (exponent << 52)).view(np.float64) - 1
    k = (exponent + _bits(_ROUNDER)).view(np.float64) - _ROUNDER - np.where(subnormal, 54.0, 0.0)
    s = f / (2 + f)
    tail = s * s * polynomial(s * s, [2 / (2 * n + 1) for n in range(1, 11)])
    result = f - s * (f - tail) + k * _LOG_2[1] + k * _LOG_2[0]
    special = np.where(x == 0, -np.inf, np.where(x > 0, np.inf, np.nan))
    return np.where((x > 0) & (x < np.inf), result, special)


def log1p(x: Array) -> Array:
    whole = 1 + x
    lost = (x - (whole - 1)) / whole
    return log(whole) + np.where(np.isnan(lost), 0.0, lost)


def _sine(x: Array, quarter_turns: int) -> Array:
    shifted, r = _reduce(np.where(np.abs(x) < MAX_ANGLE, x, np.nan), _HALF_PI)
    odd_terms = polynomial(r * r, [(-1) ** (k + 1) / math.factorial(2 * k + 3) for k in range(8)])
    sine = r + r * r * r * odd_terms
    cosine = polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(9)])
    quadrant = shifted.view(np.int64) + quarter_turns
    size = np.where((quadrant & 1) == 0, sine, cosine)
    return (size.view(np.int64) ^ ((quadrant & 2) << 62)).view(np.float64)


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
}
