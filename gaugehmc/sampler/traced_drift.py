"""Finds out what a manifold's drift is like by tracing it, and where it can therefore run."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import Device, Direct
from gaugehmc.jit.direct import HostMemory
from gaugehmc.sampler.model import example_point, point_spec
from manifolds.protocol import Manifold
from manifolds.tracing import Function, Spec, faithful

PYTHON_CALL_NANOSECONDS = 100_000.0
_NANOSECONDS_PER_OPERATION = 0.15
_OPERATIONS_PER_FUNCTION = {"exp": 30, "log": 40, "sin": 30, "cos": 30, "div": 8, "sqrt": 12}
_LIBRARY_CALLS = (
    "log1p",
    "expm1",
    "pow",
    "tan",
    "asin",
    "acos",
    "atan",
    "atan2",
    "sinh",
    "cosh",
    "tanh",
)


def trace_drift(manifold: Manifold) -> Function | None:
    """None for a user's drift that only runs on numbers."""
    if manifold.drift_info.exact is not None:
        return Function(manifold.drift, point_spec(manifold), point_spec(manifold), Spec())
    q = example_point(manifold)
    p = manifold.momentum(q, np.cos(np.arange(manifold.normals_per_momentum)))
    manifold.drift(q, p, 0.01)  # so that a plain mistake is raised as it is
    try:
        return faithful(manifold.drift, q, p, 0.01)
    except Exception as error:
        message = f"the drift cannot be traced, so it will run slowly, in Python: {error}"
        warnings.warn(message, stacklevel=2)
        return None


def python_device(asked_for: Device) -> Device:
    if not isinstance(asked_for, HostMemory):
        raise InputError(
            "value_and_grad, an integrator that is a function, and a drift that cannot be traced "
            "run on the CPU only"
        )
    return Direct()


def nanoseconds(function: Function | None) -> float:
    if function is None:
        return PYTHON_CALL_NANOSECONDS
    weights = dict.fromkeys(_LIBRARY_CALLS, 150) | _OPERATIONS_PER_FUNCTION
    counts = function.subroutine.operations
    return _NANOSECONDS_PER_OPERATION * sum(n * weights.get(op, 1) for op, n in counts.items())


def are_smooth(functions: Iterable[Function]) -> bool:
    rough = {"select", "fabs", "floor", "rint", "to_real"}
    return not any(rough & set(function.subroutine.operations) for function in functions)
