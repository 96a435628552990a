"""A potential whose gradient the user brings: written by hand, or derived by JAX or PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit.gpu_arrays import OnGpu, adopted, bare, is_on_gpu, map_arrays, on_host
from gaugehmc.sampler.point_system import Term
from manifolds.protocol import Manifold
from manifolds.tracing import Array

ValueAndGrad = Callable[[Any], tuple[Any, Any]]

# An error of this much in the potential changes a density by as large a fraction.
_NOTICEABLE_ROUNDING = 0.01


def _require_array(name: str, array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    is_array = hasattr(array, "dtype")
    if not is_array or array.shape != shape or array.dtype.kind not in "iuf" + dtype.kind:
        found = f"{array.dtype} of shape {array.shape}" if is_array else type(array).__name__
        raise InputError(
            f"value_and_grad must return {name} as {dtype} of shape {shape}, not {found}"
        )


class Given:
    """A user's `value_and_grad`, checked, in the manifold's own coordinates and in float64."""

    def __init__(self, function: ValueAndGrad, manifold: Manifold) -> None:
        self._function, self._manifold = function, manifold
        self.forget()

    def forget(self) -> None:
        """What the function captures may have changed."""
        self._latest: tuple[Array, tuple[Array, Array]] | None = None
        if isinstance(self._function, _FromJax):
            self._function.forget()

    def __call__(self, q: Array) -> tuple[Array, Array]:
        manifold = self._manifold
        if self._latest and self._latest[0] is q:
            return self._latest[1]
        batch = q.shape[: q.ndim - len(manifold.shape)]
        if len(batch) != 1:
            value, gradient = self(q.reshape(-1, *manifold.shape))
            return value.reshape(batch), gradient.reshape(q.shape)
        # Both ways there are copies, so the function may write its argument and reuse its results.
        value, gradient = self._checked(q, self._function(bare(manifold.to_user(q.copy()))))
        self._own_type = value.dtype
        self._own_values = value.astype(float)
        # Only the force itself may be coarse. Projections and energies need all the digits.
        both = self._own_values - manifold.log_measure(q), gradient.astype(q.dtype)
        self._latest = (q, both)
        return both

    def _checked(self, q: Array, result: Any) -> tuple[Array, Array]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("value_and_grad must return a pair: the values and the gradients")
        try:
            value, gradient = adopted(result, isinstance(q, OnGpu))
            gradient = self._manifold.pull_back(q, gradient)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"value_and_grad must return gradients like the points: {error}"
            ) from None
        _require_array("values", value, q.shape[:1], np.dtype(float))
        _require_array("gradients", gradient, q.shape, q.dtype)
        return value, gradient

    @property
    def is_coarse(self) -> bool:
        """Whether the latest values had fewer digits than float64."""
        return bool(self._own_type.kind == "f" and self._own_type.itemsize < 8)

    def check_precision(self) -> None:
        """Of the latest values, which are coarse and should have their typical size."""
        size = float(np.median(np.abs(on_host(self._own_values))))
        if (rounding := size * float(np.finfo(self._own_type).eps)) > _NOTICEABLE_ROUNDING:
            raise InputError(
                f"value_and_grad gives values near {size:.3g} as {self._own_type}, whose "
                f"rounding of {rounding:.2g} would stall or bias the chains: add them up in "
                "float64. The gradient may stay as it is"
            )


def given_term(function: ValueAndGrad, manifold: Manifold, has_measure: bool) -> Term:
    """Of several terms, one has the log density of the measure."""
    if manifold.has_chart and not has_measure:
        raise InputError(f"on {manifold}, value_and_grad must be one function")
    both = Given(function, manifold)
    return Term(lambda q: both(q)[0], lambda q: both(q)[1], both)


class _FromJax:
    """`jax.jit` alone would keep for ever what the potential had captured when it first ran."""

    def __init__(self, potential: Callable[[Any], Any]) -> None:
        self._potential = potential
        self._jax = importlib.import_module("jax")
        self._core = importlib.import_module("jax.extend.core")
        self._program: Any = None
        self._captured: list[Any] | None = None

    def forget(self) -> None:
        """What the potential captures may have changed."""
        self._captured = None

    def _trace(self, points: Any) -> None:
        """Captured arrays become arguments, so only another formula or number is compiled anew."""
        jax, core = self._jax, self._core
        point = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), points)
        # A new function, since JAX remembers the trace of one that it has seen.
        traced = jax.make_jaxpr(lambda x: self._potential(x))(point)
        jaxpr = traced.jaxpr
        operands = (x for equation in jaxpr.eqns for x in equation.invars)
        numbers = [np.asarray(x.val).tobytes() for x in operands if isinstance(x, core.Literal)]
        if (program := (str(jaxpr), numbers)) != self._program:

            def potential(q: Any, captured: list[Any]) -> Any:
                (value,) = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, captured))(*jax.tree.leaves(q))
                return value

            self._program = program
            self._batched = jax.jit(jax.vmap(jax.value_and_grad(potential), (0, None)))
        self._captured = [jax.numpy.array(x) for x in traced.consts]

    def __call__(self, q: Any) -> tuple[Any, Any]:
        jax = self._jax
        with jax.enable_x64(True):
            # JAX takes over only memory without gaps, and the parts of a product have them.
            points = map_arrays(lambda x: jax.numpy.from_dlpack(x.copy()) if is_on_gpu(x) else x, q)
            if self._captured is None:
                self._trace(points)
            value, gradient = self._batched(points, self._captured)
            # JAX gives ∂/∂Re - i ∂/∂Im.
            return value, map_arrays(lambda x: x.conj() if x.dtype.kind == "c" else x, gradient)


def from_jax(potential: Callable[[Any], Any]) -> ValueAndGrad:
    """`value_and_grad` for a JAX function of one point. It runs in float64."""
    return _FromJax(potential)


def from_torch(potential: Callable[[Any], Any]) -> ValueAndGrad:
    """`value_and_grad` for a PyTorch function of one point, which gets tensors of float64."""
    torch = importlib.import_module("torch")
    batched = torch.func.vmap(torch.func.grad_and_value(potential))

    def value_and_grad(q: Any) -> tuple[Any, Any]:
        # No graph is wanted for the parameters of a network that the potential uses.
        with torch.no_grad():
            gradient, value = batched(map_arrays(torch.from_dlpack, q))
        return value, gradient

    return value_and_grad
