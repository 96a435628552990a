"""Conjugate gradients for W†W x = b, and for any shifts W†W + σ, wholly on the device.

The scalars of the recurrence are fields with one site for each chain, so many iterations are
launched before Python looks. A chain that reaches its target stands still from then on. So its
result depends neither on the other chains, nor on when Python looks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from gaugehmc.fermions.board import NUMBER
from gaugehmc.fermions.even_odd import EvenOdd
from gaugehmc.fermions.spin import dot, per_spinor
from gaugehmc.jit import At, Codec, Field, Grid, Row, Stencil, Sweep, plain_codec, sums
from manifolds.tracing import Array, Spec, choose

_REMEMBERED = 32
"""The latest pairs (α, β) that the device keeps."""
_LONGEST_BATCH = 200
_NUMBERS_PER_LOOK = 6000
"""An iteration on a field of this size takes about as long as a look from Python."""
_FIRST_RATE = 1.0
"""The fall of log |r|² in an iteration, before any has been seen."""


class Scalar(IntEnum):
    """Of one system. The residual of a shifted system is ζ times that of the unshifted one."""

    ALPHA = 0
    BETA = 1
    ZETA = 2
    ACTIVE = 3
    RESIDUAL = 4
    """|r|²."""
    TARGET = 5
    ITERATIONS_LEFT = 6
    SHIFT = 7
    LAG = 8
    """What earlier iterations add to the shift in the recurrence for ζ."""


def begin(r: Array, p: Array, scale: Array, beta: Array) -> tuple[Array, Array, Array]:
    r = choose(scale > 0, per_spinor(scale) * r, 0.0)
    return np.zeros_like(r), r, choose(beta > 0, r + per_spinor(beta) * p, r)


def curvature(image: Array, residual: Array) -> tuple[Array, Array]:
    """Wp, and p†W†Wp in units of |r|², which keeps it within the range of an exact sum."""
    return image, dot(image, image) / residual


def step_length(curvature: Array, active: Array) -> Array:
    return np.where(active > 0, 1 / sums.value(curvature), 0.0)


def descend(image: Array, r: Array, alpha: Array, residual: Array) -> tuple[Array, Array]:
    r = r - per_spinor(alpha) * image
    return r, dot(r, r) / residual


def next_direction(
    ratio: Array, beta: Array, residual: Array, left: Array, target: Array, active: Array
) -> tuple[Array, ...]:
    new_beta = sums.value(ratio)
    new = (new_beta, new_beta * residual, left - 1)
    beta, residual, left = choose(active > 0, new, (beta, residual, left))
    return beta, residual, left, np.where((active > 0) & (residual > target) & (left > 0), 1.0, 0.0)


def follow(
    alpha: Array, beta: Array, residual: Array, target: Array, goes_on: Array, *own: Array
) -> tuple[Array, ...]:
    """The scalars of a shifted system, from those of the unshifted one."""
    shift, lag, zeta, active = own
    ratio = 1 / (1 + alpha * (shift + lag))
    zeta = zeta * ratio
    stays = (active > 0) & (goes_on > 0) & (zeta * zeta * residual > target)
    own_alpha = np.where(active > 0, alpha * ratio, 0.0)
    lag = beta * (shift + lag) * ratio
    return own_alpha, beta * ratio * ratio, zeta, np.where(stays, 1.0, 0.0), lag


def turn(
    x: Array, p: Array, r: Array, alpha: Array, beta: Array, zeta: Array, active: Array
) -> tuple[Array, Array]:
    x = x + per_spinor(alpha) * p
    return x, choose(active > 0, per_spinor(zeta) * r + per_spinor(beta) * p, p)


def remember(pairs: Array, alpha: Array, beta: Array) -> Array:
    later = np.concatenate([pairs[..., 2:], np.stack([alpha, beta], axis=-1)], axis=-1)
    return choose(alpha != 0, later, pairs)


class _System(NamedTuple):
    x: Field
    p: Field
    scalars: Field


class Progress(NamedTuple):
    """For each chain, with |r|² in units of that at the start."""

    iterations: Array
    residual: Array
    beta: Array


class Krylov:
    """In the precision of its operator. A run starts from x = 0, with r scaled to |r| = 1."""

    def __init__(self, operator: EvenOdd) -> None:
        self._operator = operator
        self._board = board = operator.board
        sites, chains = board.even, board.per_chain.grid
        self._systems: list[_System] = []
        self.reserve(1)
        self._r, self._image = board.work("krylov r"), board.work("krylov image")
        self._terms = sites.field(plain_codec(Spec(), board.dtype))
        self._pairs = chains.field(Codec(2 * _REMEMBERED))
        self._rate = _FIRST_RATE
        self._recordings: dict[Any, Callable[[int], None]] = {}
        self._coefficients: list[list[Array]] = []
        """For each chain, pieces of the table of (α, β) from the latest run that watched them."""

        def own(*which: Scalar) -> list[At]:
            return [At("scalars", scalar) for scalar in which]

        def sweep(grid: Grid, formula: Any, reads: list[At], writes: list[At]) -> Sweep:
            return grid.sweep(Stencil(formula, [Row(reads, writes)]))

        s = Scalar
        x, p, r, total, pairs = map(At, ("x", "p", "r", "total", "pairs"))
        counted = own(s.BETA, s.RESIDUAL, s.ITERATIONS_LEFT)
        turning = own(s.ALPHA, s.BETA, s.ZETA, s.ACTIVE)
        base = [At("base", i) for i in (s.ALPHA, s.BETA, s.RESIDUAL, s.TARGET, s.ACTIVE)]
        self._begin = sweep(sites, begin, [At("source"), p, *own(s.ALPHA, s.BETA)], [x, r, p])
        self._curvature = operator.on_even(curvature, own(s.RESIDUAL), ["image", "terms"])
        self._step_length = sweep(chains, step_length, [total, *own(s.ACTIVE)], own(s.ALPHA))
        self._descend = operator.on_even(descend, [r, *own(s.ALPHA, s.RESIDUAL)], ["r", "terms"])
        self._next_direction = sweep(
            chains,
            next_direction,
            [total, *counted, *own(s.TARGET, s.ACTIVE)],
            counted + own(s.ACTIVE),
        )
        self._follow = sweep(
            chains, follow, base + own(s.SHIFT, s.LAG, s.ZETA, s.ACTIVE), turning + own(s.LAG)
        )
        self._turn = sweep(sites, turn, [x, p, r, *turning], [x, p])
        self._remember = sweep(chains, remember, [pairs, *own(s.ALPHA, s.BETA)], [pairs])

    def reserve(self, systems: int) -> None:
        board = self._board
        for i in range(len(self._systems), systems):
            scalars = board.per_chain.grid.field(NUMBER, len(Scalar))
            self._systems.append(_System(board.work(f"x {i}"), board.work(f"p {i}"), scalars))

    def solution(self, system: int = 0) -> Field:
        return self._systems[system].x

    def _iterate(self, rho: float, count: int, watches: bool) -> None:
        r, image, terms = self._r, self._image, self._terms
        total = self._board.per_chain.total
        x, p, scalars = self._systems[0]
        self._curvature(1.0, rho, p, image=image, terms=terms, scalars=scalars)
        self._step_length(total=total(terms), scalars=scalars)
        self._descend(-1.0, rho, image, r=r, terms=terms, scalars=scalars)
        self._next_direction(total=total(terms), scalars=scalars)
        self._turn(x=x, p=p, r=r, scalars=scalars)
        for system in self._systems[1:count]:
            self._follow(base=scalars, scalars=system.scalars)
            self._turn(x=system.x, p=system.p, r=r, scalars=system.scalars)
        if watches:
            self._remember(pairs=self._pairs, scalars=scalars)

    def run(
        self,
        rhos: Sequence[float],
        source: Field,
        scale: Array,
        target: Array,
        most_iterations: Array,
        beta: Array = 0.0,
        watches: bool = False,
    ) -> Progress:
        """Solve for scale·source until |r|² ≤ target, for each ρ, of which the first is least.

        Chains whose scale is zero sit out. With β, the last run's direction is carried on.
        """
        per_chain, systems = self._board.per_chain, self._systems[: len(rhos)]
        values = np.zeros((len(Scalar), len(scale)))
        # α is free until the first iteration, and carries the scale.
        values[Scalar.ALPHA] = scale
        values[Scalar.BETA] = beta
        values[Scalar.ACTIVE] = scale > 0
        values[Scalar.ZETA] = values[Scalar.RESIDUAL] = 1.0
        values[Scalar.TARGET] = target
        values[Scalar.ITERATIONS_LEFT] = most_iterations
        for system, rho in zip(systems, rhos, strict=True):
            values[Scalar.SHIFT] = rho**2 - rhos[0] ** 2
            per_chain.write(system.scalars, values)
        for x, p, scalars in systems:
            self._begin(source=source, x=x, r=self._r, p=p, scalars=scalars)

        self._coefficients = [[] for _ in scale]
        count, done = len(systems), 0
        while (active := values[Scalar.ACTIVE] > 0).any():
            fall = math.log((values[Scalar.RESIDUAL] / values[Scalar.TARGET])[active].max())
            batch = self._batch(fall, done, count > 1 or watches)
            self._iterations(rhos[0], count, watches)(batch)
            done += batch
            before, values = values, per_chain.read(systems[0].scalars)
            if (slowest := values[Scalar.RESIDUAL][active].max()) < 1:
                made = (most_iterations - values[Scalar.ITERATIONS_LEFT])[active].max()
                self._rate = -math.log(max(slowest, 1e-300)) / made
            if watches:
                self._fetch_coefficients((before - values)[Scalar.ITERATIONS_LEFT].astype(int))
            # Larger shifts converge first.
            while count > 1 and not per_chain.read(systems[count - 1].scalars)[Scalar.ACTIVE].any():
                count -= 1
        iterations = most_iterations - values[Scalar.ITERATIONS_LEFT]
        return Progress(iterations, values[Scalar.RESIDUAL], values[Scalar.BETA])

    def _iterations(self, rho: float, count: int, watches: bool) -> Callable[[int], None]:
        key = (self._operator.couplings, rho, count, watches)
        if key not in self._recordings:
            iterate = functools.partial(self._iterate, rho, count, watches)
            self._recordings[key] = self._board.grid.device.recorded(iterate)
        return self._recordings[key]

    def _batch(self, fall: float, done: int, is_short: bool) -> int:
        """The iterations before the next look. Any beyond those that are needed are wasted."""
        cheap = _NUMBERS_PER_LOOK // (self._board.even.layout.slots * self._board.spinor.size)
        likely = int(0.8 * fall / self._rate) + 1
        batch = min(likely, max(done // 2, 4) if is_short else 2 * done + 32, _LONGEST_BATCH)
        return min(batch + min(cheap, likely // 2 + 1), _REMEMBERED if is_short else _LONGEST_BATCH)

    def _fetch_coefficients(self, counts: Array) -> None:
        pairs = self._board.per_chain.read(self._pairs).T.reshape(len(counts), -1, 2)
        for pieces, latest, count in zip(self._coefficients, pairs, counts, strict=True):
            pieces.append(latest[_REMEMBERED - count :])

    def extreme_eigenvalues(self) -> Array:
        """Of W†W as the latest watched run saw them, (lowest or highest, chain), or else NaN.

        They are those of the Lanczos matrix, which approach the true ones from within.
        """
        from scipy.linalg import eigvalsh_tridiagonal

        found = np.full((2, len(self._coefficients)), np.nan)
        for chain, pieces in enumerate(self._coefficients):
            pairs = np.concatenate([np.empty((0, 2)), *pieces])
            if len(pairs) and np.isfinite(pairs).all():
                alpha, beta = pairs.T
                diagonal = 1 / alpha + np.append(0.0, (beta / alpha)[:-1])
                beside = (np.sqrt(beta) / alpha)[:-1]
                found[:, chain] = eigvalsh_tridiagonal(diagonal, beside)[[0, -1]]
        return found
