"""Whether the proposal T undoes itself, and whether it stays on the manifold."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gaugehmc.checks.report import INCONCLUSIVE, Measure, Residuals, judged
from gaugehmc.checks.subject import EPS, Subject, counted, is_hopeful, largest, per_state
from gaugehmc.sampler.model import Trip
from manifolds.tracing import Array

# The return trip is repeated from a start moved by this much, to see how it amplifies an error.
_NUDGE = 1e-10
_ROUNDINGS = 1000
_COARSE_ROUNDINGS = 10
# Where the nudge grows this large, growth is no longer linear and the level is not known.
_SATURATED = 1e-3
_ON_MANIFOLD = 1e-10
_LEAST_STARTS = 4
# A return may be off by a solver's tolerance, but a loose one is no excuse for more than this.
_WORST_SOLVER_ERROR = 1e-7
_TOLERANCES = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12)


class _Returns(NamedTuple):
    residual: Array
    threshold: Array
    delta_h: Array
    iterations: Array
    field_norm: Array
    failed: Array
    hopeful: Array
    chaotic: Array
    distance: Array
    amplification: Array
    """The residual that a relative error of 1 in each move would leave."""


def _there_and_back(subject: Subject, q: Array, p: Array) -> tuple[Trip, Array, Array, Trip, Array]:
    """The first trip, the start of the second, the second, and the residual."""
    there = subject.propose(q, p)
    hopeful = is_hopeful(there)
    # The others do not count, and a user's code should not have to cope with where they ended.
    q1, p1 = (np.where(per_state(hopeful, q), a, b) for a, b in ((there.q, q), (there.p, p)))
    back = subject.propose(q1, p1)
    residual = np.where(back.failure == 0, largest(back.q - q, back.p - p), np.inf)
    return there, q1, p1, back, residual


def _growth(
    subject: Subject, q: Array, p: Array, back: Trip, q_size: Array, p_size: Array
) -> Array:
    """By how much the trip from q and p amplifies an error."""
    size = np.maximum(q_size, p_size)

    def response(nudge: float) -> Array:
        direction = subject.momenta(q)
        q2 = q + per_state(nudge * q_size, q) * subject.sampler.normal_like(q)
        p2 = p + per_state(nudge * p_size / largest(direction), q) * direction
        nudged = subject.propose(*subject.near(q2, p2))
        return largest(nudged.q - back.q, nudged.p - back.p) / size

    # Among few degrees of freedom, one random nudge may miss the direction that grows.
    tries = 3 if q[0].size < 1000 and not subject.is_rough else 1
    growth = np.fmax.reduce([response(_NUDGE) / _NUDGE for _ in range(tries)])
    # Cancellations between the ends make coarser roundings, which a nudge of the last bits redraws.
    growth = np.fmax.reduce([growth, *(response(4 * EPS) / (10 * EPS) for _ in range(tries - 1))])
    # Noise would pass for growth, but unlike growth it shows when the very same trip is repeated.
    again = subject.propose(q, p)
    return np.where(largest(again.q - back.q, again.p - back.p) > 0, 1.0, np.fmax(growth, 1.0))


def _round_trips(subject: Subject, q: Array, p: Array) -> _Returns:
    there, q1, p1, back, residual = _there_and_back(subject, q, p)
    hopeful = is_hopeful(there)
    q_size, p_size = largest(q, q1), largest(p, p1)
    size = np.maximum(q_size, p_size)
    with subject.solved_to():
        back = subject.propose(q1, p1) if subject.is_rough else back
        growth = _growth(subject, q1, p1, back, q_size, p_size)
    solver_error = min(subject.bench.tolerance, _WORST_SOLVER_ERROR) * size
    solver_error += _COARSE_ROUNDINGS * subject.bench.rounding * size
    moves = subject.steps * subject.sampler.moves.forces_per_step
    # A constraint with cancellations rounds more coarsely, which shows in the points' own distance.
    blur = largest(subject.manifold.distance(q)).max()
    error_of_a_move = _ROUNDINGS * np.maximum(EPS * size, blur) + solver_error
    distance_scale = np.maximum(q_size, max(1.0, 100 * blur / _ON_MANIFOLD))
    return _Returns(
        residual=residual,
        threshold=error_of_a_move * growth * np.sqrt(moves),
        amplification=size * growth * np.sqrt(moves),
        delta_h=there.delta_h,
        iterations=there.iterations,
        field_norm=np.linalg.norm(q.reshape(len(q), -1), axis=1),
        failed=there.failure != 0,
        hopeful=hopeful,
        chaotic=hopeful & (growth * _NUDGE > _SATURATED),
        distance=largest(subject.manifold.distance(there.unprojected)) / distance_scale,
    )


class RoundTrips:
    """From many starts, since a rare large residual can decide a bias."""

    def __init__(self, subject: Subject) -> None:
        count = subject.sampler.affordable(0.1, 2 * _LEAST_STARTS, 4096)
        pieces = [_round_trips(subject, q, p) for q, p in subject.starts(count)]
        self._all = _Returns(*map(np.concatenate, zip(*pieces, strict=True)))
        self._near_enough = _ON_MANIFOLD + _ROUNDINGS * subject.bench.rounding
        self._judged = self._all.hopeful & ~self._all.chaotic
        self.residuals = Residuals._make(
            getattr(self._all, name)[self._judged] for name in Residuals._fields
        )

    def reversibility(self) -> Measure:
        what = "‖T(Tz) - z‖"
        failed, hopeful, chaotic = self._all.failed, self._all.hopeful, self._all.chaotic
        note = f"worst of {self._judged.sum()} starts" + counted(
            (failed.sum(), "more were rejected by a solver"),
            ((~hopeful & ~failed).sum(), "more diverged"),
            (chaotic.sum(), "more were too chaotic to judge"),
        )
        if self._judged.any():
            measure = judged(what, self.residuals.residual, self.residuals.threshold, note)
            is_enough = self._judged.sum() >= max(_LEAST_STARTS, chaotic.sum())
            if is_enough or measure.figure > measure.threshold:
                return measure
        return Measure(what, INCONCLUSIVE, note=note)

    def constraint(self) -> Measure:
        what = "distance from the manifold"
        distances = self._all.distance[self._all.hopeful]
        if not len(distances):
            return Measure(what, INCONCLUSIVE, note="every trajectory failed or diverged")
        return judged(
            what, distances, self._near_enough, "worst end of a trajectory, before it is put back"
        )


def against_tolerance(subject: Subject) -> list[Measure]:
    """The worst residual of some trips at several solver tolerances, or in double precision."""
    if not subject.is_rough:
        return []
    q, p = next(subject.starts(subject.sampler.affordable(0.03, 2, 64)))
    usual = _round_trips(subject, q, p)
    if subject.bench.tolerance:
        cases = {f"at the solver tolerance {x:.0e},": x for x in _TOLERANCES}
    else:
        cases = {"in double precision,": EPS}
    measures = []
    for what, tolerance in cases.items():
        with subject.solved_to(tolerance):
            there, *_, residual = _there_and_back(subject, q, p)
        counts = is_hopeful(there) & ~usual.chaotic
        thresholds = (_ROUNDINGS * EPS + tolerance) * usual.amplification
        measures.append(
            judged(what, residual[counts], thresholds[counts])
            if counts.any()
            else Measure(what, INCONCLUSIVE, note="every trip failed, diverged or was chaotic")
        )
    return measures
