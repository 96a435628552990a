"""Sites on a device: its fields, the sweeps of stencils over them, and sums for each chain."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit.device import Device, Launch
from gaugehmc.jit.fields import Codec, Field
from gaugehmc.jit.layout import MAX_SLOTS, Layout
from gaugehmc.jit.stencil import Stencil
from manifolds.tracing import Array

_POSITION = Codec(2, dtype=np.int64)
# The positions, the layout's maps and the neighbour tables.
_OVERHEAD_BYTES_PER_SLOT = 64
_NUMBERS_PER_TRANSFER = 2**20


class Sweep:
    """A stencil on a grid: `sweep(*parameters, **fields)`. The first call compiles it.

    Later calls may change the values of the parameters, and swap a field for one like it.
    """

    def __init__(self, grid: Grid, stencil: Stencil) -> None:
        self._device, self._layout, self._stencil = grid.device, grid.layout, stencil
        self._names, self._rows = stencil.field_names, len(stencil.rows)
        self._launch: Launch | None = None

    def __call__(self, *parameters: Any, **fields: Field) -> None:
        self.launch(parameters, fields, self._rows)

    def launch(self, parameters: Sequence[Any], fields: Mapping[str, Field], rows: int) -> None:
        """Run the first `rows` rows only."""
        if self._launch is None:
            self._launch = self._device.compile(self._stencil, self._layout, fields, parameters)
        assert rows <= self._rows
        self._launch([fields[name] for name in self._names], parameters, rows)


class Grid:
    """`chains` periodic grids of one shape. With shape (), each chain is a single site."""

    def __init__(self, device: Device, chains: int, shape: Sequence[int] = ()) -> None:
        self.device = device
        self.layout = Layout(chains, shape, device.lanes)

    def reserve(self, numbers_per_site: int) -> None:
        """Refuse, before anything is allocated, a grid that will not fit."""
        layout, free = self.layout, self.device.free_memory()
        needed = layout.slots * (8 * numbers_per_site + _OVERHEAD_BYTES_PER_SLOT)
        chains = f"{layout.chains} chain{'s' * (layout.chains > 1)}"
        what = (
            f"{chains} on the lattice {'x'.join(map(str, layout.shape))}"
            if layout.shape
            else chains
        )
        if needed > free:
            raise InputError(
                f"{what} would need {needed / 1e9:.3g} GB of {self.device.memory_name}, "
                f"and {free / 1e9:.3g} GB is free"
            )
        if layout.slots > MAX_SLOTS:
            raise InputError(f"{what} would pass the limit of {MAX_SLOTS} sites in all")

    def field(self, codec: Codec, elements: int = 1) -> Field:
        shape = (self.layout.blocks, elements, codec.size, self.layout.lanes)
        array = self.device.zeros(shape, codec.dtype)
        return Field(codec, array, self.device.handle(array))

    def sweep(self, stencil: Stencil) -> Sweep:
        return Sweep(self, stencil)

    @functools.cached_property
    def positions(self) -> Field:
        """Each site's chain, and its number in C order, which is -1 for padding."""
        chains, sites = np.divmod(self.layout.sites, self.layout.volume)
        field = self.field(_POSITION)
        numbers = np.stack([chains, np.where(self.layout.is_real, sites, -1)], 1, dtype=np.int64)
        field.array[:, 0] = self.device.from_host(numbers)
        return field

    def _pieces(self, numbers_per_site: int) -> Iterator[slice]:
        """Ranges of blocks, small enough that a transfer needs little memory of its own."""
        step = max(_NUMBERS_PER_TRANSFER // (numbers_per_site * self.layout.lanes), 1)
        return (slice(start, start + step) for start in range(0, self.layout.blocks, step))

    def upload(self, field: Field, values: Array) -> None:
        """Fill a field from a host array (chain, x, y, …, element, *value)."""
        self.device.flush()
        grid_shape = (self.layout.chains, *self.layout.shape)
        for blocks in self._pieces(field.elements * field.codec.size):
            sites = np.unravel_index(self.layout.sites[blocks], grid_shape)
            packed = np.moveaxis(field.codec.pack(values[sites]), 1, -1)
            field.array[blocks] = self.device.from_host(packed)

    def download(self, field: Field, elements: int | None = None) -> Array:
        """A field, or its first `elements`, as a host array (chain, x, y, …, element, *value)."""
        self.device.flush()
        layout, values = self.layout, None
        for blocks in self._pieces(field.elements * field.codec.size):
            packed = np.moveaxis(self.device.to_host(field.array[blocks, :elements]), -1, 1)
            is_real = layout.is_real[blocks]
            piece = field.codec.unpack(packed[is_real])
            if values is None:
                values = np.empty((layout.chains * layout.volume, *piece.shape[1:]), piece.dtype)
            values[layout.sites[blocks][is_real]] = piece
        assert values is not None
        return values.reshape(layout.chains, *layout.shape, *values.shape[1:])

    def sum_by_chain(self, field: Field) -> Array:
        """A field summed over sites, as a device array (chain, number).

        The padding must hold zeros.
        """
        self.device.flush()
        layout = self.layout
        (chain_blocks, *box), chain_lanes = layout.box, layout.cuts[0]
        # In two stages, each with many separate sums: few long ones would leave a GPU idle.
        outer = math.prod(box[: len(box) // 2])
        partial = field.array.reshape(chain_blocks, outer, -1).sum(axis=1)
        numbers, site_lanes = field.elements * field.codec.size, layout.lanes // chain_lanes
        totals = partial.reshape(chain_blocks, -1, numbers, chain_lanes, site_lanes).sum(
            axis=(1, 4)
        )
        return totals.transpose(2, 0, 1).reshape(-1, numbers)[: layout.chains]
