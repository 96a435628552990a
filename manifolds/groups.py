"""Compact matrix groups with Haar measure and momenta in the Lie algebra, and U(1)."""

from __future__ import annotations

import functools
import operator
from abc import abstractmethod

import numpy as np

from manifolds.matrices import abs_squared, dagger, per_matrix
from manifolds.protocol import Drift, Frame, Manifold
from manifolds.tracing import Array


class MatrixGroup(Manifold):
    """A group of unitary n×n matrices U, with anti-Hermitian momenta P and energy -κ tr P²."""

    dtype = np.complex128
    measure = "haar"
    diameter = 2 * np.pi
    n: int
    kappa: float

    @abstractmethod
    def exp(self, x: Array) -> Array:
        """The exponential of an element of the algebra."""

    @abstractmethod
    def to_algebra(self, a: Array) -> Array:
        """The orthogonal projection of any matrix on the algebra."""

    @abstractmethod
    def from_coefficients(self, coefficients: Array) -> Array:
        """i Σ pₐTₐ, normalised so that the kinetic energy is ½ Σ pₐ²."""

    @abstractmethod
    def pack_algebra(self, x: Array) -> Array:
        """The `dimension` real entries that determine an element of the algebra."""

    @abstractmethod
    def unpack_algebra(self, entries: Array) -> Array:
        """The inverse of `pack_algebra`."""

    def product(self, *factors: Array) -> Array:
        """The product of group elements."""
        return functools.reduce(operator.matmul, factors)

    def transport(self, u: Array, x: Array) -> Array:
        """U†XU."""
        return dagger(u) @ (x @ u)

    def momentum(self, q: Array, normals: Array) -> Array:
        return self.from_coefficients(normals)

    def kinetic_energy(self, q: Array, p: Array) -> Array:
        return self.kappa * np.sum(abs_squared(p), axis=(-2, -1))

    def force(self, q: Array, gradient: Array) -> Array:
        """Along dU/dt = PU the potential changes at Re tr(P U G†), which the force must offset."""
        return self.to_algebra(q @ dagger(gradient)) / (2 * self.kappa)

    def drift(self, q: Array, p: Array, dt: Array) -> Drift:
        """U ← exp(dt·P) U. Left multiplication keeps the Haar measure, and P → -P undoes it."""
        return Drift(self.product(self.exp(dt * p), q), p)

    def draw(self, ambient: Array) -> Array:
        """Orthonormalising commutes with right multiplication, so the result is Haar distributed.

        The second pass removes the rounding error that an ill-conditioned draw amplifies.
        """
        return self.project(self.project(ambient))

    def frame(self, q: Array) -> Frame:
        generators = self.from_coefficients(np.eye(self.dimension)) * np.sqrt(2 * self.kappa)
        positions = generators @ q[..., None, :, :]
        return Frame(positions, np.broadcast_to(generators, positions.shape))


class U1(MatrixGroup):
    """The unit circle, as 1×1 complex matrices. P = ip, and the kinetic energy is p²/2."""

    n = dimension = 1
    shape = (1, 1)
    kappa = 0.5

    def __repr__(self) -> str:
        return "U(1)"

    def exp(self, x: Array) -> Array:
        return np.exp(self.to_algebra(x))

    def to_algebra(self, a: Array) -> Array:
        return 1j * a.imag

    def from_coefficients(self, coefficients: Array) -> Array:
        return 1j * per_matrix(coefficients[..., 0])

    def pack_algebra(self, x: Array) -> Array:
        return x[..., 0].imag

    def unpack_algebra(self, entries: Array) -> Array:
        return self.from_coefficients(entries)

    def transport(self, u: Array, x: Array) -> Array:
        return x

    def project(self, q: Array) -> Array:
        return q / np.abs(q)

    def distance(self, q: Array) -> Array:
        return np.abs(np.abs(q[..., 0, 0]) - 1)
