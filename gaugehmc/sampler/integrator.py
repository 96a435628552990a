"""The one integrator. It runs on arrays, on tracers and on whole lattice fields."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from gaugehmc.sampler.schemes import Kick, Schedule
from manifolds.protocol import Drift
from manifolds.tracing import Array, repeat


class Dynamics(Protocol):
    """The moves that a trajectory is made of. A move may reuse the memory of what it replaces."""

    def kick(self, q: Any, p: Any, terms: Sequence[int], dt: Array) -> Any:
        """p + dt·F(q), for the force of these terms."""

    def drift(self, q: Any, p: Any, dt: Array) -> Drift: ...

    def displace(self, q: Any, terms: Sequence[int], amount: Array) -> Drift:
        """Drift for the time `amount` with the force as momentum, and leave q as it is."""


def _then(before: Drift, move: Drift) -> Drift:
    """The end of a move, with the first failure and the Jacobian of the whole path."""
    failure = before.failure + (before.failure == 0) * move.failure
    return Drift(move.q, move.p, failure, before.log_jacobian + move.log_jacobian)


def _kick(system: Dynamics, state: Drift, kicks: Sequence[Kick], times: Array = 1) -> Drift:
    q, p, failure, log_jacobian = state
    for terms, weight, shift in kicks:
        at = q
        if shift is not None:
            at, _, failure, _ = _then(Drift(q, p, failure), system.displace(q, terms, shift))
        p = system.kick(at, p, terms, times * weight)
    return Drift(q, p, failure, log_jacobian)


def integrate(
    system: Dynamics, schedule: Schedule, q: Any, p: Any, dt: Array, steps: Array
) -> Drift:
    """Take `steps` steps of size dt."""
    stages = schedule.scaled(dt)

    def step(i: Array, state: Drift) -> Drift:
        # The kicks that close one step and those that open the next are made together.
        times = 1 + (i > 0)
        for kicks, drift in stages:
            state, times = _kick(system, state, kicks, times), 1
            state = _then(state, system.drift(state.q, state.p, drift))
        return state

    return _kick(system, repeat(steps, step, Drift(q, p)), stages[0].kicks)
