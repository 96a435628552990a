"""Evaluates a graph on NumPy arrays: each node holds one value for every point of a batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from manifolds.tracing import graph
from manifolds.tracing.graph import Node
from manifolds.tracing.products import Product
from manifolds.tracing.walker import Walker


class Evaluator(Walker):
    """Values are scalars, or vectors as long as the batch."""

    def __init__(self, batch: tuple[int, ...]) -> None:
        self.points = np.arange(math.prod(batch))

    def stack(self, values: Sequence[Any]) -> Any:
        """The values side by side, as (points, values)."""
        return np.stack([np.broadcast_to(value, self.points.shape) for value in values], axis=-1)

    def primitive(self, node: Node, *args: Any) -> Any:
        return graph.PRIMITIVES[node.op](*args)

    def on_constant(self, node: Node) -> Any:
        return graph.DTYPES[node.kind](node.attr)

    def on_data(self, node: Node) -> Any:
        return node.attr.values.ravel()

    def on_scratch(self, node: Node) -> Any:
        return np.zeros((node.attr, len(self.points)))

    def on_read(self, node: Node, memory: Any, index: Any) -> Any:
        index = index + node.attr
        return memory[index] if memory.ndim == 1 else memory[index, self.points]

    def on_write(self, node: Node, memory: Any, index: Any, *values: Any) -> Any:
        for offset, value in enumerate(values):
            memory[index + offset, self.points] = value
        return memory

    def on_matmul(self, node: Node, *args: Any) -> Any:
        product: Product = node.attr
        dtype = np.complex128 if product.parts == 2 else np.float64
        left, right = product.split(args)
        a = left[0] if node.args[0].op == "data" else self.stack(left).view(dtype)
        b = self.stack(right).view(dtype).reshape(-1, product.inner, product.columns)
        c = a.reshape(-1, product.rows, product.inner) @ b
        return c.reshape(len(c), -1).view(np.float64).T

    def on_call(self, node: Node, *args: Any) -> Any:
        return self.walk(node.attr.outputs, dict(zip(node.attr.arguments, args, strict=True)))

    def loop(self, node: Node, count: Any, initial: Sequence[Any], body: Callable[..., Any]) -> Any:
        carried = initial
        for index in np.arange(count):
            if node.attr.masked and not np.any(carried[0]):
                break
            carried = body(index, carried)
        return carried
