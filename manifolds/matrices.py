"""Matrix algebra without branches or pivots, on the last two axes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from manifolds.tracing import Array, repeat, while_loop

# For a norm up to 0.8 the first term left out, 0.8¹⁷/17!, is below half a rounding.
TAYLOR_RADIUS = 0.8
TAYLOR = [1 / math.factorial(k) for k in range(17)]

# Past a norm of 2⁶⁴ no digit of an exponential is determined.
MAX_SQUARINGS = 64


def dagger(a: Array) -> Array:
    return a.conj().mT


def trace(a: Array) -> Array:
    return np.trace(a, axis1=-2, axis2=-1)


def per_matrix(number: Array) -> Array:
    """One number for each matrix of a batch, shaped to multiply them."""
    return number[..., None, None]


def abs_squared(z: Array) -> Array:
    return z.real * z.real + z.imag * z.imag


def halving(size_squared: Array) -> Array:
    """The largest of 1, ½, ¼, … that brings a matrix of this size within the Taylor radius."""
    return while_loop(
        lambda scale: scale * scale * size_squared > TAYLOR_RADIUS**2,
        lambda scale: scale / 2,
        np.ones_like(size_squared),
        MAX_SQUARINGS,
    )


def scale_and_square(x: Array, size_squared: Array, small_exp: Callable[[Array], Array]) -> Array:
    """exp(X) = exp(X/2ˢ)^(2ˢ)."""
    scale = halving(size_squared)
    _, result = while_loop(
        lambda state: state[0] < 1,
        lambda state: (2 * state[0], state[1] @ state[1]),
        (scale, small_exp(per_matrix(scale) * x)),
        MAX_SQUARINGS,
    )
    return result


def taylor_exp(x: Array) -> Array:
    """The Taylor polynomial in six products: Horner's rule in X⁴ (Paterson and Stockmeyer)."""
    square = x @ x
    powers = [np.eye(x.shape[-1]), x, square, square @ x]
    fourth = square @ square

    def with_cubic(start: int, higher_terms: Array) -> Array:
        for k in (3, 2, 1, 0):
            higher_terms = higher_terms + TAYLOR[start + k] * powers[k]
        return higher_terms

    result = with_cubic(12, TAYLOR[16] * fourth)
    for start in (8, 4, 0):
        result = with_cubic(start, result @ fourth)
    return result


def orthonormalise_rows(a: Array) -> Array:
    """Modified Gram-Schmidt. Each turn finishes the first row and moves it to the end."""

    def turn(_: Array, rows: Array) -> Array:
        first, rest = rows[..., :1, :], rows[..., 1:, :]
        first = first / np.sqrt(np.sum(abs_squared(first), axis=-1, keepdims=True))
        return np.concatenate([rest - (rest @ dagger(first)) * first, first], axis=-2)

    return repeat(a.shape[-2], turn, a)


def unitary_determinant(u: Array) -> Array:
    """det U for unitary U = [[a, b], [c, D]].

    With φ the phase of a, D - cb/(a + φ) is again unitary, and has determinant det U / φ.
    The divisor is at least 1 in size, so no pivoting is needed.
    """

    def turn(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        determinant, m = state
        corner = m[..., :1, :1]
        direction = np.where(abs_squared(corner) > 1e-200, corner, 1.0)
        phase = direction / np.abs(direction)
        reduced = m - m[..., :, :1] * (m[..., :1, :] / (corner + phase))
        # Rolling keeps the shape fixed; the spent row and column no longer reach the corner.
        return determinant * phase[..., 0, 0], np.roll(reduced, (-1, -1), axis=(-2, -1))

    return repeat(u.shape[-1], turn, (np.ones_like(u[..., 0, 0]), u))[0]


def exp(x: Array) -> Array:
    """The exponential of any matrix."""
    return scale_and_square(x, norm_squared(x), taylor_exp)


def norm_squared(a: Array) -> Array:
    return np.sum(abs_squared(a), axis=(-2, -1))


def polar_factor(a: Array) -> Array:
    """A(A†A)^(-1/2), the nearest matrix with orthonormal columns, by Newton-Schulz steps."""
    identity = np.eye(a.shape[-1])

    def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
        defect = identity - dagger(state[0]) @ state[0]
        return state[0] + state[0] @ defect / 2, norm_squared(defect)

    # This brings every singular value to 1 or less, and leaves a matrix that is nearly done alone.
    bound = 1 + np.sqrt(norm_squared(dagger(a) @ a - identity))
    start = (a / per_matrix(np.sqrt(bound)), np.ones_like(bound))
    # The defect is squared at each turn, so one of 1e-9 before it leaves only rounding.
    return while_loop(lambda state: state[1] > 1e-18, refine, start, limit=100)[0]


def eliminate(a: Array, b: Array) -> tuple[Array, Array]:
    """A⁻¹B and the pivots, by Gauss and Jordan. A + A† should be positive definite."""
    size, pivots = a.shape[-1], []
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    table = np.concatenate([np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)], axis=-1)
    for k in range(size):
        pivots.append(table[..., k, 0])
        row = table[..., k : k + 1, 1:] * per_matrix(1 / pivots[-1])
        is_row_k = (np.arange(size) == k)[:, None]
        table = np.where(is_row_k, row, table[..., 1:] - table[..., :1] * row)
    return table, np.stack(pivots, axis=-1)
