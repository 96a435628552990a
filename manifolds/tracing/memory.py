"""Arrays that a traced integer can index: read-only data, and scratch memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifolds.tracing import graph, products, regions, scalars
from manifolds.tracing.graph import Array, Kind, Node, TraceError
from manifolds.tracing.loops import sum_over
from manifolds.tracing.tracer import Tracer, elementwise
from manifolds.tracing.trees import Spec


def _from_end(index: Array, rows: int) -> Array:
    return np.where(index < 0, index + rows, index)


def _row_start(index: Array, rows: int, row_size: int) -> Node:
    """Where a row begins. An index out of range is clamped, since a kernel cannot raise."""
    (node,) = Spec((), np.int64).nodes(np.minimum(np.maximum(_from_end(index, rows), 0), rows - 1))
    return node * row_size


def _read_row(memory: Node, start: Node, spec: Spec) -> Tracer:
    return spec.build(regions.read(memory, start, offset) for offset in range(spec.size))


class Data:
    """Real numbers that reach a kernel at run time. `data[i]` is a row, for a traced i too."""

    __array_ufunc__ = None  # so that `x @ data` comes here

    def __init__(self, values: Any, node: Node | None = None) -> None:
        # Not converted yet: a copy would miss later changes to the caller's array.
        self._source = values if isinstance(values, np.ndarray) else np.asarray(values, np.float64)
        self._node = node

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self._source)

    @property
    def values(self) -> Array:
        return np.asarray(self._source, np.float64)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Array) -> Array:
        if not graph.is_tracing():
            rows = np.clip(_from_end(index, len(self)), 0, len(self) - 1)
            return np.asarray(self._source[rows], np.float64)[()]
        row = Spec(self._source.shape[1:])
        node = self._node or products.data_node(self.values)
        return _read_row(node, _row_start(index, len(self), row.size), row)

    def __rmatmul__(self, x: Array) -> Array:
        """A real vector, or the rows of a matrix, times this matrix."""
        if not graph.is_tracing():
            return x @ self.values
        if x.ndim > 1 or self.values.size <= products.MAX_UNROLLED:
            return sum(x[..., k, None] * row for k, row in enumerate(self))
        memory = regions.write(regions.allocate(len(x)), graph.constant(0), Spec(x.shape).nodes(x))
        entries = Scratch(len(x), Spec(), memory)
        return sum_over(len(x), lambda k: entries[k] * self[k])


class Scratch:
    """Rows of real or complex numbers private to each point, zero at first. For traced code only.

    `set` gives a new version and uses up the old one, which is what lets it write in place.
    A loop that writes scratch memory carries it in its state.
    """

    def __init__(self, rows: int, row: Spec | None = None, node: Node | None = None) -> None:
        self.spec = _ScratchSpec(rows, row or Spec())
        self._node: Node | None = node or regions.zeros(rows * self.spec.row.size)

    def _current(self) -> Node:
        if self._node is None:
            raise TraceError("this version of the scratch memory has been overwritten")
        return self._node

    def release(self) -> Node:
        node, self._node = self._current(), None
        return node

    def __getitem__(self, index: Array) -> Tracer:
        rows, row = self.spec.rows, self.spec.row
        return _read_row(self._current(), _row_start(index, rows, row.size), row)

    def set(self, index: Array, value: Array) -> Scratch:
        rows, row = self.spec.rows, self.spec.row
        for mask in graph.current_trace().masks:
            value = elementwise(scalars.where, mask, value, self[index])
        start, nodes = _row_start(index, rows, row.size), row.nodes(value)
        return Scratch(rows, row, regions.write(self.release(), start, nodes))


class _Rows(dict[int, Array]):
    def set(self, index: int, value: Array) -> _Rows:
        self[index] = value
        return self


def blank_rows(rows: int, row: Spec) -> Any:
    """`Scratch` that is not cleared, for an index common to all points. It works on arrays too."""
    return Scratch(rows, row, regions.allocate(rows * row.size)) if graph.is_tracing() else _Rows()


@dataclass(frozen=True)
class _ScratchSpec:
    rows: int
    row: Spec

    def __post_init__(self) -> None:
        if self.row.kind is not Kind.REAL or self.rows * math.prod(self.row.shape) < 1:
            raise TraceError("scratch memory holds one or more real or complex numbers")

    def nodes(self, scratch: Scratch) -> list[Node]:
        return [scratch.release()]

    def build(self, nodes: Iterator[Node]) -> Scratch:
        return Scratch(self.rows, self.row, next(nodes))
