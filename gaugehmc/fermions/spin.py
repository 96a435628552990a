"""Dirac matrices in the chiral basis. A spinor has the axes (chirality, spin, colour).

γ_μ = [[0, e_μ], [e_μ†, 0]] and γ₅ = diag(1, -1), with e_t = -1 and e_k = -iσ_k in four dimensions,
or e_x = -i in two. So (1 ∓ γ_μ)ψ = (h, ∓e_μ†h), and only the half h = ψ₊ ∓ e_μψ₋ is transported.
"""

from __future__ import annotations

import numpy as np

from manifolds.tracing import Array

_PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])

BLOCKS: dict[int, Array] = {
    2: np.array([[[-1j]], [[-1]]]),
    4: np.array([*-1j * _PAULI, -np.eye(2)]),
}
"""e_μ for each number of dimensions, with time last."""

GAMMA5 = np.array([1.0, -1.0])[:, None, None]
"""Multiplies a spinor, or a matrix for each chirality."""


def spinor_shape(dimensions: int, colours: int) -> tuple[int, int, int]:
    return 2, dimensions // 2, colours


def project(psi: Array, e: Array) -> Array:
    """The upper half of (1 - γ)ψ, for the γ whose block is e."""
    return psi[..., 0, :, :] - e @ psi[..., 1, :, :]


def reconstruct(h: Array, e: Array) -> Array:
    """(1 - γ)ψ from its upper half."""
    return np.stack([h, -e.conj().T @ h], axis=-3)


def gamma_product(dimensions: int, mu: int, nu: int) -> Array:
    """γ_μγ_ν, as a matrix for each chirality."""
    a, b = BLOCKS[dimensions][[mu, nu]]
    return np.array([a @ b.conj().T, a.conj().T @ b])


def per_spinor(value: Array) -> Array:
    """One number for each spinor of a batch, shaped to multiply them."""
    return value[..., None, None, None]


def dot(a: Array, b: Array) -> Array:
    """Re a†b, with the colours summed last so that the additions do not all wait for each other."""
    by_colour = np.sum((a.conj() * b).real, axis=(-3, -2))
    return np.sum(by_colour, axis=-1)
