"""The HMC transition: refresh, trajectory, momentum flip, and a Metropolis test on the true ΔH."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from gaugehmc.errors import InputError, finite_number, whole_number
from gaugehmc.sampler.integrator import Dynamics, integrate
from gaugehmc.sampler.randomness import Purpose, Stream
from gaugehmc.sampler.schemes import Schedule, Scheme, name_or_scheme
from manifolds.protocol import Drift
from manifolds.tracing import Array


@dataclass(frozen=True, kw_only=True)
class HMC:
    """Hamiltonian Monte Carlo. What is given is used as given; the step size is tuned otherwise."""

    integrator: Any = "omf4"
    """"leapfrog", "omf2", "omf4", "force-gradient", a table of weights, or a `Scheme`."""
    steps: int | None = None
    length: float | None = None
    """The mean length of a trajectory."""
    jitter: float | None = None
    """Each length is uniform within this fraction of the mean. Left out, 0 if `length` is given."""
    target_acceptance: float = 0.8
    """What tuning aims at. Rounding the steps up usually gives more."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "integrator", name_or_scheme(self.integrator))
        if self.steps is not None:
            object.__setattr__(self, "steps", whole_number("steps", self.steps, 1))
        for name in ("length", "jitter", "target_acceptance"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, finite_number(name, getattr(self, name)))
        if self.length is not None and self.length <= 0:
            raise InputError(f"length must be positive, not {self.length}")
        if self.jitter is not None and not 0 <= self.jitter <= 1:
            raise InputError(f"jitter must be between 0 and 1, not {self.jitter}")
        if not 0 < finite_number("target_acceptance", self.target_acceptance) < 1:
            raise InputError(
                f"target_acceptance must be between 0 and 1, not {self.target_acceptance}"
            )

    def as_json(self) -> dict[str, Any]:
        scheme = self.integrator
        return {**vars(self), "integrator": scheme if isinstance(scheme, str) else scheme.as_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> HMC:
        scheme = stored["integrator"]
        integrator = scheme if isinstance(scheme, str) else Scheme.from_json(scheme)
        return cls(**{**stored, "integrator": integrator})


class Setting(NamedTuple):
    """The numbers of one transition. They reach kernels at run time."""

    length: Array
    steps: Array
    jitter: Array
    allowance: Array = 0.0
    """The part of ΔH that the test forgives. Only early warm-up may make it other than zero."""


class Luck(NamedTuple):
    """The random numbers of a transition, beyond the momenta."""

    log_uniform: Array
    stretch: Array
    """In (-1, 1), and common to all chains, which therefore stay in step."""


def draw_luck(stream: Stream) -> Luck:
    common = stream._replace(chain=0)
    return Luck(np.log(stream.uniform(Purpose.ACCEPT)), 2 * common.uniform(Purpose.LENGTH) - 1)


class State(NamedTuple):
    q: Any
    potential: Any


class Outcome(NamedTuple):
    delta_h: Array
    """+∞ where a force, the state or an energy was not finite, or a drift failed."""
    accepted: Array
    failure: Array
    length: Array


class System(Dynamics, Protocol):
    """A target on a device. Its energies may be any objects that `energy_change` understands."""

    def refresh(self, q: Any, stream: Stream) -> Any: ...

    def kinetic_energy(self, q: Any, p: Any) -> Any: ...

    def potential(self, q: Any) -> Any:
        """Not finite if q is not."""

    def energy_change(self, before: tuple[Any, Any], after: tuple[Any, Any]) -> Array:
        """ΔH for each chain, between two pairs (potential, kinetic energy)."""

    def project(self, q: Any) -> Any:
        """Remove the rounding error that would otherwise build up over a long run."""

    def select(self, accepted: Array, new: State, old: State) -> State: ...


def propose(system: System, schedule: Schedule, q: Any, p: Any, dt: Array, steps: Array) -> Drift:
    """A trajectory and a momentum flip: a map that is its own inverse."""
    end = integrate(system, schedule, q, p, dt, steps)
    return end._replace(q=system.project(end.q), p=-end.p)


def transition(
    system: System, schedule: Schedule, setting: Setting, state: State, stream: Stream, luck: Luck
) -> tuple[State, Outcome]:
    p = system.refresh(state.q, stream)
    before = (state.potential, system.kinetic_energy(state.q, p))
    length = setting.length * (1 + setting.jitter * luck.stretch)
    end = propose(system, schedule, state.q, p, length / setting.steps, setting.steps)
    after = (system.potential(end.q), system.kinetic_energy(end.q, end.p))

    # A force that is not finite stays in the momentum, and so shows in the energy.
    delta_h = system.energy_change(before, after)
    is_valid = np.isfinite(delta_h + end.log_jacobian) & (end.failure == 0)
    delta_h = np.where(is_valid, delta_h, np.inf)
    accepted = luck.log_uniform < end.log_jacobian - delta_h + setting.allowance
    new_state = system.select(accepted, State(end.q, after[0]), state)
    return new_state, Outcome(delta_h, accepted, end.failure, length)
