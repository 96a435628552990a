"""Numbers for each chain that kernels read and write, so that they need not wait for Python."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from gaugehmc.jit import sums
from gaugehmc.jit.fields import Codec, Field
from gaugehmc.jit.grid import Grid, Sweep
from gaugehmc.jit.layout import Folded
from gaugehmc.jit.stencil import At, Row, Stencil
from gaugehmc.jit.transit import add_up
from manifolds.tracing import Array, choose

Stages = list[tuple[Sweep, Field]]

_LIMBS = Codec(sums.LIMBS)
_MOST_TERMS = 32


def _fan_in(blocks: int) -> int:
    """The largest divisor that one kernel should add up, or else the smallest of all."""
    divisors = [n for n in range(2, min(blocks, _MOST_TERMS) + 1) if blocks % n == 0]
    larger = (n for n in range(_MOST_TERMS, blocks + 1) if blocks % n == 0)
    return divisors[-1] if divisors else next(larger, 1)


def split_and_add(*terms: Array) -> Array:
    return sum(map(sums.split, terms))


def split_and_add_sites(*args: Array) -> Array:
    pairs = zip(args[::2], args[1::2], strict=True)
    return split_and_add(*(choose(position[..., 1] >= 0, x, 0.0) for x, position in pairs))


def add_limbs(*terms: Array) -> Array:
    return sum(terms)


class PerChain:
    """A grid with one site for each chain of another. All of a chain's sites can read it."""

    def __init__(self, sites: Grid) -> None:
        self._sites, self.grid = sites, sites.on(Folded(sites.layout, 1))
        self._of_limbs: dict[Field, Stages] = {}

    def _folding(self, codec: Codec, formula: Callable[..., Array], *names: str) -> Stages:
        """The formula makes limbs from the named fields, at each of some sites."""
        sites, layout, stages = self._sites, self._sites.layout, []

        def add(remaining: int, formula: Callable[..., Array], reads: list[At]) -> None:
            grid = self.grid if remaining == 1 else sites.on(Folded(layout, remaining))
            sweep = grid.sweep(Stencil(formula, [Row(reads, [At("limbs")])]))
            stages.append((sweep, grid.field(codec)))

        remaining, lanes = layout.blocks // layout.box[0], layout.lanes // layout.cuts[0]
        first = _fan_in(remaining)
        remaining //= first
        add(remaining, formula, [At(x, 0, (k, 0)) for k in range(first) for x in names])
        while remaining * lanes > 1:
            # The lanes come last, and with them any few blocks that are left.
            exchanges = lanes if remaining == 1 or remaining * lanes <= _MOST_TERMS else 1
            blocks = _fan_in(remaining)
            remaining, lanes = remaining // blocks, lanes // exchanges
            reads = [At("terms", 0, (k, j)) for k in range(blocks) for j in range(exchanges)]
            add(remaining, add_limbs, reads)
        return stages

    def _fold(self, stages: Stages, terms: Field, **others: Field) -> Field:
        for sweep, limbs in stages:
            sweep(terms=terms, limbs=limbs, **others)
            terms = limbs
        grid, ranks = self.grid, self.grid.domain.inner.ranks
        if ranks.size > 1:
            grid.device.between(functools.partial(add_up, grid.device, ranks, terms.array))
        return terms

    @functools.cached_property
    def _of_numbers(self) -> Stages:
        if self._sites.layout.is_padded:
            return self._folding(_LIMBS, split_and_add_sites, "terms", "positions")
        return self._folding(_LIMBS, split_and_add, "terms")

    def total(self, terms: Field) -> Field:
        """The sum of a number over each chain's sites, as limbs, until the next one is taken."""
        mask = {"positions": self._sites.positions} if self._sites.layout.is_padded else {}
        return self._fold(self._of_numbers, terms, **mask)

    def limb_total(self, limbs: Field) -> Field:
        """Of a field that holds limbs already, and zeros as padding. Each has its own result."""
        if limbs not in self._of_limbs:
            self._of_limbs[limbs] = self._folding(limbs.codecs[0], add_limbs, "terms")
        return self._fold(self._of_limbs[limbs], limbs)

    @functools.cached_property
    def _places(self) -> tuple[Array, Array]:
        return np.divmod(self.grid.layout.slot_of_site, self.grid.layout.lanes)

    def read(self, field: Field) -> Array:
        """As a host array (number, chain)."""
        self.grid.device.flush()
        blocks, lanes = self._places
        own, domain = self.grid.device.to_host(field.array)[blocks, :, lanes], self.grid.domain
        if domain.split[0] > 1:
            own = self.grid.of_all_ranks(
                own if domain.inner.ranks.rank == 0 else np.zeros_like(own), [0]
            )
        return own.T

    def write(self, field: Field, values: Array) -> None:
        """The inverse of `read`."""
        self.grid.device.flush()
        own = values[:, self.grid.domain.box[0]]
        field.array[:] = self.grid.device.from_host(own[:, self.grid.layout.sites].swapaxes(0, 1))
