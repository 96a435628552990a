"""A host array of which each rank holds one box. One process alone has plain arrays instead."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gaugehmc.parallel.domain import Domain
from gaugehmc.parallel.ranks import ALONE, MpiRanks, Ranks
from gaugehmc.parallel.slabs import slabs
from manifolds.tracing import Array


class Spread:
    """All ranks index it together, each with its own arrays of integers."""

    def __init__(self, own: Array, domain: Domain) -> None:
        assert isinstance(domain.ranks, MpiRanks)
        self.own, self.domain, self._ranks = own, domain, domain.ranks
        self.shape = domain.extents + own.shape[len(domain.extents) :]
        self.dtype, self.ndim, self.size = own.dtype, own.ndim, math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def _requests(self, index: tuple[Array, ...]) -> tuple[Array, Array, Any, Array]:
        """The order that sorts it by owner and the count for each; what others ask, likewise."""
        domain, axes = self.domain, len(self.domain.extents)
        arrays = [
            np.mod(x, n).ravel()
            for x, n in zip(np.broadcast_arrays(*index), self.shape, strict=False)
        ]
        boxes, within = zip(*map(np.divmod, arrays, domain.local), strict=True)
        owners = np.ravel_multi_index(boxes, domain.split)
        order = np.argsort(owners, kind="stable")
        counts = np.bincount(owners, minlength=self._ranks.size)
        shape = self.own.shape[: len(index)]
        places = np.ravel_multi_index((*within, *arrays[axes:]), shape)
        asked, asked_counts = self._ranks.dealt(places[order], counts)
        return order, counts, np.unravel_index(asked, shape), asked_counts

    def __getitem__(self, index: tuple[Array, ...]) -> Array:
        order, _, asked, counts = self._requests(index)
        answers, _ = self._ranks.dealt(self.own[asked], counts)
        values = np.empty_like(answers)
        values[order] = answers
        return values.reshape(np.broadcast(*index).shape + values.shape[1:])

    def __setitem__(self, index: tuple[Array, ...], values: Array) -> None:
        order, counts, asked, _ = self._requests(index)
        rows = values.reshape(len(order), *self.shape[len(index) :])
        self.own[asked] = self._ranks.dealt(rows[order], counts)[0]

    def part(self, box: tuple[slice, ...], is_wanted: bool = True) -> Array:
        """Of the same size on every rank. It may reach round the torus."""
        extents, rest = [x.stop - x.start for x in box], self.shape[len(box) :]
        values = np.empty((*extents, *rest) if is_wanted else (), self.dtype)
        for slab in slabs(extents, self.dtype.itemsize * math.prod(rest)):
            if is_wanted:
                ranges = (
                    np.arange(x.start, x.stop) + y.start for x, y in zip(slab, box, strict=True)
                )
                values[slab] = self[np.ix_(*ranges)]
            else:
                # This rank asks for nothing, but must still answer the others.
                self[(np.empty(0, int),) * len(box)]
        return values


def spread(own: Array, domain: Domain) -> Array:
    """The array whose box on this rank is `own`."""
    return Spread(own, domain) if domain.ranks.size > 1 else own


def own_part(array: Array, domain: Domain) -> Array:
    """This rank's box of an array that is whole here, or is spread in any way."""
    if not isinstance(array, Spread):
        return array[domain.box]
    if (array.domain.ranks, array.domain.split) == (domain.ranks, domain.split):
        return array.own
    return array.part(domain.box)


def whole(array: Array, is_wanted: bool = True) -> Array:
    """On the ranks that want it."""
    if not isinstance(array, Spread):
        return array
    return array.part(tuple(slice(0, n) for n in array.domain.extents), is_wanted)


def mapped(function: Callable[[Array], Array], array: Array) -> Array:
    """By a function that treats each site alone."""
    if not isinstance(array, Spread):
        return function(array)
    return Spread(function(array.own), array.domain)


def domain_of(array: Array, axes: int) -> Domain:
    return array.domain if isinstance(array, Spread) else Domain(array.shape[:axes])


def holders(array: Array) -> Ranks:
    return array.domain.ranks if isinstance(array, Spread) else ALONE


def rows_of(array: Array) -> Iterator[tuple[int, Array]]:
    """Those along the first axis in which this rank has a share, with their numbers."""
    domain = domain_of(array, 1)
    for number, own in enumerate(own_part(array, domain), domain.start[0]):
        yield number, spread(own, domain.inner) if isinstance(array, Spread) else own


def own_places(count: int, item_bytes: int, ranks: Ranks) -> Iterator[Array]:
    """This rank's run of some items that divide among the ranks, a piece at a time."""
    share = count // ranks.size
    for (cut,) in slabs([share], item_bytes):
        yield np.arange(cut.start, cut.stop) + ranks.rank * share


def digest(array: Array) -> str:
    """SHA-256 of the bytes in C order, which pass through the first rank a piece at a time."""
    if not isinstance(array, Spread):
        return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
    ranks, extents = array.domain.ranks, array.domain.extents
    found = hashlib.sha256()
    for slab in slabs(extents, array.own[(0,) * len(extents)].nbytes):
        found.update(array.part(slab, ranks.rank == 0).data)
    return ranks.first(found.hexdigest())
