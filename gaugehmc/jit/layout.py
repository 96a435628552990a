"""Where each site of each chain is stored, and where its neighbours are.

Storage is a row of blocks, each with one site in every lane. The grid (chains, x, y, …) is cut into
as many equal boxes as there are lanes, so the sites of a block lie at the same place in their boxes
and their neighbours again form a block. Only at the face of a box do the lanes change places.
Extents that do not divide are padded. A slot is `block * lanes + lane`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Offset = tuple[int, ...]

MAX_SLOTS = 2**31 - 1


class Neighbours(NamedTuple):
    """For each block and offset, where the lanes find their neighbours.

    An entry e ≥ 0 sends each lane to slot `e ^ lane`; an entry e < 0, to `irregular[~e, lane]`.
    A kernel runs on the blocks that the table lists, whose first offset is zero.
    """

    entries: NDArray[np.int32]
    irregular: NDArray[np.int32]


def _cost(extents: Sequence[int], cuts: Sequence[int]) -> float:
    """Padded size, plus a guess at the time spent moving lanes at the faces."""
    box = [-(-extent // cut) for extent, cut in zip(extents, cuts, strict=True)]
    faces = 0.0
    for axis in range(1, len(extents)):
        if cuts[axis] > 1:
            swaps_pairs = cuts[axis] == 2 and extents[axis] % 2 == 0
            # Cutting a late axis is a little better: it keeps neighbours close in memory.
            faces += (0.2 if swaps_pairs else 0.6) / box[axis] - 1e-4 * axis
    return math.prod(box) * (1 + faces)


def _best_cuts(extents: Sequence[int], lanes: int) -> tuple[int, ...]:
    axes = range(len(extents))
    halvings = itertools.combinations_with_replacement(axes, lanes.bit_length() - 1)
    choices = (tuple(2 ** chosen.count(axis) for axis in axes) for chosen in halvings)
    return min(choices, key=functools.partial(_cost, extents))


class Layout:
    """Independent periodic grids of one shape, spread over a power of two of lanes."""

    def __init__(self, chains: int, shape: Sequence[int], lanes: int) -> None:
        self.chains, self.shape, self.lanes = chains, tuple(shape), lanes
        self.volume = math.prod(shape)
        self._extents = (chains, *shape)
        self.cuts = _best_cuts(self._extents, lanes)
        self.box = tuple(-(-n // cut) for n, cut in zip(self._extents, self.cuts, strict=True))
        self.blocks = math.prod(self.box)
        self.slots = self.blocks * lanes
        self._columns: dict[Offset, Neighbours] = {}

    def _by_slot(self, values: NDArray[np.generic], mode: str) -> NDArray[np.generic]:
        """One value for each site, padded and put in the order (block, lane)."""
        pairs = list(zip(self.cuts, self.box, strict=True))
        padding = [
            (0, cut * n - extent) for (cut, n), extent in zip(pairs, self._extents, strict=True)
        ]
        padded = np.pad(values.reshape(self._extents), padding, mode)  # type: ignore[call-overload]
        axes = 2 * len(pairs)
        boxes = padded.reshape([n for pair in pairs for n in pair])
        return boxes.transpose(*range(1, axes, 2), *range(0, axes, 2)).reshape(-1, self.lanes)

    @functools.cached_property
    def sites(self) -> NDArray[np.int32]:
        """`chain * volume + site` of each (block, lane). Padding repeats the nearest real site."""
        numbers = np.arange(self.chains * self.volume, dtype=np.int32)
        return self._by_slot(numbers, "edge").astype(np.int32, copy=False)

    @functools.cached_property
    def is_real(self) -> NDArray[np.bool_]:
        """Whether each (block, lane) holds a site, and not padding."""
        return self._by_slot(np.ones(self._extents, bool), "constant").astype(bool, copy=False)

    @functools.cached_property
    def slot_of_site(self) -> NDArray[np.int32]:
        slots = np.empty(self.chains * self.volume, np.int32)
        slots[self.sites[self.is_real]] = np.flatnonzero(self.is_real)
        return slots

    def neighbour_slots(self, offset: Offset) -> NDArray[np.int32]:
        """The slot of site + offset, for each (block, lane). The boundary conditions are here."""
        slots = self.slot_of_site.reshape(self._extents)
        for axis, step in enumerate(offset, start=1):
            slots = np.roll(slots, -step, axis) if step else slots
        return slots.ravel()[self.sites]

    def _column(self, offset: Offset) -> Neighbours:
        if offset not in self._columns:
            slots = self.neighbour_slots(offset)
            lanes = np.arange(self.lanes, dtype=np.int32)
            odd_ones = ((slots != slots[:, :1] ^ lanes) & self.is_real).any(axis=1)
            entries = slots[:, 0].copy()
            entries[odd_ones] = ~np.arange(odd_ones.sum())
            self._columns[offset] = Neighbours(entries, slots[odd_ones])
        return self._columns[offset]

    def blocks_of(self, where: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Those that hold any site at which `where`, of the grid's shape, is true."""
        return np.flatnonzero(
            self._by_slot(np.broadcast_to(where, self._extents), "constant").any(1)
        )

    def neighbours(self, offsets: Sequence[Offset], blocks: Any = slice(None)) -> Neighbours:
        entries, irregular = [], [np.zeros((1, self.lanes), np.int32)]
        for column in map(self._column, offsets):
            own = column.entries[blocks].copy()
            odd_ones = own < 0
            rows = column.irregular[~own[odd_ones]]
            own[odd_ones] = ~(sum(map(len, irregular)) + np.arange(len(rows)))
            entries.append(own)
            irregular.append(rows)
        return Neighbours(np.stack(entries, axis=1), np.concatenate(irregular))
