"""Sums of a density over each chain's lattice, the same for any threads and lanes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.jit import At, Device, Field, Grid, Row, Stencil, plain_codec, sums
from gaugehmc.lattice.terms import Density
from manifolds.tracing import Array, Spec, choose


@dataclass
class Totals:
    """The limbs (chain, quantity, limb) of a density's sums. The first quantity is the action."""

    limbs: Array
    on_host: bool = True

    @property
    def values(self) -> Array:
        return sums.value(self.limbs)

    @staticmethod
    def change_of_action(before: Sequence[Totals], after: Sequence[Totals]) -> Array:
        pairs = zip(after, before, strict=True)
        return sums.value(sum(new.limbs[:, 0] - old.limbs[:, 0] for new, old in pairs))


def fetch(device: Device, totals: Sequence[Totals]) -> None:
    """Bring totals from the device, in one transfer."""
    pending = [total for total in totals if not total.on_host]
    joined = device.to_host(np.concatenate([total.limbs for total in pending], axis=1))
    for total in pending:
        quantities = total.limbs.shape[1]
        total.limbs, total.on_host, joined = joined[:, :quantities], True, joined[:, quantities:]


def summation_numbers(quantities: int) -> int:
    return quantities * sums.LIMBS


class Summation:
    """`summation(*couplings, **fields)` gives the totals, still on the device."""

    def __init__(self, grid: Grid, density: Density) -> None:
        self._grid = grid
        self._shape = (1 + len(density.means), sums.LIMBS)
        self._limbs = grid.field(plain_codec(Spec(self._shape)))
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
        self._sweep(*couplings, limbs=self._limbs, positions=self._grid.positions, **fields)
        return Totals(self._grid.sum_by_chain(self._limbs).reshape(-1, *self._shape), on_host=False)
