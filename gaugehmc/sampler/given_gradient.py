"""A potential whose gradient the user brings: written by hand, or derived by JAX or PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit.gpu_arrays import bare, is_on_gpu, map_arrays, on_gpu, on_host
from gaugehmc.sampler.point_system import Term
from manifolds.protocol import Manifold
from manifolds.tracing import Array

ValueAndGrad = Callable[[Any], tuple[Any, Any]]

# An error of this much in the potential changes a density by as large a fraction.
_NOTICEABLE_ROUNDING = 0.01


def _adopted(value: Any, like: Array) -> Array:
    """An array of any library, on the device of the points."""
    value = value.detach() if hasattr(value, "detach") else value
    array = value if is_on_gpu(value) else np.asarray(value)
    return on_gpu(array) if is_on_gpu(like) else on_host(array)


class Given:
    def __init__(self, function: ValueAndGrad, manifold: Manifold) -> None:
        self._function, self._manifold = function, manifold
        self._latest: tuple[Array, tuple[Array, Array]] | None = None

    def __call__(self, q: Array) -> tuple[Array, Array]:
        manifold = self._manifold
        if self._latest and self._latest[0] is q:
            return self._latest[1]
        batch = q.shape[: q.ndim - len(manifold.shape)]
        if len(batch) != 1:
            value, gradient = self(q.reshape(-1, *manifold.shape))
            return value.reshape(batch), gradient.reshape(q.shape)
        result = self._function(bare(manifold.to_user(q.copy())))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("value_and_grad must return a pair: the values and the gradients")
        try:
            value, gradient = map_arrays(lambda x: _adopted(x, q), tuple(result))
            gradient = manifold.pull_back(q, gradient)
            shapes = (value.shape, gradient.shape)
        except (ValueError, AttributeError) as error:
            raise InputError(
                f"value_and_grad must return arrays shaped like the points: {error}"
            ) from None
        if shapes != (batch, q.shape) or value.dtype.kind == "c":
            raise InputError(
                f"value_and_grad must return real values of shape {batch} and gradients of "
                f"shape {q.shape}, not {value.dtype} {value.shape} and {gradient.shape}"
            )
        if not np.can_cast(gradient.dtype, q.dtype, "same_kind"):
            raise InputError(f"value_and_grad must return real gradients, not {gradient.dtype}")
        # Only the force itself may be coarse. Projections and energies need all the digits.
        self._latest = (
            q,
            (value.astype(float) - manifold.log_measure(q), gradient.astype(q.dtype)),
        )
        self.value_type = value.dtype
        return self._latest[1]

    def check_precision(self, potential: Array) -> None:
        """For the end of warm-up, when the potential has its typical size."""
        if self.value_type.kind == "f":
            size = float(np.median(np.abs(potential)))
            if (rounding := size * float(np.finfo(self.value_type).eps)) > _NOTICEABLE_ROUNDING:
                raise InputError(
                    f"value_and_grad gives values near {size:.3g} as {self.value_type}, whose "
                    f"rounding of {rounding:.2g} would stall or bias the chains: add them up in "
                    "float64. The gradient may stay as it is"
                )


def given_term(function: ValueAndGrad, manifold: Manifold, has_measure: bool) -> Term:
    """Of several terms, one has the log density of the measure."""
    if manifold.has_chart and not has_measure:
        raise InputError(f"on {manifold}, value_and_grad must be one function")
    both = Given(function, manifold)
    return Term(lambda q: both(q)[0], lambda q: both(q)[1], both)


def from_jax(potential: Callable[[Any], Any]) -> ValueAndGrad:
    """`value_and_grad` for a JAX function of one point. It runs in float64."""
    jax = importlib.import_module("jax")
    batched = jax.jit(jax.vmap(jax.value_and_grad(potential)))

    def value_and_grad(q: Any) -> tuple[Any, Any]:
        with jax.enable_x64(True):
            shared = map_arrays(lambda x: jax.numpy.from_dlpack(x.copy()) if is_on_gpu(x) else x, q)
            value, gradient = batched(shared)
            # JAX gives ∂/∂Re - i ∂/∂Im.
            return value, map_arrays(lambda x: x.conj() if x.dtype.kind == "c" else x, gradient)

    return value_and_grad


def from_torch(potential: Callable[[Any], Any]) -> ValueAndGrad:
    """`value_and_grad` for a PyTorch function of one point, which gets tensors of float64."""
    torch = importlib.import_module("torch")
    batched = torch.func.vmap(torch.func.grad_and_value(potential))

    def value_and_grad(q: Any) -> tuple[Any, Any]:
        gradient, value = batched(map_arrays(lambda x: torch.from_dlpack(x.copy()), q))
        return value, map_arrays(lambda x: x.resolve_conj(), gradient)

    return value_and_grad
