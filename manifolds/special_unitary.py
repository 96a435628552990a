"""SU(N): P = i Σ pₐTₐ with tr TₐT_b = δ/2, so that the kinetic energy is -tr P²."""

from __future__ import annotations

import numbers

import numpy as np

from manifolds import matrices
from manifolds.groups import MatrixGroup
from manifolds.matrices import abs_squared, dagger, per_matrix, trace
from manifolds.tracing import Array


class SU(MatrixGroup):
    """Unitary n×n matrices of determinant 1, for n ≥ 2."""

    kappa = 1.0

    def __init__(self, n: int) -> None:
        if isinstance(n, bool) or not isinstance(n, numbers.Integral) or n < 2:
            raise ValueError(f"SU(n) needs a whole number n ≥ 2, not {n!r}")
        self.n = int(n)
        self.shape = (self.n, self.n)
        self.dimension = self.n**2 - 1

    def __repr__(self) -> str:
        return f"SU({self.n})"

    def to_algebra(self, a: Array) -> Array:
        mean = per_matrix(trace(a).imag * (1 / self.n))
        return (a - dagger(a)) / 2 - 1j * mean * np.eye(self.n)

    def pack_algebra(self, x: Array) -> Array:
        """The real, then the imaginary parts below the diagonal; the diagonal but for its end."""
        lower = x[(..., *np.tril_indices(self.n, -1))]
        diagonal = np.diagonal(x, axis1=-2, axis2=-1)[..., :-1]
        return np.concatenate([lower.real, lower.imag, diagonal.imag], axis=-1)

    def unpack_algebra(self, entries: Array) -> Array:
        n = self.n
        real, imag, diagonal = np.split(entries, [n * (n - 1) // 2, n * (n - 1)], axis=-1)
        lower = real + 1j * imag
        last = -np.sum(diagonal, axis=-1, keepdims=True)
        values = np.concatenate([lower, -lower.conj(), 1j * diagonal, 1j * last], axis=-1)
        rows, columns = np.tril_indices(n, -1)
        places = np.concatenate([rows * n + columns, columns * n + rows, np.arange(n) * (n + 1)])
        return values[..., np.argsort(places).reshape(n, n)]

    def from_coefficients(self, coefficients: Array) -> Array:
        """In the generalised Gell-Mann basis, with the diagonal generators last."""
        n = self.n
        off_diagonal, cartan = np.split(coefficients, [n * (n - 1)], axis=-1)
        # Row k-1 is the diagonal of diag(1, …, 1, -k, 0, …)/√(2k(k+1)), less its last entry.
        k = np.arange(1, n)[:, None]
        diagonals = (np.tri(n - 1) - k * np.eye(n - 1, k=1)) / np.sqrt(2 * k * (k + 1))
        return self.unpack_algebra(np.concatenate([off_diagonal / 2, cartan @ diagonals], axis=-1))

    def _completed(self, rows: Array) -> Array:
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
        return self._completed(super().product(first[..., :-1, :], *others))

    def exp(self, x: Array) -> Array:
        """Good to a few times max(1, ‖X‖) roundings, whatever the eigenvalues."""
        norm_squared = self._norm_squared(x)
        if self.n == 2:
            # X² = -θ², as for a quaternion. The floor keeps sin θ/θ at 1 for θ = 0.
            angle = per_matrix(np.sqrt(np.maximum(norm_squared / 2, 1e-200)))
            return np.cos(angle) * np.eye(2) + np.sin(angle) / angle * x
        small_exp = _cayley_hamilton_exp if self.n == 3 else matrices.taylor_exp
        return matrices.scale_and_square(x, norm_squared, small_exp)

    def _norm_squared(self, x: Array) -> Array:
        lower = x[(..., *np.tril_indices(self.n, -1))]
        diagonal = np.diagonal(x, axis1=-2, axis2=-1).imag
        return 2 * np.sum(abs_squared(lower), axis=-1) + np.sum(diagonal * diagonal, axis=-1)

    def project(self, q: Array) -> Array:
        """Orthonormalise the rows, and let the last one make the determinant 1."""
        if self.n <= 3:
            return self._completed(matrices.orthonormalise_rows(q[..., :-1, :]))
        u = matrices.orthonormalise_rows(q)
        phase = per_matrix(matrices.unitary_determinant(u))
        return np.concatenate([u[..., :-1, :], u[..., -1:, :] * phase.conj()], axis=-2)

    def distance(self, q: Array) -> Array:
        defect = np.sum(abs_squared(q @ dagger(q) - np.eye(self.n)), axis=(-2, -1))
        return np.sqrt(defect + abs_squared(matrices.unitary_determinant(q) - 1))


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
