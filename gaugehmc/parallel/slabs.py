"""Going through a field in pieces that fit in the cache."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

SLAB_BYTES = 1_200_000

Slab = tuple[slice, ...]


def slabs(shape: Sequence[int], item_bytes: int) -> Iterator[Slab]:
    """Boxes that cover an array, each of which goes on in C order where the last one stopped."""
    room, cuts = SLAB_BYTES // item_bytes, []
    for extent in reversed(shape):
        step = min(max(room, 1), extent)
        cuts.append([slice(at, min(at + step, extent)) for at in range(0, extent, step)])
        room //= extent
    return itertools.product(*reversed(cuts))
