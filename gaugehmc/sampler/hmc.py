"""The HMC transition: refresh, trajectory, momentum flip, and a Metropolis test on the true ΔH."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gaugehmc.errors import InputError, finite_number, whole_number
from gaugehmc.sampler.integrator import Dynamics, integrate
from gaugehmc.sampler.own_map import OwnMap, OwnMoves
from gaugehmc.sampler.randomness import Purpose, Stream
from gaugehmc.sampler.schemes import Schedule, Scheme, as_scheme, name_or_scheme, schedule
from manifolds.protocol import Drift, Manifold
from manifolds.tracing import Array


@dataclass(frozen=True, kw_only=True)
class HMC:
    """Hamiltonian Monte Carlo. What is given is used as given; the step size is tuned otherwise."""

    integrator: Any = None
    """A name ("leapfrog", "omf2", "omf4", "force-gradient"), a table, a `Scheme`, or a function."""
    steps: int | None = None
    length: float | None = None
    """The mean length of a trajectory."""
    jitter: float | None = None
    """Each length is uniform within this fraction of the mean. Left out, 0 if `length` is given."""
    target_acceptance: float = 0.8
    """What tuning aims at. Rounding the steps up usually gives more."""
    allow_bias: bool = False
    """Lets `sample` use a drift or a map that is not reversible, or that changes volume."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "integrator", _normalised(self.integrator))
        if not isinstance(self.allow_bias, bool):
            raise InputError(f"allow_bias must be True or False, not {self.allow_bias!r}")
        if self.steps is not None:
            object.__setattr__(self, "steps", whole_number("steps", self.steps, 1))
        for name in ("length", "jitter", "target_acceptance"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, finite_number(name, getattr(self, name)))
        if self.length is not None and self.length < 1e-300:
            raise InputError(f"length must be positive (at least 1e-300), not {self.length}")
        if self.jitter is not None and not 0 <= self.jitter <= 1:
            raise InputError(f"jitter must be between 0 and 1, not {self.jitter}")
        if not 0 < finite_number("target_acceptance", self.target_acceptance) < 1:
            raise InputError(
                f"target_acceptance must be between 0 and 1, not {self.target_acceptance}"
            )

    def on(self, manifold: Manifold) -> HMC:
        """With the integrator chosen. Fourth order is wasted on a drift of second order."""
        if isinstance(self.integrator, OwnMap) and "dt" not in self.integrator.wanted:
            return replace(self, steps=self.steps or 1, length=self.length or 1.0)
        default = "omf4" if manifold.drift_info.order >= 4 else "leapfrog"
        return replace(self, integrator=self.integrator or default)

    def moves(self, terms: int) -> Moves:
        if isinstance(self.integrator, OwnMap):
            return OwnMoves(self.integrator)
        return schedule(as_scheme(self.integrator), terms)

    @property
    def order(self) -> int:
        """A reversible map is of second order at least."""
        return 2 if isinstance(self.integrator, OwnMap) else as_scheme(self.integrator).order

    @property
    def scheme_name(self) -> str:
        scheme = self.integrator
        if isinstance(scheme, Scheme):
            return "nested scheme" if scheme.inner else "own table"
        return f"own map {scheme.name}" if isinstance(scheme, OwnMap) else scheme

    def as_json(self) -> dict[str, Any]:
        scheme = self.integrator
        is_plain = scheme is None or isinstance(scheme, str)
        return {**vars(self), "integrator": scheme if is_plain else scheme.as_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> HMC:
        scheme = stored["integrator"]
        if isinstance(scheme, dict):
            scheme = (
                OwnMap(scheme["function"]) if "function" in scheme else Scheme.from_json(scheme)
            )
        return cls(**{**stored, "integrator": scheme})


def _normalised(integrator: Any) -> str | Scheme | OwnMap | None:
    if integrator is None or isinstance(integrator, OwnMap):
        return integrator
    if callable(integrator):
        return OwnMap(getattr(integrator, "__name__", type(integrator).__name__), integrator)
    return name_or_scheme(integrator)


Moves: TypeAlias = Schedule | OwnMoves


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
    accepted: Array
    failure: Array
    log_jacobian: Array
    iterations: Array
    length: Array

    @property
    def surprise(self) -> Array:
        """Minus the log of the acceptance ratio."""
        return np.where(np.isfinite(self.delta_h), self.delta_h - self.log_jacobian, np.inf)


class System(Dynamics, Protocol):
    """A target on a device. Its energies may be any objects that `energy_change` understands."""

    def refresh(self, q: Any, stream: Stream) -> Any: ...

    def kinetic_energy(self, q: Any, p: Any) -> Any: ...

    def potential(self, q: Any) -> Any:
        """Not finite if q is not."""

    def energy_change(self, before: tuple[Any, Any], after: tuple[Any, Any]) -> Array:
        """ΔH for each chain, between two pairs (potential, kinetic energy)."""

    def finish(self, end: Drift) -> Drift:
        """The end of a trajectory, less the rounding error that would build up over a long run."""

    def select(self, accepted: Array, new: State, old: State) -> State: ...


def trajectory(system: System, moves: Moves, q: Any, p: Any, dt: Array, steps: Array) -> Drift:
    if isinstance(moves, OwnMoves):
        return moves.run(system, q, p, dt, steps)
    return integrate(system, moves, q, p, dt, steps)


class Proposal(NamedTuple):
    end: Drift
    potential: Any
    delta_h: Array
    """+∞ where a force, the state or an energy was not finite, or a drift failed."""


def conclude(system: System, energy: tuple[Any, Any], end: Drift) -> Proposal:
    """Flip the momenta, which makes a trajectory its own inverse, and compare with the start."""
    end = system.finish(end)
    end = end._replace(p=-end.p)
    potential = system.potential(end.q)
    # A force that is not finite stays in the momentum, and so shows in the energy.
    delta_h = system.energy_change(energy, (potential, system.kinetic_energy(end.q, end.p)))
    is_valid = np.isfinite(delta_h + end.log_jacobian) & (end.failure == 0)
    return Proposal(end, potential, np.where(is_valid, delta_h, np.inf))


def transition(
    system: System, moves: Moves, setting: Setting, state: State, stream: Stream, luck: Luck
) -> tuple[State, Outcome]:
    p = system.refresh(state.q, stream)
    energy = (state.potential, system.kinetic_energy(state.q, p))
    length = setting.length * (1 + setting.jitter * luck.stretch)
    path = trajectory(system, moves, state.q, p, length / setting.steps, setting.steps)
    end, potential, delta_h = conclude(system, energy, path)
    accepted = luck.log_uniform < end.log_jacobian - delta_h + setting.allowance
    outcome = Outcome(delta_h, accepted, end.failure, end.log_jacobian, end.iterations, length)
    return system.select(accepted, State(end.q, potential), state), outcome
