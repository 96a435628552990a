"""The even and odd sites of a gauge lattice, and the spinor fields on them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.fermions.spin import per_spinor, spinor_shape
from gaugehmc.jit import At, Codec, Field, Grid, Row, Stencil, plain_codec
from gaugehmc.jit.layout import Checkerboard
from gaugehmc.jit.reduction import PerChain
from gaugehmc.lattice.gauge.rows import Table
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.parallel.domain import divide
from gaugehmc.sampler.randomness import Purpose, Stream
from manifolds.tracing import Array, Spec, choose

NUMBER = plain_codec(Spec())
_COMPLEX = plain_codec(Spec((), np.complex128))


@functools.cache
def spinor_codec(dimensions: int, colours: int, dtype: Any = np.float64) -> Codec:
    return plain_codec(Spec(spinor_shape(dimensions, colours), np.complex128), dtype)


def components(lattice: GaugeLattice) -> int:
    """The complex numbers in a spinor field on the even sites."""
    return math.prod(lattice.shape) // 2 * lattice.dimensions * lattice.group.n


def each_site(formula: Any, reads: list[str], *writes: str) -> Stencil:
    """A formula of whole fields that needs no neighbours."""
    return Stencil(formula, [Row([At(name) for name in reads], [At(name) for name in writes])])


def copy(value: Array) -> Array:
    return value


def combine(old: Array, new: Array, keeps: Array, factor: Array) -> Array:
    # By selection, since what has no weight may not be finite.
    kept = choose(keeps > 0, old, 0.0)
    return choose(factor.real**2 + factor.imag**2 == 0, kept, kept + per_spinor(factor) * new)


def merge(even: Array, odd: Array, is_odd: Array) -> Array:
    return choose(is_odd > 0, odd, even)


class Board:
    """In one precision. float32 has a layout of its own, with twice the lanes on a CPU."""

    def __init__(self, grid: Grid, lattice: GaugeLattice, dtype: Any) -> None:
        self.grid, self.lattice, self.dtype = grid, lattice, dtype
        if any(extent % 2 for extent in grid.layout.shape):
            # If no split would do, this names the counts of ranks that have one.
            divide(grid.domain.ranks, grid.chains, grid.shape, multiple=2)
            raise InputError(
                f"fermions need even extents on each rank, and the split {list(grid.layout.split)} "
                f"leaves {list(grid.layout.shape)}"
            )
        device = grid.device
        lanes = device.single_lanes if dtype == np.float32 else device.lanes
        self.even, self.odd = (
            grid.on(Checkerboard(grid.layout, lanes, parity)) for parity in (0, 1)
        )
        self.per_chain = PerChain(self.even)
        self.spinor = spinor_codec(lattice.dimensions, lattice.group.n, dtype)
        self.components = components(lattice)
        self._table = Table(grid)
        self.is_odd = self._table.add(sum(np.indices((2,) * lattice.dimensions)) % 2)
        self.time_sign = self._table.add(np.append(np.ones(lattice.shape[-1] - 1), -1))
        """Of the time links, which makes fermions antiperiodic."""
        self._table.close()
        self._weights = self.per_chain.grid.field([NUMBER, _COMPLEX])
        weights = [At("weights", 0), At("weights", 1)]
        self._combination = Stencil(combine, [Row([At("old"), At("new"), *weights], [At("old")])])
        self._combine_by_layout: dict[Any, Any] = {}
        self._merge = grid.sweep(
            Stencil(merge, [Row([At("even"), At("odd"), self.is_odd], [At("whole")])])
        )
        self._draw = self.even.sweep(each_site(self._gaussian, ["positions"], "noise"))

    @staticmethod
    def of(grid: Grid, lattice: GaugeLattice, dtype: Any = np.float64) -> Board:
        return grid.once((Board, dtype), lambda: Board(grid, lattice, dtype))

    @property
    def table(self) -> dict[str, Field]:
        return self._table.fields

    def work(self, name: str, grid: Grid | None = None) -> Field:
        """A spinor field, by default on the even sites. All who ask for a name get the same one."""
        grid = grid or self.even
        return self.grid.once((grid, name), lambda: grid.field(self.spinor))

    def combine(self, old: Field, factor: Array, new: Field, keeps: Array = True) -> None:
        """old ← keeps·old + factor·new, on the even sites. Each chain may have its own weights."""
        weights = np.empty((3, self.grid.chains))
        weights[0], weights[1], weights[2] = keeps, np.real(factor), np.imag(factor)
        self.per_chain.write(self._weights, weights)
        if new.layout not in self._combine_by_layout:
            self._combine_by_layout[new.layout] = self.even.sweep(self._combination)
        self._combine_by_layout[new.layout](old=old, new=new, weights=self._weights)

    def merge(self, even: Field, odd: Field, whole: Field) -> None:
        self._merge(even=even, odd=odd, whole=whole, **self.table)

    def _gaussian(
        self, position: Array, seed: Array, chain: Array, trajectory: Array, element: Array
    ) -> Array:
        stream = Stream(
            seed, np.where(chain < 0, position[..., 0], chain), trajectory, position[..., 1]
        )
        normals = stream.normals(Purpose.PSEUDOFERMION, self.spinor.size, element)
        return self.spinor.unpack(normals * math.sqrt(0.5))

    def draw(self, noise: Field, stream: Stream, element: int) -> None:
        """With density ∝ exp(-η†η), on the even sites."""
        numbers = (stream.seed, -1 if stream.chain is None else stream.chain, stream.trajectory)
        self._draw(*numbers, element, noise=noise, positions=self.even.positions)
