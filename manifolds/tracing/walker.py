"""The walk over a graph that every back end shares, and the back end that builds a graph anew."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from manifolds.tracing import graph, products, regions
from manifolds.tracing.graph import Kind, Node, TraceError


class Walker:
    """Gives each node a value, by the method `on_<op>` if there is one, or else by `primitive`."""

    def walk(self, outputs: Sequence[Node], values: dict[Node, Any]) -> list[Any]:
        """The values of `outputs`, given those of their variables."""
        for node in graph.schedule(outputs, values):
            visit = getattr(self, "on_" + node.op, self.primitive)
            values[node] = visit(node, *(values[arg] for arg in node.args))
        return [values[node] for node in outputs]

    def primitive(self, node: Node, *args: Any) -> Any:
        raise NotImplementedError

    def loop(self, node: Node, count: Any, initial: Sequence[Any], body: Callable[..., Any]) -> Any:
        """Run or emit a loop. `body(index, carried)` gives the next carried values."""
        raise NotImplementedError

    def on_loop(self, node: Node, count: Any, *args: Any) -> Any:
        loop: regions.Loop = node.attr
        initial, captured = args[: len(loop.carried)], args[len(loop.carried) :]

        def body(index: Any, carried: Sequence[Any], outputs: Sequence[Node] = loop.updates) -> Any:
            values = dict(zip(loop.captured, captured, strict=True))
            values.update(zip(loop.carried, carried, strict=False))
            return self.walk(outputs, {**values, loop.index: index})

        return self.loop(node, count, initial, body)

    def on_result(self, node: Node, parent: Sequence[Any]) -> Any:
        return parent[node.attr]

    def on_copy(self, node: Node, value: Any) -> Any:
        return value

    def on_variable(self, node: Node) -> Any:
        raise TraceError("a traced value escaped from the function or loop that made it")


class Rebuilder(Walker):
    """Copies a graph into the current trace, operation for operation."""

    def primitive(self, node: Node, *args: Node) -> Node:
        return graph.node(node.op, node.kind, *args, attr=node.attr)

    def on_data(self, node: Node) -> Node:
        return products.data_node(node.attr.values)

    def on_scratch(self, node: Node) -> Node:
        return regions.allocate(node.attr)

    def on_write(self, node: Node, memory: Node, index: Node, *values: Node) -> Node:
        return regions.write(memory, index, values)

    def on_matmul(self, node: Node, *args: Node) -> Sequence[Node]:
        return products.product_node(node.attr, args)

    def on_call(self, node: Node, *args: Node) -> Sequence[Node]:
        return node.attr.call([arg for arg in args if arg.kind is not Kind.DATA])

    def loop(self, node: Node, count: Any, initial: Sequence[Any], body: Callable[..., Any]) -> Any:
        if node.attr.terms is None:
            return regions.loop(count, initial, body, node.attr.masked)
        index = regions.new_index()
        return regions.summation(count, index, body(index, (), node.attr.terms))
