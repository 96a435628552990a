"""Gauge theory: a group element on every link."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gaugehmc.errors import InputError
from gaugehmc.jit import plain_codec
from gaugehmc.lattice.system import Content
from gaugehmc.lattice.theory import LatticeTheory, lattice_shape
from gaugehmc.lattice.wilson import Wilson, algebra_codec
from gaugehmc.sampler.model import point_spec
from manifolds import MatrixGroup

MAX_COLOURS = 32
"""A kernel's code grows as N², and its compile time faster still."""


class GaugeTheory(LatticeTheory):
    """A field is `links[x, y, z, t, mu, row, column]`, with fewer axes in fewer dimensions.

    A list of actions is their sum, with the slowest first for a nested integrator.
    """

    def __init__(
        self, shape: Sequence[int], group: MatrixGroup, action: Wilson | Sequence[Wilson]
    ) -> None:
        shape = lattice_shape(shape)
        if len(shape) < 2:
            raise InputError(f"a gauge theory needs 2 to 4 extents: {list(shape)} has no plaquette")
        if not isinstance(group, MatrixGroup):
            raise InputError(f"the group must be U1(), SU(n), U(n) or SO(n), not {group!r}")
        if group.n > MAX_COLOURS:
            raise InputError(f"{group} is too large for a lattice: the limit is N = {MAX_COLOURS}")
        actions: list[Any] = list(action) if isinstance(action, list | tuple) else [action]
        if not actions or not all(isinstance(term, Wilson) for term in actions):
            raise InputError(f"the action must be Wilson(beta) or a list of those, not {action!r}")
        self.group, self.action = group, action
        content = Content(
            manifold=group,
            elements=len(shape),
            point_codec=plain_codec(point_spec(group)),
            momentum_codec=algebra_codec(group),
            site_shape=(len(shape), *group.shape),
        )
        super().__init__(shape, content, [term.term(group, len(shape)) for term in actions])
        self.identity = {
            "theory": "gauge",
            "shape": list(shape),
            "group": repr(group),
            "action": {
                str(i): {"kind": "wilson", "beta": term.beta} for i, term in enumerate(actions)
            },
        }
        if group.drift_info.exact is None:
            self.identity = None

    def rebuilt(self, shape: Sequence[int], manifold: Any) -> GaugeTheory:
        return GaugeTheory(shape, manifold, self.action)

    def __repr__(self) -> str:
        return f"GaugeTheory({self.shape}, {self.group}, {self.action})"
