"""The checksums of the formats. Each takes the stored numbers as slabs with one row a site."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable

import numpy as np

from manifolds.tracing import Array

Sums = tuple[int, ...]
Checksum = Callable[[Iterable[Array]], Sums]

_PERIODS = (29, 31)


def nersc_checksum(slabs: Iterable[Array]) -> Sums:
    return (sum(int(_words(slab).sum(dtype=np.uint32)) for slab in slabs) % 2**32,)


def milc_checksum(slabs: Iterable[Array]) -> Sums:
    return _rotate_and_xor(map(_words, slabs))


def scidac_checksum(slabs: Iterable[Array]) -> Sums:
    return _rotate_and_xor(np.fromiter(map(zlib.crc32, slab), np.uint32) for slab in slabs)


def _words(slab: Array) -> Array:
    return slab.ravel().view(np.dtype(np.uint32).newbyteorder(slab.dtype.byteorder))


def _rotate_and_xor(runs: Iterable[Array]) -> Sums:
    """The xor over i of word i rotated left by i mod 29 bits, and the same with 31."""
    # Words that are 29·31 apart rotate alike, so they can be xored first.
    period, count = _PERIODS[0] * _PERIODS[1], 0
    folded = np.zeros(period, np.uint32)
    for words in runs:
        before, count = count % period, count + len(words)
        rows = np.zeros((-(-(before + len(words)) // period), period), np.uint32)
        rows.ravel()[before : before + len(words)] = words
        folded ^= np.bitwise_xor.reduce(rows)
    shifted = (folded.astype(np.int64) << np.arange(period) % bits for bits in _PERIODS)
    return tuple(int(np.bitwise_xor.reduce(x | x >> 32)) % 2**32 for x in shifted)
