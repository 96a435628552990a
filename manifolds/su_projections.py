"""Drifts on SU(N) that step off the group and come back, in place of the exponential.

U ← f(P)U keeps the Haar measure for any f with values in the group, and is reversible exactly when
f(-P) = f(P)⁻¹. On SU(2), 1 + εP is a multiple of a group element, so every way of normalising it
has that form.
"""

from __future__ import annotations

import numpy as np

from manifolds import matrices
from manifolds.groups import MatrixGroup
from manifolds.matrices import dagger, per_matrix
from manifolds.protocol import Drift
from manifolds.space import Alternative
from manifolds.tracing import Array


def _over_root_of_determinant(u: Array) -> Array:
    angle = np.angle(matrices.unitary_determinant(u))
    return u * per_matrix(np.exp(-1j / u.shape[-1] * angle))


def polar(group: MatrixGroup, q: Array, p: Array, dt: Array) -> Drift:
    step = matrices.polar_factor(np.eye(group.n) + dt * p)
    return Drift(_over_root_of_determinant(step) @ q, p)


def cayley(group: MatrixGroup, q: Array, p: Array, dt: Array) -> Drift:
    step, _ = matrices.eliminate(np.eye(group.n) - dt / 2 * p, np.eye(group.n) + dt / 2 * p)
    return Drift(_over_root_of_determinant(step) @ q, p)


def gram_schmidt_rows(group: MatrixGroup, q: Array, p: Array, dt: Array) -> Drift:
    """Of the form f(P)U, but f treats the first row unlike the last, and f(-P) is not f(P)⁻¹."""
    return Drift(group.project(q + dt * p @ q), p)


def gram_schmidt_columns(group: MatrixGroup, q: Array, p: Array, dt: Array) -> Drift:
    """Not of the form f(P)U, so it changes volume too."""
    return Drift(group.project((q + dt * p @ q).mT).mT, p)


def project(group: MatrixGroup, q: Array, p: Array, dt: Array) -> Drift:
    """The polar step, with the velocity PU projected on the new tangent space, which shrinks it."""
    moved = polar(group, q, p, dt).q
    return Drift(moved, group.to_algebra(p @ q @ dagger(moved)))


def alternatives(n: int) -> dict[str, Alternative]:
    order, exact = (2, True) if n == 2 else (1, False)
    return {
        "polar": Alternative(polar, 2, True),
        "cayley": Alternative(cayley, 2, True),
        "gram-schmidt-rows": Alternative(gram_schmidt_rows, order, exact),
        "gram-schmidt-columns": Alternative(gram_schmidt_columns, order, exact),
        "project": Alternative(project, 1, False),
    }
