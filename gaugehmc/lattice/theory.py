"""What all lattice theories share: at each site, some elements that lie on one manifold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gaugehmc.errors import InputError, whole_number
from gaugehmc.lattice.chains import LatticeChains
from gaugehmc.lattice.system import Content
from gaugehmc.lattice.terms import Term
from gaugehmc.sampler.model import Chains, Request
from manifolds.protocol import Manifold

MAX_DIMENSIONS = 4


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

    def __init__(self, shape: tuple[int, ...], content: Content, terms: Sequence[Term]) -> None:
        self.shape, self.content, self.terms = shape, content, terms
        self.manifold: Manifold = content.manifold
        self.degrees_of_freedom = math.prod(shape) * content.elements * self.manifold.dimension
        self.term_count = len(terms)
        self.identity: dict[str, Any] | None = None

    def start(self, request: Request, init: Any) -> Chains:
        return LatticeChains(self.shape, self.content, self.terms, request, init)
