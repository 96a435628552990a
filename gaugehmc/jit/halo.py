"""The neighbours that other ranks hold. A sweep fetches just the elements that it reads.

All ranks have the same layout. So a neighbour has the slot on its own rank that it would have here
if this box were the whole torus, and what this rank needs from the one ahead is what the one behind
needs from it. Halos are received where kernels read them, in whole blocks where lanes allow.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gaugehmc.jit.device import Launch
from gaugehmc.jit.fields import Buffer, Codec, Field
from gaugehmc.jit.layout import HALO, Layout, Listed, Neighbours, Reach, joined
from gaugehmc.jit.stencil import At, Row, Stencil
from gaugehmc.jit.transit import Transit
from manifolds.tracing import Array

if TYPE_CHECKING:
    from gaugehmc.jit.grid import Grid


def pack(numbers: Array) -> Array:
    return numbers


def with_halos(stencil: Stencil, layout: Layout) -> Stencil:
    """With the places marked that may lie on another rank."""

    def marked(at: At) -> At:
        crosses = any(
            step and parts > 1 for step, parts in zip(at.offset, layout.split, strict=False)
        )
        return dataclasses.replace(at, has_halo=crosses)

    if math.prod(layout.split) == 1:
        return stencil
    rows = [Row(list(map(marked, row.reads)), row.writes, row.constants) for row in stencil.rows]
    return Stencil(stencil.formula, rows)


def _arranged(slots: NDArray[Any], lanes: int) -> tuple[NDArray[Any], Callable[[Array], Array]]:
    """Distinct slots in blocks, with whole blocks first, and the map from a slot to its place."""
    blocks, counts = np.unique(slots // lanes, return_counts=True)
    order = np.argsort(~np.isin(slots // lanes, blocks[counts == lanes]), kind="stable")
    places = np.argsort(order)
    padded = np.pad(slots[order], (0, -len(slots) % lanes), "edge")
    return padded.reshape(-1, lanes), lambda wanted: places[np.searchsorted(slots, wanted)]


class _FieldHalo:
    """Of one field, which is seen as units of numbers that all its elements are made of."""

    def __init__(
        self,
        grid: Grid,
        field: Field,
        transit: Transit,
        number: int,
        reads: Mapping[At, tuple[Array, Array]],
    ) -> None:
        """`reads` gives the slots and the boxes that each place needs. Its slots are redirected."""
        lanes, dtype = field.layout.lanes, field.codecs[0].dtype
        unit = math.gcd(*(codec.size for codec in field.codecs))
        self._codec, units = Codec(unit, dtype=dtype), field.numbers // unit
        tables: dict[int, list[Array]] = {}
        first = 0
        for box in np.unique(np.concatenate([boxes[boxes > 0] for _, boxes in reads.values()])):
            for element in sorted({at.element for at in reads}):
                users = [(s, b == box) for at, (s, b) in reads.items() if at.element == element]
                needed = np.unique(np.concatenate([slots[where] for slots, where in users]))
                if not len(needed):
                    continue
                blocks, place_of = _arranged(needed, lanes)
                size = field.codecs[element].size
                for slots, where in users:
                    block, lane = np.divmod(place_of(slots[where]), lanes)
                    slots[where] = HALO + (first + block * size) * lanes + lane
                block, lane = np.divmod(blocks[:, None], lanes)
                own = (field.starts[element] + np.arange(0, size, unit)[:, None]) // unit
                table = ((block * units + own) * lanes + lane).reshape(-1, lanes)
                tables.setdefault(int(box), []).append(table)
                first += len(blocks) * size
        self._as_units = Listed(field.layout.blocks * units, lanes)
        listed = {box: np.concatenate(own) for box, own in tables.items()}
        incoming, destinations = transit.channel(
            number, dtype, {box: x.size * unit for box, x in listed.items()}
        )
        self.incoming, self._packings = self._over(incoming), []
        for table, memory in zip(listed.values(), destinations, strict=True):
            packed = self._over(memory, table)
            sweep = grid.on(packed.layout).sweep(
                Stencil(pack, [Row([At("field")], [At("packed")])])
            )
            self._packings.append((sweep, packed))

    def _over(self, memory: Array, table: Array = None) -> Field:
        codec, lanes = self._codec, self._as_units.lanes
        layout = Listed(len(memory) // (codec.size * lanes), lanes, table)
        return Field([codec], Buffer(lambda *_: memory, codec.dtype), layout)

    def pack(self, field: Field) -> None:
        units = Field([self._codec], field.buffer, self._as_units)
        for sweep, packed in self._packings:
            sweep(field=units, packed=packed)


class Halo:
    """For one stencil. Its blocks are the `interior`, and those that need the halo."""

    def __init__(
        self, grid: Grid, stencil: Stencil, fields: Mapping[str, Field], blocks: Any
    ) -> None:
        layout, self._names = grid.layout, stencil.field_names
        places = list(dict.fromkeys(at for row in stencil.rows for at in row.reads if at.has_halo))
        # Of all blocks, since other ranks may sweep other ones.
        is_outer = np.zeros(layout.blocks, bool)
        for offset in {at.offset for at in places}:
            is_outer |= layout.boxes_at(offset).any(axis=1)
        outer, wanted = np.flatnonzero(is_outer), np.zeros(layout.blocks, bool)
        wanted[blocks] = True
        self.interior = np.flatnonzero(wanted & ~is_outer)
        reads = {
            at: (
                layout.neighbour_slots(at.offset, at.layout or layout, outer).astype(np.int64),
                layout.boxes_at(at.offset, outer),
            )
            for at in places
        }
        self._halos: dict[str, _FieldHalo] = {}
        self._transit = Transit(grid.device, grid.domain.inner, grid.once(Transit, dict))
        for name in self._names:
            own = {at: x for at, x in reads.items() if at.field == name and x[1].any()}
            if own:
                self._halos[name] = _FieldHalo(
                    grid, fields[name], self._transit, len(self._halos), own
                )

        def column(key: Reach | At) -> Neighbours:
            if not isinstance(key, At):
                return layout.column(key).of_blocks(outer[wanted[outer]])
            found = layout.table_of(reads[key][0].astype(np.int32), key.layout or layout, outer)
            return found.of_blocks(wanted[outer])

        self.outer = joined(list(map(column, stencil.columns)))

    def around(self, interior: Launch, outer: Launch) -> Launch:
        """The whole sweep. Its kernel takes the fields, then the halo of each or else itself."""

        def launch(given: Sequence[Field], parameters: Sequence[Any], rows: int) -> None:
            named = dict(zip(self._names, given, strict=True))
            halos = named | {name: halo.incoming for name, halo in self._halos.items()}
            arguments = ([*given, *halos.values()], parameters, rows)

            def pack_all() -> None:
                for name, halo in self._halos.items():
                    halo.pack(named[name])

            self._transit.run(pack_all, lambda: interior(*arguments), lambda: outer(*arguments))

        return launch
