"""Trajectories in float32. The state, the fresh momenta and both energies stay in float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import Field, Grid
from gaugehmc.lattice.content import Content, EachElement, copy
from gaugehmc.lattice.drifts import only_moves_points
from gaugehmc.lattice.system import LatticeSystem, Momenta
from gaugehmc.lattice.terms import Term
from gaugehmc.sampler.model import Request
from gaugehmc.sampler.schemes import Schedule
from manifolds.protocol import Drift

ROUNDING = float(np.finfo(np.float32).eps)


class SingleSystem(LatticeSystem):
    def __init__(
        self, grid: Grid, content: Content, terms: Callable[[Grid], list[Term]], request: Request
    ) -> None:
        for own in content.components:
            if not only_moves_points(own.manifold):
                raise InputError(
                    f"single precision needs groups or flat space, and not {own.manifold}"
                )
        super().__init__(grid, content, terms(grid), request)
        narrow = grid.in_single_precision()
        self._inner = LatticeSystem(narrow, content, terms(narrow), request)
        self._narrow, self._widen = (
            [EachElement(target, content.components, copy, ["q"], "moved") for _ in "qp"]
            for target in (narrow, grid)
        )
        self.rounding = ROUNDING

    def solve_to(self, tolerance: float | None) -> None:
        self.rounding = ROUNDING if tolerance is None else 0.0

    def integrated(self, schedule: Schedule, q: Field, p: Momenta, dt: Any, steps: Any) -> Drift:
        if not self.rounding:
            return super().integrated(schedule, q, p, dt, steps)
        inner = self._inner
        own = (inner.proposal, inner.momenta)
        for sweep, given, narrowed in zip(self._narrow, (q, p.field), own, strict=True):
            sweep(q=given, moved=narrowed)
        inner.integrated(schedule, inner.proposal, Momenta(inner.momenta, p.sign), dt, steps)
        for sweep, narrowed, end in zip(self._widen, own, (self.proposal, p.field), strict=True):
            sweep(q=narrowed, moved=end)
        return Drift(self.proposal, p)
