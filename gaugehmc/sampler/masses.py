"""The mass of a method: what may be asked for, and how it is estimated from warm-up draws.

For a Gaussian of covariance Σ, the force is -Σ⁻¹q, so cov q = Σ cov(F) Σ over any set of points at
all. Solving that for Σ gives the inverse mass long before the chains have mixed, and for other
targets it gives the linear map that makes them most nearly standard normal (Seyboldt and others).
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.errors import InputError, one_of, positive_number
from manifolds.mass import Block, Mass, blocks
from manifolds.protocol import Manifold
from manifolds.tracing import Array

KINDS = ("diagonal", "dense", "fixed")
MAX_DENSE = 1000
_RIDGE = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Masses:
    """One for each block of a space: its flat parts together, and each other part alone."""

    arrays: tuple[Array, ...]

    @functools.cached_property
    def operators(self) -> tuple[Mass, ...]:
        return tuple(map(Mass.of, self.arrays))

    def check_fits(self, space: Manifold) -> None:
        found = blocks(space)
        shapes = [[(), *[x.places.shape, x.places.shape * 2] * x.admits_matrix] for x in found]
        given = [mass.shape for mass in self.arrays]
        if len(given) != len(found) or any(a not in b for a, b in zip(given, shapes, strict=True)):
            raise InputError(f"masses of shapes {given} do not fit {space}, which takes {shapes}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Masses) and self.as_json() == other.as_json()

    def __hash__(self) -> int:
        return hash(tuple(mass.shape for mass in self.arrays))

    def __repr__(self) -> str:
        return " and ".join(
            dict.fromkeys(("scalar", "diagonal", "dense")[x.ndim] for x in self.arrays)
        )

    def as_json(self) -> Any:
        return {"blocks": [mass.tolist() for mass in self.arrays]}


@dataclass(frozen=True)
class Fourier:
    """The mass k̂² + `mass_squared` for each mode of a lattice scalar, with k̂² = Σ 4 sin²(k/2).

    Near the field's own mass squared, it makes every mode oscillate at about the same rate.
    """

    mass_squared: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "mass_squared", positive_number("mass_squared", self.mass_squared))

    def as_json(self) -> Any:
        return {"fourier": self.mass_squared}


def checked_mass(mass: Any) -> str | Masses | Fourier | None:
    """From a user's argument, or from what `as_json` gave."""
    if mass is None or isinstance(mass, Masses | Fourier):
        return mass
    if isinstance(mass, str):
        return one_of("mass", mass, KINDS)
    if isinstance(mass, dict) and "fourier" in mass:
        return Fourier(mass["fourier"])
    try:
        masses = Masses(
            tuple(
                np.array(x, float) for x in (mass["blocks"] if isinstance(mass, dict) else [mass])
            )
        )
        for array in masses.arrays:
            Mass.of(array)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"mass is one of {', '.join(KINDS)}, or an array: {error}") from None
    return masses


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, values[-1] * 1e-15) ** exponent) @ vectors.T


def _own(covariance: Array, block: Block) -> Array:
    return covariance[np.ix_(*[block.places] * covariance.ndim)]


def _diagonal(covariance: Array) -> Array:
    return covariance if covariance.ndim == 1 else np.diagonal(covariance)


def inverse_mass(block: Block, rank: int, of_q: Array, of_force: Array, trust: float) -> Array:
    """A number, a diagonal or a matrix, by its rank. It is NaN where the draws did not move.

    Walls and curvature confine a chain where no force shows it, so the result may exceed the
    variance that was seen by the factor `trust` at most.
    """
    of_q, of_force = _own(of_q, block), _own(of_force, block)
    spread, stiffness = _diagonal(of_q), _diagonal(of_force)
    if rank == 0:
        spread, stiffness = (np.array(x.sum() / block.space.dimension) for x in (spread, stiffness))
    variance = np.where(
        stiffness > 0, np.minimum(np.sqrt(spread / stiffness), trust * spread), spread
    )
    variance = np.where((variance > 1e-200) & (variance < 1e200), variance, np.nan)
    if rank < 2 or np.isnan(variance).any():
        return variance
    scales = np.sqrt(np.outer(variance, variance))
    positions, forces = of_q / scales, of_force * scales
    # A coordinate with too little force for its spread is given an independent one.
    forces = forces + np.diag(np.maximum(np.diagonal(positions) - np.diagonal(forces), 0))
    positions, forces = (x + _RIDGE * np.diag(np.diagonal(x)) for x in (positions, forces))
    root, inverse_root = _power(forces, 0.5), _power(forces, -0.5)
    middle = inverse_root @ _power(root @ positions @ root, 0.5) @ inverse_root
    return (middle + middle.T) / 2 * scales


def widest_scale(block: Block, mass: Mass, of_q: Array, of_force: Array, draws: int) -> float:
    """About the largest standard deviation in any direction, in the metric of the mass.

    The largest eigenvalue of a sample's covariance is mostly noise unless the draws are many. So
    this takes what the forces show, or else what exceeds the noise.
    """
    own, size, root = _own(of_q, block), len(block.places), np.asarray(mass.root)
    root = root if root.ndim == 2 or own.ndim == 1 else np.eye(size) * root
    scaled = root @ own @ root.T if own.ndim == 2 else own * _diagonal(np.atleast_1d(mass.matrix))
    variances = [_diagonal(scaled).max() / (1 + 3 * np.sqrt(np.log(size) / draws))]
    if own.ndim == 2:
        variances.append(np.linalg.eigvalsh(scaled)[-1] / (1 + 1.5 * np.sqrt(size / draws)) ** 2)
        if block.is_flat and draws > size:
            shape = np.nan_to_num(inverse_mass(block, 2, of_q, of_force, 2.0))
            variances.append(
                np.linalg.eigvalsh(root @ shape @ root.T)[-1] if shape.ndim == 2 else 0
            )
    return float(np.sqrt(max(*variances, 0.0)))
