"""The drift of every element of a lattice."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from gaugehmc.jit import At, Codec, Field, Grid, Row, Stencil
from gaugehmc.lattice.totals import Density, Summation
from manifolds.protocol import Failure, Manifold
from manifolds.tracing import Array

# At each site: log-Jacobians, solver iterations, and a count of each kind of failure.
_TALLIES = 2 + len(Failure)


class DriftSweep(Protocol):
    def move(
        self, q: Field, p: Field, moved: Field, sign: float, dt: float, is_detour: bool
    ) -> None:
        """Drift from q into `moved`, with the momenta sign·p. A detour adds no Jacobian."""

    def totals(self) -> tuple[Array, Array, Array]:
        """Each chain's failure, log-Jacobian and iterations since this was last asked."""


def only_moves_points(manifold: Manifold) -> bool:
    """Whether the drift leaves the momenta alone and reports nothing, as a group's does."""
    if manifold.drift_info.exact is None:
        return False
    q = manifold.origin
    p = manifold.momentum(q, np.zeros(manifold.normals_per_momentum))
    end = manifold.drift(q, p, 1.0)
    return end.p is p and not any(isinstance(x, np.ndarray | np.generic) for x in end[2:])


def drift_sweep(grid: Grid, manifold: Manifold, elements: range) -> DriftSweep:
    return (_PointsOnly if only_moves_points(manifold) else _Tallied)(grid, manifold, elements)


class _PointsOnly:
    def __init__(self, grid: Grid, manifold: Manifold, elements: range) -> None:
        def drift(q: Array, p: Array, dt: Array) -> Array:
            return manifold.drift(q, p, dt).q

        rows = [Row([At("q", e), At("p", e)], [At("moved", e)]) for e in elements]
        self._sweep = grid.sweep(Stencil(drift, rows))

    def move(
        self, q: Field, p: Field, moved: Field, sign: float, dt: float, is_detour: bool
    ) -> None:
        self._sweep(sign * dt, q=q, p=p, moved=moved)

    def totals(self) -> tuple[Array, Array, Array]:
        return 0, 0.0, 0


class _Tallied:
    """Sites keep their own tallies, so that a whole trajectory needs only one sum."""

    def __init__(self, grid: Grid, manifold: Manifold, elements: range) -> None:
        def drift(
            q: Array, p: Array, tallies: Array, sign: Array, dt: Array, weight: Array
        ) -> tuple[Array, ...]:
            end = manifold.drift(q, sign * p, dt)
            kind = np.minimum(end.failure, int(Failure.OTHER))
            new = (weight * end.log_jacobian, end.iterations, *(kind == int(k) for k in Failure))
            added = np.stack([tallies[..., i] + value for i, value in enumerate(new)], axis=-1)
            return end.q, sign * end.p, added

        def tally(tallies: Array) -> list[Array]:
            return [tallies[..., i] for i in range(_TALLIES)]

        def clear(tallies: Array) -> Array:
            return np.zeros_like(tallies)

        here = At("tallies")
        rows = [
            Row([At("q", e), At("p", e), here], [At("moved", e), At("p", e), here])
            for e in elements
        ]
        self._tallies = grid.field(Codec(_TALLIES))
        self._sweep = grid.sweep(Stencil(drift, rows))
        self._sum = Summation(grid, Density(tally, [[here]], means=[""] * (_TALLIES - 1)))
        self._clear = grid.sweep(Stencil(clear, [Row([here], [here])]))

    def move(
        self, q: Field, p: Field, moved: Field, sign: float, dt: float, is_detour: bool
    ) -> None:
        self._sweep(sign, dt, float(not is_detour), q=q, p=p, moved=moved, tallies=self._tallies)

    def totals(self) -> tuple[Array, Array, Array]:
        totals = self._sum(tallies=self._tallies)
        self._clear(tallies=self._tallies)
        log_jacobian, iterations, *failures = totals.values.T
        return np.select([count > 0 for count in failures], list(Failure)), log_jacobian, iterations
