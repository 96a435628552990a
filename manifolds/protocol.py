"""What a sampler needs from a space.

Every method is plain NumPy about points with any leading batch axes. The same text is traced for
the compiled kernels, so it branches with `np.where` and loops with `manifolds.tracing`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol, runtime_checkable

from manifolds.tracing import Array


class Drift(NamedTuple):
    """The end of a drift."""

    q: Array
    p: Array
    failure: Array = 0
    """For each chain, 0 or a positive code for why the drift failed. Failure rejects a proposal."""
    log_jacobian: Array = 0.0
    """log |det| of the drift against the reference measure. It enters the accept test."""


class Frame(NamedTuple):
    """Orthonormal bases at a point, each of shape (…, dimension, *shape).

    Their coefficients are local coordinates in which the reference measure is Lebesgue's.
    """

    positions: Array
    momenta: Array


@runtime_checkable
class Manifold(Protocol):
    """A space with a reference measure, a momentum law and a free motion.

    Points and momenta are arrays of the same `shape` and `dtype`. Subclass this to inherit the
    defaults.
    """

    shape: tuple[int, ...]
    dtype: Any
    dimension: int
    """The number of degrees of freedom."""
    measure: str
    """The measure that densities refer to: "lebesgue", "haar", "surface" or "conditional"."""
    diameter: float = math.inf
    """About the longest useful drift: finite if, and only if, the space is compact."""

    @property
    def normals_per_momentum(self) -> int:
        return self.dimension

    def momentum(self, q: Array, normals: Array) -> Array:
        """A momentum with density ∝ exp(-kinetic_energy), made from standard normal variates."""

    def kinetic_energy(self, q: Array, p: Array) -> Array:
        """One number for each point, even in p."""

    def force(self, q: Array, gradient: Array) -> Array:
        """dp/dt, given the potential's gradient in the surrounding space."""

    def drift(self, q: Array, p: Array, dt: Array) -> Drift:
        """Move freely for a time dt. Reversing p and drifting again must come back."""

    def draw(self, ambient: Array) -> Array:
        """A point made from an array whose real and imaginary parts are standard normal.

        It is uniform if the space is compact.
        """

    def project(self, q: Array) -> Array:
        """Put a point that rounding has moved off the manifold back on it."""

    def distance(self, q: Array) -> Array:
        """How far each point is from satisfying the constraints."""

    def frame(self, q: Array) -> Frame:
        """Local coordinates, in which a Jacobian can be measured."""
