"""Sums of a density over each chain's lattice, the same for any threads and lanes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.jit import At, Field, Grid, Row, Stencil, plain_codec, sums
from gaugehmc.lattice.terms import Density
from manifolds.tracing import Array, Spec, choose


@dataclass
class Totals:
    """A density's sums. They can be read once they have been fetched."""

    limbs: Array = None
    """With the axes (chain, quantity, limb). The first quantity is the action."""
    _by_site: Field | None = None

    @property
    def values(self) -> Array:
        return sums.value(self.limbs)

    @staticmethod
    def change_of_action(before: Sequence[Totals], after: Sequence[Totals]) -> Array:
        pairs = zip(after, before, strict=True)
        return sums.value(sum(new.limbs[:, 0] - old.limbs[:, 0] for new, old in pairs))


def fetch(grid: Grid, totals: Sequence[Totals]) -> None:
    """Wait for the device, add up the sites there, and bring the sums back in one transfer."""
    pending = [(total, total._by_site) for total in totals if total._by_site is not None]
    parts = [grid.sum_by_chain(field) for _, field in pending]
    joined = grid.device.to_host(np.concatenate(parts, axis=1)).reshape(
        grid.layout.chains, -1, sums.LIMBS
    )
    for total, field in pending:
        quantities = field.codec.size // sums.LIMBS
        total.limbs, total._by_site, joined = joined[:, :quantities], None, joined[:, quantities:]


def summation_numbers(quantities: int) -> int:
    return quantities * sums.LIMBS


class Summation:
    """`summation(*couplings, **fields)` starts the sums, and does not wait for them."""

    def __init__(self, grid: Grid, density: Density) -> None:
        self._grid = grid
        self._codec = plain_codec(Spec((1 + len(density.means), sums.LIMBS)))
        self._fields: list[tuple[Field, Totals]] = []
        reads = len(density.uses[0])

        def accumulate(so_far: Array, position: Array, *args: Array) -> Array:
            values, is_first, couplings = args[:reads], args[reads], args[reads + 1 :]
            terms = np.stack(np.broadcast_arrays(*density.formula(*values, *couplings)), axis=-1)
            limbs = sums.split(choose(position[..., 1] >= 0, terms, 0.0))
            return np.where(is_first == 1, 0.0, so_far) + limbs

        accumulate.__name__ = density.formula.__name__
        rows = [
            Row([At("limbs"), At("positions"), *use], [At("limbs")], [int(i == 0)])
            for i, use in enumerate(density.uses)
        ]
        self._sweep = grid.sweep(Stencil(accumulate, rows))

    def __call__(self, *couplings: Any, **fields: Field) -> Totals:
        # Sums that are still waiting to be fetched keep their field.
        free = [i for i, (_, user) in enumerate(self._fields) if user._by_site is None]
        limbs = self._fields.pop(free[0])[0] if free else self._grid.field(self._codec)
        self._sweep(*couplings, limbs=limbs, positions=self._grid.positions, **fields)
        totals = Totals(_by_site=limbs)
        self._fields.append((limbs, totals))
        return totals
