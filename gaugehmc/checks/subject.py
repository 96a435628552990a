"""The sampler under test: its chains, and its proposal map at chosen starts."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gaugehmc.jit import Device
from gaugehmc.sampler.adaptation import warmup_for
from gaugehmc.sampler.hmc import Moves, Setting
from gaugehmc.sampler.methods import HMC, Method
from gaugehmc.sampler.model import (
    Batch,
    Bench,
    Model,
    Observables,
    Profile,
    Request,
    Trip,
    point_spec,
)
from gaugehmc.sampler.own_map import OwnMoves
from gaugehmc.sampler.traced_drift import PYTHON_CALL_NANOSECONDS
from manifolds.protocol import Manifold
from manifolds.tracing import Array

EPS = float(np.finfo(float).eps)
HOPELESS = 50.0
"""A proposal with a ΔH beyond this is never accepted, so nothing about it can bias a chain."""

TIGHT = 1e-13

_SPREADING_UPDATES = 3
_NUMBERS_AT_ONCE = 2**19
_TRANSITION_NANOSECONDS = 200.0
_HOST_NANOSECONDS_PER_NUMBER = 30.0


@dataclass(frozen=True)
class Sampler:
    """A model and a method on a device, with a budget for each check."""

    model: Model
    method: HMC
    device: Device
    rng: np.random.Generator
    effort: float = 1.0
    varying: Method | None = None
    """A method under test whose number of steps varies. Then `method` is its map at one number."""

    def fixed_at(self, tuned: Method) -> Sampler:
        """With the tuned mass built into the manifold, where the checks can see it."""
        method = replace(tuned, mass="fixed") if tuned.masses else tuned
        fixed, model = method.with_fixed_steps(), self.model.with_mass_of(tuned)
        return replace(self, model=model, method=fixed, varying=None if fixed is method else method)

    @property
    def manifold(self) -> Manifold:
        return self.model.manifold

    @property
    def numbers(self) -> int:
        """In one state."""
        return math.prod(self.model.state_shape) * point_spec(self.manifold).parts

    @functools.cached_property
    def profile(self) -> Profile:
        return self.model.profile()

    @functools.cached_property
    def moves(self) -> Moves:
        return self.method.moves(self.model.term_count)

    def affordable(self, seconds: float, least: int, most: int, steps: int | None = None) -> int:
        """How many trajectories fit in about this time. The effort scales the limits too."""
        each = (
            PYTHON_CALL_NANOSECONDS
            if isinstance(self.moves, OwnMoves)
            else self.profile.nanoseconds
        )
        forces = (steps or self.method.steps or 10) * self.moves.forces_per_step + 1
        cost = forces * each + _TRANSITION_NANOSECONDS + self.numbers * _HOST_NANOSECONDS_PER_NUMBER
        return max(int(self.effort * np.clip(seconds * 1e9 / cost, least, most)), least)

    def shrunk(self, degrees_of_freedom: int) -> tuple[Sampler, str]:
        """The same sampler on a small lattice, and words that say so."""
        small = self.model.shrunk(degrees_of_freedom)
        if small is self.model:
            return self, ""
        return replace(self, model=small), f"measured on the smaller {small}"

    @property
    def is_lattice(self) -> bool:
        return self.model.boundaries != "none"

    def cropped(self, states: Array) -> Array:
        """A corner of each state of a larger lattice."""
        return states[(slice(None), *map(slice, self.model.state_shape))]

    def request(
        self,
        chains: int,
        moves: Moves | None = None,
        observables: Observables | None = None,
        method: Method | None = None,
    ) -> Request:
        seed = int(self.rng.integers(2**63))
        return Request(
            self.device, chains, seed, moves or self.moves, observables or {}, method or self.method
        )

    def as_sites(self, states: Array) -> Array:
        return states.reshape(len(states), -1, *self.manifold.shape)

    def normal_like(self, q: Array) -> Array:
        real, imag = self.rng.normal(size=(2, *q.shape))
        return real + 1j * imag if np.iscomplexobj(q) else real


class Walk:
    """Chains that are run for a check, and not kept."""

    def __init__(self, model: Model, request: Request, init: Any) -> None:
        self._model, self._moves = model, request.moves
        self.chains = model.start(request, init)
        self._done = 0

    def warm_up(self, method: Method, trajectories: int | None, forgiving: bool = True) -> Method:
        warmup = warmup_for(self._model, method, self._moves, trajectories, forgiving)
        while not warmup.is_over:
            warmup.update(self._advance(1, warmup.setting()))
        return warmup.tuned()

    def _advance(self, count: int, setting: Setting) -> Batch:
        self._done += count
        return self.chains.advance(self._done - count, count, setting)

    def batches(self, method: Method, trajectories: int) -> Iterator[Batch]:
        setting, size = method.setting(), self.chains.batch_size
        for done in range(0, trajectories, size):
            yield self._advance(min(size, trajectories - done), setting)


class Subject:
    """The proposal map T of a sampler whose method is fixed, and states to try it on."""

    def __init__(self, sampler: Sampler, states: Array, bench: Bench | None = None) -> None:
        self.sampler, self.manifold = sampler, sampler.manifold
        self.states = sampler.as_sites(states)
        self._at_once = max(_NUMBERS_AT_ONCE // sampler.numbers, 1)
        self.bench = bench or sampler.model.bench(sampler.request(min(self._at_once, 64)))
        method: Any = sampler.method
        self.steps: int = method.steps
        # The longest step is the likeliest to go wrong.
        self.dt: float = method.length * (1 + method.jitter) / method.steps

    @property
    def is_rough(self) -> bool:
        """Whether a solver or float32 makes errors beyond those of float64."""
        return bool(self.bench.tolerance or self.bench.rounding)

    def momenta(self, q: Array) -> Array:
        normals = self.sampler.rng.normal(size=(*q.shape[:2], self.manifold.normals_per_momentum))
        return self.manifold.momentum(q, normals)

    def starts(self, count: int) -> Iterator[tuple[Array, Array]]:
        """`count` points of phase space, as many at a time as memory comfortably holds."""
        for first in range(0, count, self._at_once):
            q = self.states[np.arange(first, min(first + self._at_once, count)) % len(self.states)]
            # Copies of a state part ways, so that a fault in a rare region can be met.
            for _ in range(
                _SPREADING_UPDATES if count > len(self.states) and q[0].size < 1000 else 0
            ):
                self.bench.anchor(q)
                trip = self.propose(q, self.momenta(q))
                accepted = (
                    self.sampler.rng.exponential(size=len(q)) > trip.delta_h - trip.log_jacobian
                )
                q = np.where(per_state(accepted, q), trip.q, q)
            self.bench.anchor(q)
            yield q, self.momenta(q)

    @contextlib.contextmanager
    def solved_to(self, tolerance: float = TIGHT) -> Iterator[None]:
        """Differences of nearby trajectories would otherwise measure a solver's residual."""
        self.bench.solve_to(tolerance)
        yield
        self.bench.solve_to(None)

    def propose(self, q: Array, p: Array) -> Trip:
        return self.bench.propose(q, p, self.dt, self.steps)

    def near(self, q: Array, p: Array) -> tuple[Array, Array]:
        """The point of phase space nearest to one that is just off it."""
        q = self.manifold.project(q)
        return q, self.manifold.tangent(q, p)

    def kinetic_energy(self, q: Array, p: Array) -> Array:
        return np.sum(self.manifold.kinetic_energy(q, p), axis=1)


def largest(*arrays: Array) -> Array:
    """The largest magnitude in each state."""
    return np.max([np.abs(a).reshape(len(a), -1).max(axis=1) for a in arrays], axis=0)


def per_state(values: Array, like: Array) -> Array:
    return np.reshape(values, (-1,) + (1,) * (like.ndim - 1))


def is_hopeful(trip: Trip) -> Array:
    return np.abs(trip.delta_h - trip.log_jacobian) < HOPELESS


def counted(*pairs: tuple[Any, str]) -> str:
    """'3 of these; 5 of those', leaving out what there is none of."""
    return "".join(f"; {int(count)} {words}" for count, words in pairs if count)
