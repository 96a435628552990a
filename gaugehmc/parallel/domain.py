"""How the leading axes of an array are cut into equal boxes, one for each rank."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gaugehmc.errors import InputError, whole_number
from gaugehmc.parallel.ranks import ALONE, Ranks
from manifolds.tracing import Array

_COUNTS_NAMED = 12
_RULES = {
    1: "",
    2: ", whose parts need even extents for fermions",
    None: ", which a Fourier mass needs whole",
}
"""What a refusal says of each `multiple`."""


class Domain:
    """The ranks take the boxes in C order."""

    def __init__(self, extents: Sequence[int], ranks: Ranks = ALONE, split: Sequence[int] = ()):
        self.extents, self.ranks = tuple(extents), ranks
        self.split = tuple(split) or (1,) * len(extents)
        self.local = tuple(n // parts for n, parts in zip(extents, self.split, strict=True))
        self._place = np.unravel_index(ranks.rank, self.split)
        self.start = tuple(int(i) * n for i, n in zip(self._place, self.local, strict=True))
        self.box = tuple(slice(a, a + n) for a, n in zip(self.start, self.local, strict=True))

    @functools.cached_property
    def inner(self) -> Domain:
        """Without the first axis, among the ranks that have the same share of it."""
        return Domain(self.extents[1:], self.ranks.group(int(self._place[0])), self.split[1:])

    def rank_at(self, steps: Array) -> int:
        """So many boxes away along each axis, round the torus."""
        return int(np.ravel_multi_index(tuple(np.add(self._place, steps)), self.split, "wrap"))

    def tiled(self, tile: Array) -> Array:
        """This rank's box of an array that repeats to fill the extents. It may broadcast."""
        tile = np.array(tile, copy=None, ndmin=len(self.extents))
        pairs = zip(self.box, tile.shape, strict=True)
        return tile[np.ix_(*(np.arange(x.start, x.stop) % n if n > 1 else [0] for x, n in pairs))]


def _divisors(n: int) -> list[int]:
    small = [k for k in range(1, math.isqrt(n) + 1) if n % k == 0]
    return sorted({*small, *(n // k for k in small)})


def _cost(shape: Sequence[int], split: Sequence[int]) -> tuple[Any, ...]:
    """Whether fermions would not fit, the share of sites on a face, and then ties."""
    local = [n // parts for n, parts in zip(shape, split, strict=True)]
    faces = [1 / n for n, parts in zip(local, split, strict=True) if parts > 1]
    is_odd = any(part % 2 and not n % 2 for part, n in zip(local, shape, strict=True))
    # An axis that stays whole can be cut into lanes. The first is slowest in memory and in files.
    return is_odd, round(sum(faces), 12), len(faces), [-parts for parts in split]


def divide(
    ranks: Ranks,
    chains: int,
    shape: Sequence[int],
    split: Any = None,
    multiple: int | None = 1,
) -> Domain:
    """Of (chain, x, y, …). Chains are spread first, since they exchange nothing.

    Each rank's extents are a `multiple` of that number. With None, the lattice stays whole.
    """
    units = [n // multiple if multiple else 1 for n in shape]
    lattice = "x".join(map(str, shape))
    what = f"{chains} {'chains' if chains > 1 else 'chain'} on the lattice {lattice}"
    rule = _RULES[multiple]
    if split is None:
        rest = ranks.size // math.gcd(ranks.size, chains)
        choices = itertools.product(*(_divisors(math.gcd(n, rest)) for n in units))
        fitting = [x for x in choices if math.prod(x) == rest]
        if not fitting:
            possible = _divisors(chains * math.prod(units))
            nearest = sorted(possible, key=lambda n: abs(math.log(n / ranks.size)))[:_COUNTS_NAMED]
            raise InputError(
                f"{ranks.size} ranks cannot share {what}{rule}: "
                f"the nearest counts that can are {', '.join(map(str, sorted(nearest)))}"
            )
        split = min(fitting, key=functools.partial(_cost, shape))
    else:
        split = _checked_split(split, shape)
        if any(n % parts for n, parts in zip(units, split, strict=True)):
            raise InputError(f"the split {list(split)} does not divide the lattice {lattice}{rule}")
        groups, over = divmod(ranks.size, math.prod(split))
        if over or chains % groups:
            counts = ", ".join(str(n * math.prod(split)) for n in _divisors(chains)[:_COUNTS_NAMED])
            raise InputError(
                f"the split {list(split)} of {what} is for {counts} ranks, not {ranks.size}"
            )
    return Domain((chains, *shape), ranks, (ranks.size // math.prod(split), *split))


def _checked_split(split: Any, shape: Sequence[int]) -> tuple[int, ...]:
    if isinstance(split, str) or not hasattr(split, "__len__") or len(split) != len(shape):
        raise InputError(f"a split is {len(shape)} numbers of ranks, one an axis, not {split!r}")
    return tuple(whole_number("each number of a split", parts, 1) for parts in split)
