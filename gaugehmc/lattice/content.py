"""What one site holds, and sweeps that treat each of its elements alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import At, Codec, Field, Grid, Row, Stencil, plain_codec
from gaugehmc.sampler.model import point_spec
from manifolds import Manifold, MatrixGroup, Product
from manifolds.product import Copies
from manifolds.tracing import Array

_OF_WHOLE_SITES = ("positions", "accepted")


@dataclass(frozen=True, eq=False)
class Component:
    """Those elements of a site that lie on one manifold."""

    manifold: Manifold
    elements: range
    number: int = 0

    @functools.cached_property
    def point_codec(self) -> Codec:
        return plain_codec(point_spec(self.manifold))

    @functools.cached_property
    def momentum_codec(self) -> Codec:
        space = self.manifold
        if isinstance(space, MatrixGroup):
            return Codec(space.dimension, space.pack_algebra, space.unpack_algebra)
        return self.point_codec


class Content:
    """On the host a site is points of `manifold`, with the axes `site_shape`.

    On a device the parts of a `Product` may be elements of their own, so that a stencil can read
    one without the others.
    """

    def __init__(self, manifold: Manifold, site_shape: tuple[int, ...], in_parts: bool = False):
        if manifold.has_chart:
            raise InputError(
                f"a lattice cannot hold {manifold}: map a Euclidean field in the action"
            )
        self.manifold, self.site_shape = manifold, site_shape
        self.points_per_site = int(np.prod(site_shape) // np.prod(manifold.shape))
        self.components = [Component(manifold, range(self.points_per_site))]
        self.host_point = self.components[0].point_codec
        self.host_momentum = self.components[0].momentum_codec
        if in_parts:
            assert isinstance(manifold, Product)
            self.components, first = [], 0
            for number, part in enumerate(manifold.parts.values()):
                space, count = (
                    (part.manifold, part.count) if isinstance(part, Copies) else (part, 1)
                )
                self.components.append(Component(space, range(first, first + count), number))
                first += count
        self.points = [c.point_codec for c in self.components for _ in c.elements]
        self.momenta = [c.momentum_codec for c in self.components for _ in c.elements]
        if in_parts:
            self.host_momentum = _translation(self.points, self.momenta)


def _translation(plain: Sequence[Codec], packed: Sequence[Codec]) -> Codec:
    """Stores a vector that holds values as `plain` codecs do, in the `packed` ones."""

    def recode(numbers: Array, old: Sequence[Codec], new: Sequence[Codec]) -> Array:
        pieces = np.split(numbers, np.cumsum([codec.size for codec in old[:-1]]), axis=-1)
        triples = zip(pieces, old, new, strict=True)
        return np.concatenate([b.pack(a.unpack(x)) for x, a, b in triples], axis=-1)

    return Codec(
        sum(codec.size for codec in packed),
        lambda values: recode(values, plain, packed),
        lambda numbers: recode(numbers, packed, plain),
    )


class EachElement:
    """`writes = formula(component, *reads, element, *parameters)`, which needs no neighbours."""

    def __init__(
        self,
        grid: Grid,
        components: Sequence[Component],
        formula: Callable[..., Any],
        reads: Sequence[str],
        *writes: str,
    ) -> None:
        def places(names: Sequence[str], element: int) -> list[At]:
            return [At(name, 0 if name in _OF_WHOLE_SITES else element) for name in names]

        self._sweeps = []
        for component in components:
            rows = [Row(places(reads, e), places(writes, e), [e]) for e in component.elements]
            bound = functools.update_wrapper(functools.partial(formula, component), formula)
            self._sweeps.append(grid.sweep(Stencil(bound, rows)))

    def __call__(self, *parameters: Any, **fields: Field) -> None:
        for sweep in self._sweeps:
            sweep(*parameters, **fields)


def copy(_: Component, q: Array, element: Array) -> Array:
    return q


def clearing(grid: Grid, components: Sequence[Component]) -> EachElement:
    """Sets the momenta "p" to zero."""

    def clear(_: Component, p: Array, element: Array) -> Array:
        return np.zeros_like(p)

    return EachElement(grid, components, clear, ["p"], "p")


def adding(grid: Grid, components: Sequence[Component]) -> EachElement:
    """p ← p + factor·other."""

    def add(_: Component, p: Array, other: Array, element: Array, factor: Array) -> Array:
        return p + factor * other

    return EachElement(grid, components, add, ["p", "other"], "p")
