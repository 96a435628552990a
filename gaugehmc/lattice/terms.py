"""The terms of a lattice action, and those of site fields, whose force takes one sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gaugehmc.jit import At, Field, Grid, Row, Stencil
from gaugehmc.jit.layout import Offset
from gaugehmc.lattice.totals import Density, Summation, Totals
from gaugehmc.sampler.randomness import Stream
from manifolds.protocol import Failure, Manifold
from manifolds.tracing import Array, Function, Spec, grad


class Term(Protocol):
    """Part of an action, on a grid. Its fields are declared by the time it has been built."""

    def value(self, q: Field) -> list[Totals]:
        """Sums that have been started, and not yet fetched."""

    def kick(self, q: Field, p: Field, dt: float) -> None:
        """p ← p + dt·F(q)."""


class Tally(NamedTuple):
    """Of the solves in some terms. All but `failed` have the axes (chain, term)."""

    failed: Array
    iterations: Array
    lowest: Array
    """The least singular value of a term's operator at the latest refresh, or NaN."""
    highest: Array

    def added_to(self, result: Any) -> Any:
        """A trajectory's result, with these solves in its `failure` and `iterations`."""
        return result._replace(
            failure=np.where(self.failed, Failure.NO_CONVERGENCE, result.failure),
            iterations=result.iterations + self.iterations.sum(axis=1),
        )


class Matter(Protocol):
    """Terms that share their work, and hold fields that are drawn anew for each trajectory.

    Where a solve fails, a chain's value and force are NaN.
    """

    term_count: int
    tolerance: float
    """The relative residual of the solves in its force."""

    def solve_to(self, tolerance: float | None) -> None:
        """Use another one, with nothing else rougher than that. None goes back to its own."""

    def refresh(self, q: Field, stream: Stream) -> Totals:
        """Draw the fields, and return the value. All chains share a stream that names one."""

    def value(self, q: Field) -> Totals: ...

    def kick(self, q: Field, p: Field, dt: float, terms: Sequence[int]) -> None: ...

    def tally(self) -> Tally:
        """Since it was last asked for."""


def step(dimensions: int, axis: int, distance: int = 1) -> Offset:
    return tuple(distance * (i == axis) for i in range(dimensions))


class SiteTerm:
    """A density of a field with one element, and the force that is derived from it.

    The couplings reach the kernels at run time, so that changing one compiles nothing.
    """

    def __init__(
        self, grid: Grid, density: Density, manifold: Manifold, couplings: Sequence[float]
    ) -> None:
        self._couplings, self._sum = couplings, Summation(grid, density, pending=1)
        self._kick = grid.sweep(_derived_kick(density, manifold, len(grid.layout.shape)))

    def value(self, q: Field) -> list[Totals]:
        return [self._sum(*self._couplings, q=q)]

    def kick(self, q: Field, p: Field, dt: float) -> None:
        self._kick(dt, *self._couplings, q=q, p=p)


def _seen_from(origin: At, at: At, dimensions: int) -> At:
    zero = (0,) * dimensions
    offset = tuple(a - b for a, b in zip(at.offset or zero, origin.offset or zero, strict=True))
    return At(at.field, at.element, offset)


def _derived_kick(density: Density, manifold: Manifold, dimensions: int) -> Stencil:
    """The force of a density, gathered from every use of it in which a site appears."""
    appearances = [
        (position, [_seen_from(origin, at, dimensions) for at in use])
        for use in density.uses
        for position, origin in enumerate(use)
    ]
    here = At("q", 0, (0,) * dimensions)
    places = list(dict.fromkeys([here, *(at for _, use in appearances for at in use)]))

    def derived_kick(p: Array, *args: Array) -> Any:
        values = dict(zip(places, args, strict=False))
        dt, *couplings = args[len(places) :]
        gradient = 0
        for position, use in appearances:
            specs = [Spec(manifold.shape, manifold.dtype)] * len(use) + [Spec()] * len(couplings)
            partial = Function(_partial(density, position), *specs, inline=True)
            gradient += partial(*(values[at] for at in use), *couplings)
        return p + dt * manifold.force(values[here], gradient)

    return Stencil(derived_kick, [Row([At("p"), *places], [At("p")])])


def _partial(density: Density, position: int) -> Callable[..., Array]:
    """The gradient of a density's action by one of its arguments."""

    def gradient(*args: Array) -> Array:
        before, after = args[:position], args[position + 1 :]
        return grad(lambda x: density.formula(*before, x, *after)[0])(args[position])

    return gradient
