"""The clover term C = c_sw (i/4) σ_μν F_μν = -(c_sw/2) Σ_{μ<ν} γ_μγ_ν F_μν.

It commutes with γ₅, so it is one Hermitian matrix in spin and colour for each chirality. Here F is
(Q - Q†)/8 with its trace, Q being the sum of the four plaquettes round a site.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gaugehmc.fermions.board import NUMBER, Board
from gaugehmc.fermions.spin import GAMMA5, gamma_product
from gaugehmc.jit import At, Codec, Field, Row, Stencil
from gaugehmc.lattice.gauge.clover import FieldStrength
from gaugehmc.lattice.gauge.paths import planes
from gaugehmc.lattice.gauge.setting import GaugeLattice
from manifolds import SU, U
from manifolds.groups import pack_anti_hermitian, unpack_anti_hermitian
from manifolds.matrices import abs_squared, dagger
from manifolds.tracing import Array, repeat


@functools.cache
def hermitian_codec(size: int, dtype: Any = np.float64) -> Codec:
    """A Hermitian matrix for each chirality."""

    def pack(blocks: Array) -> Array:
        return pack_anti_hermitian(1j * blocks).reshape(*blocks.shape[:-3], -1)

    def unpack(numbers: Array) -> Array:
        return -1j * unpack_anti_hermitian(numbers.reshape(*numbers.shape[:-1], 2, -1), size)

    return Codec(2 * size * size, pack, unpack, dtype)


def with_traces(lattice: GaugeLattice) -> GaugeLattice:
    """The same links, taken as elements of a group whose algebra holds F."""
    group = lattice.group
    wider = U(group.n) if isinstance(group, SU) else group
    return GaugeLattice(dataclasses.replace(lattice.boundaries, group=wider))


def clover_blocks(strengths: Sequence[Array], dimensions: int) -> Array:
    """-½ Σ_{μ<ν} γ_μγ_ν ⊗ F_μν, which is C for c_sw = 1."""
    total: Array = 0
    for (mu, nu), f in zip(planes(dimensions), strengths, strict=True):
        # The axes are (chirality, spin, colour, spin, colour).
        spin = gamma_product(dimensions, mu, nu)[:, :, None, :, None]
        total = total - spin * f[..., None, None, :, None, :]
    size = total.shape[-1] * total.shape[-2]
    return total.reshape(*total.shape[:-4], size, size) / 2


def clover_slopes(z: Array, dimensions: int) -> list[Array]:
    """The Λ_μν for which Re tr CZ = Σ_{μ<ν} Re tr F_μν Λ_μν, given Z for each chirality."""
    spins = dimensions // 2
    colours = z.shape[-1] // spins
    z = z.reshape(*z.shape[:-2], spins, colours, spins, colours)
    slopes = []
    for mu, nu in planes(dimensions):
        spin = gamma_product(dimensions, mu, nu).mT[:, :, None, :, None]
        slope = np.sum(spin * z, axis=(-5, -4, -2))
        slopes.append((dagger(slope) - slope) / 4)
    return slopes


def times_blocks(blocks: Array, psi: Array) -> Array:
    columns = psi.reshape(*psi.shape[:-2], -1)
    terms = (blocks[..., k] * columns[..., k, None] for k in range(columns.shape[-1]))
    return functools.reduce(operator.add, terms).reshape(psi.shape)


def invert(a: Array) -> tuple[Array, Array]:
    """A⁻¹ and log |det A|, by Gauss and Jordan. Each turn moves its pivot from first to last."""

    def turn(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        m, log_det = state
        pivot, column = 1 / m[..., :1, :1], m[..., 1:, :1]
        row = m[..., :1, 1:] * pivot
        above = np.concatenate([m[..., 1:, 1:] - column * row, -column * pivot], axis=-1)
        below = np.concatenate([row, pivot], axis=-1)
        log_det = log_det + np.log(abs_squared(m[..., 0, 0])) / 2
        return np.concatenate([above, below], axis=-2), log_det

    return repeat(a.shape[-1], turn, (a, np.zeros_like(a[..., 0, 0].real)))


class Clover:
    """A = 1/2κ + C on the even sites, and on the odd ones (A + iμγ₅)⁻¹ and log |det (A + iμγ₅)|.

    The inverse is B - iT, with Hermitian B and T, of which the second is kept only if μ ≠ 0.
    """

    def __init__(self, board: Board, is_twisted: bool) -> None:
        self._dimensions = board.lattice.dimensions
        size = board.spinor.size // 4
        inverse_parts = 2 if is_twisted else 1
        self.strength = FieldStrength(board.grid, with_traces(board.lattice))
        self.diagonal = board.even.field(hermitian_codec(size))
        self.inverse = board.odd.field(hermitian_codec(size), inverse_parts)
        self.log_det = board.odd.field(NUMBER)

        def clover_diagonal(*args: Array) -> Array:
            *strengths, mass, csw = args
            return self.blocks(strengths, mass, csw)

        def clover_inverse(*args: Array) -> list[Array]:
            *strengths, mass, csw, mu = args
            twist = 1j * mu * GAMMA5 * np.eye(size) if is_twisted else 0j
            inverse, log_det = invert(self.blocks(strengths, mass, csw) + twist)
            parts = [(inverse + dagger(inverse)) / 2, 1j * (inverse - dagger(inverse)) / 2]
            return [np.sum(log_det, axis=-1), *parts[:inverse_parts]]

        self.reads = reads = [At("f", i) for i in range(len(planes(self._dimensions)))]
        writes = [At("log_det"), *(At("inverse", i) for i in range(inverse_parts))]
        self._even = board.even.sweep(Stencil(clover_diagonal, [Row(reads, [At("diagonal")])]))
        self._odd = board.odd.sweep(Stencil(clover_inverse, [Row(reads, writes)]))

    def blocks(self, strengths: Sequence[Array], mass: Array, csw: Array) -> Array:
        """1/2κ + C."""
        clover = clover_blocks(strengths, self._dimensions)
        return mass * np.eye(clover.shape[-1]) + csw * clover

    def load(self, links: Field, mass: float, csw: float, mu: float) -> None:
        f = self.strength(links)
        self._even(mass, csw, f=f, diagonal=self.diagonal)
        self._odd(mass, csw, mu, f=f, inverse=self.inverse, log_det=self.log_det)
