"""A gauge group of your own: Sp(4), the 4×4 unitary matrices with U J Uᵀ = J."""

import math

import numpy as np

import gaugehmc as gh
from manifolds import DriftInfo, MatrixGroup

ONE, X, Y, Z = np.array(
    [[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]]
)
J = np.kron(ONE, 1j * Y).real
# i Tₐ, with tr TₐTᵦ = δₐᵦ/2.
PAIRS = [(Y, ONE)] + [(a, b) for a in (ONE, X, Z) for b in (X, Y, Z)]
GENERATORS = np.array([1j * np.kron(a, b) for a, b in PAIRS]) / np.sqrt(8)


def quaternionic(a):
    """The part of a matrix that has the group's symmetry."""
    return (a + J @ a.conj() @ J.T) / 2


class Sp(MatrixGroup):
    n, shape, dimension = 4, (4, 4), 10
    drift_info = DriftInfo(order=math.inf)  # the exponential is the true free motion

    def from_coefficients(self, coefficients):
        return np.einsum("...a,aij->...ij", coefficients, GENERATORS)

    unpack_algebra = from_coefficients

    def pack_algebra(self, x):
        return 2 * np.einsum("...ij,aij->...a", x, GENERATORS.conj()).real

    def to_algebra(self, a):
        return quaternionic(super().to_algebra(a))

    def project(self, q):
        """Orthonormalising the rows keeps the symmetry, since J pairs neighbouring ones."""
        return super().project(quaternionic(q))

    def distance(self, q):
        return super().distance(q) + np.linalg.norm(q - quaternionic(q), axis=(-2, -1))


theory = gh.GaugeTheory((8, 8), Sp(), gh.Wilson(beta=6.0))
run = gh.sample(theory, draws=2000, seed=1)

# Plaquettes are independent in a large plane, so Weyl's formula gives their mean.
a, b = np.meshgrid(*[np.linspace(0, 2 * np.pi, 64, endpoint=False)] * 2)
plaquette = (np.cos(a) + np.cos(b)) / 2
haar = (np.sin(a) * np.sin(b) * (np.cos(a) - np.cos(b))) ** 2
exact = np.average(plaquette, weights=haar * np.exp(6.0 * plaquette))
print(f"plaquette: {run.estimate('plaquette')}; exactly {exact:.5f}")
