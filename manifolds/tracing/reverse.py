"""Reverse-mode derivatives of nodes. The result is more nodes, so it can be derived again."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from manifolds.tracing import graph, products, regions, scalars
from manifolds.tracing.graph import Kind, Node, TraceError, constant, divide
from manifolds.tracing.scalars import real_function as call


def _inverse(a: Node) -> Node:
    return divide(constant(1.0), a)


def _pow_partials(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    is_zero = scalars.compare("eq", y, constant(0.0))
    return b * call("pow", a, b - 1), graph.select(is_zero, y, y * call("log", a))


# The partial derivatives of y = op(a, …) by each argument.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "copy": lambda y, a: (1,),
    "neg": lambda y, a: (-1,),
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "fma": lambda y, a, b, c: (b, a, 1),
    "div": lambda y, a, b: (_inverse(b), -y * _inverse(b)),
    "sqrt": lambda y, a: (divide(constant(0.5), y),),
    "fabs": lambda y, a: (scalars.sign(a),),
    "floor": lambda y, a: (0,),
    "rint": lambda y, a: (0,),
    "exp": lambda y, a: (y,),
    "expm1": lambda y, a: (call("exp", a),),
    "log": lambda y, a: (_inverse(a),),
    "log1p": lambda y, a: (_inverse(1 + a),),
    "pow": _pow_partials,
    "sin": lambda y, a: (call("cos", a),),
    "cos": lambda y, a: (-call("sin", a),),
    "tan": lambda y, a: (1 + y * y,),
    "asin": lambda y, a: (_inverse(call("sqrt", 1 - a * a)),),
    "acos": lambda y, a: (-_inverse(call("sqrt", 1 - a * a)),),
    "atan": lambda y, a: (_inverse(1 + a * a),),
    "atan2": lambda y, a, b: (divide(b, a * a + b * b), -divide(a, a * a + b * b)),
    "sinh": lambda y, a: (call("cosh", a),),
    "cosh": lambda y, a: (call("sinh", a),),
    "tanh": lambda y, a: (1 - y * y,),
}


class _Flow(NamedTuple):
    """A cotangent that counts only where `guard` holds.

    The branch that `where` does not take may be NaN, and 0·NaN must not reach the gradient.
    """

    value: Node
    guard: Node | None

    def masked(self) -> Node:
        if self.guard is None:
            return self.value
        return graph.select(self.guard, self.value, constant(0.0))


def _either(flows: Collection[_Flow]) -> Node | None:
    if any(flow.guard is None for flow in flows):
        return None
    guards = dict.fromkeys(flow.guard for flow in flows if flow.guard is not None)
    return functools.reduce(functools.partial(scalars.logical, "or"), guards)


def _merge(flows: Sequence[_Flow]) -> _Flow:
    guard = _either(flows)
    terms = (flow.value if flow.guard is guard else flow.masked() for flow in flows)
    return _Flow(sum(terms, constant(0.0)), guard)


def _through_select(node: Node, flow: _Flow) -> list[_Flow | None]:
    branches = [node.args[0], scalars.invert(node.args[0])]
    if flow.guard is not None:
        branches = [scalars.logical("and", flow.guard, branch) for branch in branches]
    return [None, *(_Flow(flow.value, branch) for branch in branches)]


def _through_sum(node: Node, flows: dict[int, Node], active: set[Node]) -> list[Node | None]:
    """The derivative of a sum is the sum of the derivatives, over the same index."""
    loop: regions.Loop = node.attr
    if loop.terms is None:
        raise TraceError("of the loops, only sum_over has a derivative: unroll this one in Python")
    if any(captured.kind is Kind.SCRATCH for captured in loop.captured):
        raise TraceError("a sum that reads scratch memory has no derivative")
    inputs = [captured for captured in loop.captured if captured in active]
    terms = [loop.terms[i] for i in flows]
    partials = pullback(terms, list(flows.values()), inputs, loop.captured)
    totals = dict(zip(inputs, regions.summation(node.args[0], loop.index, partials), strict=True))
    return [None] * (1 + len(loop.carried)) + [totals.get(captured) for captured in loop.captured]


def _through_tuple(node: Node, flows: dict[int, Node], active: set[Node]) -> Sequence[Node | None]:
    if node.op == "loop":
        return _through_sum(node, flows, active)
    if node.op == "call":
        return node.attr.pullback(node.args, flows)
    size = node.attr.rows * node.attr.columns * node.attr.parts
    return products.pullback(node, [flows.get(i, constant(0.0)) for i in range(size)])


def pullback(
    outputs: Sequence[Node],
    cotangents: Sequence[Node],
    inputs: Sequence[Node],
    fixed: Collection[Node] = (),
) -> list[Node]:
    """Σᵢ cotangents[i] ∂outputs[i]/∂input for each input, with the `fixed` nodes held constant."""
    order = graph.schedule(outputs, {*inputs, *fixed})
    active = set(inputs)
    for node in order:
        if node.kind >= Kind.REAL and any(arg in active for arg in node.args):
            active.add(node)

    incoming: dict[Node, list[_Flow]] = defaultdict(list)
    of_results: dict[Node, dict[int, _Flow]] = defaultdict(dict)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        incoming[output].append(_Flow(cotangent, None))
    for node in reversed(order):
        if node not in active or (node not in incoming and node not in of_results):
            continue
        outgoing: list[_Flow | None]
        if node.kind is Kind.TUPLE:
            guard = _either(of_results[node].values())
            flows = {i: flow.masked() for i, flow in of_results[node].items()}
            bars = _through_tuple(node, flows, active)
            outgoing = [None if bar is None else _Flow(bar, guard) for bar in bars]
        else:
            flow = _merge(incoming[node])
            if node.op == "result":
                of_results[node.args[0]][node.attr] = flow
                continue
            outgoing = _through_scalar(node, flow)
        for arg, part in zip(node.args, outgoing, strict=True):
            if part is not None and arg in active:
                incoming[arg].append(part)
    return [_merge(incoming[x]).masked() if x in incoming else constant(0.0) for x in inputs]


def _through_scalar(node: Node, flow: _Flow) -> list[_Flow | None]:
    if node.op == "select":
        return _through_select(node, flow)
    if node.op not in _PARTIALS:
        raise TraceError("values that pass through scratch memory have no derivative")
    partials = _PARTIALS[node.op](node, *node.args)
    return [_Flow(flow.value * partial, flow.guard) for partial in partials]
