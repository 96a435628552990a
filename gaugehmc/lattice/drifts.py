"""The drift of every element of a lattice."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from gaugehmc.jit import At, Codec, Field, Grid, Row, Stencil
from gaugehmc.lattice.totals import Density, Summation
from manifolds.protocol import Drift, Failure, Manifold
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
        return 0, 0.0, 0


def _at_rest(manifold: Manifold) -> tuple[Array, Drift]:
    q = manifold.origin
    p = manifold.momentum(q, np.zeros(manifold.normals_per_momentum))
    return p, manifold.drift(q, p, 1.0)


def is_silent(manifold: Manifold) -> bool:
    """Whether the drift reports no failure, Jacobian or iterations, as a geodesic does not."""
    if manifold.drift_info.exact is None:
        return False
    # Anything that was computed from the point is one of NumPy's numbers.
    return all(type(x) in (int, float) and x == 0 for x in _at_rest(manifold)[1][2:])


def only_moves_points(manifold: Manifold) -> bool:
    """Whether the drift is silent and leaves the momenta alone, as a group's does."""
    if not is_silent(manifold):
        return False
    p, end = _at_rest(manifold)
    return end.p is p


def drift_sweep(grid: Grid, manifold: Manifold, elements: range) -> DriftSweep:
    if only_moves_points(manifold):
        return _PointsOnly(grid, manifold, elements)
    return (_Silent if is_silent(manifold) else _Tallied)(grid, manifold, elements)


class _PointsOnly(DriftSweep):
    def __init__(self, grid: Grid, manifold: Manifold, elements: range) -> None:
        def drift(q: Array, p: Array, dt: Array) -> Array:
            return manifold.drift(q, p, dt).q

        rows = [Row([At("q", e), At("p", e)], [At("moved", e)]) for e in elements]
        self._sweep = grid.sweep(Stencil(drift, rows))

    def move(
        self, q: Field, p: Field, moved: Field, sign: float, dt: float, is_detour: bool
    ) -> None:
        self._sweep(sign * dt, q=q, p=p, moved=moved)


class _Silent(DriftSweep):
    def __init__(self, grid: Grid, manifold: Manifold, elements: range) -> None:
        def drift(q: Array, p: Array, sign: Array, dt: Array) -> tuple[Array, Array]:
            end = manifold.drift(q, sign * p, dt)
            return end.q, sign * end.p

        rows = [Row([At("q", e), At("p", e)], [At("moved", e), At("p", e)]) for e in elements]
        self._sweep = grid.sweep(Stencil(drift, rows))

    def move(
        self, q: Field, p: Field, moved: Field, sign: float, dt: float, is_detour: bool
    ) -> None:
        self._sweep(sign, dt, q=q, p=p, moved=moved)


class _Tallied(DriftSweep):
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
