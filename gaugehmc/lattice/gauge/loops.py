"""Sums over the lattice of a function of loops, and how a stencil reads its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gaugehmc.jit import At, Field, Grid
from gaugehmc.lattice.gauge.paths import Use
from gaugehmc.lattice.gauge.rows import Table, grouped
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.lattice.totals import Density, Summation, Totals
from gaugehmc.sampler.model import point_spec
from manifolds import MatrixGroup
from manifolds.matrices import dagger, per_matrix, trace
from manifolds.tracing import Array, Function, Spec, grad

SOURCE = "the source"
"""An argument may read this field of algebra elements, which is held fixed."""


def mean_trace(loop: Array) -> Array:
    return trace(loop).real * (1 / loop.shape[-1])


def no_action(*_: Array) -> Array:
    return 0.0


@dataclass(frozen=True)
class LoopSum:
    """Σ_x Σ_uses coefficient · weight · function(*arguments, *couplings).

    The weight comes from the boundaries. Functions take leading batch axes.
    """

    function: Callable[..., Array]
    uses: Sequence[Use]
    coefficients: Sequence[float]
    couplings: Sequence[float] = ()
    means: Mapping[str, Callable[..., Array]] = field(default_factory=dict)
    """Other functions of the same arguments, whose weighted means are observables."""

    def specs(self, lattice: GaugeLattice) -> list[Spec]:
        names = ("" if x.field == SOURCE else x.field for x in self.uses[0])
        return [point_spec(lattice.component(name).manifold) for name in names]


class Factor(NamedTuple):
    read: int
    is_forward: bool


class Reader(NamedTuple):
    """Makes the arguments and the weight of a use from what its row reads."""

    group: MatrixGroup
    products: tuple[tuple[Factor, ...], ...]
    phases: tuple[tuple[int, int] | None, ...]
    """Where the real and imaginary parts of each argument's phase are."""
    weight: int | None
    reads: int

    def __call__(self, values: Sequence[Array]) -> tuple[list[Array], Callable[[Array], Array]]:
        """The arguments, and the function that weighs a value."""
        arguments = []
        for product, phase in zip(self.products, self.phases, strict=True):
            factors = [values[i] if is_forward else dagger(values[i]) for i, is_forward in product]
            value = self.group.product(*factors) if len(factors) > 1 else factors[0]
            if phase is not None:
                value = per_matrix(values[phase[0]] + 1j * values[phase[1]]) * value
            arguments.append(value)

        def weighted(value: Array) -> Array:
            if self.weight is None:
                return value
            weight = values[self.weight]
            weight = np.reshape(
                weight, np.shape(weight) + (1,) * (np.ndim(value) - np.ndim(weight))
            )
            # The function may have no value on a loop that is not there.
            return np.where(weight > 0, weight * value, 0.0)

        return arguments, weighted


def weight_of(use: Use, lattice: GaugeLattice) -> Array:
    times = [site[-1] for argument in use for site in argument.path.sites]
    return lattice.boundaries.weight(min(times), max(times))


def reading(use: Use, lattice: GaugeLattice, table: Table) -> tuple[Reader, list[At]]:
    """A link that several paths share is read once, so their common start is multiplied once."""
    boundaries, reads = lattice.boundaries, list[At]()

    def read(at: At, is_shared: bool = True) -> int:
        if not (is_shared and at in reads):
            reads.append(at)
        return reads.index(at) if is_shared else len(reads) - 1

    products, phases = [], list[tuple[int, int] | None]()
    for path, name, element in use:
        if name == SOURCE:
            factors = [Factor(read(At("source", element, path.sites[-1])), True)]
        elif name:
            element = lattice.component(name).elements[0]
            factors = [Factor(read(At("q", element, path.sites[-1])), True)]
        else:
            factors = [Factor(read(At("q", x.axis, x.offset)), x.is_forward) for x in path.links]
        products.append(tuple(factors))
        phases.append(None)
        if boundaries.twist and not name and path.is_closed(lattice.shape):
            z = boundaries.phase(path)
            phases[-1] = (read(table.add(z.real), False), read(table.add(z.imag), False))
    weight = read(table.add(weight_of(use, lattice)), False) if boundaries.is_open else None
    return Reader(lattice.group, tuple(products), tuple(phases), weight, len(reads)), reads


class LoopSummation:
    """The value of a `LoopSum`, and its means."""

    def __init__(self, grid: Grid, lattice: GaugeLattice, loops: LoopSum, pending: int = 0) -> None:
        self._table, self._couplings = Table(grid), loops.couplings
        rows = []
        for use, coefficient in zip(loops.uses, loops.coefficients, strict=True):
            reader, reads = reading(use, lattice, self._table)
            rows.append((reader, (reads, [coefficient], np.mean(weight_of(use, lattice)))))
        densities = []
        for reader, own in grouped(rows).items():
            uses, constants, weights = zip(*own, strict=True)
            formula = _density(reader, loops.function, *loops.means.values())
            densities.append(
                Density(formula, uses, list(loops.means), constants, float(np.mean(weights)))
            )
        self._table.close()
        self._sum = Summation(grid, *densities, pending=pending)

    def __call__(self, q: Field) -> Totals:
        return self._sum(*self._couplings, q=q, **self._table.fields)

    def by_slice(self, q: Field) -> Array:
        return self._sum.by_slice(q=q, **self._table.fields)


@functools.lru_cache(maxsize=16)
def _density(
    reader: Reader, function: Callable[..., Array], *means: Callable[..., Array]
) -> Callable[..., list[Array]]:
    """Remembered, so that sums of the same kind share a kernel."""

    def loop_action(*args: Array) -> list[Array]:
        arguments, weighted = reader(args)
        coefficient, *couplings = args[reader.reads :]
        action = coefficient * function(*arguments, *couplings)
        return [*map(weighted, [action, *(f(*arguments, *couplings) for f in means)])]

    return loop_action


class Gradients:
    """Those of a sum's function by each of its arguments."""

    def __init__(self, loops: LoopSum, lattice: GaugeLattice) -> None:
        self._loops, self._specs = loops, loops.specs(lattice)
        self.specs = [*self._specs, *[Spec()] * len(loops.couplings)]
        self.function = Function(self.traced, *self.specs, inline=True)

    def traced(self, *args: Array) -> tuple[Array, ...]:
        specs, couplings = self._specs, args[len(self._specs) :]
        ends = np.cumsum([spec.size for spec in specs[:-1]], dtype=int)

        def parts(numbers: Array) -> tuple[Array, ...]:
            return tuple(map(Spec.from_reals, specs, np.split(numbers, ends)))

        numbers = np.concatenate(list(map(Spec.to_reals, specs, args)))
        return parts(grad(lambda x: self._loops.function(*parts(x), *couplings))(numbers))

    @functools.cached_property
    def through_trace(self) -> list[bool]:
        """For each path, whether only its trace matters, which makes the gradient c·1."""

        def is_multiple_of_one(i: int) -> bool:
            def rest(*args: Any) -> Array:
                gradient = self.traced(*args)[i]
                return gradient - gradient[0, 0] * np.eye(len(gradient))

            return Function(rest, *self.specs).is_zero

        return [not x.field and is_multiple_of_one(i) for i, x in enumerate(self._loops.uses[0])]
