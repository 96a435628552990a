"""Several spaces side by side. A point is stored as one real vector, and seen in parts."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from manifolds.protocol import Drift, DriftInfo, Manifold
from manifolds.tracing import Array, Spec


def _parts_type(names: Sequence[str]) -> Any:
    class Parts(collections.namedtuple("Parts", names)):  # type: ignore[misc]
        """A point's parts: `q.x`, `q["x"]`, `q[0]`, or `x, y = q`."""

        def __getitem__(self, key: Any) -> Any:
            return getattr(self, key) if isinstance(key, str) else super().__getitem__(key)

    return Parts


def _side_by_side(pieces: Sequence[Array]) -> Array:
    batch = np.broadcast_shapes(*(piece.shape[:-1] for piece in pieces))
    return np.concatenate([np.broadcast_to(x, batch + x.shape[-1:]) for x in pieces], axis=-1)


def _joint_info(infos: Sequence[DriftInfo]) -> DriftInfo:
    """Drifts side by side are as good as the worst."""
    names, orders, exact = zip(*infos, strict=True)
    worst = next((flag for flag in (False, None) if flag in exact), True)
    return DriftInfo(" × ".join(names), min(orders), worst)


class Product(Manifold):
    """`Product(axis=Sphere(3), scale=Euclidean(1))`. Parts without names are part0, part1, …"""

    dtype = np.float64
    _order: Array = None
    """What takes the parts' numbers to their `places`, unless those are one after another."""

    def __init__(self, *unnamed: Manifold, **named: Manifold) -> None:
        self.parts = dict(**{f"part{i}": part for i, part in enumerate(unnamed)}, **named)
        parts = list(self.parts.values())
        if not parts or any(isinstance(x, type) or not isinstance(x, Manifold) for x in parts):
            raise ValueError(f"Product needs one or more manifolds, not {parts}")
        self._parts_type = _parts_type(list(self.parts))
        self._specs = [Spec(part.shape, part.dtype) for part in parts]
        self.shape = (sum(spec.size for spec in self._specs),)
        ends = itertools.accumulate((spec.size for spec in self._specs), initial=0)
        self.places: list[Any] = [slice(start, stop) for start, stop in itertools.pairwise(ends)]
        """Where each part lies among the real numbers of a point."""
        self.has_chart = any(part.has_chart for part in parts)
        self.dimension = sum(part.dimension for part in parts)
        self.diameter = max(part.diameter for part in parts)
        self.is_connected = all(part.is_connected for part in parts)
        self.measure = " × ".join(part.measure for part in parts)
        self.momentum_law = "; ".join(f"{name}: {x.momentum_law}" for name, x in self.parts.items())
        self.mass = {name: part.mass for name, part in self.parts.items()}
        self.drift_info = _joint_info([part.drift_info for part in parts])

    def __repr__(self) -> str:
        return f"Product({', '.join(f'{name}={part}' for name, part in self.parts.items())})"

    def _split(self, x: Array) -> list[Array]:
        return [
            spec.from_reals(x[..., own]) for spec, own in zip(self._specs, self.places, strict=True)
        ]

    def _join(self, values: Sequence[Array]) -> Array:
        joined = _side_by_side(
            [spec.to_reals(x) for spec, x in zip(self._specs, values, strict=True)]
        )
        return joined if self._order is None else joined[..., self._order]

    def _each(self, method: str, *arrays: Array, extra: Sequence[Any] = ()) -> list[Any]:
        """A method of every part, on its share of the arrays."""
        shares = zip(*map(self._split, arrays), strict=True)
        pairs = zip(self.parts.values(), shares, strict=True)
        return [getattr(part, method)(*share, *extra) for part, share in pairs]

    def to_user(self, q: Array) -> Any:
        return self._parts_type(*self._each("to_user", q))

    def _in_order(self, value: Any) -> Sequence[Any]:
        """The parts of a dict, a tuple or a NumPy record."""
        names = getattr(getattr(value, "dtype", None), "names", None)
        if names or isinstance(value, Mapping):
            if set(names or value) != set(self.parts):
                raise ValueError(
                    f"expected the parts {list(self.parts)}, not {list(names or value)}"
                )
            value = [value[name] for name in self.parts]
        if not isinstance(value, list | tuple) or len(value) != len(self.parts):
            raise ValueError(f"expected a dict or a tuple of the parts {list(self.parts)}")
        return value

    def values(self, q: Array) -> Array:
        if not self.has_chart:
            return q
        shown = self._each("values", q)
        specs = (Spec(x.shape[q.ndim - 1 :], x.dtype) for x in shown)
        return _side_by_side([spec.to_reals(x) for spec, x in zip(specs, shown, strict=True)])

    def log_measure(self, q: Array) -> Array:
        return sum(self._each("log_measure", q))

    def pull_back(self, q: Array, gradient: Any) -> Array:
        triples = zip(self.parts.values(), self._split(q), self._in_order(gradient), strict=True)
        pulled = [part.pull_back(point, own) for part, point, own in triples]
        return self._checked(pulled, q.shape[:-1])

    def from_user(self, value: Any) -> Array:
        is_list = isinstance(value, list) and len(value) > 0
        if is_list and all(isinstance(x, Mapping) and x.keys() == self.parts.keys() for x in value):
            return np.stack([self.from_user(x) for x in value])
        pairs = zip(self.parts.values(), self._in_order(value), strict=True)
        return self._checked([part.from_user(given) for part, given in pairs])

    def _checked(self, value: Sequence[Any], batch: tuple[int, ...] | None = None) -> Array:
        """Without a `batch`, the leading axes of the parts broadcast."""
        arrays = []
        for (name, part), given in zip(self.parts.items(), value, strict=True):
            array = given if hasattr(given, "astype") else np.asarray(given)
            is_right_type = np.can_cast(array.dtype, part.dtype, "same_kind")
            shape = (array.shape[: -len(part.shape)] if batch is None else batch) + part.shape
            if array.shape != shape or not is_right_type:
                raise ValueError(
                    f"the part {name!r} must be {np.dtype(part.dtype)} of shape {shape}, "
                    f"not {array.dtype} of shape {array.shape}"
                )
            arrays.append(array.astype(part.dtype))
        return self._join(arrays)

    @property
    def normals_per_momentum(self) -> int:
        return sum(part.normals_per_momentum for part in self.parts.values())

    @property
    def origin(self) -> Array:
        return self._join([part.origin for part in self.parts.values()])

    def momentum(self, q: Array, normals: Array) -> Array:
        counts = [part.normals_per_momentum for part in self.parts.values()]
        shares = np.split(normals, np.cumsum(counts[:-1], dtype=int).tolist(), axis=-1)
        triples = zip(self.parts.values(), self._split(q), shares, strict=True)
        return self._join([part.momentum(point, share) for part, point, share in triples])

    def kinetic_energy(self, q: Array, p: Array) -> Array:
        return sum(self._each("kinetic_energy", q, p))

    def force(self, q: Array, gradient: Array) -> Array:
        return self._join(self._each("force", q, gradient))

    def drift(self, q: Array, p: Array, dt: Array) -> Drift:
        ends = self._each("drift", q, p, extra=[dt])
        q, p = self._join([end.q for end in ends]), self._join([end.p for end in ends])
        return functools.reduce(Drift.then, ends)._replace(q=q, p=p)

    def tangent(self, q: Array, p: Array) -> Array:
        return self._join(self._each("tangent", q, p))

    def velocity(self, q: Array, p: Array) -> Array:
        return self._join(self._each("velocity", q, p))

    def heading(self, q: Array, p: Array) -> Array:
        return self._join(self._each("heading", q, p))

    def draw(self, ambient: Array) -> Array:
        return self._join(self._each("draw", ambient))

    def project(self, q: Array) -> Array:
        return self._join(self._each("project", q))

    def distance(self, q: Array) -> Array:
        return sum(self._each("distance", q))

    def with_exact_drift(self) -> Manifold:
        return Product(**{name: part.with_exact_drift() for name, part in self.parts.items()})


class Copies(Manifold):
    """`count` points of a group, along a new first axis."""

    def __init__(self, manifold: Manifold, count: int) -> None:
        self.manifold, self.count = manifold, count
        self.shape = (count, *manifold.shape)
        self.dimension = count * manifold.dimension
        self.dtype = manifold.dtype
        self.measure = manifold.measure
        self.diameter = manifold.diameter
        self.drift_info = manifold.drift_info
        self.momentum_law = manifold.momentum_law

    def __repr__(self) -> str:
        return f"{self.manifold}^{self.count}"

    def momentum(self, q: Array, normals: Array) -> Array:
        return self.manifold.momentum(q, normals.reshape(*normals.shape[:-1], self.count, -1))

    def kinetic_energy(self, q: Array, p: Array) -> Array:
        return np.sum(self.manifold.kinetic_energy(q, p), axis=-1)

    def drift(self, q: Array, p: Array, dt: Array) -> Drift:
        axis = -len(self.shape)
        pairs = zip(np.moveaxis(q, axis, 0), np.moveaxis(p, axis, 0), strict=True)
        ends = [self.manifold.drift(*pair, dt) for pair in pairs]
        q, p = np.stack([end.q for end in ends], axis), np.stack([end.p for end in ends], axis)
        return functools.reduce(Drift.then, ends)._replace(q=q, p=p)

    def force(self, q: Array, gradient: Array) -> Array:
        return self.manifold.force(q, gradient)

    def velocity(self, q: Array, p: Array) -> Array:
        return self.manifold.velocity(q, p)

    def draw(self, ambient: Array) -> Array:
        return self.manifold.draw(ambient)

    def project(self, q: Array) -> Array:
        return self.manifold.project(q)

    def distance(self, q: Array) -> Array:
        return np.sum(self.manifold.distance(q), axis=-1)

    @property
    def origin(self) -> Array:
        return np.broadcast_to(self.manifold.origin, self.shape)

    def with_exact_drift(self) -> Manifold:
        return Copies(self.manifold.with_exact_drift(), self.count)
