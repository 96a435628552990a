"""The proposal map of the sampler under test, at chosen starts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gaugehmc.checks.sampler import Sampler
from gaugehmc.sampler.model import (
    Bench,
    Trip,
)
from manifolds.tracing import Array

EPS = float(np.finfo(float).eps)
HOPELESS = 50.0
"""A proposal with a ΔH beyond this is never accepted, so nothing about it can bias a chain."""

TIGHT = 1e-13

_SPREADING_UPDATES = 3
_NUMBERS_AT_ONCE = 2**19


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
            if count > len(self.states) and q[0].size < 1000:
                for _ in range(_SPREADING_UPDATES):
                    q = self._updated(q)
            self.bench.anchor(q)
            yield q, self.momenta(q)

    def _updated(self, q: Array) -> Array:
        """One transition of HMC."""
        self.bench.anchor(q)
        trip = self.propose(q, self.momenta(q))
        accepted = self.sampler.rng.exponential(size=len(q)) > trip.delta_h - trip.log_jacobian
        return np.where(per_state(accepted, q), trip.q, q)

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
    """'; 3 of these; 5 of those', leaving out what there is none of."""
    return "".join(f"; {int(count)} {words}" for count, words in pairs if count)
