"""Moves a user's start onto an implicit surface, or says what is wrong with the constraints."""

from __future__ import annotations

import numpy as np

from manifolds.tracing import Array, Function

_MAX_ITERATIONS = 200
_HALVINGS = 40
_LEAST_SINGULAR_VALUE = 1e-7


def onto_surface(linearise: Function, x: Array, noise: float) -> Array:
    """By Gauss-Newton steps, each halved until it brings the constraints nearer to zero.

    `linearise` gives the constraints and their Jacobian. A gap under noise·‖x‖ may be all rounding.
    """
    for _ in range(_MAX_ITERATIONS):
        c, jacobian = linearise(x)
        if not (np.isfinite(c).all() and np.isfinite(jacobian).all()):
            raise ValueError(f"the constraints or their gradients are not finite at {x}")
        sizes = np.linalg.norm(jacobian, axis=-1)
        if not sizes.all():
            raise ValueError(
                f"constraint {sizes.argmin()} has no gradient at {x}: change it, or the start"
            )
        directions, gaps = jacobian / sizes[:, None], c / sizes
        step = np.linalg.lstsq(directions, gaps, rcond=_LEAST_SINGULAR_VALUE)[0]
        trials = x - step * 0.5 ** np.arange(_HALVINGS)[:, None]
        gap = np.linalg.norm(gaps)
        is_better = np.linalg.norm(linearise(trials)[0] / sizes, axis=-1) < gap
        scale = np.linalg.norm(x)
        if not is_better.any() or gap < noise**2:
            # At the origin, x does not show the scale on which the constraint rounds.
            scale += 1
        if gap <= noise * scale:
            break
        x = trials[is_better.argmax()]
    else:
        raise ValueError(
            "start is off the surface, and could not be moved onto it: "
            "give a nearer one, and check that the constraints can all hold at once"
        )
    if np.linalg.matrix_rank(directions, _LEAST_SINGULAR_VALUE) < len(c):
        raise ValueError(
            "the constraints are redundant: their gradients are linearly dependent at start"
        )
    _, beside = linearise(x + 1e3 * noise * np.linalg.norm(x) * directions)
    if (np.linalg.norm(beside, axis=-1) > 2 * sizes).any():
        raise ValueError(
            "a constraint's gradient vanishes on the surface, as that of a square does"
        )
    return x - step
