"""The force against centred differences of the potential."""

from __future__ import annotations

import numpy as np

from gaugehmc.checks.report import INCONCLUSIVE, Measure, judged
from gaugehmc.checks.subject import EPS, Subject, largest, per_state
from manifolds.tracing import Array

_TOLERANCE = 1e-5
_TOO_COARSE = 1e-2
_STEP = 1e-4
_WANDERING_STEPS = 30
# Further out, a bounded parameter is too near its bound to have digits for a difference.
_CHART_RANGE = 12.0


def _large(subject: Subject, q: Array) -> Array:
    """Far out in flat space, and anywhere at all in a compact one."""
    spread = per_state(10 * np.maximum(largest(q), subject.dt), q)
    ambient = spread * subject.sampler.normal_like(q)
    if subject.manifold.has_chart:
        ambient = np.clip(ambient, -_CHART_RANGE, _CHART_RANGE)
    q = subject.manifold.draw(ambient)
    if (q == subject.manifold.origin).all():
        # This space has no draw of its own, so wander freely.
        free = subject.manifold.with_exact_drift()
        for _ in range(_WANDERING_STEPS):
            q = free.drift(q, subject.momenta(q), subject.dt).q
    return q


def _symmetric(subject: Subject, q: Array) -> Array:
    """Images under common symmetries, and the most symmetric point, if they are on the manifold."""
    origin = np.broadcast_to(subject.manifold.origin, q[:1].shape)
    # The first and last axis of a point, after those of the state and the site.
    flipped = np.flip(q, 2 if q.ndim == 3 else (2, -1))
    images = np.concatenate([-q, q.conj()[:, ::-1], flipped, origin])
    images = images[largest(subject.manifold.distance(images)) < 1e-12]
    # The constraints alone may admit a second sheet.
    return images[largest(subject.manifold.project(images) - images) < 1e-6]


def _blur(subject: Subject, q: Array) -> float:
    """How coarsely the constraint rounds. A solver seeks out points where it rounds to nothing."""
    beside = q + 1e-8 * subject.dt * subject.manifold.velocity(q, subject.momenta(q))
    return float(np.nanmax(subject.manifold.distance(beside)))


def _errors(subject: Subject, q: Array, blur: Array) -> tuple[Array, Array, Array]:
    """Along a random direction: the mismatch, its own uncertainty, and the force's size."""
    manifold = subject.manifold
    p = subject.momenta(q)
    h = _STEP * subject.dt
    subject.bench.anchor(q)
    velocity, force = manifold.velocity(q, p), subject.bench.force(q)
    # The kinetic energy is quadratic, so it gives the inner product of force and direction exactly.
    size = (largest(force) + 1e-100) / largest(p)
    unit = force / per_state(size, q)
    work = size * (subject.kinetic_energy(q, p + unit) - subject.kinetic_energy(q, p - unit)) / 2
    unit_energy = subject.kinetic_energy(q, unit) - subject.kinetic_energy(q, 0 * unit)

    s = {k: subject.bench.potential(manifold.project(q + k * h * velocity)) for k in range(-2, 3)}
    slope, coarse = (s[1] - s[-1]) / (2 * h), (s[2] - s[-2]) / (4 * h)
    kink = (4 * (s[1] + s[-1]) - (s[2] + s[-2]) - 6 * s[0]) / h
    # The potential is rounded, and so is the point: coarsely, if its constraint has cancellations.
    blur = np.maximum(10 * EPS * largest(q), np.max(manifold.distance(q), initial=blur))
    rounding = (10 * EPS * (np.abs(s[0]) + 1) + blur * largest(force)) / h
    # That also moves the point off the surface, where the force does not tell the slope.
    beside = (q + per_state(blur, q) * subject.sampler.normal_like(q) for _ in range(3))
    rounding += np.fmax.reduce([np.abs(subject.bench.potential(x) - s[0]) for x in beside]) / h
    rounding += 10 * EPS * size * np.abs(subject.kinetic_energy(q, p + unit))
    uncertainty = 10 * (np.abs(slope - coarse) + np.abs(kink) + rounding)
    force_size = np.maximum(size * np.sqrt(2 * unit_energy), np.abs(slope))
    return np.abs(slope + work), uncertainty, force_size


def _measure(subject: Subject, kind: str, q: Array, blur: float) -> Measure:
    what = f"relative error at {kind} points"
    mismatch, uncertainty, size = _errors(subject, q, blur) if len(q) else np.empty((3, 0))
    # A force of less than this does nothing within one step.
    size = np.fmax(size, 1e-3 / subject.dt)
    # At a special point the force may well have no value, as that of ‖q‖ has none at 0.
    has_force = np.isfinite(mismatch) | (kind == "generic")
    usable = (uncertainty < _TOO_COARSE * size) & has_force
    if not usable.any():
        return Measure(
            what, INCONCLUSIVE, note="the potential is not finite, or not smooth, at any"
        )
    thresholds = _TOLERANCE + uncertainty[usable] / size[usable]
    return judged(what, mismatch[usable] / size[usable], thresholds, f"worst of {usable.sum()}")


def check_force(subject: Subject) -> list[Measure]:
    q, _ = next(subject.starts(subject.sampler.affordable(0.01, 2, 64)))
    points = {
        "generic": q,
        "large": _large(subject, q),
        "symmetry-related": _symmetric(subject, q[:16]),
    }
    blur = _blur(subject, q)
    with subject.solved_to():
        generic, *special = (
            _measure(subject, kind, states, blur) for kind, states in points.items()
        )
    # A density may simply have no such points.
    return [generic, *(measure for measure in special if measure.status != INCONCLUSIVE)]
