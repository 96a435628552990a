"""The random numbers of chains that Python steps, where one use of Philox is a hundred calls.

They are those of `Stream`. Momenta come from one kernel, and uniform variates from tables.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gaugehmc.jit import At, Codec, Device, Direct, Grid, Row, Stencil
from gaugehmc.sampler.randomness import Purpose, Stream
from manifolds.tracing import Array

_NORMALS_PER_SITE = 8
# A table of this many numbers takes about twice as long to make as a single one.
_TABLE_SIZE = 1024


class _Normals:
    def __init__(self, device: Device, chains: int, purpose: Purpose, count: int) -> None:
        def normals(position: Array, seed: Array, trajectory: Array) -> Array:
            stream = Stream(seed, position[..., 0], trajectory)
            return stream.normals(purpose, _NORMALS_PER_SITE, position[..., 1])

        self._count = count
        self._grid = grid = Grid(device, chains, (math.ceil(count / _NORMALS_PER_SITE),))
        self._field = grid.field(Codec(_NORMALS_PER_SITE))
        self._sweep = grid.sweep(Stencil(normals, [Row([At("positions")], [At("normals")])]))

    def __call__(self, seed: int, trajectory: int) -> Array:
        self._sweep(seed, trajectory, positions=self._grid.positions, normals=self._field)
        by_site = self._grid.gather(self._field)
        return by_site.reshape(len(by_site), -1)[:, : self._count]


class ArrayStreams:
    """`moved` takes host arrays to where the chains are."""

    def __init__(self, device: Device, chains: int, seed: int, moved: Callable[[Any], Any]) -> None:
        self._seed = seed
        self._moved = moved
        self._chains = np.arange(chains)
        self._moved_chains = moved(self._chains)
        self._rows = max(_TABLE_SIZE // chains, 1)
        self._is_direct = isinstance(device, Direct)
        self._kernel = functools.cache(functools.partial(_Normals, device, chains))
        self._tables: dict[tuple[Purpose, bool], tuple[Any, tuple[Array, Array]]] = {}

    def at(self, trajectory: int) -> Stream:
        stream = _Served(self._seed, self._moved_chains, trajectory)
        stream.source = self
        return stream

    def normals(self, trajectory: int, purpose: Purpose, count: int) -> Array:
        if self._is_direct:
            return Stream(self._seed, self._chains, trajectory).normals(purpose, count)
        return self._kernel(purpose, count)(self._seed, trajectory)

    def uniforms(self, trajectory: int, purpose: Purpose, index: int) -> tuple[Array, Array]:
        """A table has index 0 for a run of trajectories, or a run of indices for one of them."""
        is_first = index == 0
        run, row = divmod(trajectory if is_first else index, self._rows)
        slot = (purpose, is_first)
        label = run if is_first else (trajectory, run)
        if slot not in self._tables or self._tables[slot][0] != label:
            rows = run * self._rows + np.arange(self._rows)[:, None]
            if is_first:
                table = Stream(self._seed, self._chains, rows).uniforms(purpose, 0)
            else:
                table = Stream(self._seed, self._chains, trajectory).uniforms(purpose, rows)
            self._tables[slot] = (label, self._moved(table))
        u, v = self._tables[slot][1]
        return u[row], v[row]


class _Served(Stream):
    source: ArrayStreams

    def _replace(self, /, **members: Any) -> Any:
        return Stream(*self)._replace(**members)

    def uniforms(self, purpose: Purpose, index: Array) -> tuple[Array, Array]:
        if not isinstance(index, int):
            return super().uniforms(purpose, index)
        return self.source.uniforms(self.trajectory, purpose, index)

    def normals(self, purpose: Purpose, count: int, element: Array = 0) -> Array:
        if not (isinstance(element, int) and element == 0):
            return super().normals(purpose, count, element)
        return self.source.normals(self.trajectory, purpose, count)
