"""Lowering for a CPU, whose vectors have room for several copies of few points.

Calls of one function, the rows of a table and the terms of a long sum are spread over the copies.
Every number is made by the same operations however many copies there are.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gaugehmc.jit import elementary, segments
from gaugehmc.jit.grouping import Group, stages
from gaugehmc.jit.lowering import Lowering
from gaugehmc.jit.spreading import Columns
from manifolds.tracing import graph, regions, scalars
from manifolds.tracing.graph import Kind, Node, constant
from manifolds.tracing.regions import Sum

# The trip through memory pays for fewer calls if it fills idle lanes than if it only saves code.
_MIN_CALLS_TO_SPREAD, _MIN_CALLS_TO_LOOP = 4, 16
_MIN_OPERATIONS_IN_A_ROW = 16
_FORMULAS = {**Lowering.formulas, **elementary.FUNCTIONS}


class VectorLowering(Lowering):
    formulas = _FORMULAS
    min_turns_abreast = Lowering.min_turns_abreast // segments.SEGMENTS

    def __init__(self, copies: int, registers: int) -> None:
        super().__init__()
        self.accumulators = registers * 3 // 4
        self._copies, self._may_group = copies, True

    @contextlib.contextmanager
    def _straight(self) -> Iterator[None]:
        """For code that must stay free of loops, since it is itself spread or set abreast."""
        before, self._may_group = self._may_group, False
        yield
        self._may_group = before

    def walk(self, outputs: Sequence[Node], values: dict[Node, Any]) -> list[Any]:
        """In stages, each of which ends with a loop for every group of like calls."""
        if not self._may_group:
            return super().walk(outputs, values)
        order = graph.schedule(outputs, values)
        if self._copies > 1:
            found = stages(order, self.formulas, _MIN_CALLS_TO_SPREAD)
        else:
            # Apart, the other functions would not share work with their derivatives.
            found = stages(order, elementary.FUNCTIONS, _MIN_CALLS_TO_LOOP)
        results = _Results(values)
        for stage in found:
            self._make(stage.nodes, stage.groups, results)
        return [results[node] for node in outputs]

    def _make(self, nodes: Sequence[Node], groups: Sequence[Group], values: _Results) -> None:
        tables = [
            Columns(len(group), max(len(group[0]), len(group[0][0].args)), self._copies)
            for group in groups
        ]
        places = {
            call: (table, row, column)
            for group, table in zip(groups, tables, strict=True)
            for row, calls in enumerate(group)
            for column, call in enumerate(calls)
        }
        for node in nodes:
            if node not in places:
                self.visit(node, values)
                continue
            table, row, column = places[node]
            if column == 0:
                table.set(row, [values[arg] for arg in node.args])
            values.waiting[node] = functools.partial(table.get, constant(row), column)
        for group, table in zip(groups, tables, strict=True):
            self._call_on_rows(group[0], len(group), table)

    def _call_on_rows(self, calls: Sequence[Node], rows: int, table: Columns) -> None:
        arguments = len(calls[0].args)
        # What lies in unset memory could be subnormal, and slow.
        for row in range(rows, table.height):
            table.set(row, [constant(1.0)] * arguments)
        with self._straight():
            table.replace_rows(arguments, lambda _, args: [self.primitive(x, *args) for x in calls])

    def on_loop(self, node: Node, count: Node, *args: Node) -> Sequence[Node]:
        """The rows of a table do not depend on each other."""
        loop: regions.Loop = node.attr
        if self._copies == 1 or count.op != "constant" or not _makes_a_table(loop):
            return super().on_loop(node, count, *args)
        memory, *captured = args
        _, place, *entries = loop.updates[0].args
        known = dict(zip(loop.captured, captured, strict=True))

        def row(index: Node, _: list[Node]) -> list[Node]:
            # The padding repeats the last row, whose reads are within bounds.
            index = graph.select(scalars.compare("lt", index, count), index, count - 1)
            return self.walk(entries, {**known, loop.index: index})

        def put_in_place(index: Node, carried: list[Node]) -> list[Node]:
            (start,) = self.walk([place], {**known, loop.index: index})
            made = [table.get(index, column) for column in range(len(entries))]
            return [regions.write(carried[0], start, made)]

        table = Columns(count.attr, len(entries), self._copies)
        with self._straight():
            table.replace_rows(0, row)
        return regions.loop(count, [memory], put_in_place)

    def totals(self, region: Sum, count: Node, captured: Sequence[Node]) -> list[Node]:
        if count.op != "constant" or not region.is_straight:
            return super().totals(region, count, captured)
        with self._straight():
            if not segments.are_worthwhile(region, count.attr):
                return super().totals(region, count, captured)
            return segments.totals(self, region, count.attr, captured, self._copies)


class _Results(dict[Node, Any]):
    """Reads the result of a call where it is first used, to spare registers."""

    def __init__(self, known: dict[Node, Any]) -> None:
        super().__init__(known)
        self.waiting: dict[Node, Callable[[], Node]] = {}

    def __missing__(self, node: Node) -> Node:
        return self.waiting[node]()


def _makes_a_table(loop: regions.Loop) -> bool:
    """Whether a turn only writes some numbers, which take much scalar work and no memory."""
    if len(loop.updates) != 1 or loop.updates[0].op != "write":
        return False
    memory, *rest = loop.updates[0].args
    body = graph.schedule(rest, {loop.index, *loop.captured})
    is_straight = all(node.kind <= Kind.DATA for node in (*body, *loop.captured))
    return memory is loop.carried[0] and is_straight and len(body) >= _MIN_OPERATIONS_IN_A_ROW
