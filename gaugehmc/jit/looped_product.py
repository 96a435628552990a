"""A large matrix product as loops, each of which keeps one tile of the result in registers.

Every entry adds its terms in the same order, so the size of a tile changes no bit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from manifolds.tracing import Array, Spec, Tracer, graph, products, regions
from manifolds.tracing.graph import Kind, Node, constant

Results = dict[tuple[Node, ...], Node]
"""The memory of earlier products, by their entries."""


class _Factor(NamedTuple):
    """A matrix in memory, which may hold its transpose or its adjoint."""

    memory: Node
    strides: tuple[int, int]
    spec: Spec
    is_conjugate: bool = False

    def entries(self, row: Node, column: Node, height: int, width: int) -> Tracer:
        start, (down, across) = row * self.strides[0] + column * self.strides[1], self.strides
        offsets = itertools.product(range(height), range(width), range(self.spec.size))
        nodes = (regions.read(self.memory, start, i * down + j * across + k) for i, j, k in offsets)
        block = Spec((height, width), self.spec.dtype).build(nodes)
        return block.conj() if self.is_conjugate else block


def _factor(matrix: Array, results: Results) -> _Factor:
    rows, columns, parts = matrix.shape
    spec, strides = Spec((), np.complex128 if parts == 2 else np.float64), (columns * parts, parts)
    if matrix.dtype != object:
        return _Factor(products.data_node(matrix), strides, spec)
    # U† is read from U, whose entries were made row by row.
    is_conjugate = parts == 2 and all(node.op == "neg" for node in matrix[..., 1].flat)
    if is_conjugate:
        matrix = np.stack([matrix[..., 0], -matrix[..., 1]], axis=-1)
    if min(rows, columns) > 1 and matrix[1, 0, 0].serial < matrix[0, 1, 0].serial:
        matrix, strides = matrix.swapaxes(0, 1), (parts, rows * parts)
    nodes = tuple(graph.cast(node, Kind.REAL) for node in matrix.flat)
    # "stored" is memory that is only read. So an emitter need not copy what is in memory already.
    memory = results.get(nodes) or graph.node("stored", Kind.SCRATCH, *nodes, varying=True)
    return _Factor(memory, strides, spec, is_conjugate)


class _Strips(NamedTuple):
    start: int
    number: int
    size: int


def _strips(length: int, widest: int) -> Iterator[_Strips]:
    """As few as cover a length, of at most two sizes."""
    count = math.ceil(length / widest)
    size, wider = divmod(length, count)
    if wider:
        yield _Strips(0, wider, size + 1)
    yield _Strips(wider * (size + 1), count - wider, size)


def looped_product(a: Array, b: Array, accumulators: int, results: Results) -> Array:
    """AB for arrays (row, column, part). A square tile needs the fewest loads."""
    (rows, inner, parts), columns = a.shape, b.shape[1]
    left, right = _factor(a, results), _factor(b, results)
    tallest = min(rows, math.isqrt(accumulators // parts))
    widest = accumulators // (parts * tallest)

    def tile(i: Node, j: Node, spec: Spec, result: Node) -> Node:
        height, width = spec.shape

        def add_term(k: Node, sums: list[Node]) -> list[Node]:
            term = left.entries(i, k, height, 1) * right.entries(k, j, 1, width)
            return spec.nodes(spec.build(iter(sums)) + term)

        sums = regions.loop(constant(inner), [constant(0.0)] * spec.size, add_term)
        for n, row in enumerate(np.array(sums).reshape(height, -1)):
            result = regions.write(result, ((i + n) * columns + j) * parts, list(row))
        return result

    def tiles(down: _Strips, across: _Strips, result: Node) -> Node:
        spec = Spec((down.size, across.size), left.spec.dtype)

        def row_of_tiles(m: Node, memory: list[Node]) -> list[Node]:
            def one_tile(n: Node, memory: list[Node]) -> list[Node]:
                i, j = m * down.size + down.start, n * across.size + across.start
                return [tile(i, j, spec, memory[0])]

            return regions.loop(constant(across.number), memory, one_tile)

        return regions.loop(constant(down.number), [result], row_of_tiles)[0]

    result = regions.allocate(rows * columns * parts)
    for down, across in itertools.product(_strips(rows, tallest), _strips(columns, widest)):
        result = tiles(down, across, result)
    entries = [regions.read(result, constant(0), i) for i in range(rows * columns * parts)]
    results[tuple(entries)] = result
    return np.array(entries).reshape(rows, columns, parts)
