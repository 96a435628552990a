"""Fourier acceleration: a mass for a scalar field that is diagonal in momentum space."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import At, Field, Grid
from gaugehmc.lattice.content import Content
from gaugehmc.lattice.system import LatticeSystem, Momenta
from gaugehmc.lattice.terms import Term
from gaugehmc.lattice.totals import Density, Summation, Totals
from gaugehmc.sampler.masses import Fourier
from gaugehmc.sampler.model import Request
from gaugehmc.sampler.randomness import Stream
from manifolds import Euclidean
from manifolds.protocol import Drift
from manifolds.tracing import Array


def fourier_kinetic(p: Array, velocity: Array) -> list[Array]:
    return [np.sum(p * velocity, axis=-1) / 2]


class FourierSystem(LatticeSystem):
    """K = ½ pᵀM⁻¹p. The field and its momenta stay on the sites, and M is applied by FFTs."""

    def __init__(
        self, grid: Grid, content: Content, terms: Sequence[Term], request: Request, mass: Fourier
    ) -> None:
        space = content.manifold
        if type(space) is not Euclidean or not space.drift_info.exact or np.any(space.mass != 1):
            raise InputError(f"a Fourier mass needs a field on a plain Euclidean(n), not {space}")
        super().__init__(grid, content, terms, request)
        self._mass, self._velocity = mass, grid.field(content.momenta)
        self._energy = Summation(grid, Density(fourier_kinetic, [[At("p"), At("v")]]), pending=2)
        # Room for what the transforms hold.
        grid.field(content.momenta * 4)

    @property
    def only_launches(self) -> bool:
        return False

    @functools.cached_property
    def _powers(self) -> dict[float, Array]:
        *full, last = self.grid.layout.shape
        waves = np.ix_(*map(np.fft.fftfreq, full), np.fft.rfftfreq(last))
        mass: Array = self._mass.mass_squared + sum(4 * np.sin(np.pi * k) ** 2 for k in waves)
        return {power: self.grid.lifted(mass[..., None, None] ** power) for power in (0.5, -1)}

    def _apply(self, power: float, source: Field, result: Field) -> Field:
        shape = self.grid.layout.shape
        axes = tuple(range(1, len(shape) + 1))
        modes = np.fft.rfftn(self.grid.gather(source), axes=axes) * self._powers[power]
        self.grid.scatter(result, np.fft.irfftn(modes, s=shape, axes=axes))
        return result

    def refresh(self, q: Field, stream: Stream) -> Momenta:
        p = super().refresh(q, stream).field
        return Momenta(self._apply(0.5, p, p))

    def drift(self, q: Field, p: Momenta, dt: float, is_detour: bool = False) -> Drift:
        velocity = Momenta(self._apply(-1, p.field, self._velocity), p.sign)
        return super().drift(q, velocity, dt, is_detour)._replace(p=p)

    def kinetic_energy(self, q: Field, p: Momenta) -> list[Totals]:
        return [self._energy(p=p.field, v=self._apply(-1, p.field, self._velocity))]
