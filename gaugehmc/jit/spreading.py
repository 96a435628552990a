"""Work of one point that is spread over the lanes which few points leave idle.

A vector then holds several copies of the points' lanes, one after another. Scratch memory is
shared with the code around: entry j of copy k is entry `j * copies + k` outside.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gaugehmc.jit.lowering import abreast
from manifolds.tracing import graph, regions
from manifolds.tracing.graph import Kind, Node, constant

_MAX_ABREAST = 2


@dataclass(frozen=True, eq=False)
class Spread:
    """A `spread` node, whose arguments are the memory that it writes and the captured nodes."""

    copies: int
    copy: Node
    memory: Node
    result: Node
    captured: tuple[Node, ...]


def spread(copies: int, memory: Node, body: Callable[[Node, Node], Node]) -> Node:
    """The memory after `body(copy, memory)` for each copy.

    The body may not call a subroutine, read other scratch memory from outside, or index scratch
    memory by anything that differs between points.
    """
    if copies == 1:
        return body(constant(0), memory)
    copy, inner = graph.variable(Kind.INT), graph.variable(Kind.SCRATCH)
    result = body(copy, inner)
    _, captured = regions.split([result], [copy, inner])
    assert all(node.kind <= Kind.DATA for node in captured)
    region = Spread(copies, copy, inner, result, captured)
    return Node("spread", Kind.SCRATCH, (memory, *captured), region)


def read_each(data: Node, index: Node, copy: Node, offset: int) -> Node:
    """Entry `index + copy + offset` of data, for all the copies by a single load."""
    return graph.node("read_each", Kind.REAL, data, index, copy, attr=offset)


class Columns:
    """A table in scratch memory, padded so that all the copies can make a row each at once."""

    def __init__(self, rows: int, columns: int, copies: int) -> None:
        self._copies, self._turns = copies, -(-rows // (copies * _MAX_ABREAST))
        self._abreast = -(-rows // (copies * self._turns))
        self.height = self._turns * self._abreast * copies
        self._memory = regions.allocate(columns * self.height)

    def get(self, row: Node, column: int) -> Node:
        return regions.read(self._memory, row, column * self.height)

    def set(self, row: int, values: Sequence[Node]) -> None:
        for column, value in enumerate(values):
            self._memory = regions.write(
                self._memory, constant(column * self.height + row), [value]
            )

    def replace_rows(
        self, given: int, function: Callable[[Node, list[Node]], Sequence[Node]]
    ) -> None:
        """Make each row `function(its number, its first `given` entries)`."""

        height = self.height // self._copies

        def each_copy(copy: Node, memory: Node) -> Node:
            def turn(block: Node, carried: list[Node]) -> list[Node]:
                def new_row(i: Node) -> Sequence[Node]:
                    old = [regions.read(carried[0], i, column * height) for column in range(given)]
                    return function(i * self._copies + copy, old)

                memory = carried[0]
                places = [block * self._abreast + i for i in range(self._abreast)]
                for i, row in zip(places, abreast(new_row, places), strict=True):
                    for column, value in enumerate(row):
                        memory = regions.write(memory, i + column * height, [value])
                return [memory]

            return regions.loop(constant(self._turns), [memory], turn)[0]

        self._memory = spread(self._copies, self._memory, each_copy)
