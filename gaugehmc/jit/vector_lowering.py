"""Lowering for a CPU, whose vectors have room for several copies of few points.

Calls of one function, the rows of a table and the terms of a long sum are spread over the copies.
Every number is made by the same operations however many copies there are.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gaugehmc.jit import elementary
from gaugehmc.jit.grouping import Group, stages
from gaugehmc.jit.lowering import Lowering, added, in_bin
from gaugehmc.jit.spreading import Columns, read_each, spread
from manifolds.tracing import graph, products, regions, scalars
from manifolds.tracing.evaluation import Evaluator
from manifolds.tracing.graph import Kind, Node, constant
from manifolds.tracing.regions import Sum, Term

# A long sum is cut into as many segments as any vector has copies. Each is added up in order, and
# then so are their totals.
_SEGMENTS = 8
_MIN_SEGMENT = 4
# The trip through memory pays for fewer calls if it fills idle lanes than if it only saves code.
_MIN_CALLS_TO_SPREAD, _MIN_CALLS_TO_LOOP = 4, 16
_MIN_OPERATIONS_IN_A_ROW = 16
_MAX_NUMBERS_ADDED_BY_PACKING = 2**22
_FORMULAS = {**Lowering.formulas, **elementary.FUNCTIONS}


class VectorLowering(Lowering):
    formulas = _FORMULAS
    min_turns_abreast = Lowering.min_turns_abreast // _SEGMENTS

    def __init__(self, copies: int) -> None:
        super().__init__()
        self._copies, self._may_group = copies, True

    @contextlib.contextmanager
    def _straight(self) -> Iterator[None]:
        """For code that must stay free of loops, since it is itself spread or set abreast."""
        before, self._may_group = self._may_group, False
        yield
        self._may_group = before

    def walk(self, outputs: Sequence[Node], values: dict[Node, Any]) -> list[Any]:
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
        # Each segment has bins and tables of its own, which a short one would not repay.
        sizes = [term.bins for term in region.terms] + [len(x.args) for x in region.lookups]
        with self._straight():
            if count.attr // _SEGMENTS < max(_MIN_SEGMENT, max(sizes) // 2):
                return super().totals(region, count, captured)
            return self._in_segments(region, count.attr, captured)

    def _in_segments(self, region: Sum, count: int, captured: Sequence[Node]) -> list[Node]:
        """The rows that are left over come first. Then each copy takes a segment."""
        copies, terms = self._copies, region.terms
        length, left_over = divmod(count, _SEGMENTS)
        starts = [0, *itertools.accumulate(term.bins for term in terms)]
        reads, packed = _packed(region, range(left_over, count), copies)

        def each_copy(group: Node, copy: Node, memory: Node) -> Node:
            def row(turn: Node) -> tuple[Node, dict[Node, Node]]:
                start = (group * length + turn) * (len(reads) * copies)
                given = {x: read_each(packed, start, copy, i * copies) for i, x in enumerate(reads)}
                return (group * copies + copy) * length + left_over + turn, given

            def store(total: Node, term: Term, start: int, i: Node, memory: Node) -> Node:
                return regions.write(memory, i + start, [in_bin(total, term, i)])

            totals = self.added_in_order(region, constant(length), captured, row)
            for total, term, start in zip(totals, terms, starts, strict=False):
                memory = _each_bin(term, memory, functools.partial(store, total, term, start))
            return memory

        def add_group(group: Node, totals: list[Node]) -> list[Node]:
            blank = regions.allocate(starts[-1] * copies)
            partial = spread(copies, blank, functools.partial(each_copy, group))

            def add(copy: Node, term: Term, start: int, i: Node, total: Node) -> Node:
                value = regions.read(partial, (i + start) * copies + copy)
                return added(total, Term(value, i, term.bins))

            def add_copy(copy: Node, totals: list[Node]) -> list[Node]:
                return [
                    _each_bin(term, total, functools.partial(add, copy, term, start))
                    for total, term, start in zip(totals, terms, starts, strict=False)
                ]

            return regions.loop(constant(copies), totals, add_copy)

        totals = super().totals(region, constant(left_over), captured)
        return regions.loop(constant(_SEGMENTS // copies), totals, add_group)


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


def _each_bin(term: Term, state: Node, step: Callable[[Node, Node], Node]) -> Node:
    if term.bins == 1:
        return step(constant(0), state)
    return regions.loop(constant(term.bins), [state], lambda i, old: [step(i, *old)])[0]


def _packed(region: Sum, rows: range, copies: int) -> tuple[list[Node], Node]:
    """A sum's reads of data that can be made now, and what they give in the order of their use.

    That order is (group of segments, turn, read, copy).
    """

    def is_known(read: Node) -> bool:
        needed = graph.schedule([read], {region.index})
        return all(node.op not in ("variable", "pick") for node in needed)

    reads = [x for x in region.body if x.op == "read" and not x.varying and is_known(x)]
    held = sum(data.attr.values.size for data in {x.args[0] for x in reads})
    if copies == 1 or not reads or len(rows) * len(reads) > held + _MAX_NUMBERS_ADDED_BY_PACKING:
        return [], products.data_node(())
    indices = np.arange(rows.start, rows.stop).reshape(_SEGMENTS // copies, copies, -1)
    columns = Evaluator(()).walk(reads, {region.index: indices.swapaxes(1, 2)})
    return reads, products.data_node(np.stack(columns, axis=2))
