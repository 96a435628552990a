"""Zolotarev's best rational approximation of 1/√y, for y between two bounds."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from manifolds.tracing import Array

# Beyond this, rounding in the elliptic functions and the sums outweighs the approximation.
_LEAST_ERROR = 2e-14


@dataclass(frozen=True, eq=False)
class Rational:
    """R(y) = scale · Π (y + ν²)/(y + μ²), with μ₁ < ν₁ < μ₂ < … < νₙ."""

    scale: float
    nu: Array
    mu: Array

    def __call__(self, y: Array) -> Array:
        y = np.expand_dims(y, -1)
        return self.scale * np.prod((y + self.nu**2) / (y + self.mu**2), axis=-1)

    @functools.cached_property
    def residues(self) -> Array:
        """R(y) = scale + Σ r/(y + μ²). They are all positive."""
        return self.scale * _residues(self.nu**2, self.mu**2)

    @functools.cached_property
    def root_residues(self) -> Array:
        """G = Π (Q + iμ)/(Q + iν) = 1 + Σ ic/(Q + iν), for which G† R(Q²) G = scale."""
        return _residues(self.mu, self.nu)


def _residues(zeros: Array, poles: Array) -> Array:
    """The r in Π (y + zero)/(y + pole) = 1 + Σ r/(y + pole)."""
    gaps = poles - poles[:, None] + np.eye(len(poles))
    return np.prod((zeros - poles[:, None]) / gaps, axis=1)


def _of_degree(degree: int, lowest: float, highest: float) -> Rational:
    from scipy.special import ellipkm1

    ratio = lowest / highest
    period = ellipkm1(ratio**2)
    roots = _cotangent_amplitude(np.arange(2 * degree, 0, -1) * period / (2 * degree + 1), ratio)
    unscaled = Rational(1.0, highest * roots[1::2], highest * roots[::2])
    # The error is at its two extremes at the two ends.
    ends = np.array([lowest, highest])
    return Rational(1 / np.mean(ends * unscaled(ends**2)), unscaled.nu, unscaled.mu)


def _cotangent_amplitude(u: Array, complement: float) -> Array:
    """Jacobi's cs(u) = cn/sn for the complementary modulus k′, by its series of 1/sinh.

    A library's version takes k² = 1 - k′², which has lost the digits of a small k′.
    """
    from scipy.special import ellipk, ellipkm1

    period, other = ellipkm1(complement**2), ellipk(complement**2)
    n = np.arange(-40, 41)
    with np.errstate(over="ignore"):
        terms = 1 / np.sinh(np.pi * (u[:, None] - 2 * n * period) / (2 * other))
    return np.pi / (2 * other) * terms.sum(axis=1)


@functools.lru_cache(maxsize=64)
def inverse_root(lowest: float, highest: float, error: float) -> Rational:
    """That of least degree whose relative error is within this, for √y from lowest to highest."""
    from scipy.special import ellipk, ellipkm1

    # The error falls as 4 exp(-(2n + 1) π K′/K).
    square = (lowest / highest) ** 2
    rate = np.pi * ellipk(square) / ellipkm1(square)
    degree = math.ceil((math.log(4 / max(error, _LEAST_ERROR)) / rate - 1) / 2)
    return _of_degree(max(degree, 1), lowest, highest)
