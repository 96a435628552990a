"""Compact matrix groups with Haar measure and momenta in the Lie algebra: U(1), U(n) and SO(n)."""

from __future__ import annotations

import functools
import math
import operator
from abc import abstractmethod
from typing import Any

import numpy as np

from manifolds import matrices
from manifolds.matrices import abs_squared, dagger, per_matrix
from manifolds.protocol import Drift, DriftInfo
from manifolds.space import Space, size_argument
from manifolds.tracing import Array, repeat, while_loop

# Within the Taylor radius a commutator multiplies a norm by at most 1.14, and 1.14¹⁸/19! < 1e-16.
_COMMUTATORS = 17


class MatrixGroup(Space):
    """A group of unitary n×n matrices U, with anti-Hermitian momenta P and energy -κ tr P²."""

    dtype: Any = np.complex128
    measure = "haar"
    diameter = 2 * np.pi
    flow_info = DriftInfo("exponential", math.inf, True)
    momentum_law = "Gaussian in the Lie algebra, with kinetic energy -tr P²"
    n: int
    kappa = 1.0

    def __repr__(self) -> str:
        return self._describe(self.n)

    @abstractmethod
    def from_coefficients(self, coefficients: Array) -> Array:
        """Σ pₐ times the generators, normalised so that the kinetic energy is ½ Σ pₐ²."""

    @abstractmethod
    def pack_algebra(self, x: Array) -> Array:
        """The `dimension` real entries that determine an element of the algebra."""

    @abstractmethod
    def unpack_algebra(self, entries: Array) -> Array:
        """The inverse of `pack_algebra`."""

    def exp(self, x: Array) -> Array:
        """Good to a few times max(1, ‖X‖) roundings, whatever the eigenvalues."""
        return matrices.exp(x)

    def to_algebra(self, a: Array) -> Array:
        """The orthogonal projection of any matrix on the algebra."""
        return (a - dagger(a)) / 2

    def product(self, *factors: Array) -> Array:
        """The product of group elements."""
        return functools.reduce(operator.matmul, factors)

    def transport(self, u: Array, x: Array) -> Array:
        """U†XU."""
        return dagger(u) @ (x @ u)

    def mean_transport(self, z: Array, x: Array) -> Array:
        """∫₀¹ exp(-sZ) X exp(sZ) ds, which carries a force on exp(Z) back to one on Z."""
        scale = matrices.halving(matrices.norm_squared(z))
        small = per_matrix(scale) * z

        def horner(i: Array, entries: Array) -> Array:
            product = self.unpack_algebra(entries) @ small
            return self.pack_algebra(x + (product - dagger(product)) * (1 / (_COMMUTATORS + 1 - i)))

        def double(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            scale, u, mean = state
            return 2 * scale, u @ u, (mean + self.transport(u, mean)) / 2

        series = self.unpack_algebra(repeat(_COMMUTATORS, horner, self.pack_algebra(x)))
        start = (scale, self.exp(small), series)
        return while_loop(lambda state: state[0] < 1, double, start, matrices.MAX_SQUARINGS)[2]

    def momentum(self, q: Array, normals: Array) -> Array:
        return self.from_coefficients(normals)

    def kinetic_energy(self, q: Array, p: Array) -> Array:
        return self.kappa * matrices.norm_squared(p)

    def velocity(self, q: Array, p: Array) -> Array:
        return p @ q

    def force(self, q: Array, gradient: Array) -> Array:
        """Along dU/dt = PU the potential changes at Re tr(P U G†), which the force must offset."""
        return self.to_algebra(q @ dagger(gradient)) / (2 * self.kappa)

    def flow(self, q: Array, p: Array, dt: Array) -> Drift:
        """U ← exp(dt·P) U. Left multiplication keeps the Haar measure, and P → -P undoes it."""
        return Drift(self.product(self.exp(dt * p), q), p)

    def draw(self, ambient: Array) -> Array:
        """Orthonormalising commutes with right multiplication, so the result is Haar distributed.

        The second pass removes the rounding error that an ill-conditioned draw amplifies.
        """
        return self.project(self.project(ambient))

    def project(self, q: Array) -> Array:
        return matrices.orthonormalise_rows(q)

    def distance(self, q: Array) -> Array:
        return np.sqrt(matrices.norm_squared(q @ dagger(q) - np.eye(self.n)))


class SpecialGroup(MatrixGroup):
    """A group whose determinants are 1."""

    def project(self, q: Array) -> Array:
        """Orthonormalise the rows, and let the last one make the determinant 1."""
        u = super().project(q)
        phase = per_matrix(matrices.unitary_determinant(u))
        return np.concatenate([u[..., :-1, :], u[..., -1:, :] * phase.conj()], axis=-2)

    def distance(self, q: Array) -> Array:
        return np.sqrt(super().distance(q) ** 2 + abs_squared(matrices.unitary_determinant(q) - 1))


def below_diagonal(x: Array) -> Array:
    return x[(..., *np.tril_indices(x.shape[-1], -1))]


def anti_hermitian(lower: Array, diagonal: Array) -> Array:
    """The matrix with these entries below its diagonal and on it."""
    n = diagonal.shape[-1]
    rows, columns = np.tril_indices(n, -1)
    places = np.concatenate([rows * n + columns, columns * n + rows, np.arange(n) * (n + 1)])
    values = np.concatenate([lower, -lower.conj(), diagonal], axis=-1)
    return values[..., np.argsort(places).reshape(n, n)]


def pack_anti_hermitian(x: Array) -> Array:
    """The real, then the imaginary parts below the diagonal, then the diagonal."""
    lower, diagonal = below_diagonal(x), np.diagonal(x, axis1=-2, axis2=-1)
    return np.concatenate([lower.real, lower.imag, diagonal.imag], axis=-1)


def unpack_anti_hermitian(entries: Array, n: int) -> Array:
    real, imag, diagonal = np.split(entries, [n * (n - 1) // 2, n * (n - 1)], axis=-1)
    return anti_hermitian(real + 1j * imag, 1j * diagonal)


class U(MatrixGroup):
    """Unitary n×n matrices."""

    def __init__(self, n: int, drift: Any = None) -> None:
        self.n = size_argument("U(n)", "n", n, 1)
        self.shape, self.dimension = (self.n, self.n), self.n**2
        self._choose_drift(drift)

    def __repr__(self) -> str:
        # Not to be taken for U1(), whose momenta have another scale.
        return self._describe(self.n if self.n > 1 else "n=1")

    def pack_algebra(self, x: Array) -> Array:
        return pack_anti_hermitian(x)

    def unpack_algebra(self, entries: Array) -> Array:
        return unpack_anti_hermitian(entries, self.n)

    def from_coefficients(self, coefficients: Array) -> Array:
        scales = np.repeat([1 / 2, np.sqrt(1 / 2)], [self.dimension - self.n, self.n])
        return self.unpack_algebra(coefficients * scales)


class U1(U):
    """The unit circle, as 1×1 complex matrices. P = ip, and the kinetic energy is p²/2."""

    kappa = 0.5
    momentum_law = "Gaussian, P = ip with kinetic energy p²/2"

    def __init__(self, drift: Any = None) -> None:
        super().__init__(1, drift)

    def __repr__(self) -> str:
        return self._describe(1).replace("U1", "U")

    def exp(self, x: Array) -> Array:
        return np.exp(1j * x.imag)

    def from_coefficients(self, coefficients: Array) -> Array:
        return self.unpack_algebra(coefficients)

    def transport(self, u: Array, x: Array) -> Array:
        return x

    def project(self, q: Array) -> Array:
        return q / np.abs(q)


class SO(SpecialGroup):
    """Rotations: real orthogonal n×n matrices of determinant 1, for n ≥ 2."""

    dtype = np.float64

    def __init__(self, n: int, drift: Any = None) -> None:
        self.n = size_argument("SO(n)", "n", n, 2)
        self.shape, self.dimension = (self.n, self.n), self.n * (self.n - 1) // 2
        self._choose_drift(drift)

    def pack_algebra(self, x: Array) -> Array:
        return below_diagonal(x)

    def unpack_algebra(self, entries: Array) -> Array:
        return anti_hermitian(entries, np.zeros_like(entries, shape=(*entries.shape[:-1], self.n)))

    def from_coefficients(self, coefficients: Array) -> Array:
        return self.unpack_algebra(coefficients / 2)
