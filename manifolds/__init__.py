"""Spaces for Hamiltonian Monte Carlo: their measures, momenta and free motion. Needs only NumPy."""

from manifolds.euclidean import Euclidean
from manifolds.groups import U1, MatrixGroup
from manifolds.protocol import Drift, Frame, Manifold
from manifolds.special_unitary import SU

__all__ = ["SU", "U1", "Drift", "Euclidean", "Frame", "Manifold", "MatrixGroup"]
