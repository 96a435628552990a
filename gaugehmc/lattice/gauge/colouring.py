"""Colours for the sites of a torus, such that sites at given offsets from each other differ."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np

from gaugehmc.jit.layout import Offset
from manifolds.tracing import Array


def _runs(length: int, reach: int) -> Array:
    """0, 1, … again and again, each time for more than `reach` sites. Longer runs come last."""
    runs = np.array_split(np.arange(length), max(length // (reach + 1), 1))
    return np.concatenate([run - run[0] for run in reversed(runs)])


def _labels(extent: int, reach: int) -> Array:
    """For a ring, or one period of it: few labels, of which any two within `reach` differ.

    Its halves are made alike, since a block's lanes mostly lie half a lattice apart.
    """
    short, long = extent // 2, extent - extent // 2
    if short <= reach:
        return _runs(extent, reach)
    if short < long:
        return np.concatenate([_runs(long, reach), _runs(short, reach)])
    periods = (n for n in range(reach + 1, 2 * reach + 2) if short % n == 0)
    return _runs(next(periods, short), reach)


def colouring(shape: Sequence[int], offsets: Collection[Offset]) -> Array:
    """No offset may be zero on the torus. Sites with the same labels share a colour.

    The result repeats to fill the torus.
    """
    reaches = np.max(np.abs([*offsets, (0,) * len(shape)]), axis=0)
    labels = [_labels(extent, reach) for extent, reach in zip(shape, reaches, strict=True)]
    counts = [own.max() + 1 for own in labels]

    def meetings(own: Array, distance: int) -> Array:
        met = np.zeros((own.max() + 1,) * 2, bool)
        met[own, np.roll(own, -distance)] = True
        return met

    clashes = np.zeros((np.prod(counts),) * 2, bool)
    for offset in offsets:
        clashes |= functools.reduce(np.kron, map(meetings, labels, offset))
    colours = np.full(len(clashes), -1)
    for i, others in enumerate(clashes | clashes.T):
        taken = set(colours[others].tolist())
        colours[i] = min(set(range(len(taken) + 1)) - taken)
    return colours.reshape(counts)[np.ix_(*labels)]
