"""Chains whose state is one point. A whole transition is one kernel, a chain in each lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import At, Codec, Device, Direct, Grid, Row, Stencil, plain_codec
from gaugehmc.sampler import model
from gaugehmc.sampler.hmc import (
    Outcome,
    Setting,
    State,
    System,
    conclude,
    draw_luck,
    trajectory,
    transition,
)
from gaugehmc.sampler.model import Batch, Request, Trip
from gaugehmc.sampler.randomness import Purpose, Stream
from gaugehmc.sampler.schemes import Schedule
from gaugehmc.sampler.traced_drift import python_device
from manifolds.protocol import Drift, Manifold
from manifolds.tracing import Array, Function, Spec, choose, faithful, is_tracing

_MAX_BATCH = 512
_NUMBERS_PER_BATCH = 2**20
_START_ATTEMPTS = 100
_BENCH_WIDTH = 256


class Term(NamedTuple):
    value: Callable[[Array], Array]
    gradient: Callable[[Array], Array]


@dataclass(frozen=True)
class PointSystem(System):
    """A Hamiltonian on arrays of points, or on one traced point."""

    manifold: Manifold
    terms: Sequence[Term]
    traced_drift: Function | None = None
    """None if the system runs on numbers only."""

    def device(self, request: Request) -> Device:
        compiles = self.traced_drift is not None and isinstance(request.moves, Schedule)
        return request.device if compiles else python_device(request.device)

    def force(self, q: Array, terms: Sequence[int]) -> Array:
        return self.manifold.force(q, sum(self.terms[i].gradient(q) for i in terms))

    def kick(self, q: Array, p: Array, terms: Sequence[int], dt: Array) -> Array:
        return p + dt * self.force(q, terms)

    def drift(self, q: Array, p: Array, dt: Array) -> Drift:
        # A large drift is compiled once, and not for each stage of the scheme.
        if is_tracing() and self.traced_drift and not self.traced_drift.inline:
            return self.traced_drift(q, p, dt)
        return self.manifold.drift(q, p, dt)

    def displace(self, q: Array, terms: Sequence[int], amount: Array) -> Drift:
        return self.drift(q, self.force(q, terms), amount)

    def refresh(self, q: Array, stream: Stream) -> Array:
        normals = stream.normals(Purpose.MOMENTUM, self.manifold.normals_per_momentum)
        return self.manifold.momentum(q, normals)

    def kinetic_energy(self, q: Array, p: Array) -> Array:
        return self.manifold.kinetic_energy(q, p)

    def potential(self, q: Array) -> Array:
        total = sum(term.value(q) for term in self.terms)
        return np.where(model.is_finite(self.manifold, q), total, np.nan)

    def energy_change(self, before: tuple[Array, Array], after: tuple[Array, Array]) -> Array:
        return (after[0] - before[0]) + (after[1] - before[1])

    def finish(self, end: Drift) -> Drift:
        return end._replace(q=self.manifold.project(end.q))

    def select(self, accepted: Array, new: State, old: State) -> State:
        return choose(accepted, new, old)


class PointChains:
    def __init__(self, system: PointSystem, request: Request, init: Any) -> None:
        self._system, self._request = system, request
        self._grid = grid = Grid(system.device(request), request.chains)
        spec = model.point_spec(system.manifold)
        record_size = 1 + len(Outcome._fields)
        per_draw = spec.size + record_size
        self.batch_size = min(max(_NUMBERS_PER_BATCH // (per_draw * request.chains), 1), _MAX_BATCH)
        self._observables = {
            name: _batched(name, f, system.manifold) for name, f in request.observables.items()
        }
        self._fields = {
            "q": grid.field(plain_codec(spec)),
            "potential": grid.field(plain_codec(Spec())),
            "draws": grid.field(plain_codec(spec), self.batch_size),
            "records": grid.field(Codec(record_size), self.batch_size),
        }
        grid.check_memory()
        self._fields["positions"] = grid.positions
        state = [At("q"), At("potential")]
        rows = [
            Row([*state, At("positions")], [*state, At("draws", i), At("records", i)], [i])
            for i in range(self.batch_size)
        ]
        self._advance = grid.sweep(Stencil(self._transition, rows))
        grid.upload(self._fields["q"], self._starts(init)[:, None])
        grid.sweep(Stencil(system.potential, [Row(state[:1], state[1:])]))(**self._fields)

    def _transition(
        self,
        q: Array,
        potential: Array,
        position: Array,
        row: Array,
        seed: Array,
        first: Array,
        *rest: Array,
    ) -> tuple[Array, ...]:
        stream = Stream(seed, position[..., 0], first + row)
        state, outcome = transition(
            self._system,
            self._request.moves,
            Setting(*rest),
            State(q, potential),
            stream,
            draw_luck(stream),
        )
        record = np.stack(np.broadcast_arrays(state.potential, *outcome), axis=-1)
        return state.q, state.potential, state.q, record

    @np.errstate(all="ignore")
    def _starts(self, init: Any) -> Array:
        system, request, manifold = self._system, self._request, self._system.manifold

        def is_usable(q: Array) -> Array:
            force = system.force(q, range(len(system.terms)))
            return np.isfinite(system.potential(q)) & model.is_finite(manifold, force)

        if isinstance(init, str):
            raise InputError(f"init must be an array for a Target, not {init!r}")
        if init is not None:
            given = model.start_array(init, manifold, manifold.shape, request.chains)
            q, is_near = model.settle(manifold, given)
            if not is_near.all():
                raise model.off_manifold_error(manifold)
            if not is_usable(q).all():
                raise InputError("the potential or its gradient is not finite at init")
            return q
        q, found = 0.0, np.zeros(request.chains, bool)
        for attempt in range(_START_ATTEMPTS):
            stream = Stream(request.seed, np.arange(request.chains), attempt)
            q = choose(found, q, model.random_point(manifold, stream))
            if (found := is_usable(q)).all():
                return q
        raise InputError(
            f"the potential or its gradient is not finite at {_START_ATTEMPTS} random starts: "
            "give init"
        )

    def advance(self, first: int, count: int, setting: Setting) -> Batch:
        self._advance.launch((self._request.seed, first, *setting), self._fields, count)
        potential, *outcome = self._grid.download(self._fields["records"], count).T
        draws = self._grid.download(self._fields["draws"], count).swapaxes(0, 1)
        return Batch(Outcome(*outcome), potential, {"potential": potential}, draws)

    def example(self) -> Batch:
        potential = self._grid.download(self._fields["potential"]).T
        outcome = model.blank_outcome(self._request.chains)
        return Batch(outcome, potential, {"potential": potential}, self.points()[None])

    def measure(self, batch: Batch) -> dict[str, Array]:
        assert batch.draws is not None
        points = batch.draws.reshape(-1, *self._system.manifold.shape)
        shape = batch.potential.shape
        return {name: f(points).reshape(shape) for name, f in self._observables.items()}

    def meters(self) -> list[model.Meter]:
        return []

    def stored(self) -> Array:
        return self.points()

    def points(self) -> Array:
        return self._grid.download(self._fields["q"])[:, 0]


def _batched(
    name: str, function: Callable[[Any], Any], manifold: Manifold
) -> Callable[[Array], Array]:
    """An observable of many points: all at once if it can be traced, and else one by one."""
    try:
        traced = faithful(lambda q: function(manifold.to_user(q)), model.example_point(manifold))
    except Exception:
        return lambda points: model.observe(name, function, manifold, points.copy())
    return lambda points: model.as_observable(name, np.asarray(traced(points)))


class PointBench:
    def __init__(self, system: PointSystem, request: Request) -> None:
        self._system, self._moves = system, request.moves
        self._grid = grid = Grid(system.device(request), _BENCH_WIDTH)
        codec = plain_codec(model.point_spec(system.manifold))
        self._fields = {name: grid.field(codec) for name in Trip._fields[:3]}
        self._fields |= {name: grid.field(plain_codec(Spec())) for name in Trip._fields[3:]}
        row = Row([At("q"), At("p")], [At(name) for name in Trip._fields])
        self._sweep = grid.sweep(Stencil(self._trip, [row]))

    def _trip(self, q: Array, p: Array, dt: Array, steps: Array) -> Trip:
        system = self._system
        energy = (system.potential(q), system.kinetic_energy(q, p))
        path = trajectory(system, self._moves, q, p, dt, steps)
        return Trip.of(conclude(system, energy, path), path.q)

    def potential(self, q: Array) -> Array:
        return self._system.potential(q[:, 0])

    def force(self, q: Array) -> Array:
        return self._system.force(q[:, 0], range(len(self._system.terms)))[:, None]

    def propose(self, q: Array, p: Array, dt: float, steps: int) -> Trip:
        def launch(*start: Array) -> Sequence[Array]:
            for name, values in zip("qp", start, strict=True):
                self._grid.upload(self._fields[name], values)
            self._sweep(dt, steps, **self._fields)
            return [self._grid.download(field)[:, 0] for field in self._fields.values()]

        if isinstance(self._grid.device, Direct):
            trip: Sequence[Array] = self._trip(q[:, 0], p[:, 0], dt, steps)
        else:
            trip = model.in_batches(launch, _BENCH_WIDTH, q, p)
        return Trip._make([*(state[:, None] for state in trip[:3]), *trip[3:]])
