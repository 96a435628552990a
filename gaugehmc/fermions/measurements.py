"""The pion correlator and the chiral condensate."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from gaugehmc.errors import InputError, one_of, whole_number
from gaugehmc.fermions.board import Board, each_site
from gaugehmc.fermions.propagators import TOLERANCE, Propagator
from gaugehmc.fermions.spin import GAMMA5, dot
from gaugehmc.fermions.wilson import WilsonFermions
from gaugehmc.jit import At, Field, Grid
from gaugehmc.lattice.gauge.matter import Fermions, QuarkMeasurement
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.lattice.totals import Density, Summation
from gaugehmc.sampler.randomness import Purpose, Stream
from manifolds.tracing import Array, choose

SOURCES = ("point", "wall")
MAX_NOISES = 10_000
# An exact sum has a fixed last digit, so a falling correlator is summed at several magnifications.
_MAGNIFICATIONS = 2.0 ** (40 * np.arange(12))
_LARGEST_SUM = 2.0**45
# How far below the smallest slice of a propagator its residual must be.
_DIGITS = 1e-6
_DEEPEST = 1e-80


class _Sources:
    """Fills one field of the gauge lattice."""

    def __init__(self, board: Board) -> None:
        self._grid, self._extent = board.grid, board.lattice.shape[-1]
        self._field = board.work("y", board.grid)
        codec = board.spinor
        self.entries = codec.size // 2

        def point(position: Array, site: Array, entry: Array) -> Array:
            is_one = (position[..., 1:] == site) & (np.arange(codec.size) == 2 * entry)
            return codec.unpack(np.where(is_one, 1.0, 0.0))

        def phases(
            position: Array, seed: Array, number: Array, element: Array, *times: Array
        ) -> Array:
            extent, first, last = times
            site = position[..., 1]
            stream = Stream(seed, position[..., 0], number, site)
            normals = stream.normals(Purpose.SOURCE, codec.size, element)
            noise = codec.unpack(np.where(normals < 0, -math.sqrt(0.5), math.sqrt(0.5)))
            time = site - extent * np.floor((site + 0.5) / extent)
            return choose((time >= first) & (time <= last), noise, 0.0)

        self._point, self._phases = (
            self._grid.sweep(each_site(formula, ["positions"], "source"))
            for formula in (point, phases)
        )

    def point(self, time: int, entry: int) -> Field:
        self._point(time, entry, positions=self._grid.positions, source=self._field)
        return self._field

    def noise(self, stream: Stream, element: int, time: int | None = None) -> Field:
        """(±1 ± i)/√2 in every entry of one time slice, or of all."""
        times = (0, self._extent) if time is None else (time, time)
        parameters = (stream.seed, stream.trajectory, element, self._extent, *times)
        self._phases(*parameters, positions=self._grid.positions, source=self._field)
        return self._field


@dataclass(frozen=True)
class _OfQuarks(QuarkMeasurement):
    fermions: WilsonFermions | None = None
    """Left out, the first of the theory's own."""
    _: KW_ONLY
    every: int = 1
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", whole_number("every", self.every, 1))
        if not isinstance(self.fermions, WilsonFermions | None):
            raise InputError(
                f"{type(self).__name__} takes WilsonFermions(...), not {self.fermions!r}"
            )
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise InputError(f"a name is letters, digits and underscores, not {self.name!r}")

    def completed(self, fermions: Sequence[Fermions]) -> Self:
        quarks: Any = self.fermions or next(iter(fermions), None)
        if quarks is None:
            raise InputError(
                f"{type(self).__name__} needs the quarks' kappa, since there are no fermions"
            )
        return dataclasses.replace(self, fermions=quarks)

    @property
    def _quarks(self) -> WilsonFermions:
        assert self.fermions is not None
        return self.fermions

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": type(self).__name__.lower(),
            **vars(self),
            "fermions": self._quarks.as_json(),
        }


def magnified_square(psi: Array) -> list[Array]:
    square = dot(psi, psi)
    return [square * factor for factor in _MAGNIFICATIONS]


@dataclass(frozen=True)
class Pion(_OfQuarks):
    """C(t) = Σ_x tr S†S over a time slice, where S = D⁻¹ runs from a source t slices earlier."""

    _: KW_ONLY
    source: str = "point"
    """At the spatial origin, with a solve for each spin and colour. A "wall" of noise takes one."""
    sources: int = 1
    """On evenly spaced time slices."""
    name: str = "pion"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "source", one_of("source", self.source, SOURCES))
        object.__setattr__(self, "sources", whole_number("sources", self.sources, 1))

    def shapes(self, lattice: GaugeLattice) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}_correlator": lattice.shape[-1:]}

    def probe(self, grid: Grid, lattice: GaugeLattice) -> Callable[[Field, Stream], list[Array]]:
        *space, extent = lattice.shape
        if self.sources > extent:
            raise InputError(f"{self.sources} sources need as many time slices, not {extent}")
        propagator = Propagator(grid, lattice, self._quarks)
        sources = _Sources(propagator.board)
        names = [""] * (len(_MAGNIFICATIONS) - 1)
        squares = Summation(grid, Density(magnified_square, [[At("psi")]], names))

        def slices(source: Field, depth: Array = None) -> Array:
            sums = squares.by_slice(psi=propagator.solve(source, depth=depth))
            best = np.maximum(np.sum(sums < _LARGEST_SUM, axis=0) - 1, 0)
            return np.take_along_axis(sums, best[None], 0)[0] / _MAGNIFICATIONS[best]

        def accurate_slices(source: Field) -> Array:
            """Heavy quarks fall below any usual residual before they cross the lattice."""
            found = slices(source)
            depth = np.full(grid.chains, TOLERANCE)
            while True:
                needed = np.maximum(
                    _DIGITS * np.sqrt(found.min(axis=1) / found.max(axis=1)), _DEEPEST
                )
                if not (is_shallow := depth > needed).any():
                    return found
                depth = np.where(is_shallow, np.maximum(needed * _DIGITS, depth**2), depth)
                found = choose(is_shallow, slices(source, depth), found)

        def correlator(q: Field, stream: Stream) -> list[Array]:
            propagator.load(q)
            total: Array = 0.0
            for time in (extent * i // self.sources for i in range(self.sources)):
                if self.source == "wall":
                    found = accurate_slices(sources.noise(stream, 0, time)) / math.prod(space)
                else:
                    points = (sources.point(time, entry) for entry in range(sources.entries))
                    found = sum(map(accurate_slices, points))
                total = total + np.roll(found, -time, axis=1)
            return [total / self.sources]

        return correlator


def overlaps(noise: Array, psi: Array) -> list[Array]:
    return [dot(noise, psi), dot(noise, 1j * GAMMA5 * psi)]


@dataclass(frozen=True)
class Condensate(_OfQuarks):
    """Re tr D⁻¹/V for one flavour, from noise. With a twisted mass, Re tr iγ₅D⁻¹/V too."""

    _: KW_ONLY
    noises: int = 4
    name: str = "chiral"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "noises", whole_number("noises", self.noises, 1, MAX_NOISES))

    def shapes(self, lattice: GaugeLattice) -> dict[str, tuple[int, ...]]:
        suffixes = ["", "_twisted"] if self._quarks.twisted_mass else [""]
        return {f"{self.name}_condensate{suffix}": () for suffix in suffixes}

    def probe(self, grid: Grid, lattice: GaugeLattice) -> Callable[[Field, Stream], list[Array]]:
        count = len(self.shapes(lattice))
        propagator = Propagator(grid, lattice, self._quarks)
        sources = _Sources(propagator.board)
        traces = Summation(grid, Density(overlaps, [[At("noise"), At("psi")]], [""]))

        def condensate(q: Field, stream: Stream) -> list[Array]:
            propagator.load(q)
            noises = (sources.noise(stream, 1 + i) for i in range(self.noises))
            total: Array = sum(traces(noise=x, psi=propagator.solve(x)).values for x in noises)
            return list(total.T[:count] / (self.noises * grid.volume))

        return condensate
