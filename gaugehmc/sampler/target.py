"""A density on a manifold, given by its potential."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.sampler import traced_drift
from gaugehmc.sampler.model import (
    Bench,
    Chains,
    Profile,
    Request,
    example_point,
    point_spec,
    require_manifold,
)
from gaugehmc.sampler.points import PointBench, PointChains, PointSystem, Term
from manifolds import tracing
from manifolds.protocol import Manifold
from manifolds.tracing import Array, Function

MAX_TRACED_SIZE = 2048
"""Real numbers in the largest point that is traced. Compile time grows faster than this number."""
_SLOW_TO_COMPILE = 8000
_DIRECT_NANOSECONDS = 30.0

Potential = Callable[[Array], Any]


class Target:
    """The density ∝ exp(-potential(q)) with respect to the manifold's measure.

    `potential` is NumPy code about one point; it is traced, and its force derived. A list of
    potentials is their sum, with the slowest first for a nested integrator.

    `value_and_grad` takes an array of points, one for each chain, and returns their potentials and
    gradients (∂/∂Re + i ∂/∂Im for complex points). It runs on NumPy arrays, and is not traced.
    """

    default_warmup = 500
    # A fixed length can resonate with a nearly Gaussian target.
    default_jitter = 0.3
    boundaries = "none"
    identity: dict[str, Any] | None = None

    def __init__(
        self,
        manifold: Manifold,
        potential: Potential | Sequence[Potential] | None = None,
        *,
        value_and_grad: Callable[[Array], tuple[Array, Array]] | None = None,
    ) -> None:
        require_manifold(manifold)
        if (potential is None) == (value_and_grad is None):
            raise InputError("a target needs either a potential or value_and_grad")
        given = value_and_grad or potential
        self._functions: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not self._functions or not all(map(callable, self._functions)):
            raise InputError(f"a potential is a function or a list of functions, not {given!r}")
        self.is_traced = value_and_grad is None
        if self.is_traced and point_spec(manifold).size > MAX_TRACED_SIZE:
            raise InputError(
                f"a point of {manifold} has over {MAX_TRACED_SIZE} numbers, too many to trace: "
                "give value_and_grad"
            )
        self.manifold, self.state_shape = manifold, manifold.shape
        self.degrees_of_freedom = manifold.dimension
        self.term_count = len(self._functions)

    def __repr__(self) -> str:
        return f"Target({self.manifold})"

    def system(self) -> PointSystem:
        """The potential as it is now: it is traced anew, with any arrays that it has captured."""
        build = self._traced_term if self.is_traced else self._given_term
        terms = [build(function) for function in self._functions]
        drift = traced_drift.trace_drift(self.manifold) if self.is_traced else None
        return PointSystem(self.manifold, terms, drift)

    def _traced_term(self, potential: Potential) -> Term:
        spec = point_spec(self.manifold)
        to_user = self.manifold.to_user
        example = example_point(self.manifold)
        value = tracing.faithful(
            lambda q: tracing.real_number(potential(to_user(q))), example
        ).inlined()
        if value.subroutine.size > _SLOW_TO_COMPILE:
            warnings.warn(
                f"the potential unrolls to {value.subroutine.size} operations, and will be slow to "
                "compile: sum over data with manifolds.tracing.sum_over, or give value_and_grad",
                stacklevel=2,
            )
        return Term(value, Function(tracing.grad(value), spec))

    def _given_term(self, function: Callable[[Array], tuple[Array, Array]]) -> Term:
        def checked(q: Array) -> tuple[Array, Array]:
            batch = q.shape[: q.ndim - len(self.manifold.shape)]
            if len(batch) != 1:
                value, gradient = checked(q.reshape(-1, *self.manifold.shape))
                return value.reshape(batch), gradient.reshape(q.shape)
            result = function(self.manifold.to_user(q.copy()))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise InputError("value_and_grad must return a pair: the values and the gradients")
            value, gradient = result
            value, gradient = np.asarray(value), np.asarray(self.manifold.from_user(gradient))
            if (value.shape, gradient.shape) != (batch, q.shape) or np.iscomplexobj(value):
                raise InputError(
                    f"value_and_grad must return real values of shape {batch} and gradients of "
                    f"shape {q.shape}, not {value.dtype} {value.shape} and {gradient.shape}"
                )
            return value, gradient

        return Term(lambda q: checked(q)[0], lambda q: checked(q)[1])

    def start(self, request: Request, init: Any) -> Chains:
        return PointChains(self.system(), request, init)

    def bench(self, request: Request) -> Bench:
        return PointBench(self.system(), request)

    def profile(self) -> Profile:
        if not self.is_traced:
            return Profile(_DIRECT_NANOSECONDS * (10 + point_spec(self.manifold).size), False)
        system: Any = self.system()
        functions = [system.traced_drift, *(term.gradient for term in system.terms)]
        is_smooth = traced_drift.are_smooth(term.value for term in system.terms)
        return Profile(sum(map(traced_drift.nanoseconds, functions)), is_smooth)

    def with_exact_drift(self) -> Target:
        other = copy.copy(self)
        other.manifold = self.manifold.with_exact_drift()
        return other

    def shrunk(self, degrees_of_freedom: int) -> Target:
        return self
