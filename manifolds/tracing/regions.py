"""Loops and memory as nodes of the graph.

A loop's body is every node that depends on the loop's own variables. Whatever else the body reads
is an argument of the loop, and is worked out once, outside it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from manifolds.tracing import graph
from manifolds.tracing.graph import Kind, Node, TraceError


@dataclass(frozen=True, eq=False)
class Loop:
    """A `loop` node, whose arguments are the count, the initial values and the captured nodes."""

    index: Node
    carried: tuple[Node, ...]
    updates: tuple[Node, ...]
    captured: tuple[Node, ...]
    masked: bool
    """The loop also ends once its first carried value is false in every lane."""
    terms: tuple[Node, ...] | None
    """If the loop only adds these up, it has a derivative."""


@dataclass(frozen=True)
class _OlderThan:
    node: Node

    def __contains__(self, other: object) -> bool:
        return isinstance(other, Node) and other.serial < self.node.serial


def _close(
    count: Node,
    index: Node,
    initial: Sequence[Node],
    carried: Sequence[Node],
    updates: Sequence[Node],
    masked: bool = False,
    terms: tuple[Node, ...] | None = None,
) -> list[Node]:
    if count.kind is not Kind.INT or count.varying:
        raise TraceError("a loop's count must be an integer, and the same for every point")
    outputs = [*updates, *(terms or ())]
    inside = dict.fromkeys([index, *carried])
    for node in graph.schedule(outputs, _OlderThan(index)):
        if node.op == "scratch" or any(arg in inside for arg in node.args):
            if node.op == "write" and node.args[0] not in inside:
                raise TraceError("scratch memory that a loop writes must be part of its state")
            inside[node] = None
    read = [*outputs, *(arg for node in inside for arg in node.args)]
    captured = tuple(dict.fromkeys(node for node in read if node not in inside))
    body = Loop(index, tuple(carried), tuple(updates), captured, masked, terms)
    parent = Node("loop", Kind.TUPLE, (count, *initial, *captured), body, varying=True)
    return graph.results(parent, [node.kind for node in carried])


def loop(
    count: Node,
    initial: Sequence[Node],
    body: Callable[[Node, list[Node]], Sequence[Node]],
    masked: bool = False,
) -> list[Node]:
    index = new_index()
    carried = [graph.variable(node.kind) for node in initial]
    return _close(count, index, initial, carried, body(index, carried), masked)


def new_index() -> Node:
    return graph.variable(Kind.INT, varying=False)


def summation(count: Node, index: Node, terms: Sequence[Node]) -> list[Node]:
    """The sums of `terms` over index = 0 … count-1."""
    totals = [graph.variable(Kind.REAL) for _ in terms]
    updates = [total + term for total, term in zip(totals, terms, strict=True)]
    zeros = [graph.constant(0.0)] * len(terms)
    return _close(count, index, zeros, totals, updates, terms=tuple(terms))


def allocate(size: int) -> Node:
    """Uninitialised scratch memory: `size` reals for each point."""
    return Node("scratch", Kind.SCRATCH, attr=size, varying=True)


def read(memory: Node, index: Node, offset: int = 0) -> Node:
    """Entry `index + offset` of scratch memory or of data. Nothing checks the bounds."""
    return graph.node("read", Kind.REAL, memory, index, attr=offset)


def write(memory: Node, index: Node, values: Sequence[Node]) -> Node:
    """The memory with `values` stored from `index` on. The old version must not be used again."""
    return Node("write", Kind.SCRATCH, (memory, index, *values))
