"""The force of any function of loops, in two sweeps.

Moving a link by U → exp(Y) U moves a path W that holds it by W → exp(Y') W, with Y' being Y
transported to the path's start. So the first sweep multiplies out each path once, and stores the
force on it as if it were one link. The second transports that force to each of the path's links,
from the nearer end. For the plaquette P, with X its part in the algebra, this is the divergence

    F_μ(x) ∝ Σ_ν [X_μν(x) - U_ν(x-ν)† X_μν(x-ν) U_ν(x-ν)],

which for SU(3) takes half the arithmetic of summing staples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gaugehmc.jit import At, Codec, Field, Grid, Row, Stencil
from gaugehmc.lattice.gauge.loops import SOURCE, Gradients, LoopSum, Reader, reading
from gaugehmc.lattice.gauge.paths import Path, Use
from gaugehmc.lattice.gauge.rows import Table, grouped
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.lattice.gauge.transport import Delivery, Transport
from manifolds.matrices import dagger
from manifolds.tracing import Array


class _Stored(NamedTuple):
    """The force on an argument, at its path's start or at its end."""

    argument: int
    at_end: bool


def _negated(offset: Sequence[int]) -> tuple[int, ...]:
    return tuple(-x for x in offset)


def _deliveries(
    use: Use, lattice: GaugeLattice, through_trace: Sequence[bool]
) -> Iterator[tuple[_Stored, Delivery]]:
    """Each one's source has its offset, and awaits its element."""
    for i, (path, name, _) in enumerate(use):
        if name and name != SOURCE:
            target, source = (
                lattice.component(name).elements[0],
                At("x", 0, _negated(path.sites[-1])),
            )
            yield _Stored(i, False), Delivery(target, source, 1.0, Path(path.dimensions, ()))
        for j, link in enumerate(() if name else path.links):
            # A link belongs to the site that it leaves in the forward direction.
            k = j + (not link.is_forward)
            at_end = 2 * k > len(path.steps)
            route = Path(path.dimensions, path.steps[k:] if at_end else path.steps[:k])
            source, sign = At("x", 0, _negated(link.offset)), 1.0 if link.is_forward else -1.0
            # The force of a trace commutes with its path, and so is the same at both ends.
            stored = _Stored(i, at_end and not through_trace[i])
            yield stored, Delivery(link.axis, source, sign, route if at_end else route.reversed())


def _formula(
    lattice: GaugeLattice, names: Sequence[str], gradients: Gradients, reader: Reader, wanted: Any
) -> Callable[..., Any]:
    group, through_trace = lattice.group, gradients.through_trace

    def force(value: Array, gradient: Array, i: int, at_end: bool) -> Array:
        own = lattice.component(names[i])
        if through_trace[i]:
            g = gradient[..., :1, :1] / (2 * group.kappa)
            x = g.real * group.to_algebra(value)
            if group.dtype is not np.float64:
                x = x - g.imag * group.to_algebra(1j * value)
        elif at_end:
            x = group.force(dagger(gradient), dagger(value))
        else:
            x = own.manifold.force(value, gradient)
        return own.momentum_codec.pack(x)

    def loop_forces(*args: Array) -> Any:
        arguments, weighted = reader(args)
        coefficient, *couplings = args[reader.reads :]
        slopes = gradients.function(*arguments, *couplings)
        forces = [
            weighted(force(arguments[i], coefficient * slopes[i], i, end)) for i, end in wanted
        ]
        return forces if len(forces) > 1 else forces[0]

    return loop_forces


class PathForces:
    """The first sweep. It fills `field`, which lasts until the next force is taken."""

    def __init__(self, grid: Grid, lattice: GaugeLattice, sums: Sequence[LoopSum]) -> None:
        self._table, self._sweeps, codecs = Table(grid), [], list[Codec]()
        self.deliveries: list[Delivery] = []
        for loops in sums:
            gradients, names = Gradients(loops, lattice), [x.field for x in loops.uses[0]]
            rows = []
            for use, coefficient in zip(loops.uses, loops.coefficients, strict=True):
                wanted, first = (
                    grouped(_deliveries(use, lattice, gradients.through_trace)),
                    len(codecs),
                )
                for stored, deliveries in wanted.items():
                    self.deliveries += [
                        x._replace(source=At("x", len(codecs), x.source.offset)) for x in deliveries
                    ]
                    codecs.append(
                        Codec(lattice.component(names[stored.argument]).momentum_codec.size)
                    )
                reader, reads = reading(use, lattice, self._table)
                writes = [At("x", element) for element in range(first, len(codecs))]
                rows.append(((reader, tuple(wanted)), Row(reads, writes, [coefficient])))
            for kind, own in grouped(rows).items():
                sweep = grid.sweep(Stencil(_formula(lattice, names, gradients, *kind), own))
                self._sweeps.append((sweep, loops.couplings))
        self._table.close()
        self.field = grid.field(codecs, shared="path forces")

    def __call__(self, **fields: Field) -> Field:
        for sweep, couplings in self._sweeps:
            sweep(*couplings, x=self.field, **fields, **self._table.fields)
        return self.field


class LoopForce:
    """Of several sums at once, which lets them share transports."""

    def __init__(self, grid: Grid, lattice: GaugeLattice, sums: Sequence[LoopSum]) -> None:
        self._paths = PathForces(grid, lattice, sums)
        self._transport = Transport(grid, lattice.content.components, self._paths.deliveries)

    def kick(self, q: Field, p: Field, dt: float, **source: Field) -> None:
        self._transport(dt, p=p, x=self._paths(q=q, **source), q=q)
