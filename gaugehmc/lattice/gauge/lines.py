"""Polyakov and Wilson loops, from straight lines of links that are built up in fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import At, Field, Grid, Row, Stencil, Sweep
from gaugehmc.lattice.gauge.rows import Table
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.lattice.terms import step
from gaugehmc.lattice.totals import Density, Summation
from manifolds.matrices import dagger, trace
from manifolds.tracing import Array


def start_line(link: Array) -> Array:
    return link


def _joiner(grid: Grid, lattice: GaugeLattice) -> Callable[..., Sweep]:
    """(element for each axis, n) ↦ the sweep line(x) = first(x) · second(x + n·axis).

    `second` is a field of links, or else like the others. For n = 0 there is no `first`.
    """

    def join_lines(first: Array, second: Array) -> Array:
        return lattice.group.product(first, second)

    def sweep(elements: dict[int, int], length: int, of_links: bool = True) -> Sweep:
        rows = []
        for axis, own in elements.items():
            second = At("second", axis if of_links else own, step(lattice.dimensions, axis, length))
            reads = [At("first", own), second] if length else [second]
            rows.append(Row(reads, [At("line", own)]))
        return grid.sweep(Stencil(join_lines if length else start_line, rows))

    return sweep


def line_trace(line: Array) -> list[Array]:
    mean = trace(line) * (1 / line.shape[-1])
    return [0.0, mean.real, mean.imag]


class Polyakov:
    """Lines are doubled, so that a time extent T takes about log₂T sweeps."""

    def __init__(self, grid: Grid, lattice: GaugeLattice) -> None:
        join, time = _joiner(grid, lattice), {lattice.dimensions - 1: 0}
        codec = lattice.links.point_codec
        self._lines = [grid.field(codec, shared=name) for name in ("measured", "path forces")]
        self._start = join(time, 0)
        self._stages = []
        length = 1
        for digit in f"{lattice.shape[-1]:b}"[1:]:
            doubling = join(time, length, of_links=False)
            extension = join(time, 2 * length) if digit == "1" else None
            self._stages.append((doubling, extension))
            length = 2 * length + int(digit)
        self._sum = Summation(grid, Density(line_trace, [[At("line")]], ["re", "im"]))
        self._is_cut = lattice.boundaries.is_open

    def __call__(self, q: Field) -> dict[str, Array]:
        line, other = self._lines
        self._start(second=q, line=line)
        for doubling, extension in self._stages:
            doubling(first=line, second=line, line=other)
            line, other = other, line
            if extension:
                extension(first=line, second=q, line=line)
        re, im = (np.where(self._is_cut, 0.0, x) for x in self._sum(line=line).means.values())
        return {"polyakov_re": re, "polyakov_im": im, "polyakov_abs": np.hypot(re, im)}


class Rectangles:
    """Mean Re tr/N of the r×t loops, for r ≤ `spatial` and t ≤ `temporal`.

    Weights and twists follow from a site's coordinates, since a table of them for every size would
    outgrow the field.
    """

    def __init__(self, grid: Grid, lattice: GaugeLattice, spatial: int, temporal: int) -> None:
        d, group, is_open = lattice.dimensions, lattice.group, lattice.boundaries.is_open
        *space, time = lattice.shape
        longest = time - 1 if is_open else time
        if spatial > min(space) or temporal > longest:
            raise InputError(
                f"Wilson loops on this lattice reach up to {min(space)}×{longest}, "
                f"not {spatial}×{temporal}"
            )
        join = _joiner(grid, lattice)
        self._table = Table(grid)
        self._lines = grid.field(lattice.links.point_codec, d, shared="measured")
        self._widen = [join({i: i for i in range(d - 1)}, r) for r in range(spatial)]
        self._lengthen = [join({d - 1: d - 1}, t) for t in range(temporal)]
        x = np.indices(lattice.shape, sparse=True)
        # The steps that it takes to leave the lattice.
        room = [self._table.add(extent - own) for extent, own in zip(lattice.shape, x, strict=True)]
        self._table.close()

        def wilson_loop(below: Array, right: Array, above: Array, left: Array, *args: Array) -> Any:
            space_room, time_room, r, t, re, im = args
            loop = trace(group.product(below, right, dagger(above), dagger(left))) * (1 / group.n)
            wrapped = np.where(r >= space_room, re * loop.real - im * loop.imag, loop.real)
            return [0.0, np.where(t >= time_room, 0.0 if is_open else wrapped, loop.real)]

        def summation(r: int, t: int) -> Summation:
            uses, constants = [], []
            for i in range(d - 1):
                below, above = At("line", i), At("line", i, step(d, d - 1, t))
                left, right = At("line", d - 1), At("line", d - 1, step(d, i, r))
                uses.append([below, right, above, left, room[i], room[-1]])
                z = lattice.boundaries.flux(i, d - 1)
                constants.append([float(r), float(t), z.real, z.imag])
            share = 1 - t / time if is_open else 1.0
            return Summation(grid, Density(wilson_loop, uses, ["loop"], constants, share))

        self._sums = [[summation(r + 1, t + 1) for t in range(temporal)] for r in range(spatial)]

    def __call__(self, q: Field) -> Array:
        """With the axes (chain, r - 1, t - 1)."""
        lines, means = self._lines, []
        for widen, sums in zip(self._widen, self._sums, strict=True):
            widen(first=lines, second=q, line=lines)
            for lengthen, summation in zip(self._lengthen, sums, strict=True):
                lengthen(first=lines, second=q, line=lines)
                means.append(summation(line=lines, **self._table.fields).means["loop"])
        return np.transpose(means).reshape(-1, len(self._widen), len(self._lengthen))
