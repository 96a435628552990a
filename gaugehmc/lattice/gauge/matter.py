"""What a gauge theory needs to know of fermions: their terms, time scales and measurements."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

from gaugehmc.errors import InputError
from gaugehmc.jit import Field, Grid
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.lattice.terms import Matter
from gaugehmc.sampler.randomness import Stream
from gaugehmc.sampler.schemes import Scheme, nested
from manifolds.tracing import Array

OUTER_SCHEME = "omf2"
_GAUGE_SCHEME = "omf4"


class Fermions(ABC):
    """Their determinant is one or more terms of the action, with the slowest first."""

    @abstractmethod
    def check(self, lattice: GaugeLattice) -> None:
        """Refuse a lattice that cannot hold them."""

    @abstractmethod
    def bias(self, lattice: GaugeLattice) -> str:
        """The setting that would spoil the accept test, if there is one."""

    @abstractmethod
    def term_names(self) -> list[str]: ...

    @abstractmethod
    def spectra(self, dimensions: int) -> list[tuple[float, float] | None]:
        """For each term that has one, the range in which its force is accurate."""

    @abstractmethod
    def on(self, grid: Grid, lattice: GaugeLattice, first_term: int) -> Matter:
        """The number of the first term keeps its random numbers apart from those of others."""

    @abstractmethod
    def nanoseconds(self, lattice: GaugeLattice) -> float:
        """A rough cost of their force."""

    @abstractmethod
    def as_json(self) -> dict[str, Any]: ...


class QuarkMeasurement(ABC):
    """A measurement that solves a Dirac equation."""

    every: int

    @abstractmethod
    def completed(self, fermions: Sequence[Fermions]) -> Self:
        """With the theory's fermions, if it has none of its own."""

    @abstractmethod
    def shapes(self, lattice: GaugeLattice) -> dict[str, tuple[int, ...]]:
        """Of each result for one chain."""

    @abstractmethod
    def probe(self, grid: Grid, lattice: GaugeLattice) -> Callable[[Field, Stream], list[Array]]:
        """From the links and a source of noise to the results."""

    @abstractmethod
    def as_json(self) -> dict[str, Any]: ...


def checked_fermions(given: Any, lattice: GaugeLattice) -> list[Fermions]:
    if given is None:
        return []
    listed = list(given) if isinstance(given, list | tuple) else [given]
    for fermions in listed:
        if not isinstance(fermions, Fermions):
            raise InputError(f"fermions must be WilsonFermions(...) or a list, not {fermions!r}")
        fermions.check(lattice)
    return listed


def time_scales(integrator: str | Scheme, fermion_terms: int) -> Scheme:
    """A name is that of the fermions' scale, with one step of the gauge action in each drift.

    Of a nested scheme, the last scale but one takes all the fermion terms that are left, unless
    it says how many it takes.
    """
    scheme = nested(integrator, _GAUGE_SCHEME) if isinstance(integrator, str) else integrator
    if scheme.inner is None:
        return scheme
    terms = scheme.terms or (1 if scheme.inner.inner else max(fermion_terms, 1))
    inner = time_scales(scheme.inner, fermion_terms - terms)
    return dataclasses.replace(scheme, terms=terms, inner=inner)
