"""New values for one link U whose weight is exp(Re tr UΣ), one small subgroup at a time.

A subgroup is U(1), SO(2) or SU(2), which as a set is the unit sphere of r = Σ rₖeₖ. Under U → rU
the weight is exp(r·c), with cₖ = Re tr(eₖ UΣ): a von Mises-Fisher law. That is the method of
Cabibbo and Marinari.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gaugehmc.sampler.randomness import Purpose, Stream
from manifolds import SO, SU, MatrixGroup
from manifolds.matrices import per_matrix
from manifolds.tracing import Array, choose, repeat, while_loop

_PHASES = np.array([[[1]], [[1j]]])
_ROTATIONS = np.array([[[1.0, 0], [0, 1]], [[0, 1], [-1, 0]]])
_QUATERNIONS = np.array([*_ROTATIONS, [[0, 1j], [1j, 0]], [[1j, 0], [0, -1j]]])
# An attempt succeeds more than half the time. If all fail the link stays, which is exact too.
_ATTEMPTS = 64

Rotation = Callable[[Array, Array, Array, Array], Array]
"""(a subgroup's basis, the mode of r as a matrix, ‖c‖, the number of this hit) ↦ r."""


def _element(basis: Array, coefficients: Array) -> Array:
    return sum(per_matrix(coefficients[..., k]) * e for k, e in enumerate(basis))


def von_mises_fisher(stream: Stream, size: int, kappa: Array, number: Array) -> tuple[Array, Array]:
    """A unit vector with density ∝ exp(κ r₀), by Wood's rejection method, and whether it was found.

    The proposal is a uniform point under the conformal map that matches the law at its mode.
    """
    b = (size - 1) / (2 * kappa + np.sqrt(4 * kappa**2 + (size - 1) ** 2))

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        index = state[0]
        y = stream.normals(Purpose.HEAT_BATH, size, index)
        y = y / np.sqrt(np.sum(y * y, axis=-1, keepdims=True))
        z = (1 - y[..., 0]) / 2
        inverse = 1 / (1 - (1 - b) * z)
        drop = 2 * b * z * inverse
        log_ratio = kappa * (2 * b / (1 + b) - drop) + (size - 1) * np.log((1 + b) / 2 * inverse)
        is_found = np.log(stream.uniform(Purpose.HEAT_BATH_ACCEPT, index)) < log_ratio
        rest = y[..., 1:] * (np.sqrt(b) * inverse)[..., None]
        return index + 1, is_found, np.concatenate([(1 - drop)[..., None], rest], axis=-1)

    first = np.zeros_like(kappa, dtype=np.int64) + number * _ATTEMPTS
    start = (first, np.zeros_like(kappa, dtype=bool), kappa[..., None] * np.zeros(size))
    _, is_found, point = while_loop(lambda state: ~state[1], attempt, start, _ATTEMPTS)
    return point, is_found


def heating(stream: Stream) -> Rotation:
    def draw(basis: Array, mode: Array, kappa: Array, number: Array) -> Array:
        point, is_found = von_mises_fisher(stream, len(basis), kappa, number)
        return np.where(per_matrix(is_found), _element(basis, point) @ mode, basis[0])

    return draw


def reflection(basis: Array, mode: Array, kappa: Array, number: Array) -> Array:
    """Over-relaxation: the mirror image of r = 1 in the mode, which has the same weight."""
    return mode @ mode


def updated(group: MatrixGroup, u: Array, staple: Array, rotation: Rotation, link: Array) -> Array:
    """After a hit in every subgroup. `link` tells this link from the others of its site."""
    n = group.n
    pairs = _ROTATIONS if isinstance(group, SO) else _QUATERNIONS
    hits = [(pairs, [0, j]) for j in range(1, n // 2 + 1)]
    hits += [] if isinstance(group, SU | SO) else [(_PHASES, [0])]
    # A second reflection in the same subgroup would undo the first.
    turns = 1 if n == 2 else n

    def turn(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        u, staple = state[0].copy(), state[1]
        for k, (basis, rows) in enumerate(hits):
            block = u[..., rows, :] @ staple[..., :, rows]
            c = np.stack([np.sum(block * e.T, axis=(-2, -1)).real for e in basis], axis=-1)
            kappa = np.sqrt(np.sum(c * c, axis=-1))
            direction = choose(
                kappa > 1e-100, c / kappa[..., None], np.zeros_like(c) + np.eye(len(basis))[0]
            )
            r = rotation(
                basis, _element(basis, direction), kappa, (link * turns + i) * len(hits) + k
            )
            u[..., rows, :] = r @ u[..., rows, :]
        # Rolling brings the next pairs of rows to the front, and in the end restores the order.
        return (np.roll(u, 1, axis=-2), np.roll(staple, 1, axis=-1)) if turns > 1 else (u, staple)

    return group.project(repeat(turns, turn, (u, staple))[0])
