"""Open boundaries in time and 't Hooft twists, as weights and phases of loops.

The lattice itself stays periodic. With open boundaries, a loop that crosses from the last time
slice to the first weighs 0, and one that lies in either slice weighs ½. A twist n in the plane μν
multiplies the plaquette P_μν at x_μ = L_μ - 1, x_ν = L_ν - 1 by exp(2πi n/N), and any other loop by
that phase once for each time that it winds round this plaquette.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.lattice.gauge.paths import Path, axis_names
from manifolds import SU, MatrixGroup
from manifolds.tracing import Array

BOUNDARIES = ("periodic", "open")
_LEAST_OPEN_SLICES = 2


def checked_twist(twist: Any, dimensions: int, group: MatrixGroup) -> dict[str, int]:
    """With each plane named in the order of its axes, 0 < n < N, and no plane left untwisted."""
    if not isinstance(twist, Mapping | None):
        raise InputError(f"a twist maps planes to whole numbers, as {{'xy': 1}}, not {twist!r}")
    names, found = axis_names(dimensions), {}
    for given, n in (twist or {}).items():
        axes = [names.find(letter) for letter in str(given).strip().lower()]
        if len(axes) != 2 or len(set(axes) - {-1}) != 2:
            raise InputError(f"a twisted plane is two of the axes {names!r}, not {given!r}")
        if isinstance(n, bool) or not isinstance(n, numbers.Integral):
            raise InputError(f"the twist in {given} must be a whole number, not {n!r}")
        if n and not isinstance(group, SU):
            raise InputError(f"a twist needs the group SU(N), not {group}")
        plane = names[min(axes)] + names[max(axes)]
        if plane in found:
            raise InputError(f"the twist in the plane {plane} is given twice")
        found[plane] = int(n if axes[0] < axes[1] else -n) % group.n
    return {plane: n for plane, n in sorted(found.items()) if n}


def fractional_charge(twist: Mapping[str, int], colours: int) -> float:
    """What a smooth field's topological charge differs from a whole number by."""
    pairs = ((1, "xy", "zt"), (-1, "xz", "yt"), (1, "xt", "yz"))
    return -sum(sign * twist.get(a, 0) * twist.get(b, 0) for sign, a, b in pairs) / colours


@dataclass(frozen=True)
class Boundaries:
    """The arrays that it gives broadcast to the lattice's shape."""

    shape: tuple[int, ...]
    group: MatrixGroup
    is_open: bool
    twist: Mapping[str, int]

    def __post_init__(self) -> None:
        if self.is_open and self.shape[-1] < _LEAST_OPEN_SLICES:
            raise InputError(f"open boundaries need at least {_LEAST_OPEN_SLICES} time slices")
        if self.is_open and any("t" in plane for plane in self.twist):
            raise InputError("with open boundaries in time, only spatial planes can be twisted")

    def __str__(self) -> str:
        twists = "".join(f", twist {n} in {plane}" for plane, n in self.twist.items())
        return ("open in time" if self.is_open else "periodic") + twists

    @property
    def dimensions(self) -> int:
        return len(self.shape)

    def weight(self, earliest: int, latest: int) -> Array:
        """At each site, of something that reaches over these offsets in time."""
        times, last = np.arange(self.shape[-1]), self.shape[-1] - 1
        if not self.is_open:
            return np.ones(1)
        is_inside = (times + earliest >= 0) & (times + latest <= last)
        return is_inside * np.where((earliest == latest) & (times % last == 0), 0.5, 1.0)

    def mobility(self, axis: int) -> Array:
        """Smoothing moves the links within a boundary twice as fast, to offset their weight."""
        return np.ones(1) if axis == self.dimensions - 1 else 1 / self.weight(0, 0)

    def flux(self, mu: int, nu: int) -> complex:
        """The phase of the twisted plaquettes P_μν, for μ < ν."""
        names = axis_names(self.dimensions)
        return complex(np.exp(2j * np.pi / self.group.n * self.twist.get(names[mu] + names[nu], 0)))

    def phase(self, path: Path) -> Array:
        """Of the loop that starts at each site."""
        names, turns = axis_names(self.dimensions), np.zeros(1, int)
        x = np.indices(self.shape, sparse=True)
        for plane, n in self.twist.items():
            mu, nu = map(names.index, plane)
            for link in path.links:
                if link.axis == nu:
                    crosses = (x[nu] + link.offset[nu] + 1) % self.shape[nu] == 0
                    cell = (x[mu] + link.offset[mu]) // self.shape[mu]
                    turns = turns + (n if link.is_forward else -n) * crosses * cell
        return np.exp(2j * np.pi / self.group.n * (turns % self.group.n))
