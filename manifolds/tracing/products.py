"""Matrix products. Small ones unroll; a large one is a single node, which compiles to loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manifolds.tracing import graph
from manifolds.tracing.graph import Kind, Node
from manifolds.tracing.scalars import Complex

Scalars = NDArray[Any]

MAX_UNROLLED = 400
"""Real multiplications in the largest product that unrolls: 4×4 complex does, 5×5 does not."""


@dataclass(frozen=True)
class Product:
    """A `matmul` node: (rows × inner) times (inner × columns).

    Its arguments are the entries of both factors in C order, real part before imaginary, and its
    results are laid out alike. A real left factor may instead be one `data` node.
    """

    rows: int
    inner: int
    columns: int
    parts: int

    def split(self, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        right_size = self.inner * self.columns * self.parts
        return args[:-right_size], args[-right_size:]


@dataclass(frozen=True)
class Table:
    """The contents of a `data` node: numbers that a kernel is handed at run time."""

    shape: tuple[int, ...]
    content: bytes = field(repr=False)

    @property
    def values(self) -> NDArray[np.float64]:
        return np.frombuffer(self.content).reshape(self.shape)


def data_node(values: Any) -> Node:
    """A snapshot of `values`, shared with any equal one in this trace."""
    values = np.asarray(values, dtype=np.float64)
    return graph.node("data", Kind.DATA, attr=Table(values.shape, values.tobytes()))


def to_parts(array: Scalars, parts: int) -> list[Node]:
    if parts == 1:
        return [graph.cast(entry, Kind.REAL) for entry in array.flat]
    return [graph.cast(part, Kind.REAL) for z in array.flat for part in (z.real, z.imag)]


def from_parts(nodes: Sequence[Node], shape: tuple[int, ...], parts: int) -> Scalars:
    entries = nodes if parts == 1 else list(map(Complex, nodes[::2], nodes[1::2]))
    return np.array(entries, dtype=object).reshape(shape)


def count_parts(*arrays: Scalars) -> int:
    return 2 if any(isinstance(z, Complex) for array in arrays for z in array.flat) else 1


def product_node(product: Product, args: Sequence[Node]) -> list[Node]:
    parent = graph.node("matmul", Kind.TUPLE, *args, attr=product, varying=True)
    return graph.results(parent, [Kind.REAL] * (product.rows * product.columns * product.parts))


def matmul(a: Scalars, b: Scalars) -> Any:
    """`a @ b` on arrays of traced scalars."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0] or a.size == 0:
        return np.matmul(a, b)
    product = Product(a.shape[0], a.shape[1], b.shape[1], count_parts(a, b))
    cost = a.size * product.columns * product.parts**2
    # Loops pay only where each entry is used several times.
    if cost <= MAX_UNROLLED or min(product.rows, product.inner, product.columns) < 4:
        # As a sum of outer products, which puts independent operations side by side.
        return sum(a[:, k, None] * b[k] for k in range(product.inner))
    nodes = product_node(product, to_parts(a, product.parts) + to_parts(b, product.parts))
    return from_parts(nodes, (product.rows, product.columns), product.parts)


def data_matmul(matrix: NDArray[Any], b: Scalars) -> Scalars:
    """A matrix of plain real numbers times a traced real vector or matrix."""
    product = Product(matrix.shape[0], matrix.shape[1], b.size // len(b), 1)
    nodes = product_node(product, [data_node(matrix), *to_parts(b, 1)])
    return from_parts(nodes, (product.rows, *b.shape[1:]), 1)


def pullback(parent: Node, cotangents: Sequence[Node]) -> list[Node | None]:
    """For C = AB, the cotangents Ā = C̄B† and B̄ = A†C̄."""
    product: Product = parent.attr
    left, right = product.split(parent.args)
    parts = product.parts
    c_bar = from_parts(cotangents, (product.rows, product.columns), parts)
    if left[0].kind is Kind.DATA:
        return [None, *to_parts(data_matmul(left[0].attr.values.T, c_bar), parts)]
    a = from_parts(left, (product.rows, product.inner), parts)
    b = from_parts(right, (product.inner, product.columns), parts)
    a_bar, b_bar = matmul(c_bar, b.conj().T), matmul(a.conj().T, c_bar)
    return [*to_parts(a_bar, parts), *to_parts(b_bar, parts)]
