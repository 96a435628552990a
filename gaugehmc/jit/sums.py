"""Sums that come out the same, bit for bit, in any order.

A term is split into limbs: whole multiples of 1, 2⁻²³, 2⁻⁴⁶ and 2⁻⁶⁹, held in doubles. Adding those
is exact for up to 2³¹ terms whose sizes total less than 2⁵³. A term that is not finite makes the
total not finite. Totals are subtracted limb by limb, so a small difference keeps all its digits.
"""

from __future__ import annotations

import numpy as np

from manifolds.tracing import Array

LIMBS = 4
_BASE = 2.0**23


def split(term: Array) -> Array:
    """The limbs of a number, along a new last axis."""
    limbs = []
    for _ in range(LIMBS):
        limbs.append(np.rint(term))
        term = (term - limbs[-1]) * _BASE
    return np.stack(limbs, axis=-1)


def value(limbs: Array) -> Array:
    """The number that a sum or difference of limbs stands for."""
    total = limbs[..., -1]
    for i in reversed(range(LIMBS - 1)):
        total = limbs[..., i] + total / _BASE
    return total
