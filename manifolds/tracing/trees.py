"""Nested tuples of arrays, to and from flat lists of nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifolds.tracing import graph, products
from manifolds.tracing.graph import Array, Kind, Node, TraceError
from manifolds.tracing.tracer import Tracer


def map_tree(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the arrays of one or more tuples of the same structure."""
    if not isinstance(tree, tuple):
        return function(tree, *others)
    if not all(isinstance(other, tuple) and len(other) == len(tree) for other in others):
        raise TraceError(f"expected a tuple of {len(tree)} values")
    parts = [map_tree(function, *group) for group in zip(tree, *others, strict=True)]
    return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(found.append, tree)
    return found


@dataclass(frozen=True)
class Spec:
    """The shape and type of one point's array."""

    shape: tuple[int, ...] = ()
    dtype: Any = np.float64

    @property
    def parts(self) -> int:
        return 2 if np.dtype(self.dtype).kind == "c" else 1

    @property
    def kind(self) -> Kind:
        return {"b": Kind.BOOL, "i": Kind.INT}.get(np.dtype(self.dtype).kind, Kind.REAL)

    @property
    def size(self) -> int:
        """The number of nodes: two for each complex entry."""
        return math.prod(self.shape) * self.parts

    def to_reals(self, value: Array) -> Array:
        """Arrays with any leading batch axes, as `size` real numbers each."""
        batch = value.shape[: value.ndim - len(self.shape)]
        pairs = np.stack([value.real, value.imag], axis=-1) if self.parts == 2 else value
        return pairs.reshape(*batch, self.size)

    def from_reals(self, numbers: Array) -> Array:
        flat = numbers if self.parts == 1 else numbers[..., ::2] + 1j * numbers[..., 1::2]
        return flat.reshape(numbers.shape[:-1] + self.shape)

    def variables(self) -> list[Node]:
        return [graph.variable(self.kind) for _ in range(self.size)]

    def nodes(self, value: Array) -> list[Node]:
        tracer = Tracer(value)
        if tracer.shape != self.shape or not np.can_cast(tracer.dtype, self.dtype, "same_kind"):
            raise TraceError(
                f"expected {np.dtype(self.dtype)} of shape {self.shape}, "
                f"not {tracer.dtype} of shape {tracer.shape}"
            )
        if self.parts == 2:
            return products.to_parts(tracer.entries, 2)
        return [graph.cast(entry, self.kind) for entry in tracer.entries.flat]

    def build(self, nodes: Iterator[Node]) -> Tracer:
        """The array made of the next `size` nodes."""
        taken = [next(nodes) for _ in range(self.size)]
        return Tracer(products.from_parts(taken, self.shape, self.parts))


def spec_of(value: Any) -> Any:
    """A `Spec`, or the equivalent of an object that brings its own."""
    if hasattr(value, "spec"):
        return value.spec
    tracer = Tracer(value)
    return Spec(tracer.shape, tracer.dtype)


def flatten(specs: Any, tree: Any) -> list[Node]:
    nodes: list[Node] = []
    map_tree(lambda spec, value: nodes.extend(spec.nodes(value)), specs, tree)
    return nodes


def unflatten(specs: Any, nodes: Sequence[Node]) -> Any:
    remaining = iter(nodes)
    return map_tree(lambda spec: spec.build(remaining), specs)
