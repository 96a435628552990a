"""Sums of algebra elements from nearby sites, each brought home along a path of links.

Paths that leave home along the same link share its transport, as in Horner's rule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gaugehmc.jit import At, Field, Grid, Row, Stencil
from gaugehmc.lattice.content import Component
from gaugehmc.lattice.gauge.paths import Link, Path
from gaugehmc.lattice.gauge.setting import grouped
from manifolds.matrices import dagger
from manifolds.tracing import Array


class Delivery(NamedTuple):
    """`factor` times an element of the field "x", which belongs at the far end of `route`."""

    target: int
    source: At
    factor: float
    route: Path


class _Shape(NamedTuple):
    """Of a tree of routes: what ends here, then each onward link's direction and tree."""

    leaves: int
    branches: tuple[tuple[bool, Any], ...]


def _tree(deliveries: Sequence[Delivery], depth: int) -> tuple[_Shape, list[At], list[float]]:
    """With what its formula reads, and the factors, both in the order of their use."""
    here = [x for x in deliveries if len(x.route.steps) == depth]
    onward: dict[Link, list[Delivery]] = grouped(
        (x.route.links[depth], x) for x in deliveries if len(x.route.steps) > depth
    )
    reads, factors, branches = [x.source for x in here], [x.factor for x in here], []
    # Sorted, so that trees which differ only by a rotation of the axes share a formula.
    subtrees = [(link, _tree(own, depth + 1)) for link, own in onward.items()]
    for link, (shape, more_reads, more_factors) in sorted(
        subtrees, key=lambda pair: (pair[0].is_forward, pair[1][0])
    ):
        branches.append((link.is_forward, shape))
        reads += [*more_reads, At("q", link.axis, link.offset)]
        factors += more_factors
    return _Shape(len(here), tuple(branches)), reads, factors


def _formula(own: Component, shape: _Shape, reads: int) -> Callable[..., Array]:
    codec: Any = own.momentum_codec
    group: Any = own.manifold

    def total(shape: _Shape, values: Iterator[Array], factors: Iterator[Array]) -> Array:
        """In packed form, which holds each independent number once."""
        result = sum(next(factors) * next(values) for _ in range(shape.leaves))
        for is_forward, subtree in shape.branches:
            there, link = codec.unpack(total(subtree, values, factors)), next(values)
            result = result + codec.pack(
                group.transport(dagger(link) if is_forward else link, there)
            )
        return result

    def transport_kick(p: Array, *args: Array) -> Array:
        *factors, dt = args[reads:]
        return p + codec.unpack(dt * total(shape, iter(args), iter(factors)))

    return transport_kick


class Transport:
    """p ← p + dt Σ deliveries. The field x holds packed momenta."""

    def __init__(
        self, grid: Grid, components: Sequence[Component], deliveries: Sequence[Delivery]
    ) -> None:
        rows = []
        for target, own in sorted(grouped((x.target, x) for x in deliveries).items()):
            shape, reads, factors = _tree(own, 0)
            (component,) = (c for c in components if target in c.elements)
            row = Row([At("p", target), *reads], [At("p", target)], factors)
            rows.append(((component, shape, len(reads)), row))
        self._sweeps = [
            grid.sweep(Stencil(_formula(*kind), own)) for kind, own in grouped(rows).items()
        ]

    def __call__(self, dt: float, *, p: Field, x: Field, q: Field) -> None:
        for sweep in self._sweeps:
            sweep(dt, p=p, x=x, q=q)
