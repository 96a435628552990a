"""Moves lattice fields between the arrays that users see and a device."""

from __future__ import annotations

from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import At, Field, Grid
from gaugehmc.jit.gpu_arrays import on_host
from gaugehmc.lattice.content import Component, Content, EachElement
from gaugehmc.lattice.totals import Density, Summation
from gaugehmc.parallel.spread import Spread, own_part, rows_of, spread, whole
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

    def _own_states(self, given: Any) -> Array:
        """This rank's share of one state, or of one for each chain."""
        grid, content = self._grid, self._content
        shape, domain = grid.shape + content.site_shape, grid.domain
        if not isinstance(given, Spread):
            return model.start_array(on_host(given), content.manifold, shape, grid.chains)[
                domain.box
            ]
        if given.domain.ranks not in (domain.ranks, domain.inner.ranks):
            raise InputError("a field that is spread over ranks needs a run on the same ranks")
        model.start_array(
            np.broadcast_to(given.own.flat[0], given.shape), content.manifold, shape, grid.chains
        )
        own = own_part(given, domain.inner if given.shape == shape else domain)
        return np.broadcast_to(
            own.astype(content.manifold.dtype, copy=False), domain.local + content.site_shape
        )

    def _upload(self, q: Field, given: Any) -> None:
        content, values = self._content, self._own_states(given)
        self._grid.upload(
            q.seen_through(content.host_point),
            values.reshape(*self._grid.domain.local, -1, *content.manifold.shape),
        )

    def load(self, q: Field, given: Any, name: str = "init") -> None:
        """One state, or one for each chain. What is just off the manifold is put on it."""
        self._upload(q, given)
        if self._strays(q=q).values.any():
            raise model.off_manifold_error(self._content.manifold, name)
        self._settle(q=q)

    def points(self, q: Field) -> Array:
        domain, fields = (
            self._grid.domain,
            self._grid.download(q.seen_through(self._content.host_point)),
        )
        return spread(fields.reshape(domain.local + self._content.site_shape), domain)

    def stored(self, q: Field) -> Array:
        return self.points(q)

    def observe(self, functions: model.Observables, q: Field) -> dict[str, Array]:
        """NumPy functions of a copy of each chain's field, which one rank gathers."""
        if not functions:
            return {}
        domain, manifold = self._grid.domain, self._content.manifold
        is_observer, found = (
            domain.inner.ranks.rank == 0,
            np.zeros((domain.local[0], len(functions))),
        )
        fields = [whole(state, is_observer) for _, state in rows_of(self.stored(q))]
        for field in fields:
            field.flags.writeable = False
        with domain.ranks.agreeing():
            for i, (name, function) in enumerate(functions.items() if is_observer else ()):
                found[:, i] = model.observe(name, function, manifold, fields)
        return dict(zip(functions, self._grid.of_all_ranks(found, [0]).T, strict=True))
