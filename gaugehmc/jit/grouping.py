"""Finds calls of functions that do not wait for each other, so that one loop can make them all."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from manifolds.tracing.graph import Kind, Node

Group = list[list[Node]]
"""Rows of calls. A row has one set of arguments, as sin x and cos x do, and all rows are alike."""


@dataclass
class Stage:
    """Nodes in an order of evaluation. No node of a stage needs a result of that stage's groups."""

    nodes: list[Node] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)


def _depths(order: Sequence[Node], calls: Container[Node]) -> dict[Node, int]:
    """The most of these calls that lie, one after another, before each node."""
    depths: dict[Node, int] = {}
    ready: dict[Node, int] = defaultdict(int)
    of_memory = 0
    for node in order:
        depth = max([ready[arg] for arg in node.args], default=0)
        # Scratch memory is written in place, so what uses it must keep its order.
        if any(arg.kind is Kind.SCRATCH for arg in node.args):
            depth = of_memory = max(depth, of_memory)
        depths[node], ready[node] = depth, depth + (node in calls)
    return depths


def stages(order: Sequence[Node], functions: Container[str], min_rows: int) -> list[Stage]:
    """With groups of at least `min_rows`. If there is none, the order stays as it is."""
    calls = dict.fromkeys(node for node in order if node.op in functions and node.varying)
    if len(calls) < min_rows:
        return [Stage(list(order))]
    depths = _depths(order, calls)
    rows: dict[tuple[Node, ...], list[Node]] = defaultdict(list)
    for call in calls:
        rows[call.args].append(call)
    alike: dict[tuple[int, tuple[str, ...]], Group] = defaultdict(list)
    for row in rows.values():
        row.sort(key=lambda call: call.op)
        alike[depths[row[0]], tuple(call.op for call in row)].append(row)
    groups = {key: group for key, group in alike.items() if len(group) >= min_rows}
    # A stage ends only where a group is made.
    ends = sorted({depth for depth, _ in groups})
    result = [Stage() for _ in range(len(ends) + 1)]
    for node in order:
        result[bisect.bisect_left(ends, depths[node])].nodes.append(node)
    for (depth, _), group in groups.items():
        result[ends.index(depth)].groups.append(group)
    return result
