"""Spaces for Hamiltonian Monte Carlo: their measures, momenta and free motion. Needs only NumPy."""

from manifolds.bounded import Interval, Positive, Real, Simplex
from manifolds.embedded import Sphere, Stiefel
from manifolds.euclidean import Euclidean
from manifolds.groups import SO, U1, MatrixGroup, U
from manifolds.implicit import Implicit
from manifolds.product import Product
from manifolds.protocol import Drift, DriftInfo, Failure, Frame, Manifold
from manifolds.special_unitary import SU

__all__ = [
    "SO",
    "SU",
    "U1",
    "Drift",
    "DriftInfo",
    "Euclidean",
    "Failure",
    "Frame",
    "Implicit",
    "Interval",
    "Manifold",
    "MatrixGroup",
    "Positive",
    "Product",
    "Real",
    "Simplex",
    "Sphere",
    "Stiefel",
    "U",
]
