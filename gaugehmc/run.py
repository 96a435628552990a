"""The result of sampling, and its summary."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.analysis.estimates import Estimate, estimate
from gaugehmc.errors import InputError, suggestion
from gaugehmc.sampler.hmc import HMC
from manifolds.protocol import Failure
from manifolds.tracing import Array

_MIN_ESS = 50
_LOW_ACCEPTANCE = 0.3
_MANY_FAILURES = 0.05


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """The kept draws. Observables and stats have the shape (chains, draws)."""

    target: str
    method: HMC
    """As it was frozen after warm-up."""
    seed: int
    warmup: int
    observables: dict[str, Array]
    stats: dict[str, Array]
    draws: Array | None
    """Of shape (chains, draws, *point). A product has records of its parts, and a lattice none."""
    final: Array | None
    """The last state of each chain, which `init` accepts."""
    seconds: Array
    """The wall time of each update of all the chains."""

    def estimate(self, name: str | Callable[[Array], Any]) -> Estimate:
        """The mean of an observable, of a stat, or of a function of one draw."""
        if callable(name):
            if self.draws is None:
                raise InputError("a lattice run keeps no draws: give sample() the observable")
            return estimate([[np.squeeze(name(q)) for q in chain] for chain in self.draws])
        series = {**self.stats, **self.observables}
        if name not in series:
            raise InputError(f"this run has no observable {name!r}: {suggestion(name, series)}")
        return estimate(series[name])

    def summary(self) -> dict[str, Any]:
        """Plain numbers, as JSON has them: one that is not known or not finite is None."""
        chains, trajectories = self.stats["accepted"].shape
        estimates = {name: self.estimate(name) for name in self.observables}

        def average(values: Array, how: Callable[..., Any] = np.mean) -> float | None:
            return float(how(values)) if trajectories else None

        return {
            "target": self.target,
            "seed": self.seed,
            "chains": chains,
            "warmup": self.warmup,
            "trajectories": trajectories,
            "method": self.method.as_json(),
            "acceptance": average(self.stats["accepted"]),
            "divergent": int(self.stats["divergent"].sum()),
            "non_finite": int(self.stats["non_finite"].sum()),
            "failures": self._failures(),
            "seconds_per_trajectory": average(self.seconds, np.median),
            "forces_per_trajectory": average(self.stats["force_evaluations"]),
            "exp_minus_delta_h": _plain(self._exp_minus_delta_h()),
            "observables": {name: _plain(value) for name, value in estimates.items()},
            "warnings": self._warnings(estimates),
        }

    def _exp_minus_delta_h(self) -> Estimate:
        with np.errstate(over="ignore"):
            ratio = np.exp(self.stats["log_jacobian"] - self.stats["delta_h"])
        # The identity holds among the proposals that were completed, so the others count as 1.
        return estimate(np.where(np.isfinite(self.stats["delta_h"]), ratio, 1.0))

    def _failures(self) -> dict[str, int]:
        return {kind.name.lower(): int(np.sum(self.stats["failure"] == kind)) for kind in Failure}

    def _warnings(self, estimates: dict[str, Estimate]) -> list[str]:
        accepted, divergent = self.stats["accepted"], self.stats["divergent"]
        if not accepted.size:
            return ["no draws have been kept yet"]
        found = [
            "allow_bias is on, so these may not be draws of the target"
        ] * self.method.allow_bias
        if (lowest := accepted.mean(axis=1).min()) < _LOW_ACCEPTANCE:
            found.append(
                f"a chain accepted only {lowest:.0%} of its proposals: "
                "take more steps or a longer warm-up, or leave both to be tuned"
            )
        if divergent.any():
            found.append(
                f"{divergent.sum()} of {divergent.size} trajectories diverged and were rejected "
                f"({self.stats['non_finite'].sum()} met a value that was not finite)"
            )
        failure = self.stats["failure"]
        if (unsolved := np.mean((failure > 0) & (failure < Failure.OTHER))) > _MANY_FAILURES:
            found.append(
                f"the solver failed in {unsolved:.0%} of the trajectories, so the chains may never "
                "pass where the surface curves most: take more steps, or leave them to be tuned"
            )
        is_constant = {name: np.ptp(values) == 0 for name, values in self.observables.items()}
        doubtful = [n for n, e in estimates.items() if not (e.ess >= _MIN_ESS or is_constant[n])]
        if doubtful:
            found.append(
                f"the error of {', '.join(doubtful)} is not reliable, with under {_MIN_ESS} "
                "independent draws: the run is too short, or not thermalised"
            )
        return found

    def __str__(self) -> str:
        summary, method = self.summary(), self.method
        rows = {
            "chains": f"{summary['chains']}, with seed {self.seed}",
            "trajectories": f"{summary['trajectories']}, after {self.warmup} of warm-up",
        }
        if summary["trajectories"]:
            name = method.scheme_name
            jitter = f" ± {method.jitter:.0%}" if method.jitter else ""
            rows |= {
                "integrator": f"{name}, {method.steps} steps, length {method.length:.4g}{jitter}",
                "cost": f"{summary['forces_per_trajectory']:.0f} forces and "
                f"{summary['seconds_per_trajectory']:.3g} s a trajectory",
                "acceptance": f"{summary['acceptance']:.3f}",
                "exp(-ΔH)": str(self._exp_minus_delta_h()),
            }
        if failures := [
            f"{n} {kind.replace('_', ' ')}" for kind, n in self._failures().items() if n
        ]:
            rows["failed drifts"] = ", ".join(failures)
        table = list(rows.items())
        if summary["trajectories"]:
            table += [(name, str(self.estimate(name))) for name in self.observables]
        table += [("warning", warning) for warning in summary["warnings"]]
        width = max(len(label) for label, _ in table)
        return "\n".join([self.target, *(f"{label:{width}}  {text}" for label, text in table)])

    def __repr__(self) -> str:
        chains, draws = self.stats["accepted"].shape
        return f"<Run of {self.target}: {chains} × {draws} draws>"


def _plain(value: Estimate) -> dict[str, float | None]:
    return {key: x if math.isfinite(x) else None for key, x in dataclasses.asdict(value).items()}
