"""The gradient flow dV/dt = Z(V) V, by Lüscher's third-order Runge-Kutta scheme.

With Zᵢ = εZ at the three stages, a step is exp(¾Z₂ - (8/9)Z₁ + (17/36)Z₀) exp((8/9)Z₁ - (17/36)Z₀)
exp(¼Z₀). Each exponent is a multiple of one running sum of the Zᵢ, so a stage is a kick and a
drift.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

import numpy as np

from gaugehmc.errors import InputError, one_of, positive_number, whole_number
from gaugehmc.jit import At, Field, Grid, Row, Stencil
from gaugehmc.lattice.content import adding, clearing
from gaugehmc.lattice.gauge.actions import Symanzik, Wilson
from gaugehmc.lattice.gauge.forces import LoopForce
from gaugehmc.lattice.gauge.rows import Table
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.lattice.gauge.smoothing import generator, moving
from gaugehmc.lattice.terms import step
from gaugehmc.lattice.totals import Density, Summation
from manifolds import SU
from manifolds.matrices import dagger, norm_squared, per_matrix
from manifolds.tracing import Array

FLOW_ACTIONS = ("wilson", "symanzik", "zeuthen")
MAX_TIMES = 100_000

_KICKS = (1.0, -32 / 17, 27 / 17)
_DRIFTS = (1 / 4, -17 / 36, 17 / 36)
# These times the running sums add up to (5/4)Z₀ - 2Z₁ + ¾Z₂, by which the step differs from the
# second-order one exp(2Z₁ - Z₀).
_ERRORS = (3 / 16, 17 / 16 - 17 / 36, 17 / 36)
# The scheme damps a mode that decays at the rate λ only while ελ is below this.
_STABILITY = 2.51
_DEFAULT_SPACING = 0.1
_FIRST_ADAPTIVE_STEP = 0.01
_NORM = 8


@dataclass(frozen=True)
class Flow:
    """The flow up to `time`, in lattice units, and how a run measures along it."""

    time: float
    step: float | None = None
    """Left out, it adapts so that no link's estimated error in a step exceeds `tolerance`."""
    action: str = "wilson"
    _: KW_ONLY
    tolerance: float = 1e-4
    spacing: float | None = None
    """Between measurements. Left out, it is the fixed step, or else 0.1."""
    slices: bool = False
    """Keep the energy and the charge of each time slice too."""
    reference: float | None = None
    """The value of t²⟨E⟩ that defines t₀. Left out, 0.1125 (N² - 1)/N for SU(N) in 4 dimensions."""
    every: int = 1

    def __post_init__(self) -> None:
        for name in ("time", "step", "tolerance", "spacing", "reference"):
            if getattr(self, name) is not None or name in ("time", "tolerance"):
                value = positive_number(f"the flow {name}", getattr(self, name))
                object.__setattr__(self, name, value)
        object.__setattr__(self, "action", one_of("flow action", self.action, FLOW_ACTIONS))
        object.__setattr__(self, "every", whole_number("every", self.every, 1))
        if not 1e-12 <= self.tolerance <= 0.01:
            raise InputError(f"the flow tolerance must be from 1e-12 to 0.01, not {self.tolerance}")
        if self.time > MAX_TIMES * min(self._spacing, self.step or math.inf):
            raise InputError(f"a flow is limited to {MAX_TIMES} steps or measurements")

    @property
    def _spacing(self) -> float:
        return self.spacing or self.step or _DEFAULT_SPACING

    @property
    def times(self) -> list[float]:
        """Those of the measurements, from 0 to `time`."""
        count = math.ceil(self.time / self._spacing - 1e-9)
        return [float(f"{i * self._spacing:.14g}") for i in range(max(count, 1))] + [self.time]

    def reference_on(self, lattice: GaugeLattice) -> float | None:
        n, is_usual = lattice.group.n, lattice.dimensions == 4 and isinstance(lattice.group, SU)
        return self.reference or (round(0.1125 * (n * n - 1) / n, 14) if is_usual else None)


class _ZeuthenForce:
    """(1 + ∇*_μ∇_μ/12) of the Symanzik force on U_μ, but for time links that touch a boundary."""

    def __init__(self, grid: Grid, lattice: GaugeLattice) -> None:
        group, d, boundaries = lattice.group, lattice.dimensions, lattice.boundaries
        self._symanzik = LoopForce(grid, lattice, generator(Symanzik, lattice))
        self._force = grid.field(lattice.links.momentum_codec, d)
        self._clear = clearing(grid, [lattice.links])
        self._table = Table(grid)

        def zeuthen_kick(p: Array, *args: Array) -> Array:
            here, ahead, behind, u, u_behind, is_inside, dt = args
            second = (
                group.transport(dagger(u), ahead) + group.transport(u_behind, behind) - 2 * here
            )
            return p + dt * (here + per_matrix(is_inside * (1 / 12)) * second)

        def row(mu: int) -> Row:
            back = step(d, mu, -1)
            is_inside = boundaries.weight(-1, 2) if mu == d - 1 else np.ones(1)
            forces = [At("force", mu), At("force", mu, step(d, mu)), At("force", mu, back)]
            links = [At("q", mu), At("q", mu, back)]
            return Row([At("p", mu), *forces, *links, self._table.add(is_inside)], [At("p", mu)])

        self._sweep = grid.sweep(Stencil(zeuthen_kick, [row(mu) for mu in range(d)]))
        self._table.close()

    def kick(self, q: Field, p: Field, dt: float) -> None:
        self._clear(p=self._force)
        self._symanzik.kick(q, self._force, 1.0)
        self._sweep(dt, p=p, q=q, force=self._force, **self._table.fields)


def error_norm(error: Array, tolerance: Array) -> list[Array]:
    """The 8th root of its sum is a little above the largest error, in units of the tolerance."""
    return [np.minimum(norm_squared(error) / tolerance**2, 16.0) ** (_NORM // 2)]


class FlowIntegrator:
    def __init__(self, grid: Grid, lattice: GaugeLattice, flow: Flow) -> None:
        self._flow = flow
        links, d = lattice.links, lattice.dimensions
        self._longest = _STABILITY / (4 * d if flow.action == "wilson" else 16 * d / 3)
        if flow.step is not None and min(flow.step, flow.time) > self._longest:
            raise InputError(
                f"the {flow.action} flow is unstable for steps above {self._longest:.3f} in "
                f"{d} dimensions, and the step is {flow.step}"
            )
        kind = Wilson if flow.action == "wilson" else Symanzik
        self._force: _ZeuthenForce | LoopForce = (
            _ZeuthenForce(grid, lattice)
            if flow.action == "zeuthen"
            else LoopForce(grid, lattice, generator(kind, lattice))
        )
        self._move = moving(grid, lattice)
        self._clear = clearing(grid, [links])
        self._sum = grid.field(links.momentum_codec, d, shared="momenta")
        self._links = [grid.field(links.point_codec, d, shared="smoothed")]
        if flow.step is None:
            self._links.append(grid.field(links.point_codec, d))
            self._error = grid.field(links.momentum_codec, d)
            self._add = adding(grid, [links])
            self._norm = Summation(grid, Density(error_norm, [[At("p", mu)] for mu in range(d)]))

    def _step(self, start: Field, end: Field, size: float) -> None:
        self._clear(p=self._sum)
        for kick, drift, error in zip(_KICKS, _DRIFTS, _ERRORS, strict=True):
            self._force.kick(start, self._sum, kick)
            self._move(drift * size, q=start, p=self._sum, moved=end)
            if self._flow.step is None:
                self._add(error * size, p=self._error, other=self._sum)
            start = end

    def along(self, q: Field) -> Iterator[Field]:
        """The links at each of the flow's times. Those of the start are not written."""
        flow, size = self._flow, self._flow.step or _FIRST_ADAPTIVE_STEP
        yield q
        for left in np.diff(flow.times).tolist():
            while left > 0:
                steps = max(math.ceil(left / size - 1e-9), 1)
                if flow.step is None:
                    q, is_taken, size = self._try(q, left / steps, size)
                else:
                    self._step(q, self._links[0], left / steps)
                    q, is_taken = self._links[0], True
                remaining = steps - 1 if is_taken else steps
                left = left * remaining / steps
            yield q

    def _try(self, q: Field, size: float, planned: float) -> tuple[Field, bool, float]:
        """The links after a step if it is good enough, whether it is, and the next size."""
        end = self._links[1] if q is self._links[0] else self._links[0]
        self._clear(p=self._error)
        self._step(q, end, size)
        error = float(self._norm(self._flow.tolerance, p=self._error).values.max()) ** (1 / _NORM)
        proposed = min(0.9 * size / max(error, 1e-9) ** (1 / 3), 2 * planned, self._longest)
        return (end, True, proposed) if error <= 1 else (q, False, proposed)
