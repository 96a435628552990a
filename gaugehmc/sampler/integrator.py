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


def _kick(system: Dynamics, state: Drift, kicks: Sequence[Kick], times: Array = 1) -> Drift:
    q, p = state.q, state.p
    for terms, weight, shift in kicks:
        at = q
        if shift is not None:
            # Only a force is taken there, so this move's Jacobian is not the trajectory's.
            state = state.then(system.displace(q, terms, shift)._replace(log_jacobian=0.0))
            at = state.q
        p = system.kick(at, p, terms, times * weight)
    return Drift(q, p, *state[2:])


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
            state = state.then(system.drift(state.q, state.p, drift))
        return state

    is_single = isinstance(steps, int) and steps == 1
    end = step(0, Drift(q, p)) if is_single else repeat(steps, step, Drift(q, p))
    return _kick(system, end, stages[0].kicks)
