"""What all lattice theories share: at each site, some elements that lie on one manifold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gaugehmc.errors import InputError, whole_number
from gaugehmc.lattice.chains import LatticeBench, LatticeChains
from gaugehmc.lattice.system import Content
from gaugehmc.lattice.terms import Term
from gaugehmc.sampler import traced_drift
from gaugehmc.sampler.model import Bench, Chains, Profile, Request, point_spec
from manifolds.protocol import Manifold

MAX_DIMENSIONS = 4
_LONGEST_SMALL_EXTENT = 4


def lattice_shape(shape: Any) -> tuple[int, ...]:
    if (
        isinstance(shape, str)
        or not hasattr(shape, "__len__")
        or not 1 <= len(shape) <= MAX_DIMENSIONS
    ):
        raise InputError(f"a lattice's shape is 1 to {MAX_DIMENSIONS} extents, not {shape!r}")
    return tuple(whole_number("a lattice extent", extent, 1) for extent in shape)


class LatticeTheory:
    """A periodic lattice, its field, and the terms of its action, slowest first."""

    default_warmup = 100
    default_jitter = 0.0
    boundaries = "periodic"
    is_smooth = True

    def __init__(self, shape: tuple[int, ...], content: Content, terms: Sequence[Term]) -> None:
        self.shape, self.content, self.terms = shape, content, terms
        self.manifold: Manifold = content.manifold
        self.state_shape = shape + content.site_shape
        self.degrees_of_freedom = math.prod(shape) * content.elements * self.manifold.dimension
        self.term_count = len(terms)
        self.identity: dict[str, Any] | None = None

    def rebuilt(self, shape: Sequence[int], manifold: Any) -> LatticeTheory:
        """The same action on other extents, or with another drift."""
        raise NotImplementedError

    def start(self, request: Request, init: Any) -> Chains:
        return LatticeChains(self.shape, self.content, self.terms, request, init)

    def bench(self, request: Request) -> Bench:
        return LatticeBench(self.shape, self.content, self.terms, request)

    def profile(self) -> Profile:
        elements = math.prod(self.shape) * self.content.elements
        drift = traced_drift.nanoseconds(traced_drift.trace_drift(self.manifold))
        return Profile(elements * (drift + 2 * point_spec(self.manifold).size), self.is_smooth)

    def with_exact_drift(self) -> LatticeTheory:
        return self.rebuilt(self.shape, self.manifold.with_exact_drift())

    def shrunk(self, degrees_of_freedom: int) -> LatticeTheory:
        if self.degrees_of_freedom <= degrees_of_freedom:
            return self
        most_sites = max(degrees_of_freedom // (self.content.elements * self.manifold.dimension), 1)
        shape = [min(extent, _LONGEST_SMALL_EXTENT) for extent in self.shape]
        while math.prod(shape) > most_sites:
            shape[shape.index(max(shape))] -= 1
        return self.rebuilt(shape, self.manifold)
