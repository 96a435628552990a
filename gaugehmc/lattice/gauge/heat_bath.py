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
from gaugehmc.lattice.gauge.rows import Table, grouped
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.sampler.randomness import Stream
from manifolds import SO, SU, MatrixGroup, U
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


class _Kind(NamedTuple):
    """What a formula must know of a staple."""

    forwards: tuple[bool, ...]
    tables: int
    is_real: bool


class _Staple(NamedTuple):
    """The rest of a loop through U_axis(x), from that link's end back to x."""

    axis: int
    links: list[Link]
    factor: complex
    tables: list[At]
    """The loop's weight, then the real and imaginary parts of its phase, where it has those."""

    @property
    def kind(self) -> _Kind:
        forwards = tuple(link.is_forward for link in self.links)
        return _Kind(forwards, len(self.tables), not self.factor.imag)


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
                columns = [weight_of(use, lattice)] if boundaries.is_open else []
                if boundaries.twist:
                    columns += [z.real, z.imag]
                start = tuple(-x for x in link.offset)
                tables = [table.add(column, start) for column in columns]
                yield _Staple(link.axis, rest, -coefficient * factor, tables)


def _staple_formula(group: MatrixGroup, kinds: tuple[_Kind, ...]) -> Callable[..., Array]:
    reads = sum(len(kind.forwards) + kind.tables for kind in kinds)

    def add_staples(so_far: Array, *args: Array) -> Array:
        values, constants = iter(args), iter(args[reads:])
        total = np.where(next(constants) == 1, 0.0, so_far)
        for forwards, tables, is_real in kinds:
            links = [
                next(values) if is_forward else dagger(next(values)) for is_forward in forwards
            ]
            re, im = next(constants), next(constants)
            factor = (re if is_real else re + 1j * im) * (
                next(values) if tables % 2 else np.ones(())
            )
            if tables > 1:
                factor = factor * (next(values) + 1j * next(values))
            total = total + per_matrix(factor) * (
                group.product(*links) if links else np.eye(group.n)
            )
        return total

    return add_staples


class HeatBathSweeps:
    def __init__(self, grid: Grid, lattice: GaugeLattice, parts: Parts, method: HeatBath) -> None:
        if not isinstance(lattice.group, SU | U | SO):
            raise InputError(f"the heat bath knows no subgroups of {lattice.group}: use HMC alone")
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
            own = [staple for staple in staples if staple.axis == axis]
            own = own or [_Staple(axis, [], 0j, [])]
            colours, sums = _colours(own, lattice), _staple_stencils(own, formulas)
            reads = [At("q", axis), At("staple"), self._table.add(colours), At("positions")]
            updates = [Stencil(f, [Row(reads, [At("q", axis)], [axis])]) for f in (heat, reflect)]
            for colour in range(colours.max() + 1):
                blocks = grid.layout.blocks_of(grid.domain.tiled(colours == colour))
                adds, moves = ([grid.sweep(x, blocks) for x in kind] for kind in (sums, updates))
                self._stages.append((float(colour), adds, moves))
        self._table.close()

    def __call__(self, q: Field, seed: int, number: int) -> None:
        fields = {"q": q, "staple": self._staple, "positions": self._grid.positions}
        fields |= self._table.fields
        for sweep in range(1 + self._method.overrelaxation):
            for colour, sums, (heat, reflect) in self._stages:
                for add in sums:
                    add(**fields)
                (reflect if sweep else heat)(colour, seed, number, **fields)


def _colours(staples: list[_Staple], lattice: GaugeLattice) -> Array:
    offsets = {link.offset for x in staples for link in x.links if link.axis == x.axis}
    if any(not np.any(np.mod(offset, lattice.shape)) for offset in offsets):
        shape = "x".join(map(str, lattice.shape))
        raise _refusal(f"on the lattice {shape}, one of its loops runs twice through a link")
    return colouring(lattice.shape, offsets)


def _staple_stencils(staples: list[_Staple], formulas: Callable[..., Any]) -> list[Stencil]:
    """Each stencil is a pass over memory, so kinds that are equally many share one."""
    by_kind = sorted(grouped((x.kind, x) for x in staples).items())
    stencils: list[Stencil] = []
    for columns in grouped((len(own), own) for _, own in by_kind).values():
        rows: list[Row] = []
        for own in zip(*columns, strict=True):
            reads, constants = [At("staple")], [int(not (stencils or rows))]
            for x in own:
                reads += [*(At("q", link.axis, link.offset) for link in x.links), *x.tables]
                constants += [x.factor.real, x.factor.imag]
            rows.append(Row(reads, [At("staple")], constants))
        stencils.append(Stencil(formulas(tuple(column[0].kind for column in columns)), rows))
    return stencils
