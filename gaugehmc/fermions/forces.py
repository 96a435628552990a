"""The force of the fermions on the links.

Every pseudofermion action changes by δS = -2 Σ w Re Y†δW X, for some pairs X, Y of even spinors.
Completed on the odd sites, these give δS = -2 Σ w Re Y†γ₅ δD X, where only δH and δC are left.
"""

from __future__ import annotations

import functools

import numpy as np

from gaugehmc.fermions.board import Board
from gaugehmc.fermions.clover import Clover, clover_slopes, with_traces
from gaugehmc.fermions.even_odd import EvenOdd
from gaugehmc.fermions.spin import BLOCKS, GAMMA5, project
from gaugehmc.jit import At, Field, Row, Stencil
from gaugehmc.lattice.content import Component, clearing
from gaugehmc.lattice.gauge.forces import LoopForce
from gaugehmc.lattice.gauge.loops import SOURCE, LoopSum
from gaugehmc.lattice.gauge.paths import Argument, Path, planes
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.lattice.terms import step
from manifolds.matrices import dagger, per_matrix, trace
from manifolds.tracing import Array


def _hopping_kick(board: Board) -> Stencil:
    group, d = board.lattice.group, board.lattice.dimensions

    def in_group(matrix: Array) -> Array:
        return matrix.real if group.dtype is np.float64 else matrix

    def hopping_kick(x: Array, y: Array, time_sign: Array, *args: Array) -> list[Array]:
        """The part of 2 Re Y†γ₅HX that holds U is Re (Y₊ + eY₋)† U (X₊ - eX₋)(x + μ) + (X ↔ Y)."""
        *by_axis, dt = args
        kicked = []
        for mu, e in enumerate(BLOCKS[d]):
            p, u, x_ahead, y_ahead = by_axis[4 * mu : 4 * mu + 4]
            gradient = project(y, -e).mT @ project(x_ahead, e).conj()
            gradient = gradient + project(x, -e).mT @ project(y_ahead, e).conj()
            weight = per_matrix(dt * time_sign) if mu == d - 1 else dt
            kicked.append(p + weight * group.force(u, in_group(gradient)))
        return kicked

    reads = [At("x"), At("y"), board.time_sign]
    for mu in range(d):
        reads += [At("p", mu), At("q", mu), At("x", 0, step(d, mu)), At("y", 0, step(d, mu))]
    return Stencil(hopping_kick, [Row(reads, [At("p", mu) for mu in range(d)])])


def _leaves(lattice: GaugeLattice) -> LoopSum:
    """Σ Re tr F_μν Λ_μν, with each plaquette taking Λ from its four corners."""
    group, path = with_traces(lattice).group, functools.partial(Path, lattice.dimensions)

    def clover_pairing(
        plaquette: Array, u_mu: Array, u_nu: Array, u_mu_nu: Array, here: Array, *corners: Array
    ) -> Array:
        total = here
        for u, corner in zip((u_mu, u_nu, u_mu_nu), corners, strict=True):
            total = total + group.transport(dagger(u), corner)
        return trace(total @ plaquette).real / 4

    uses = []
    for i, (mu, nu) in enumerate(planes(lattice.dimensions)):
        routes = [path(tuple((axis, 1) for axis in axes)) for axes in ((mu,), (nu,), (mu, nu))]
        paths = [Path.plaquette(lattice.dimensions, mu, nu), *routes]
        uses.append((*map(Argument, paths), *(Argument(x, SOURCE, i) for x in (path(()), *routes))))
    return LoopSum(clover_pairing, uses, [1.0] * len(uses))


class CloverForce:
    """Gathers the Λ of δS = Σ Re tr δF_μν Λ_μν, and then takes their force at once."""

    def __init__(self, board: Board) -> None:
        self._board = board
        grid, lattice = board.grid, board.lattice
        d, group = lattice.dimensions, with_traces(lattice).group
        algebra = Component(group, range(len(planes(d))))
        self._slopes = grid.field(algebra.momentum_codec, len(algebra.elements))
        self._clear = clearing(grid, [algebra])
        self._force = LoopForce(grid, lattice, [_leaves(lattice)])
        slopes = [At("slopes", i) for i in algebra.elements]

        def added(old: list[Array], z: Array) -> list[Array] | Array:
            new = (x.real if group.dtype is np.float64 else x for x in clover_slopes(z, d))
            sums = [a + b for a, b in zip(old, new, strict=True)]
            return sums if len(sums) > 1 else sums[0]

        def clover_outer(x: Array, y: Array, *args: Array) -> list[Array] | Array:
            *old, weight = args
            x, y = (z.reshape(*z.shape[:-2], -1) for z in (-2 * weight * x, GAMMA5 * y))
            return added(old, x[..., :, None] * y.conj()[..., None, :])

        def clover_trace(inverse: Array, is_odd: Array, *args: Array) -> list[Array] | Array:
            *old, weight = args
            return added(old, per_matrix(weight * is_odd)[..., None] * inverse)

        self._outer = grid.sweep(Stencil(clover_outer, [Row([At("x"), At("y"), *slopes], slopes)]))
        row = Row([At("inverse"), board.is_odd, *slopes], slopes)
        self._trace = grid.sweep(Stencil(clover_trace, [row]))

    def add_pair(self, weight: float, x: Field, y: Field) -> None:
        self._outer(weight, x=x, y=y, slopes=self._slopes)

    def add_log_det(self, weight: float, clover: Clover) -> None:
        """Of the action weight · log |det A_odd|."""
        self._trace(weight, inverse=clover.inverse, slopes=self._slopes, **self._board.table)

    def kick(self, links: Field, p: Field, csw: float) -> None:
        self._force.kick(links, p, csw, source=self._slopes)
        self._clear(p=self._slopes)


class PairForce:
    def __init__(self, operator: EvenOdd) -> None:
        self._operator = operator
        self._board = board = operator.board
        grid = board.grid
        self._x, self._y = board.work("x", grid), board.work("y", grid)
        self._hopping = grid.once(PairForce, lambda: grid.sweep(_hopping_kick(board)))
        self.clover = (
            grid.once(CloverForce, lambda: CloverForce(board)) if operator.clover else None
        )

    def kick(self, links: Field, p: Field, weight: float, x: Field, y: Field) -> None:
        """The clover term's share waits for `clover.kick`."""
        for sign, even, whole in ((1.0, x, self._x), (-1.0, y, self._y)):
            self._board.merge(even, self._operator.to_odd(sign, even), whole)
        self._hopping(weight, x=self._x, y=self._y, p=p, q=links, **self._board.table)
        if self.clover:
            self.clover.add_pair(weight, self._x, self._y)
