"""What the sampling loop needs from the thing that it samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import Device
from gaugehmc.sampler.hmc import Outcome, Setting
from gaugehmc.sampler.randomness import Purpose, Stream
from gaugehmc.sampler.schemes import Schedule
from manifolds.protocol import Manifold
from manifolds.tracing import Array, Spec, choose

Observables = Mapping[str, Callable[[Array], Any]]

MAX_START_DISTANCE = 1e-4
"""A start this near the manifold, such as one stored in 32 bits, is put on it."""
_ROUNDING_DISTANCE = 1e-13


@dataclass(frozen=True)
class Request:
    device: Device
    chains: int
    seed: int
    schedule: Schedule
    observables: Observables


class Batch(NamedTuple):
    """Some consecutive trajectories. Every array has the axes (trajectory, chain, …)."""

    outcome: Outcome
    potential: Array
    observables: dict[str, Array]
    draws: Array | None = None


class Chains(Protocol):
    """A model's chains on a device."""

    batch_size: int
    """The most trajectories that one call of `advance` takes."""

    def advance(self, first: int, count: int, setting: Setting) -> Batch:
        """Make the transitions with these numbers."""

    def example(self) -> Batch:
        """The present state, as a batch with a blank outcome. It shows what a batch will hold."""

    def measure(self, batch: Batch) -> dict[str, Array]:
        """The user's observables for the latest batch."""

    def points(self) -> Array:
        """The state of every chain, in host memory."""


@runtime_checkable
class Model(Protocol):
    manifold: Manifold
    degrees_of_freedom: int
    term_count: int
    default_warmup: int
    default_jitter: float
    identity: dict[str, Any] | None
    """JSON that fixes the distribution, so that a run can be resumed; None if there is none."""

    def start(self, request: Request, init: Any) -> Chains: ...


def blank_outcome(chains: int) -> Outcome:
    return Outcome(*np.zeros((len(Outcome._fields), 1, chains)))


def point_spec(manifold: Manifold) -> Spec:
    return Spec(manifold.shape, manifold.dtype)


def random_point(manifold: Manifold, stream: Stream, element: Array = 0) -> Array:
    spec = point_spec(manifold)
    normals = stream.normals(Purpose.START, spec.size, element)
    ambient = normals if spec.parts == 1 else normals[..., ::2] + 1j * normals[..., 1::2]
    return manifold.draw(ambient.reshape(ambient.shape[:-1] + spec.shape))


def settle(manifold: Manifold, q: Array) -> tuple[Array, Array]:
    """A user's start put on the manifold, and whether it was near enough.

    A point that is on it to rounding stays bit for bit, so that a chain can be continued.
    """
    distance = manifold.distance(q)
    settled = choose(distance > _ROUNDING_DISTANCE, manifold.project(q), q)
    return settled, (distance < MAX_START_DISTANCE) & is_finite(manifold, q)


def is_finite(manifold: Manifold, q: Array) -> Array:
    return np.all(np.isfinite(q), axis=tuple(range(-len(manifold.shape), 0)))


def start_array(init: Any, manifold: Manifold, shape: tuple[int, ...], chains: int) -> Array:
    """`init`, which is one state or one for each chain, with a leading axis of chains."""
    values = np.asarray(init)
    if not np.can_cast(values.dtype, manifold.dtype, "same_kind"):
        raise InputError(f"init must hold {np.dtype(manifold.dtype)} numbers, not {values.dtype}")
    if values.shape not in (shape, (chains, *shape)):
        raise InputError(f"init must have shape {shape} or {(chains, *shape)}, not {values.shape}")
    return np.broadcast_to(values.astype(manifold.dtype, copy=False), (chains, *shape))


def off_manifold_error(manifold: Manifold) -> InputError:
    return InputError(f"init must be finite, and within {MAX_START_DISTANCE} of {manifold}")


def observe(name: str, function: Callable[[Array], Any], points: Array) -> Array:
    """An observable of each point in turn."""
    return as_observable(name, np.array([function(point) for point in points]))


def as_observable(name: str, values: Array) -> Array:
    if values.dtype.kind not in "biuf" or values.size != len(values):
        raise InputError(
            f"the observable {name!r} must return one real number, "
            f"not {values.dtype} of shape {values.shape[1:]}"
        )
    return values.reshape(-1).astype(float)
