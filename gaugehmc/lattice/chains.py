"""Chains of lattice fields. Python walks the trajectory, and the device does each move."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaugehmc.errors import InputError, one_of
from gaugehmc.jit import At, Field, Grid
from gaugehmc.lattice.system import Content, LatticeSystem, Momenta, numbers_per_site
from gaugehmc.lattice.terms import Density, Term
from gaugehmc.lattice.totals import Summation, fetch
from gaugehmc.sampler import model
from gaugehmc.sampler.hmc import (
    Luck,
    Outcome,
    Setting,
    State,
    conclude,
    draw_luck,
    trajectory,
    transition,
)
from gaugehmc.sampler.model import Batch, Request, Trip
from gaugehmc.sampler.randomness import Stream
from gaugehmc.sampler.schemes import Schedule
from gaugehmc.sampler.traced_drift import python_device, trace_drift
from manifolds.tracing import Array

STARTS = ("cold", "hot")
_TRAJECTORIES_OF_LUCK = 64


def _open_system(
    shape: tuple[int, ...], content: Content, terms: Sequence[Term], request: Request
) -> LatticeSystem:
    if not isinstance(request.moves, Schedule):
        raise InputError("on a lattice, the integrator must be a name, a table or a Scheme")
    manifold = content.manifold
    compiles = manifold.drift_info.exact is not None or trace_drift(manifold) is not None
    grid = Grid(
        request.device if compiles else python_device(request.device), request.chains, shape
    )
    grid.reserve(numbers_per_site(content, terms, request.moves.has_shifts))
    return LatticeSystem(grid, content, terms)


class LatticeChains:
    batch_size = 1

    def __init__(
        self,
        shape: tuple[int, ...],
        content: Content,
        terms: Sequence[Term],
        request: Request,
        init: Any,
    ) -> None:
        self._request, self._content = request, content
        self.system = _open_system(shape, content, terms, request)
        self._grid = self.system.grid
        q = self._grid.field(content.point_codec, content.elements)
        if init is None or isinstance(init, str):
            self._fill(q, one_of("start", "cold" if init is None else init, STARTS))
        else:
            self._load(q, init)
        self.state = State(q, self.system.potential(q))
        fetch(self._grid, self.state.potential)
        if not all(np.isfinite(totals.limbs).all() for totals in self.state.potential):
            raise InputError("the action is not finite at the start")
        self._luck: tuple[int, Luck] | None = None

    def _fill(self, q: Field, start: str) -> None:
        def cold(*_: Array) -> Array:
            return self._content.manifold.origin

        def hot(position: Array, element: Array, seed: Array) -> Array:
            stream = Stream(seed, position[..., 0], 0, position[..., 1])
            return model.random_point(self._content.manifold, stream, element)

        sweep = self.system.each_element(hot if start == "hot" else cold, ["positions"], "q")
        sweep(self._request.seed, q=q, positions=self._grid.positions)

    def _load(self, q: Field, init: Any) -> None:
        content, layout, manifold = self._content, self._grid.layout, self._content.manifold
        values = model.start_array(init, manifold, layout.shape + content.site_shape, layout.chains)
        self._grid.upload(q, values.reshape(layout.chains, *layout.shape, -1, *manifold.shape))

        def strays(point: Array) -> list[Array]:
            return [np.where(model.settle(manifold, point)[1], 0.0, 1.0)]

        def settle(point: Array, _: Array) -> Array:
            return model.settle(manifold, point)[0]

        uses = [[At("q", element)] for element in range(content.elements)]
        count = Summation(self._grid, Density(strays, uses))(q=q)
        fetch(self._grid, [count])
        if count.values.any():
            raise model.off_manifold_error(manifold)
        self.system.each_element(settle, ["q"], "q")(q=q)

    def _luck_of(self, trajectory: int) -> Luck:
        """Drawn for many trajectories at once, which NumPy does as fast as for one."""
        group, i = divmod(trajectory, _TRAJECTORIES_OF_LUCK)
        if self._luck is None or self._luck[0] != group:
            numbers = trajectory - i + np.arange(_TRAJECTORIES_OF_LUCK)[:, None]
            stream = Stream(self._request.seed, np.arange(self._request.chains), numbers)
            self._luck = (group, draw_luck(stream))
        return Luck(self._luck[1].log_uniform[i], self._luck[1].stretch[i].item())

    @np.errstate(all="ignore")
    def advance(self, first: int, count: int, setting: Setting) -> Batch:
        request, system = self._request, self.system
        stream = Stream(request.seed, None, first)
        self.state, outcome = transition(
            system, request.moves, setting, self.state, stream, self._luck_of(first)
        )
        return self._batch(Outcome(*(np.full((1, request.chains), member) for member in outcome)))

    def example(self) -> Batch:
        return self._batch(model.blank_outcome(self._request.chains))

    def _batch(self, outcome: Outcome) -> Batch:
        action: Array = 0.0
        observables: dict[str, Array] = {}
        for term, totals in zip(self.system.terms, self.state.potential, strict=True):
            own_action, *others = totals.values.T[:, None]
            action = action + own_action
            uses = self._grid.layout.volume * len(term.density.uses)
            observables.update(zip(term.density.means, (x / uses for x in others), strict=True))
        return Batch(outcome, action, {**observables, "action": action})

    def measure(self, batch: Batch) -> dict[str, Array]:
        if not self._request.observables:
            return {}
        fields = self.points()
        fields.flags.writeable = False
        return {
            name: model.observe(name, function, self._content.manifold, fields)[None]
            for name, function in self._request.observables.items()
        }

    def points(self) -> Array:
        self.system.release_proposal()
        layout = self._grid.layout
        fields = self._grid.download(self.state.q)
        return fields.reshape(layout.chains, *layout.shape, *self._content.site_shape)


class LatticeBench:
    """`request.chains` states at a time."""

    def __init__(
        self, shape: tuple[int, ...], content: Content, terms: Sequence[Term], request: Request
    ) -> None:
        self._system, self._moves = _open_system(shape, content, terms, request), request.moves
        self._grid = self._system.grid
        self._q = self._grid.field(content.point_codec, content.elements)
        self._p = self._grid.field(content.momentum_codec, content.elements)

    def _each(self, function: Callable[[], Sequence[Array]], *states: Array) -> list[Array]:
        """Call a function with the fields q and p set to each batch of states in turn."""
        layout = self._grid.layout

        def on_batch(*batch: Array) -> Sequence[Array]:
            for field, values in zip((self._q, self._p), batch, strict=False):
                self._grid.upload(
                    field, values.reshape(layout.chains, *layout.shape, -1, *values.shape[2:])
                )
            return function()

        return model.in_batches(on_batch, layout.chains, *states)

    def _download(self, field: Field) -> Array:
        shape = self._system.content.manifold.shape
        return self._grid.download(field).reshape(self._grid.layout.chains, -1, *shape)

    def potential(self, q: Array) -> Array:
        def action() -> list[Array]:
            totals = self._system.potential(self._q)
            fetch(self._grid, totals)
            return [sum(total.values[:, 0] for total in totals)]

        return self._each(action, q)[0]

    def force(self, q: Array) -> Array:
        def kick() -> list[Array]:
            self._system.kick(self._q, Momenta(self._p), range(len(self._system.terms)), 1.0)
            return [self._download(self._p)]

        return self._each(kick, q, np.zeros_like(q))[0]

    def propose(self, q: Array, p: Array, dt: float, steps: int) -> Trip:
        def trip() -> Trip:
            system, momenta = self._system, Momenta(self._p)
            energy = (system.potential(self._q), system.kinetic_energy(self._q, momenta))
            path = trajectory(system, self._moves, self._q, momenta, dt, steps)
            unprojected = self._download(path.q)
            result = Trip.of(conclude(system, energy, path), unprojected)
            return result._replace(
                q=self._download(result.q), p=result.p.sign * self._download(self._p)
            )

        return Trip(*self._each(trip, q, p))
