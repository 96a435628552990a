"""Determinants of matrices `m[row, column, ...]`, whose entries are arrays."""

from __future__ import annotations

import numpy as np

from manifolds.tracing import Array


def determinant(m: Array) -> Array:
    if len(m) > 3:
        return np.linalg.det(np.moveaxis(np.asarray(m), (0, 1), (-2, -1)))
    if len(m) == 1:
        return m[0][0]
    if len(m) == 2:
        return m[0][0] * m[1][1] - m[0][1] * m[1][0]
    return sum(entry * cofactor for entry, cofactor in zip(m[-1], cofactors(m[:-1]), strict=True))


def cofactors(rows: Array) -> list[Array]:
    """Of the last row, given the others. In SU(N) and SO(N) that row is their conjugate."""
    n = len(rows) + 1
    minors = (determinant([[*row[:j], *row[j + 1 :]] for row in rows]) for j in range(n))
    return [minor if (n + j) % 2 else -minor for j, minor in enumerate(minors)]
