"""Moves lattice fields between the arrays that users see and a device."""

from __future__ import annotations

from typing import Any

import numpy as np

from gaugehmc.jit import At, Field, Grid
from gaugehmc.jit.gpu_arrays import on_host
from gaugehmc.lattice.content import Component, Content, EachElement
from gaugehmc.lattice.totals import Density, Summation
from gaugehmc.sampler import model
from manifolds.tracing import Array


def settle(own: Component, point: Array, element: Array) -> Array:
    return model.settle(own.manifold, point)[0]


def _strays(own: Component) -> Density:
    def strays(point: Array) -> list[Array]:
        return [np.where(model.settle(own.manifold, point)[1], 0.0, 1.0)]

    return Density(strays, [[At("q", element)] for element in own.elements])


class Transfer:
    def __init__(self, grid: Grid, content: Content) -> None:
        self._grid, self._content = grid, content
        self._strays = Summation(grid, *map(_strays, content.components))
        self._settle = EachElement(grid, content.components, settle, ["q"], "q")

    def _upload(self, q: Field, given: Any) -> None:
        content, layout, manifold = self._content, self._grid.layout, self._content.manifold
        values = model.start_array(
            on_host(given), manifold, layout.shape + content.site_shape, layout.chains
        )
        self._grid.upload(
            q.seen_through(content.host_point),
            values.reshape(layout.chains, *layout.shape, -1, *manifold.shape),
        )

    def load(self, q: Field, given: Any, name: str = "init") -> None:
        """One state, or one for each chain. What is just off the manifold is put on it."""
        self._upload(q, given)
        if self._strays(q=q).values.any():
            raise model.off_manifold_error(self._content.manifold, name)
        self._settle(q=q)

    def points(self, q: Field) -> Array:
        layout = self._grid.layout
        fields = self._grid.download(q.seen_through(self._content.host_point))
        return fields.reshape(layout.chains, *layout.shape, *self._content.site_shape)

    def stored(self, q: Field) -> Array:
        return self.points(q)

    def observe(self, functions: model.Observables, q: Field) -> dict[str, Array]:
        """NumPy functions of a copy of each chain's field."""
        if not functions:
            return {}
        fields, manifold = self.stored(q), self._content.manifold
        fields.flags.writeable = False
        return {name: model.observe(name, f, manifold, fields) for name, f in functions.items()}
