"""SU(N): P = i Σ pₐTₐ with tr TₐT_b = δ/2, so that the kinetic energy is -tr P²."""

from __future__ import annotations

from typing import Any

import numpy as np

from manifolds import matrices, su_projections
from manifolds.groups import (
    SpecialGroup,
    below_diagonal,
    pack_anti_hermitian,
    unpack_anti_hermitian,
)
from manifolds.matrices import abs_squared, dagger, per_matrix, trace
from manifolds.space import size_argument
from manifolds.tracing import Array


class SU(SpecialGroup):
    """Unitary n×n matrices of determinant 1, for n ≥ 2.

    `drift` may be "polar", "cayley", "gram-schmidt-rows", "gram-schmidt-columns" or "project".
    """

    def __init__(self, n: int, drift: Any = None) -> None:
        self.n = size_argument("SU(n)", "n", n, 2)
        self.shape, self.dimension = (self.n, self.n), self.n**2 - 1
        self._choose_drift(drift, su_projections.alternatives(self.n))

    def to_algebra(self, a: Array) -> Array:
        mean = per_matrix(trace(a).imag * (1 / self.n))
        return super().to_algebra(a) - 1j * mean * np.eye(self.n)

    def pack_algebra(self, x: Array) -> Array:
        """The last entry of the diagonal follows from the others."""
        return pack_anti_hermitian(x)[..., :-1]

    def unpack_algebra(self, entries: Array) -> Array:
        last = -np.sum(entries[..., 1 - self.n :], axis=-1, keepdims=True)
        return unpack_anti_hermitian(np.concatenate([entries, last], axis=-1), self.n)

    def from_coefficients(self, coefficients: Array) -> Array:
        """In the generalised Gell-Mann basis, with the diagonal generators last."""
        n = self.n
        off_diagonal, cartan = np.split(coefficients, [n * (n - 1)], axis=-1)
        # Row k-1 is the diagonal of diag(1, …, 1, -k, 0, …)/√(2k(k+1)), less its last entry.
        k = np.arange(1, n)[:, None]
        diagonals = (np.tri(n - 1) - k * np.eye(n - 1, k=1)) / np.sqrt(2 * k * (k + 1))
        return self.unpack_algebra(np.concatenate([off_diagonal / 2, cartan @ diagonals], axis=-1))

    def completed(self, rows: Array) -> Array:
        """The element of SU(2) or SU(3) that has these first n-1 rows."""
        a = rows[..., 0, :]
        if self.n == 2:
            last = np.stack([-a[..., 1], a[..., 0]], axis=-1)
        else:
            b, following, preceding = rows[..., 1, :], [1, 2, 0], [2, 0, 1]
            last = a[..., following] * b[..., preceding] - a[..., preceding] * b[..., following]
        return np.concatenate([rows, last.conj()[..., None, :]], axis=-2)

    def product(self, *factors: Array) -> Array:
        """For n ≤ 3 the last row is cheaper to complete than to carry through the factors."""
        if self.n > 3:
            return super().product(*factors)
        first, *others = factors
        return self.completed(super().product(first[..., :-1, :], *others))

    def exp(self, x: Array) -> Array:
        if self.n > 3:
            return super().exp(x)
        norm_squared = self._norm_squared(x)
        if self.n == 2:
            # X² = -θ², as for a quaternion. The floor keeps sin θ/θ at 1 for θ = 0.
            angle = per_matrix(np.sqrt(np.maximum(norm_squared / 2, 1e-200)))
            return np.cos(angle) * np.eye(2) + np.sin(angle) / angle * x
        return matrices.scale_and_square(x, norm_squared, _cayley_hamilton_exp)

    def _norm_squared(self, x: Array) -> Array:
        lower = below_diagonal(x)
        diagonal = np.diagonal(x, axis1=-2, axis2=-1).imag
        return 2 * np.sum(abs_squared(lower), axis=-1) + np.sum(diagonal * diagonal, axis=-1)

    def project(self, q: Array) -> Array:
        if self.n > 3:
            return super().project(q)
        return self.completed(matrices.orthonormalise_rows(q[..., :-1, :]))


def _cayley_hamilton_exp(x: Array) -> Array:
    """The Taylor polynomial of X in su(3), reduced to f₀ + f₁X + f₂X² by X³ = ½ tr X² X + det X.

    Nothing divides by a difference of eigenvalues, so degenerate ones need no care.
    """
    product = x @ x
    lower = np.tril(product, -1)
    square = lower + dagger(lower) + product.real * np.eye(3)
    half_trace = trace(square).real / 2
    # det X is imaginary; with a, b, c below the diagonal and i·d on it:
    a, b, c = x[..., 1, 0], x[..., 2, 0], x[..., 2, 1]
    d0, d1, d2 = (x[..., k, k].imag for k in range(3))
    determinant = 1j * (
        d2 * (abs_squared(a) - d0 * d1)
        + d1 * abs_squared(b)
        + d0 * abs_squared(c)
        - 2 * (a * c * b.conj()).imag
    )
    f0, f1, f2 = matrices.TAYLOR[-3:]
    for coefficient in reversed(matrices.TAYLOR[:-3]):
        f0, f1, f2 = coefficient + f2 * determinant, f0 + f2 * half_trace, f1
    return per_matrix(f0) * np.eye(3) + per_matrix(f2) * square + per_matrix(f1) * x
