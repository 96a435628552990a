"""The terms of a lattice action: a density that is summed over sites, and its force."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gaugehmc.jit import At, Codec, Row, Stencil
from gaugehmc.jit.layout import Offset
from manifolds.protocol import Manifold
from manifolds.tracing import Array, Function, Spec, grad


def step(dimensions: int, axis: int, distance: int = 1) -> Offset:
    return tuple(distance * (i == axis) for i in range(dimensions))


@dataclass(frozen=True)
class Density:
    """`formula(*reads, *couplings)` at each site, for each list of reads of the field "q".

    It returns its share of the action, then one number for each name in `means`. The mean of such
    a number over all its uses is an observable.
    """

    formula: Callable[..., Sequence[Array]]
    uses: Sequence[Sequence[At]]
    means: Sequence[str] = ()


@dataclass(frozen=True)
class Force:
    """Stencils that add dt·F(q) to the field "p". Their parameters are dt, then the couplings."""

    stencils: Sequence[Stencil]
    workspace: Mapping[str, tuple[Codec, int]] = field(default_factory=dict)
    """The codec and number of elements of each field that carries results between them."""


@dataclass(frozen=True)
class Term:
    density: Density
    force: Force
    couplings: Sequence[float]
    """They reach the kernels at run time, so that changing one compiles nothing."""


def _seen_from(origin: At, at: At, dimensions: int) -> At:
    zero = (0,) * dimensions
    offset = tuple(a - b for a, b in zip(at.offset or zero, origin.offset or zero, strict=True))
    return At(at.field, at.element, offset)


def derived_force(density: Density, manifold: Manifold, dimensions: int, elements: int) -> Force:
    """The force of a density, gathered from every use of it in which an element appears."""
    appearances = [
        (origin.element, position, [_seen_from(origin, at, dimensions) for at in use])
        for use in density.uses
        for position, origin in enumerate(use)
    ]
    here = [At("q", element, (0,) * dimensions) for element in range(elements)]
    places = list(dict.fromkeys([*here, *(at for *_, use in appearances for at in use)]))

    def derived_kick(*args: Array) -> Any:
        momenta, values = args[:elements], dict(zip(places, args[elements:], strict=False))
        dt, *couplings = args[elements + len(places) :]
        gradients = [0] * elements
        for element, position, use in appearances:
            specs = [Spec(manifold.shape, manifold.dtype)] * len(use) + [Spec()] * len(couplings)
            partial = Function(_partial(density, position), *specs, inline=True)
            gradients[element] += partial(*(values[at] for at in use), *couplings)
        kicked = [
            p + dt * manifold.force(values[at], gradient)
            for p, at, gradient in zip(momenta, here, gradients, strict=True)
        ]
        return kicked if elements > 1 else kicked[0]

    momenta = [At("p", element) for element in range(elements)]
    return Force([Stencil(derived_kick, [Row([*momenta, *places], momenta)])])


def _partial(density: Density, position: int) -> Callable[..., Array]:
    """The gradient of a density's action by one of its arguments."""

    def gradient(*args: Array) -> Array:
        before, after = args[:position], args[position + 1 :]
        return grad(lambda x: density.formula(*before, x, *after)[0])(args[position])

    return gradient
