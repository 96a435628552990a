"""Solves W†W x = b to a true residual, which is always taken in float64.

In mixed precision, conjugate gradients in float32 reduce the residual a thousandfold at a time.
Each time, it is replaced by the true one and the search direction is kept. A chain that float32
cannot help any further goes on in float64. Every solve starts from zero, so its result is a
function of the links and the source alone, as reversibility needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gaugehmc.fermions.board import NUMBER, Board, components, each_site
from gaugehmc.fermions.clover import Clover
from gaugehmc.fermions.even_odd import Couplings, EvenOdd
from gaugehmc.fermions.krylov import Krylov
from gaugehmc.fermions.solver import Solver
from gaugehmc.fermions.spin import dot
from gaugehmc.jit import At, Field, Grid, Row, Stencil, sums
from gaugehmc.lattice.gauge.setting import GaugeLattice
from manifolds.tracing import Array

# These are all ratios of |r|².
_SINGLE_GAIN = 1e-6
"""The most that one run in float32 is asked for."""
_SINGLE_SHIFTED_GAIN = 1e-12
"""The same with shifts, where a run cannot be started again from the true residual."""
_MARGIN = 0.9
"""A run aims a little below the goal, since its own residual is not quite the true one."""
_STALLED = 0.5
"""A run that gains no more than this is the last in its precision."""
_STRAYED = 4.0
"""With the true residual this far above a run's own, the search direction is dropped."""
_HIGHEST_FLOOR = 1e-14
"""The most that may be put down to rounding."""

_ROUNDING = 1e-15


def clear(x: Array) -> tuple[Array, Array]:
    return np.zeros_like(x), np.zeros_like(x)


def norm(b: Array, scale: Array) -> Array:
    return scale * dot(b, b)


def true_residual(image: Array, b: Array, scale: Array) -> tuple[Array, Array]:
    return b - image, norm(b - image, scale)


class Inverter:
    """For operators of one kind. After a solve, `x` is its solution and `image` is Wx.

    A chain whose solve fails gets NaN for both, so that nothing can use them unnoticed.
    """

    def __init__(
        self, grid: Grid, lattice: GaugeLattice, kind: tuple[bool, bool], is_mixed: bool
    ) -> None:
        self.board = board = Board.of(grid, lattice)
        has_clover, is_twisted = kind
        self.clover = Clover(board, is_twisted) if has_clover else None
        self.operator = EvenOdd(board, self.clover, is_twisted)
        self._operators = [self.operator]
        if is_mixed:
            single = Board.of(grid, lattice, np.float32)
            self._operators.insert(0, EvenOdd(single, self.clover, is_twisted))
        self._krylovs = list(map(Krylov, self._operators))
        self._most_systems = 1
        self.x, self.image, self._r = map(board.work, ("x", "image", "r"))
        self._terms = board.even.field(NUMBER)
        self._scale = board.per_chain.grid.field(NUMBER)
        row = Row([At("b"), At("scale")], [At("terms")])
        self._clear = board.even.sweep(each_site(clear, ["x"], "x", "image"))
        self._norm = board.even.sweep(Stencil(norm, [row]))
        self._residual = self.operator.on_even(true_residual, row.reads, ["r", "terms"])
        self.solver = Solver()
        self.singular_values: Array = None
        self.iterations = np.zeros(grid.chains)
        self.failed = np.zeros(grid.chains, bool)
        """Whether a solve, on finite numbers, did not converge."""

    @staticmethod
    def of(grid: Grid, lattice: GaugeLattice, couplings: Couplings, solver: Solver) -> Inverter:
        options: Any = (couplings.kind, solver.is_mixed(components(lattice)))
        return grid.once((Inverter, *options), lambda: Inverter(grid, lattice, *options))

    def reserve(self, systems: int) -> None:
        """Room for a multi-shift solve. One with more shifts takes several runs."""
        self._most_systems = max(self._most_systems, systems)
        for krylov in self._krylovs:
            krylov.reserve(systems)

    def load(self, links: Field, couplings: Couplings, solver: Solver) -> None:
        if self.clover:
            self.clover.load(links, *couplings)
        for operator in self._operators:
            operator.load(links, couplings)
        self.solver = solver

    def take_counts(self) -> tuple[Array, Array]:
        """`iterations` and `failed`, which then start anew."""
        counts = self.iterations, self.failed
        self.iterations, self.failed = map(np.zeros_like, counts)
        return counts

    def _sum(self, launch: Any, size: Array) -> Array:
        """Of the terms that are launched, which add up to within many orders of `size`."""
        per_chain = self.board.per_chain
        scale = 1 / np.where(size > 0, size, 1.0)
        per_chain.write(self._scale, scale[None])
        launch(scale=self._scale, terms=self._terms)
        return sums.value(per_chain.read(per_chain.total(self._terms)).T) / scale

    def _norm_of(self, b: Field) -> Array:
        return self._sum(lambda **fields: self._norm(b=b, **fields), np.ones(len(self.failed)))

    def _true_residual(self, rho: float, b: Field, size: Array) -> Array:
        def launch(**fields: Field) -> None:
            self.operator.apply(1.0, rho, self.x, self.image)
            self._residual(-1.0, rho, self.image, b=b, r=self._r, **fields)

        return self._sum(launch, size)

    @np.errstate(all="ignore")
    def solve(self, rho: float, b: Field, tolerance: float, depth: Array = None) -> None:
        """With a `depth` for each chain, iterations go on until their own residual is below it.

        Rounding holds the true residual up only where b is large. Far from there, x still gains.
        """
        if depth is not None:
            next(self.solve_each([rho], b, tolerance, depth=depth))
            return
        size = self._norm_of(b)
        self._clear(x=self.x, image=self.image)
        self._refine(rho, b, tolerance**2 * size, b, size, np.zeros_like(size))

    def _iteration_limit(self, is_single: bool) -> int:
        """float32 leaves half of the iterations to float64."""
        return self.solver.max_iterations // 2 if is_single else self.solver.max_iterations

    def _refine(
        self, rho: float, b: Field, goal: Array, r: Field, residual: Array, spent: Array
    ) -> None:
        """Go on from x, which has this residual, and has taken so many iterations."""
        before = spent
        for krylov in self._krylovs:
            is_single = krylov is not self._krylovs[-1]
            limit = self._iteration_limit(is_single)
            pending = (residual > goal) & (spent < limit)
            beta = np.zeros_like(goal)
            while pending.any():
                target = np.maximum(_MARGIN * goal / residual, _SINGLE_GAIN if is_single else 0.0)
                scale = np.where(pending, residual**-0.5, 0.0)
                progress = krylov.run([rho], r, scale, target, limit - spent, beta)
                is_usable = pending & np.isfinite(progress.residual)
                self.board.combine(self.x, np.where(is_usable, 1 / scale, 0.0), krylov.solution())
                spent = spent + progress.iterations
                true = self._true_residual(rho, b, target * residual)
                r = self._r
                gain = true / residual
                residual = np.where(pending, true, residual)
                # β = |r|²/|r_before|² with the true r, and p is put in the next run's units.
                excess = gain / progress.residual
                beta = np.where(excess < _STRAYED, progress.beta * excess / np.sqrt(gain), 0.0)
                pending &= (residual > goal) & (gain < _STALLED) & (spent < limit)
        self.iterations += spent - before
        if (residual > goal).any():
            goal = np.fmax(goal, self._rounding_floor(rho, b))
        if (unsolved := ~(residual <= goal)).any():
            self.failed |= unsolved & np.isfinite(residual)
            for field in (self.x, self.image):
                self.board.combine(field, np.where(unsolved, np.nan, 0.0), b)

    def _rounding_floor(self, rho: float, b: Field) -> Array:
        """Near a zero mode x is large, and rounding it leaves a residual of about ε|W|²|x|."""
        mass, csw, mu = self.operator.couplings
        size = mass + self.board.lattice.dimensions**2 / mass + abs(csw) + abs(mu) + rho
        floor = (_ROUNDING * size**2) ** 2 * self._norm_of(self.x)
        return np.minimum(floor, _HIGHEST_FLOOR * self._norm_of(b))

    def solve_each(
        self,
        rhos: Sequence[float],
        b: Field,
        tolerance: float,
        watches: bool = False,
        depth: Array = None,
    ) -> Iterator[int]:
        """For μ = 0 and rising ρ: the number of each, once `x` and `image` are its own.

        With `watches`, the first run is made in float64, and sets `singular_values`.
        """
        with np.errstate(all="ignore"):
            size = self._norm_of(b)
            goal = tolerance**2 * size
            scale = np.where(size > 0, size**-0.5, 0.0)
            length = np.where(scale > 0, 1 / scale, 0.0)
        krylov = self._krylovs[-1 if watches or depth is not None else 0]
        is_single = krylov is not self._krylovs[-1]
        target = max(_MARGIN * tolerance**2, _SINGLE_SHIFTED_GAIN if is_single else 0.0)
        limit = np.full_like(size, max(self._iteration_limit(is_single), 1))
        for i, rho in enumerate(rhos):
            with np.errstate(all="ignore"):
                if (system := i % self._most_systems) == 0:
                    group = rhos[i : i + self._most_systems]
                    aim = target if depth is None else np.minimum(depth**2, target)
                    is_watched = watches and i == 0
                    progress = krylov.run(group, b, scale, aim, limit, watches=is_watched)
                    if depth is not None:
                        self.failed |= progress.residual > aim
                    self.iterations += progress.iterations
                    if is_watched:
                        squares = krylov.extreme_eigenvalues() - rho**2
                        self.singular_values = np.sqrt(np.maximum(squares, 0.0))
                factor = np.where(np.isfinite(progress.residual), length, 0.0)
                self.board.combine(self.x, factor, krylov.solution(system), keeps=False)
                residual = self._true_residual(rho, b, target * size)
                self._refine(rho, b, goal, self._r, residual, progress.iterations)
            yield i
