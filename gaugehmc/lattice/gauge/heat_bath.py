"""Heat bath and over-relaxation, for an action that is linear in each link.

Links along one axis that share no loop are independent, so each colour of them is updated at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gaugehmc.errors import InputError, whole_number
from gaugehmc.jit import At, Field, Grid, Row, Stencil, Sweep
from gaugehmc.lattice.gauge import link_updates
from gaugehmc.lattice.gauge.actions import Parts
from gaugehmc.lattice.gauge.colouring import colouring
from gaugehmc.lattice.gauge.loops import Gradients, LoopSum, weight_of
from gaugehmc.lattice.gauge.paths import Link, Path
from gaugehmc.lattice.gauge.setting import GaugeLattice, Table, grouped
from gaugehmc.sampler.randomness import Stream
from manifolds import MatrixGroup
from manifolds.matrices import dagger, per_matrix
from manifolds.tracing import Array, Function, choose


@dataclass(frozen=True)
class HeatBath:
    """An update is one heat-bath sweep, and then `overrelaxation` sweeps that keep the action."""

    overrelaxation: int = 4

    def __post_init__(self) -> None:
        sweeps = whole_number("overrelaxation", self.overrelaxation, 0, 10_000)
        object.__setattr__(self, "overrelaxation", sweeps)

    def as_json(self) -> dict[str, Any]:
        return {"kind": "heat bath", **vars(self)}


class _Staple(NamedTuple):
    """The rest of a loop through U_axis(x), from that link's end back to x."""

    axis: int
    links: list[Link]
    factor: complex
    tables: list[At]
    """The loop's weight, then the real and imaginary parts of its phase, where it has those."""


def _refusal(cause: str) -> InputError:
    return InputError(f"the heat bath needs an action that is linear in each link, but {cause}")


def _trace_factors(loops: LoopSum, lattice: GaugeLattice) -> list[complex]:
    """The g for which the function is a constant plus Σ Re(g* tr W)."""
    gradients, specs = Gradients(loops, lattice), loops.specs(lattice)
    at_couplings = Function(lambda *paths: gradients.traced(*paths, *loops.couplings), *specs)
    if not (all(gradients.through_trace) and at_couplings.is_constant):
        raise _refusal("a function in this one is not linear in the traces of its loops")
    return [complex(g[0, 0]) for g in at_couplings(*[lattice.group.origin] * len(specs))]


def _staples(loops: LoopSum, lattice: GaugeLattice, table: Table) -> Iterator[_Staple]:
    boundaries, factors = lattice.boundaries, _trace_factors(loops, lattice)
    for use, coefficient in zip(loops.uses, loops.coefficients, strict=True):
        for (path, *_), g in zip(use, factors, strict=True):
            phase = boundaries.phase(path)
            for j, link in enumerate(path.links):
                # Re tr W = Re tr W†, so a loop may be turned to run along the link.
                own = path if link.is_forward else path.reversed()
                k = j if link.is_forward else len(path.steps) - 1 - j
                rest = Path(path.dimensions, own.steps[k:] + own.steps[:k]).links[1:]
                z, factor = (phase, g.conjugate()) if link.is_forward else (phase.conj(), g)
                columns = [weight_of(use, lattice)] * boundaries.is_open
                columns += [z.real, z.imag] * bool(boundaries.twist)
                start = tuple(-x for x in link.offset)
                tables = [table.add(column, start) for column in columns]
                yield _Staple(link.axis, rest, -coefficient * factor, tables)


def _staple_formula(
    group: MatrixGroup, forwards: tuple[bool, ...], tables: int, is_real: bool
) -> Callable[..., Array]:
    def add_staple(so_far: Array, *args: Array) -> Array:
        links, values = args[: len(forwards)], list(args[len(forwards) : -3])
        is_first, re, im = args[-3:]
        factor = (re if is_real else re + 1j * im) * (values.pop(0) if tables % 2 else 1)
        factor = factor * (values[0] + 1j * values[1] if values else 1)
        steps = (
            u if is_forward else dagger(u) for u, is_forward in zip(links, forwards, strict=True)
        )
        product = group.product(*steps) if links else np.eye(group.n)
        return np.where(is_first == 1, 0.0, so_far) + per_matrix(factor * np.ones(())) * product

    return add_staple


class HeatBathSweeps:
    def __init__(self, grid: Grid, lattice: GaugeLattice, parts: Parts, method: HeatBath) -> None:
        if lattice.site_fields or parts.others:
            raise _refusal("this one has site fields" if lattice.site_fields else "smearing is not")
        self._grid, self._method, self._table, group = grid, method, Table(grid), lattice.group
        staples = [x for loops in parts.sums for x in _staples(loops, lattice, self._table)]
        self._staple = grid.field(lattice.links.point_codec, shared="path forces")

        def heat(u: Array, staple: Array, own: Array, position: Array, *args: Array) -> Array:
            axis, colour, seed, number = args
            draw = link_updates.heating(Stream(seed, position[..., 0], number, position[..., 1]))
            return choose(own == colour, link_updates.updated(group, u, staple, draw, axis), u)

        def reflect(u: Array, staple: Array, own: Array, position: Array, *args: Array) -> Array:
            new = link_updates.updated(group, u, staple, link_updates.reflection, 0)
            return choose(own == args[1], new, u)

        formulas = functools.cache(functools.partial(_staple_formula, group))
        self._stages: list[tuple[float, list[Sweep], list[Sweep]]] = []
        for axis in range(lattice.dimensions):
            own = [staple for staple in staples if staple.axis == axis] or [
                _Staple(axis, [], 0j, [])
            ]
            colours, sums = _colours(own, lattice), _staple_stencils(own, formulas)
            reads = [At("q", axis), At("staple"), self._table.add(colours), At("positions")]
            updates = [Stencil(f, [Row(reads, [At("q", axis)], [axis])]) for f in (heat, reflect)]
            for colour in range(colours.max() + 1):
                blocks = grid.layout.blocks_of(colours == colour)
                adds, moves = ([grid.sweep(x, blocks) for x in kind] for kind in (sums, updates))
                self._stages.append((float(colour), adds, moves))
        self._table.close()

    def __call__(self, q: Field, seed: int, number: int) -> None:
        fields = {"q": q, "staple": self._staple, "positions": self._grid.positions}
        fields |= self._table.fields
        for sweep in range(1 + self._method.overrelaxation):
            for colour, sums, updates in self._stages:
                for add in sums:
                    add(**fields)
                updates[sweep > 0](colour, seed, number, **fields)


def _colours(staples: list[_Staple], lattice: GaugeLattice) -> Array:
    offsets = {link.offset for x in staples for link in x.links if link.axis == x.axis}
    if any(not np.any(np.mod(offset, lattice.shape)) for offset in offsets):
        shape = "x".join(map(str, lattice.shape))
        raise _refusal(f"on the lattice {shape}, one of its loops runs twice through a link")
    return colouring(lattice.shape, offsets)


def _staple_stencils(staples: list[_Staple], formulas: Callable[..., Any]) -> list[Stencil]:
    kinds = grouped(
        ((tuple(link.is_forward for link in x.links), len(x.tables), not x.factor.imag), x)
        for x in staples
    )
    stencils: list[Stencil] = []
    for kind, own in kinds.items():
        rows: list[Row] = []
        for x in own:
            reads = [
                At("staple"),
                *(At("q", link.axis, link.offset) for link in x.links),
                *x.tables,
            ]
            constants = [int(not (stencils or rows)), x.factor.real, x.factor.imag]
            rows.append(Row(reads, [At("staple")], constants))
        stencils.append(Stencil(formulas(*kind), rows))
    return stencils
