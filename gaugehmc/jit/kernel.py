"""A stencil's formula as a graph, with all that an emitter must know to wrap it in a loop."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.jit.fields import Field
from gaugehmc.jit.layout import HERE
from gaugehmc.jit.stencil import At, Stencil
from manifolds.tracing import Data, Spec, Tracer, graph
from manifolds.tracing.functions import Subroutine
from manifolds.tracing.graph import Kind, Node

# A kernel with any other operation computes in float64, from whose bits most functions are built.
_IN_SINGLE_PRECISION = {"constant", "copy", "add", "sub", "mul", "div", "neg", "fma", "select"}
_IN_SINGLE_PRECISION |= {"lt", "le", "eq", "ne", "and", "or", "xor", "sqrt", "fabs", "result"}
_IN_SINGLE_PRECISION |= {"to_real", "scratch", "read", "write", "stored"}


@dataclass(frozen=True)
class Operand:
    """A place that a kernel reads or writes: `size` numbers of one of its fields."""

    field: int
    size: int
    dtype: np.dtype[Any]
    lanes: int
    """Those of its field's layout."""
    shifted: bool
    repeats: int
    """In a stencil of one row: the earlier places that read this element of other neighbours."""

    @property
    def kind(self) -> Kind:
        return Spec((), self.dtype).kind


@dataclass(frozen=True)
class Kernel:
    """The inputs of `body` are the numbers read, the row's constants, then the parameters.

    Its data follow the parameters as further arguments of a launch.
    """

    name: str
    fields: int
    has_halo: bool
    """If so, the second half of the fields are the halos of the first."""
    reads: Sequence[Operand]
    writes: Sequence[Operand]
    constants: Sequence[Kind]
    parameters: Sequence[Kind]
    body: Subroutine

    @property
    def lanes(self) -> int:
        return self.writes[0].lanes

    @functools.cached_property
    def is_single(self) -> bool:
        """Whether it computes in float32."""
        is_narrow = all(operand.dtype == np.float32 for operand in self.writes)
        has_data = Kind.DATA in self.argument_kinds
        return is_narrow and not has_data and self.body.operations.keys() <= _IN_SINGLE_PRECISION

    @property
    def row_words(self) -> int:
        return 2 * (len(self.reads) + len(self.writes)) + len(self.constants)

    @property
    def argument_kinds(self) -> list[Kind]:
        return [*self.parameters, *(node.kind for node in self.body.data)]


def _uniform(example: Any) -> Node:
    if isinstance(example, np.ndarray):
        return graph.variable(Kind.DATA, varying=False)
    return graph.variable(Spec((), np.asarray(example).dtype).kind, varying=False)


def trace_kernel(
    stencil: Stencil, fields: Mapping[str, Field], parameters: Sequence[Any]
) -> Kernel:
    """Only the types of the parameters matter, and the shapes of those that are arrays."""
    row, names = stencil.rows[0], stencil.field_names

    def spec(at: At) -> Spec:
        return Spec((at.codec(fields).size,), at.codec(fields).dtype)

    def repeats(place: int) -> int:
        own = row.places[place]
        if len(stencil.rows) > 1 or own.reach == HERE:
            return 0
        neighbours = [(at.field, at.element) for at in row.places[:place] if at.reach != HERE]
        return neighbours.count((own.field, own.element))

    operands = [
        Operand(
            names.index(at.field),
            spec(at).size,
            np.dtype(spec(at).dtype),
            fields[at.field].layout.lanes,
            shifted,
            repeats(place),
        )
        for place, (at, shifted) in enumerate(zip(row.places, stencil.shifted, strict=True))
    ]
    examples = [*row.constants, *parameters]
    with graph.recording():
        numbers = [spec(at).variables() for at in row.reads]
        uniforms = [_uniform(example) for example in examples]
        extras = [
            Data(example, node) if node.kind is Kind.DATA else Tracer(node)
            for example, node in zip(examples, uniforms, strict=True)
        ]
        results = stencil.evaluate(fields, [Tracer(nodes) for nodes in numbers], extras)
        outputs = [n for at, x in zip(row.writes, results, strict=True) for n in spec(at).nodes(x)]
    kinds = [node.kind for node in uniforms]
    return Kernel(
        name="".join(filter(str.isalnum, ascii(stencil.formula.__name__))),
        fields=len(names) * (1 + stencil.has_halo),
        has_halo=stencil.has_halo,
        reads=operands[: len(row.reads)],
        writes=operands[len(row.reads) :],
        constants=kinds[: len(row.constants)],
        parameters=kinds[len(row.constants) :],
        body=Subroutine([node for nodes in numbers for node in nodes] + uniforms, outputs),
    )
