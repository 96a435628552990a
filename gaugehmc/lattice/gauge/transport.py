"""Sums of algebra elements from nearby sites, each brought home along a path of links.

Paths that leave home along the same link share its transport, as in Horner's rule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gaugehmc.jit import At, Field, Grid, Row, Stencil
from gaugehmc.lattice.content import Component
from gaugehmc.lattice.gauge.paths import Link, Path
from gaugehmc.lattice.gauge.rows import grouped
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


class _Tree(NamedTuple):
    """`scale` times a sum whose first term has no factor. The lists are in the order of use."""

    shape: _Shape
    reads: list[At]
    factors: list[float]
    scale: float


def _tree(deliveries: Sequence[Delivery], depth: int) -> _Tree:
    here = [x for x in deliveries if len(x.route.steps) == depth]
    onward: dict[Link, list[Delivery]] = grouped(
        (x.route.links[depth], x) for x in deliveries if len(x.route.steps) > depth
    )
    subtrees = [(link, _tree(own, depth + 1)) for link, own in onward.items()]
    # So that trees which differ only by a rotation of the axes share a formula.
    subtrees.sort(key=lambda pair: (pair[0].is_forward, pair[1].shape))
    reads, factors = [x.source for x in here], list[float]()
    for link, tree in subtrees:
        reads += [*tree.reads, At("q", link.axis, link.offset)]
        factors += tree.factors
    scale, *others = [x.factor for x in here] + [tree.scale for _, tree in subtrees]
    shape = _Shape(len(here), tuple((link.is_forward, tree.shape) for link, tree in subtrees))
    return _Tree(shape, reads, factors + [x / scale for x in others], scale)


def _formula(own: Component, shape: _Shape, reads: int) -> Callable[..., Array]:
    codec: Any = own.momentum_codec
    group: Any = own.manifold

    def total(shape: _Shape, values: Iterator[Array], factors: Iterator[Array]) -> Array:
        """In packed form, which holds each independent number once."""
        terms = [next(values) for _ in range(shape.leaves)]
        for is_forward, subtree in shape.branches:
            there, link = codec.unpack(total(subtree, values, factors)), next(values)
            terms.append(codec.pack(group.transport(dagger(link) if is_forward else link, there)))
        return sum((next(factors) * term for term in terms[1:]), terms[0])

    def transport_kick(p: Array, *args: Array) -> Array:
        *factors, scale, dt = args[reads:]
        return p + (dt * scale) * codec.unpack(total(shape, iter(args), iter(factors)))

    return transport_kick


class Transport:
    """p ← p + dt Σ deliveries. The field x holds packed momenta."""

    def __init__(
        self, grid: Grid, components: Sequence[Component], deliveries: Sequence[Delivery]
    ) -> None:
        rows = []
        for target, own in sorted(grouped((x.target, x) for x in deliveries).items()):
            shape, reads, factors, scale = _tree(own, 0)
            (component,) = (c for c in components if target in c.elements)
            row = Row([At("p", target), *reads], [At("p", target)], [*factors, scale])
            rows.append(((component, shape, len(reads)), row))
        self._sweeps = [
            grid.sweep(Stencil(_formula(*kind), own)) for kind, own in grouped(rows).items()
        ]

    def __call__(self, dt: float, *, p: Field, x: Field, q: Field) -> None:
        for sweep in self._sweeps:
            sweep(dt, p=p, x=x, q=q)
