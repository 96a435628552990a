"""A real scalar field with a quartic interaction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gaugehmc.errors import InputError, finite_number
from gaugehmc.jit import At, Grid
from gaugehmc.lattice.content import Content
from gaugehmc.lattice.terms import SiteTerm, Term, step
from gaugehmc.lattice.theory import LatticeTheory, lattice_shape
from gaugehmc.lattice.totals import Density
from manifolds import Euclidean
from manifolds.tracing import Array


def phi4_action(*args: Array) -> list[Array]:
    *fields, mass_squared, coupling = args
    phi, *ahead = (field[..., 0] for field in fields)
    gradient_squared = sum((neighbour - phi) ** 2 for neighbour in ahead)
    action = gradient_squared / 2 + mass_squared / 2 * phi**2 + coupling / 24 * phi**4
    return [action, phi, phi**2, phi**4]


class Phi4(LatticeTheory):
    """S = Σₓ [½ Σ_μ (φ(x+μ) - φ(x))² + m²φ²/2 + λφ⁴/4!]. A field is `phi[x, y, z, t]`."""

    # A fixed length resonates with some mode of a weakly coupled field.
    default_jitter = 0.3

    def __init__(self, shape: Sequence[int], mass_squared: float, coupling: float) -> None:
        shape = lattice_shape(shape)
        self.mass_squared = finite_number("mass_squared", mass_squared)
        self.coupling = finite_number("coupling", coupling)
        if self.coupling < 0 or (self.coupling == 0 and self.mass_squared <= 0):
            raise InputError(
                "exp(-S) cannot be normalised: the coupling must be positive, "
                "or zero with a positive mass_squared"
            )
        super().__init__(shape, Content(Euclidean(1), site_shape=()))

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "theory": "phi4",
            "shape": list(self.shape),
            "mass_squared": self.mass_squared,
            "coupling": self.coupling,
        }

    def terms(self, grid: Grid) -> list[Term]:
        dimensions = len(self.shape)
        reads = [At("q"), *(At("q", 0, step(dimensions, mu)) for mu in range(dimensions))]
        density = Density(phi4_action, [reads], means=["phi", "phi2", "phi4"])
        return [SiteTerm(grid, density, self.manifold, [self.mass_squared, self.coupling])]

    def rebuilt(self, shape: Sequence[int], manifold: Any) -> Phi4:
        return Phi4(shape, self.mass_squared, self.coupling)

    def __repr__(self) -> str:
        return f"Phi4({self.shape}, mass_squared={self.mass_squared}, coupling={self.coupling})"
