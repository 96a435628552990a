"""Sums of a density over each chain's lattice, the same for any threads and lanes."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.jit import At, Field, Grid, Row, Stencil, plain_codec, sums
from manifolds.tracing import Array, Spec, choose


@dataclass(frozen=True)
class Density:
    """`formula(*reads, *constants, *couplings)` at each site, for each list of reads in `uses`.

    It returns its share of the action, then one number for each name in `means`. The mean of such
    a number over all its uses is an observable.
    """

    formula: Callable[..., Sequence[Array]]
    uses: Sequence[Sequence[At]]
    means: Sequence[str] = ()
    constants: Sequence[Sequence[float]] = ()
    """For each use."""
    weight: float = 1.0
    """The mean weight of a use, where the formula gives some less than the whole."""


@dataclass
class Totals:
    """A density's sums. They can be read once they have been fetched."""

    divisors: Mapping[str, float]
    """What turns each quantity but the first into a mean."""
    limbs: Array = None
    """With the last axes (chain, quantity, limb). The first quantity is the action."""
    by_site: Field | None = None

    @property
    def values(self) -> Array:
        return sums.value(self.limbs)

    @property
    def means(self) -> dict[str, Array]:
        values = self.values
        return {name: values[..., i] / x for i, (name, x) in enumerate(self.divisors.items(), 1)}


def change_of_action(before: Sequence[Array], after: Sequence[Array]) -> Array:
    """From the limbs of some totals."""
    pairs = zip(after, before, strict=True)
    return sums.value(sum(new[..., 0, :] - old[..., 0, :] for new, old in pairs))


def fetch(grid: Grid, totals: Sequence[Totals]) -> None:
    """Wait for the device, add up the sites there, and bring the sums back in one transfer."""
    pending = [(total, total.by_site) for total in totals if total.by_site is not None]
    if not pending:
        return
    joined = grid.sums([field for _, field in pending]).reshape(grid.chains, -1, sums.LIMBS)
    for total, field in pending:
        quantities = field.numbers // sums.LIMBS
        total.limbs, total.by_site, joined = joined[:, :quantities], None, joined[:, quantities:]


@functools.lru_cache(maxsize=16)
def _accumulator(formula: Callable[..., Sequence[Array]], reads: int) -> Callable[..., Array]:
    """Remembered, so that densities with one formula share a kernel."""

    def accumulate(so_far: Array, position: Array, *args: Array) -> Array:
        values, starts, extras = args[:reads], args[reads], args[reads + 1 :]
        terms = np.stack(np.broadcast_arrays(*formula(*values, *extras)), axis=-1)
        limbs = sums.split(choose(position[..., 1] >= 0, terms, 0.0))
        return np.where(starts == 1, 0.0, so_far) + limbs

    accumulate.__name__ = formula.__name__
    return accumulate


def _accumulation(density: Density, is_first: bool) -> Stencil:
    constants = density.constants or [()] * len(density.uses)
    rows = [
        Row([At("limbs"), At("positions"), *use], [At("limbs")], [int(is_first and not i), *own])
        for i, (use, own) in enumerate(zip(density.uses, constants, strict=True))
    ]
    return Stencil(_accumulator(density.formula, len(density.uses[0])), rows)


class Summation:
    """Densities with the same quantities, added up. `summation(*couplings, **fields)` starts that.

    The latest `pending` results may wait to be fetched. With 0, each is fetched at once.
    """

    def __init__(self, grid: Grid, *densities: Density, pending: int = 0) -> None:
        self._grid, self._waits, means = grid, pending > 0, densities[0].means
        codec = plain_codec(Spec((1 + len(means), sums.LIMBS)))
        self._fields = [grid.field(codec) for _ in range(pending)]
        self._fields = self._fields or [grid.field(codec, shared="sums")]
        self._recent = collections.deque[Totals](maxlen=pending)
        self._sweeps = [grid.sweep(_accumulation(d, not i)) for i, d in enumerate(densities)]
        uses = sum(density.weight * len(density.uses) for density in densities)
        self._divisors = dict.fromkeys(means, uses * grid.volume)

    def _start(self, couplings: Sequence[Any], fields: Mapping[str, Field]) -> Field:
        self._fields.append(limbs := self._fields.pop(0))
        if waiting := [totals for totals in self._recent if totals.by_site is limbs]:
            fetch(self._grid, waiting)
        for sweep in self._sweeps:
            sweep(*couplings, limbs=limbs, positions=self._grid.positions, **fields)
        return limbs

    def __call__(self, *couplings: Any, **fields: Field) -> Totals:
        totals = Totals(self._divisors, by_site=self._start(couplings, fields))
        self._recent.append(totals)
        if not self._waits:
            fetch(self._grid, [totals])
        return totals

    def by_slice(self, **fields: Field) -> Array:
        """The sums in each time slice, with the axes (quantity, chain, time)."""
        limbs = self._grid.sums_by_slice(self._start((), fields))
        return sums.value(limbs.reshape(*limbs.shape[:2], -1, sums.LIMBS)).transpose(2, 0, 1)
