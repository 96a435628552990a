"""What stout smearing and the flow share: their generator Z, and the move U → exp(εZ) U."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaugehmc.jit import At, Field, Grid, Row, Stencil
from gaugehmc.lattice.gauge.actions import PlaquetteAction
from gaugehmc.lattice.gauge.loops import LoopSum
from gaugehmc.lattice.gauge.rows import Table
from gaugehmc.lattice.gauge.setting import GaugeLattice
from manifolds.matrices import per_matrix
from manifolds.tracing import Array


def generator(kind: type[PlaquetteAction], lattice: GaugeLattice) -> list[LoopSum]:
    """The action at g₀ = 1, whose force makes a weak field obey the heat equation."""
    return kind(2 * lattice.group.kappa * lattice.group.n).parts(lattice).sums


class MobileSweep:
    """`writes = formula(*reads, amount)` on each link, with the amount times its mobility."""

    def __init__(
        self,
        grid: Grid,
        lattice: GaugeLattice,
        formula: Callable[..., Any],
        reads: Sequence[str],
        writes: Sequence[str],
    ) -> None:
        self._table = Table(grid)
        boundaries = lattice.boundaries

        def mobile(*args: Array) -> Any:
            if not boundaries.is_open:
                return formula(*args)
            *values, mobility, amount = args
            return formula(*values, amount * mobility)

        def row(mu: int) -> Row:
            mobility = [self._table.add(boundaries.mobility(mu))] if boundaries.is_open else []
            return Row(
                [At(name, mu) for name in reads] + mobility, [At(name, mu) for name in writes]
            )

        mobile.__name__ = formula.__name__
        self._sweep = grid.sweep(Stencil(mobile, [row(mu) for mu in range(lattice.dimensions)]))
        self._table.close()

    def __call__(self, amount: float, **fields: Field) -> None:
        self._sweep(np.float64(amount), **fields, **self._table.fields)


def moving(grid: Grid, lattice: GaugeLattice) -> MobileSweep:
    group = lattice.group

    def drift(q: Array, p: Array, dt: Array) -> Array:
        return group.flow(q, p, per_matrix(dt)).q

    return MobileSweep(grid, lattice, drift, ["q", "p"], ["moved"])
