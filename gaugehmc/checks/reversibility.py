"""Whether the proposal T undoes itself, and whether it stays on the manifold."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gaugehmc.checks.report import INCONCLUSIVE, Measure, Residuals, judged
from gaugehmc.checks.subject import EPS, Subject, counted, is_hopeful, largest, per_state
from manifolds.tracing import Array

# The return trip is repeated from a start moved by this much, to see how it amplifies an error.
_NUDGE = 1e-10
_ROUNDINGS = 1000
# Where the nudge grows this large, growth is no longer linear and the level is not known.
_SATURATED = 1e-3
_ON_MANIFOLD = 1e-10
_LEAST_STARTS = 4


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


def _round_trips(subject: Subject, q: Array, p: Array) -> _Returns:
    there = subject.propose(q, p)
    hopeful = is_hopeful(there)
    # The others do not count, and a user's code should not have to cope with where they ended.
    q1, p1 = (np.where(per_state(hopeful, q), a, b) for a, b in ((there.q, q), (there.p, p)))
    back = subject.propose(q1, p1)
    residual = np.where(back.failure == 0, largest(back.q - q, back.p - p), np.inf)

    q_size, p_size = largest(q, q1), largest(p, p1)
    size = np.maximum(q_size, p_size)

    def response(nudge: float) -> Array:
        direction = subject.momenta(q1)
        q2 = q1 + per_state(nudge * q_size, q) * subject.sampler.normal_like(q)
        p2 = p1 + per_state(nudge * p_size / largest(direction), q) * direction
        nudged = subject.propose(*subject.near(q2, p2))
        return largest(nudged.q - back.q, nudged.p - back.p) / size

    # Among few degrees of freedom, one random nudge may miss the direction that grows.
    tries = 3 if q[0].size < 1000 else 1
    growth = np.fmax.reduce([response(_NUDGE) / _NUDGE for _ in range(tries)])
    # Cancellations between the ends make coarser roundings, which a nudge of the last bits redraws.
    growth = np.fmax.reduce([growth, *(response(4 * EPS) / (10 * EPS) for _ in range(tries - 1))])
    # Noise would pass for growth, but unlike growth it shows when the very same trip is repeated.
    again = subject.propose(q1, p1)
    growth = np.where(largest(again.q - back.q, again.p - back.p) > 0, 1.0, np.fmax(growth, 1.0))
    moves = subject.steps * subject.sampler.moves.forces_per_step
    # A constraint with cancellations rounds more coarsely, which shows in the points' own distance.
    blur = largest(subject.manifold.distance(q)).max()
    return _Returns(
        residual=residual,
        threshold=_ROUNDINGS * np.maximum(EPS * size, blur) * growth * np.sqrt(moves),
        delta_h=there.delta_h,
        iterations=there.iterations,
        field_norm=np.linalg.norm(q.reshape(len(q), -1), axis=1),
        failed=there.failure != 0,
        hopeful=hopeful,
        chaotic=hopeful & (growth * _NUDGE > _SATURATED),
        distance=largest(subject.manifold.distance(there.unprojected))
        / np.maximum(q_size, max(1.0, 100 * blur / _ON_MANIFOLD)),
    )


class RoundTrips:
    """From many starts, since a rare large residual can decide a bias."""

    def __init__(self, subject: Subject) -> None:
        count = subject.sampler.affordable(0.1, 2 * _LEAST_STARTS, 4096)
        pieces = [_round_trips(subject, q, p) for q, p in subject.starts(count)]
        self._all = _Returns(*map(np.concatenate, zip(*pieces, strict=True)))
        self._judged = self._all.hopeful & ~self._all.chaotic
        self.residuals = Residuals(*(values[self._judged] for values in self._all[:5]))

    def reversibility(self) -> Measure:
        what, (*_, failed, hopeful, chaotic, _) = "‖T(Tz) - z‖", self._all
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
        what, distances = "distance from the manifold", self._all.distance[self._all.hopeful]
        if not len(distances):
            return Measure(what, INCONCLUSIVE, note="every trajectory failed or diverged")
        return judged(
            what, distances, _ON_MANIFOLD, "worst end of a trajectory, before it is put back"
        )
