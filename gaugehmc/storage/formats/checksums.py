"""The checksums of the formats. Each takes a rank's stored numbers, as slabs with a row a site."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable

import numpy as np

from gaugehmc.parallel.ranks import Ranks
from manifolds.tracing import Array

Sums = tuple[int, ...]
Slabs = Iterable[tuple[int, Array]]
"""Each with the place of its first site in the file."""
Checksum = Callable[[Slabs, Ranks], Sums]

_PERIODS = (29, 31)


def nersc_checksum(slabs: Slabs, ranks: Ranks) -> Sums:
    own = sum(int(_words(slab).sum(dtype=np.uint32)) for _, slab in slabs)
    return (sum(ranks.gathered(own)) % 2**32,)


def milc_checksum(slabs: Slabs, ranks: Ranks) -> Sums:
    runs = ((first * slab[0].nbytes // 4, _words(slab)) for first, slab in slabs)
    return _rotate_and_xor(runs, ranks)


def scidac_checksum(slabs: Slabs, ranks: Ranks) -> Sums:
    runs = ((first, np.fromiter(map(zlib.crc32, slab), np.uint32)) for first, slab in slabs)
    return _rotate_and_xor(runs, ranks)


def _words(slab: Array) -> Array:
    return slab.ravel().view(np.dtype(np.uint32).newbyteorder(slab.dtype.byteorder))


def _rotate_and_xor(runs: Slabs, ranks: Ranks) -> Sums:
    """The xor over i of word i rotated left by i mod 29 bits, and the same with 31."""
    # Words that are 29·31 apart rotate alike, so they can be xored first.
    period = _PERIODS[0] * _PERIODS[1]
    folded = np.zeros(period, np.uint32)
    for first, words in runs:
        before = first % period
        rows = np.zeros((-(-(before + len(words)) // period), period), np.uint32)
        rows.ravel()[before : before + len(words)] = words
        folded ^= np.bitwise_xor.reduce(rows)
    folded = np.bitwise_xor.reduce(ranks.gathered(folded))
    shifted = (folded.astype(np.int64) << np.arange(period) % bits for bits in _PERIODS)
    return tuple(int(np.bitwise_xor.reduce(x | x >> 32)) % 2**32 for x in shifted)
