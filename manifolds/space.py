"""What the built-in manifolds share: a true flow, and other maps that may stand in for it."""

from __future__ import annotations

import copy
import math
import numbers
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from manifolds.protocol import Drift, DriftInfo, Manifold
from manifolds.tracing import Array, is_tracing


class Alternative(NamedTuple):
    """A drift, as a function of (space, q, p, dt)."""

    function: Callable[[Any, Array, Array, Array], Drift]
    order: float
    exact: bool | None


def size_argument(owner: str, name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < minimum:
        raise ValueError(f"{owner} needs a whole number {name} ≥ {minimum}, not {value!r}")
    return int(value)


def frozen(array: Array) -> Array:
    """A copy that cannot be written, and so needs sending to a GPU only once."""
    array = np.array(array)
    array.flags.writeable = False
    return array


def as_drift(result: Any, p: Array) -> Drift:
    """What a user's function returned: a `Drift`, a pair (q, p), or q alone if p is unchanged."""
    return Drift(*result) if isinstance(result, tuple) else Drift(result, p)


def point_by_point(move: Callable[[Array, Array], Any], axes: int, q: Array, p: Array) -> Drift:
    """A user's map of one point and its momentum, on arrays with leading batch axes."""
    q, p = np.broadcast_arrays(q, p)
    batch, shape = q.shape[:-axes], q.shape[-axes:]
    ends = [as_drift(move(q[i].copy(), p[i].copy()), p[i]) for i in np.ndindex(batch)]
    for end in ends:
        for value in map(np.asarray, end[:2]):
            if value.shape != shape or not np.can_cast(value.dtype, q.dtype, "same_kind"):
                raise ValueError(
                    f"a map must return q and p as {q.dtype} of shape {shape}, "
                    f"not {value.dtype} of shape {value.shape}"
                )
    members = [np.array(member) for member in zip(*ends, strict=True)]
    return Drift(*(member.reshape(batch + member.shape[1:]) for member in members))


class Space(Manifold):
    """`drift` is None, the name of an alternative, or a user's function of one (q, p, dt)."""

    flow_info: DriftInfo = DriftInfo("geodesic", math.inf, True)
    _alternative: Alternative | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # What is proved of our drifts is not known of a user's subclass.
        if not cls.__module__.startswith("manifolds.") and "flow_info" not in vars(cls):
            cls.flow_info = DriftInfo()

    def _choose_drift(self, drift: Any, known: Mapping[str, Alternative] | None = None) -> None:
        known = known or {}
        name = drift.strip().lower().replace("_", "-") if isinstance(drift, str) else ""
        if drift is None or name == self.flow_info.name:
            self._alternative, self.drift_info = None, self.flow_info
        elif name in known:
            self._alternative = known[name]
            self.drift_info = DriftInfo(name, known[name].order, known[name].exact)
        elif callable(drift):
            self._alternative, self.drift_info = _users_drift(drift), DriftInfo()
        else:
            choices = ", ".join([self.flow_info.name, *known])
            raise ValueError(f"unknown drift {drift!r}: give a function, or one of {choices}")

    def _describe(self, *arguments: Any) -> str:
        drift = [f"drift={self.drift_info.name!r}"] if self._alternative else []
        return f"{type(self).__name__}({', '.join([*map(str, arguments), *drift])})"

    @abstractmethod
    def flow(self, q: Array, p: Array, dt: Array) -> Drift:
        """The default drift."""

    def drift(self, q: Array, p: Array, dt: Array) -> Drift:
        if self._alternative is None:
            return self.flow(q, p, dt)
        # A force-gradient kick brings a force from a nearby point, which is not quite tangent here.
        return self._alternative.function(self, q, self.tangent(q, p), dt)

    def with_exact_drift(self) -> Manifold:
        other = copy.copy(self)
        other._choose_drift(None)
        return other


def _users_drift(function: Callable[[Array, Array, Array], Any]) -> Alternative:
    def drift(space: Space, q: Array, p: Array, dt: Array) -> Drift:
        if is_tracing():
            return as_drift(function(q.copy(), p.copy(), dt), p)
        return point_by_point(lambda x, y: function(x, y, dt), len(space.shape), q, p)

    return Alternative(drift, 2, None)
