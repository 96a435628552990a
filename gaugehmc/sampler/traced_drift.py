"""Finds out what a manifold's drift is like by tracing it, and where it can therefore run."""

from __future__ import annotations

import math
import warnings

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import Device, Direct
from gaugehmc.jit.direct import HostMemory
from gaugehmc.parallel.launch import rank
from gaugehmc.sampler.model import example_point, point_spec
from manifolds.protocol import Drift, Manifold
from manifolds.tracing import Array, Function, Spec, faithful


def _tried_on_numbers(manifold: Manifold) -> tuple[Array, Array]:
    """A point and a momentum, once a user's manifold has been seen to keep its contract there."""

    def shaped(what: str, value: Array, shape: tuple[int, ...]) -> Array:
        if value is None or np.shape(value) != shape:
            found = "nothing" if value is None else f"shape {np.shape(value)}"
            raise InputError(
                f"for one point, the manifold's {what} must have shape {shape}, not {found}"
            )
        return value

    shape = manifold.shape
    ambient = np.cos(np.arange(math.prod(shape))).astype(manifold.dtype).reshape(shape)
    shaped("draw", manifold.draw(ambient), shape)
    q = example_point(manifold)
    normals = np.cos(np.arange(manifold.normals_per_momentum))
    p = shaped("momentum", manifold.momentum(q, normals), shape)
    shaped("kinetic_energy", manifold.kinetic_energy(q, p), ())
    shaped("force", manifold.force(q, p), shape)
    shaped("project", manifold.project(q), shape)
    shaped("distance", manifold.distance(q), ())
    qs, ps = np.stack([q, q]), np.stack([p, p])
    for what, value in (
        ("kinetic_energy", manifold.kinetic_energy(qs, ps)),
        ("distance", manifold.distance(qs)),
    ):
        if np.shape(value) != (2,):
            raise InputError(
                f"for two points, the manifold's {what} must have shape (2,), not "
                f"{np.shape(value)}: sum over the last axes only"
            )
    end = manifold.drift(q, p, 0.01)
    if not isinstance(end, Drift):
        raise InputError(f"a manifold's drift must return Drift(q, p), not a {type(end).__name__}")
    for name, value in end._asdict().items():
        shaped(f"drift's {name}", value, shape if name in ("q", "p") else ())
    return q, p


def trace_drift(manifold: Manifold) -> Function | None:
    """None for a user's drift that only runs on numbers."""
    if manifold.drift_info.exact is not None:
        return Function(manifold.drift, point_spec(manifold), point_spec(manifold), Spec())
    q, p = _tried_on_numbers(manifold)
    try:
        return faithful(manifold.drift, q, p, 0.01)
    except Exception as error:
        message = f"the drift cannot be traced, so it will run slowly, in Python: {error}"
        if rank() == 0:
            warnings.warn(message, stacklevel=2)
        return None


def require_cpu(device: Device) -> None:
    if not isinstance(device, HostMemory):
        raise InputError(
            "an integrator that is a function, and a drift of your own that is not traced, "
            "run on the CPU only"
        )


def python_device(asked_for: Device) -> Device:
    require_cpu(asked_for)
    return Direct()
