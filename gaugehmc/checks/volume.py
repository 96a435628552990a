"""log |det DT| by centred differences, in the manifold's canonical coordinates."""

from __future__ import annotations

import numpy as np

from gaugehmc.checks.report import INCONCLUSIVE, Measure, judged
from gaugehmc.checks.sampler import Walk
from gaugehmc.checks.subject import Subject, counted, is_hopeful
from manifolds.tracing import Array

MAX_FREEDOMS = 1024
_SMALL_FREEDOMS = 600
_TOLERANCE = 1e-7
_TOO_COARSE = 1e-4
_STEP = 3e-5
# Of a centred difference at twice the step, then at the step itself.
_OFFSETS = np.array([2.0, -2.0, 1.0, -1.0])


def _displacements(basis: Array) -> Array:
    """Each vector of a basis (site, i, …) as a whole state that is zero at the other sites."""
    sites, dimension, *shape = basis.shape
    states = np.einsum("st,si...->sit...", np.eye(sites), basis)
    return states.reshape(sites * dimension, sites, *shape)


def _coefficients(basis: Array, states: Array) -> Array:
    """The components of states (n, site, …) along a basis (site, i, …), as (n, site·i)."""
    rows = basis.reshape(*basis.shape[:2], -1)
    overlaps = np.einsum("sik,nsk->sin", rows.conj(), states.reshape(*states.shape[:2], -1)).real
    return np.linalg.solve((rows.conj() @ rows.mT).real, overlaps).reshape(-1, len(states)).T


def log_determinant(
    subject: Subject, q: Array, p: Array, dt: float, steps: int
) -> tuple[float, float]:
    """At one start (site, …): log |det DT| less what the drifts reported, and its error.

    Both are NaN if a trajectory fails or diverges.
    """
    subject.bench.anchor(q[None])
    centre = subject.bench.propose(q[None], p[None], dt, steps)
    if not is_hopeful(centre)[0]:
        return np.nan, np.nan
    # The step size is the best guess at the scale on which the position matters.
    q_step = _STEP * min(abs(dt) * 10, max(abs(dt), 1.0))
    p_step = _STEP
    frame, end_frame = subject.manifold.frame(q), subject.manifold.frame(centre.q[0])
    dq, dp = q_step * _displacements(frame.positions), p_step * _displacements(frame.momenta)
    dq, dp = np.concatenate([dq, 0 * dq]), np.concatenate([0 * dp, dp])
    ends = []
    for offset in _OFFSETS:
        trip = subject.bench.propose(*subject.near(q + offset * dq, p + offset * dp), dt, steps)
        if not is_hopeful(trip).all():
            return np.nan, np.nan
        positions = _coefficients(end_frame.positions, trip.q - centre.q) / q_step
        momenta = _coefficients(end_frame.momenta, trip.p - centre.p) / p_step
        ends.append(np.hstack([positions, momenta]))
    coarse, fine = (ends[0] - ends[1]) / 4, (ends[2] - ends[3]) / 2
    plain = np.linalg.slogdet(fine).logabsdet
    extrapolated = np.linalg.slogdet((4 * fine - coarse) / 3).logabsdet
    return float(extrapolated - centre.log_jacobian[0]), float(abs(extrapolated - plain))


def _on_small_lattice(subject: Subject) -> tuple[Subject, str]:
    small, note = subject.sampler.shrunk(_SMALL_FREEDOMS)
    if not note:
        return subject, ""
    states = subject.states[np.arange(4) % len(subject.states)]
    start = small.cropped(states.reshape(4, *subject.sampler.model.state_shape))
    walk = Walk(small.model, small.request(4), start)
    walk.warm_up(small.method, 40)
    return Subject(small, walk.chains.points()), f"; {note}"


def check_volume(subject: Subject) -> Measure:
    subject, where = _on_small_lattice(subject)
    what = "|log det DT|"
    freedoms = subject.sampler.model.degrees_of_freedom
    if freedoms > MAX_FREEDOMS:
        return Measure(
            what, INCONCLUSIVE, note=f"not measured beyond {MAX_FREEDOMS} degrees of freedom"
        )
    most = 32 if freedoms < 100 else 3
    count = min(max(subject.sampler.affordable(0.3, 1, 10**9) // (8 * freedoms), 3), most)
    # Chaos ruins the differences over a long trajectory. One step then stands for them all.
    for steps in dict.fromkeys([subject.steps, 1]):
        starts = (start for q, p in subject.starts(count) for start in zip(q, p, strict=True))
        with subject.solved_to():
            found = [log_determinant(subject, *z, subject.dt, steps) for z in starts]
        values, errors = np.transpose(found)
        usable = errors < _TOO_COARSE
        if usable.sum() > count / 2 or (steps == 1 and usable.any()):
            break
    else:
        return Measure(what, INCONCLUSIVE, note="the differences did not settle at any start")
    values, errors = values[usable], errors[usable]
    note = f"worst of {usable.sum()} starts" + (", for one step" if steps < subject.steps else "")
    note += counted(((~usable).sum(), "more could not be measured")) + where
    thresholds = _TOLERANCE * np.sqrt(freedoms) + 20 * (errors + np.median(errors))
    return judged(what, np.abs(values), thresholds, note)
