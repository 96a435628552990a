"""`verify`, and the shorter check that `sample` makes of a drift or a map that it does not know."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gaugehmc.checks.energy import check_identity, check_order
from gaugehmc.checks.force import check_force
from gaugehmc.checks.observables import check_observables
from gaugehmc.checks.report import FAIL, Check, Measure, Report
from gaugehmc.checks.reversibility import RoundTrips
from gaugehmc.checks.subject import Sampler, Subject, Walk
from gaugehmc.checks.volume import check_volume
from gaugehmc.errors import InputError, finite_number, one_of
from gaugehmc.jit import Device, open_device
from gaugehmc.sampler.hmc import HMC, Outcome
from gaugehmc.sampler.model import Bench, Model, Observables, checked_arguments
from gaugehmc.sampler.own_map import OwnMap
from manifolds.euclidean import describe_mass
from manifolds.tracing import Array

CHECKS = ("force", "reversibility", "volume", "energy", "constraint", "observables")
_SMALL_FREEDOMS = 600


def _declare(sampler: Sampler, seed: int) -> dict[str, str]:
    method: Any = sampler.method
    manifold, jitter = sampler.manifold, method.jitter
    return {
        "target": f"{sampler.model}, with respect to the {manifold.measure} measure",
        "boundaries": sampler.model.boundaries,
        "momentum law": f"{manifold.momentum_law}, drawn afresh for each trajectory",
        "mass": describe_mass(manifold.mass).replace("mass=", ""),
        "scheme": f"{method.scheme_name}, with the {manifold.drift_info.name} drift",
        "step size": f"{method.length / method.steps:.4g}",
        "steps": str(method.steps),
        "randomisation": f"the step size is uniform within {jitter:.0%}" if jitter else "none",
        "seed": str(seed),
    }


def _is_lattice(model: Model) -> bool:
    return model.boundaries != "none"


def _on_small_lattice(subject: Subject) -> Subject:
    small, note = subject.sampler.shrunk(_SMALL_FREEDOMS)
    if not note:
        return subject
    walk = Walk(small.model, small.request(4), "hot")
    walk.warm_up(small.method, 40)
    return Subject(small, walk.chains.points(), note=note)


@np.errstate(all="ignore")
def verify(
    target: Model,
    method: HMC | None = None,
    *,
    seed: int | None = None,
    init: Any = None,
    observables: Observables | None = None,
    checks: Sequence[str] = CHECKS,
    effort: float = 1.0,
    device: str | Device = "cpu",
    threads: int | None = None,
) -> Report:
    """Measure whether a method samples a target exactly.

    Args:
        method: What it leaves out is tuned first. A drift or map that is biased is allowed here.
        observables: Compared along with the built-in ones and the coordinates.
        checks: Those to make; all by default.
        effort: Multiplies the starts and trajectories, for a check that came out inconclusive.

    The other arguments are those of `sample`.
    """
    method, observables, given_seed = checked_arguments(target, method, observables, seed)
    seed = int(np.random.default_rng().integers(2**53)) if given_seed is None else given_seed
    wanted = [
        one_of("check", name, CHECKS) for name in ([checks] if isinstance(checks, str) else checks)
    ]
    if not wanted or finite_number("effort", effort) <= 0:
        raise InputError("verify needs at least one check, and a positive effort")
    sampler = Sampler(
        target, method, open_device(device, threads), np.random.default_rng(seed), effort
    )
    if init is None and not target.manifold.is_connected and not _is_lattice(target):
        init = np.asarray(target.manifold.origin)

    # Chains in equilibrium supply the starts, and the energies.
    trajectories = sampler.affordable(0.3, 250, 64_000)
    chains = int(np.clip(trajectories // 250, 4 if sampler.numbers < 10**4 else 1, 64))
    walk = Walk(target, sampler.request(chains, observables=observables), init)
    method = walk.warm_up(method, None if trajectories > 1000 or _is_lattice(target) else 60)
    sampler = dataclasses.replace(sampler, method=method)
    draws = sampler.affordable(0.3, 250, 64_000) // chains + 1
    needs_draws = "energy" in wanted or not _is_lattice(target)
    batches = list(walk.batches(method, draws if needs_draws else 0))
    states = walk.chains.points()
    del walk
    visited = [
        batch.draws.reshape(-1, *states.shape[1:]) for batch in batches if batch.draws is not None
    ]
    subject = Subject(sampler, sampler.rng.permutation(np.concatenate([states, *visited])))
    trips = RoundTrips(subject) if {"reversibility", "constraint"} & set(wanted) else None

    def measures(name: str) -> Sequence[Measure]:
        if name == "force":
            return check_force(subject)
        if name == "volume":
            return [check_volume(_on_small_lattice(subject))]
        if name == "energy":
            outcome = Outcome(
                *map(np.concatenate, zip(*(batch.outcome for batch in batches), strict=True))
            )
            return [check_order(subject), check_identity(outcome)]
        if name == "observables":
            return check_observables(sampler, None if _is_lattice(target) else states, observables)
        assert trips is not None
        return [trips.reversibility() if name == "reversibility" else trips.constraint()]

    found = {name: Check(name, tuple(measures(name))) for name in CHECKS if name in wanted}
    return Report(_declare(sampler, seed), found, trips.residuals if trips else None)


class Gate:
    """Keeps `sample` from a method that would bias the chain."""

    _ADVICE = "gh.verify shows more, and HMC(allow_bias=True) samples all the same"

    def __init__(self, model: Model, method: HMC, device: Device, seed: int) -> None:
        info = model.manifold.drift_info
        if info.exact is False and not method.allow_bias:
            raise InputError(
                f"the {info.name!r} drift is not reversible, or changes volume, and so would bias "
                f"the chain: {self._ADVICE}"
            )
        is_unknown = info.exact is None or isinstance(method.integrator, OwnMap)
        self.must_measure = is_unknown and not method.allow_bias
        self._sampler = Sampler(model, method, device, np.random.default_rng(seed), effort=0.25)
        self._bench: Bench | None = None

    @np.errstate(all="ignore")
    def measure(self, method: HMC, states: Array) -> None:
        """Refuse a fixed method that is seen to be biased at these states."""
        subject = Subject(dataclasses.replace(self._sampler, method=method), states, self._bench)
        self._bench = subject.bench
        self._refuse("is not reversible", RoundTrips(subject).reversibility())
        self._refuse("changes volume", check_volume(_on_small_lattice(subject)))

    def _refuse(self, fault: str, found: Measure) -> None:
        if found.status == FAIL:
            raise InputError(
                f"the trajectory {fault}, which biases the chain ({found}): {self._ADVICE}"
            )
