"""The surface c(q) = 0 of any smooth constraints, with RATTLE as its drift.

With J = ∂c and a mass M, RATTLE keeps the surface measure of M's metric. The energy term

    V = ½ log det(J M⁻¹ Jᵀ)                      for the conditional measure δ(c(q)) dq,
    V = ½ log det(J M⁻¹ Jᵀ) - ½ log det(J Jᵀ)    for the surface measure,

turns that into the measure asked for, whatever M is. V counts as kinetic energy, and the drift
makes its kicks, so a sampler need not know of it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from manifolds import matrices
from manifolds.euclidean import Euclidean, Mass
from manifolds.protocol import Drift, DriftInfo, Failure, Manifold
from manifolds.space import Space
from manifolds.tracing import (
    Array,
    Function,
    Spec,
    Tracer,
    choose,
    faithful,
    grad,
    is_tracing,
    while_loop,
)

MEASURES = ("surface", "conditional")

TOLERANCE = 1e-8
"""Newton's method stops after a step this small beside the drift, which leaves only rounding."""
_MAX_ITERATIONS = 20
# Steps smaller than this, beside the point itself, may be all rounding.
_NOISE = 1e-12
_START_ITERATIONS = 200
_LEAST_SINGULAR_VALUE = 1e-7


def _dot(a: Array, b: Array) -> Array:
    return np.sum(a * b, axis=-1)


def _gram(a: Array, b: Array) -> Array:
    # Unlike a large `@`, this skips the zeros of a sparse Jacobian when it is traced.
    return np.einsum("...ik,...jk->...ij", a, b)


def _combination(rows: Array, gram: Array, values: Array) -> Array:
    """Σᵢ λᵢ rowsᵢ, where gram·λ = values."""
    return np.sum(matrices.eliminate(gram, values[..., None])[0] * rows, axis=-2)


def _flattened(value: Any) -> Array:
    convert: Any = Tracer if is_tracing() else np.asarray
    arrays = [convert(x).flatten() for x in (value if isinstance(value, list | tuple) else [value])]
    if any(array.dtype.kind not in "if" for array in arrays):
        raise ValueError("a constraint must give real numbers that are zero on the surface")
    return np.concatenate([convert(np.zeros(0)), *arrays])


class _Solution(NamedTuple):
    x: Array
    last_step_squared: Array
    iterations: Array


class Implicit(Space):
    """The points q, shaped like `start`, at which `constraint(q)` is zero.

    The constraint is NumPy code that gives one number or several for one point. It is traced
    once, here. `start` is moved onto the surface, and chains stay on the piece that it lies on.
    """

    dtype = np.float64
    flow_info = DriftInfo("rattle", 2, True)
    momentum_law = "Gaussian on the cotangent space, with kinetic energy ½ pᵀM⁻¹p"

    def __init__(
        self,
        constraint: Callable[[Array], Any],
        start: Any,
        *,
        measure: str | None = None,
        mass: Any = 1,
        tolerance: float = TOLERANCE,
        drift: Any = None,
    ) -> None:
        if measure not in MEASURES:
            raise ValueError(
                "Implicit needs measure='surface' (area) or measure='conditional' (δ(c(q)) dq), "
                f"which give different answers, not {measure!r}"
            )
        start = np.asarray(start)
        if start.ndim == 0 or start.dtype.kind not in "iuf" or not np.isfinite(start).all():
            raise ValueError("start must be an array of finite real numbers")
        if not 0 < tolerance < 1:
            raise ValueError(f"the tolerance must be between 0 and 1, not {tolerance}")
        self.measure, self.tolerance, self.shape = measure, tolerance, start.shape
        self._ambient = Euclidean(start.size, mass)
        self.mass = self._ambient.mass
        self._linearise = self._trace(constraint, start.ravel().astype(float))
        self.dimension = start.size - self._linearise.result_specs[0].size
        if not 0 < self.dimension < start.size:
            raise ValueError(
                f"there must be at least one constraint, and fewer than the {start.size} "
                f"coordinates, not {start.size - self.dimension}"
            )
        self.start = self._onto_surface(start.ravel().astype(float)).reshape(self.shape)
        self._trace_measure()
        probe = start + 1e-2 * np.cos(np.arange(start.size)).reshape(self.shape)
        self._reading: Callable[[], Array] = lambda: _flattened(constraint(probe.copy()))
        self._first_reading = self._reading()
        if tolerance > TOLERANCE:
            self.flow_info = self.flow_info._replace(exact=None)
        self._choose_drift(drift)

    def _trace_measure(self) -> None:
        # With a scalar mass, the two determinants of the surface measure cancel.
        cancels = self.measure == "surface" and self.mass.shape == ()
        energy: Any = (lambda x: 0.0) if cancels else self._log_volume
        self._measure_energy, self._measure_gradient = energy, grad(energy)
        # A traced mass belongs to the trace that is under way.
        if not is_tracing():
            self._measure_energy = Function(energy, Spec(self._ambient.shape))
            self._measure_gradient = Function(grad(self._measure_energy), Spec(self._ambient.shape))

    def with_mass(self, mass: Mass) -> Implicit:
        other = copy.copy(self)
        other._ambient, other.mass = self._ambient.with_mass(mass), mass.matrix
        other._trace_measure()
        return other

    @property
    def is_stale(self) -> bool:
        """Whether the constraint now gives other values than when it was traced."""
        return not np.array_equal(self._reading(), self._first_reading, equal_nan=True)

    def __repr__(self) -> str:
        return self._describe(
            f"dimension {self.dimension} in {self.shape}", f"measure={self.measure!r}"
        )

    def _trace(self, constraint: Callable[[Array], Any], start: Array) -> Function:
        """x ↦ (c, J), for a flat point x."""

        def flat_constraint(x: Array) -> Array:
            return _flattened(constraint(x.reshape(self.shape)))

        spec = Spec(self._ambient.shape)
        values = faithful(flat_constraint, start + 1e-2 * np.cos(np.arange(start.size))).inlined()

        def linearise(x: Array) -> tuple[Array, Array]:
            rows = [grad(lambda y, i=i: values(y)[i])(x) for i in range(values.result_specs.size)]
            return values(x), np.stack(rows) if rows else x[:0]

        return Function(linearise, spec, inline=True)

    def _onto_surface(self, x: Array) -> Array:
        """By Gauss-Newton steps, each halved until it brings the constraints nearer to zero."""
        for _ in range(_START_ITERATIONS):
            c, jacobian = self._linearise(x)
            if not (np.isfinite(c).all() and np.isfinite(jacobian).all()):
                raise ValueError(f"the constraints or their gradients are not finite at {x}")
            sizes = np.linalg.norm(jacobian, axis=-1)
            if not sizes.all():
                raise ValueError(
                    f"constraint {sizes.argmin()} has no gradient at {x}: change it, or the start"
                )
            directions, gaps = jacobian / sizes[:, None], c / sizes
            step = np.linalg.lstsq(directions, gaps, rcond=_LEAST_SINGULAR_VALUE)[0]
            trials = x - step * 0.5 ** np.arange(40)[:, None]
            gap = np.linalg.norm(gaps)
            better = np.linalg.norm(self._linearise(trials)[0] / sizes, axis=-1) < gap
            # At the origin, x does not show the scale on which the constraint rounds.
            if gap <= _NOISE * (np.linalg.norm(x) + (not better.any() or gap < _NOISE**2)):
                break
            x = trials[better.argmax()]
        else:
            raise ValueError(
                "start is off the surface, and could not be moved onto it: "
                "give a nearer one, and check that the constraints can all hold at once"
            )
        if np.linalg.matrix_rank(directions, _LEAST_SINGULAR_VALUE) < len(c):
            raise ValueError(
                "the constraints are redundant: their gradients are linearly dependent at start"
            )
        beside = self._linearise(x + 1e3 * _NOISE * np.linalg.norm(x) * directions)[1]
        if (np.linalg.norm(beside, axis=-1) > 2 * sizes).any():
            raise ValueError(
                "a constraint's gradient vanishes on the surface, as that of a square does"
            )
        return x - step

    def _log_volume(self, x: Array) -> Array:
        _, jacobian = self._linearise(x)

        def half_log_det(rows: Array) -> Array:
            _, pivots = matrices.eliminate(_gram(jacobian, rows), jacobian[..., :0])
            return np.sum(np.log(pivots), axis=-1) / 2

        energy = half_log_det(self._ambient.velocity(x, jacobian))
        return energy - half_log_det(jacobian) if self.measure == "surface" else energy

    def _flat(self, q: Array) -> Array:
        return q.reshape(*q.shape[: q.ndim - len(self.shape)], self._ambient.dimension)

    def _shaped(self, x: Array) -> Array:
        return x.reshape(x.shape[:-1] + self.shape)

    def _cotangent(self, x: Array, p: Array) -> Array:
        """p less the force of constraint that makes J M⁻¹p zero."""
        _, jacobian = self._linearise(x)
        normals = self._ambient.velocity(x, jacobian)
        return p - _combination(jacobian, _gram(jacobian, normals), _dot(normals, p[..., None, :]))

    def _square(self, displacement: Array) -> Array:
        """In the metric of the mass, in which the motion has no preferred direction."""
        return _dot(displacement, self._ambient.momentum_of(displacement))

    def _solve(self, x: Array, p: Array, dt: Array) -> tuple[_Solution, Array]:
        """Drift, and return to the surface along the normals at x. Also the precision² asked."""
        normals = self._ambient.velocity(x, self._linearise(x)[1])
        move = dt * self._ambient.velocity(x, p)
        precision_squared = self.tolerance**2 * self._square(move) + _NOISE**2 * self._square(x)

        def newton(state: _Solution) -> _Solution:
            c, jacobian = self._linearise(state.x)
            step = _combination(normals, _gram(jacobian, normals), c)
            return _Solution(state.x - step, self._square(step), state.iterations + 1)

        start = _Solution(x + move, precision_squared + np.inf, 0)
        solution = while_loop(
            lambda s: s.last_step_squared > precision_squared, newton, start, _MAX_ITERATIONS
        )
        return solution, precision_squared

    def flow(self, q: Array, p: Array, dt: Array) -> Drift:
        """RATTLE. There can be several roots, so the reverse solve must be seen to come back."""
        x = self._flat(q)
        p = self._cotangent(x, self._flat(p) - dt / 2 * self._measure_gradient(x))
        there, precision_squared = self._solve(x, p, dt)
        p_there = self._cotangent(there.x, self._ambient.momentum_of((there.x - x) / dt))
        back, precision_back = self._solve(there.x, -p_there, dt)

        failure: Array = 0
        for went_right, code in (
            (self._square(back.x - x) <= 100 * precision_back, Failure.WRONG_RETURN),
            (back.last_step_squared <= precision_back, Failure.NO_CONVERGENCE_BACK),
            (there.last_step_squared <= precision_squared, Failure.NO_CONVERGENCE),
        ):
            failure = np.where(went_right, failure, int(code))
        p_there = self._cotangent(there.x, p_there - dt / 2 * self._measure_gradient(there.x))
        # A failed chain stays where it was, and its NaN momentum makes later solves end at once.
        x, p_there = choose(failure == 0, (there.x, p_there), (x, np.nan))
        failure = np.where(np.isfinite(precision_squared), failure, 0)
        return Drift(
            self._shaped(x), self._shaped(p_there), failure, 0.0, there.iterations + back.iterations
        )

    @property
    def normals_per_momentum(self) -> int:
        return self._ambient.dimension

    @property
    def origin(self) -> Array:
        return self.start

    def tangent(self, q: Array, p: Array) -> Array:
        return self._shaped(self._cotangent(self._flat(q), self._flat(p)))

    def momentum(self, q: Array, normals: Array) -> Array:
        return self.tangent(q, self._shaped(self._ambient.momentum(q, normals)))

    def kinetic_energy(self, q: Array, p: Array) -> Array:
        return self._ambient.kinetic_energy(q, self._flat(p)) + self._measure_energy(self._flat(q))

    def velocity(self, q: Array, p: Array) -> Array:
        return self._shaped(self._ambient.velocity(q, self._flat(p)))

    def heading(self, q: Array, p: Array) -> Array:
        return p

    def force(self, q: Array, gradient: Array) -> Array:
        return self.tangent(q, -gradient)

    def draw(self, ambient: Array) -> Array:
        """There is no uniform draw, so every chain begins at `start`."""
        return np.zeros_like(ambient) + self.start

    def _newton_step(self, x: Array) -> Array:
        c, jacobian = self._linearise(x)
        return _combination(jacobian, _gram(jacobian, jacobian), c)

    def project(self, q: Array) -> Array:
        def newton(state: tuple[Array, Array]) -> tuple[Array, Array]:
            step = self._newton_step(state[0])
            return state[0] - step, _dot(step, step) > _NOISE**2 * _dot(state[0], state[0])

        start = (self._flat(q), np.ones_like(self._flat(q)[..., 0], dtype=bool))
        return self._shaped(while_loop(lambda state: state[1], newton, start, _MAX_ITERATIONS)[0])

    def distance(self, q: Array) -> Array:
        step = self._newton_step(self._flat(q))
        return np.sqrt(_dot(step, step))

    def with_exact_drift(self) -> Manifold:
        other = copy.copy(self)
        other.tolerance, other.flow_info = min(self.tolerance, TOLERANCE), type(self).flow_info
        other._choose_drift(None)
        return other
