"""The result of sampling, and its summary."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.analysis import diagnostics
from gaugehmc.analysis.estimates import Estimate, estimate
from gaugehmc.analysis.scales import SCALES, scale_series
from gaugehmc.errors import InputError, suggestion
from gaugehmc.lattice.gauge.heat_bath import HeatBath
from gaugehmc.sampler.hmc import HMC
from manifolds.protocol import Failure
from manifolds.tracing import Array


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """The kept draws. Observables and stats have the shape (chains, draws)."""

    settings: dict[str, Any]
    """As a run directory stores them."""
    method: HMC | HeatBath
    """As it was frozen after warm-up."""
    warmup: int
    planned: int
    """The draws that were asked for. A run that was stopped has fewer."""
    observables: dict[str, Array]
    stats: dict[str, Array]
    measurements: dict[str, Array]
    """Of shape (chains, measurements, …)."""
    terms: dict[str, Array]
    """On a lattice, samples (chains, sample, term) of each term's RMS "force" and its "seconds"."""
    draws: Array | None
    """Of shape (chains, draws, *point). A product has records of its parts, and a lattice none."""
    final: Array | None
    """The last state of each chain, which `init` accepts."""
    seconds: Array
    """The wall time of each update of all the chains."""

    @property
    def target(self) -> str:
        return self.settings["about"]["target"]

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def is_finished(self) -> bool:
        return len(self.seconds) >= self.planned

    @property
    def flow_reference(self) -> float | None:
        flows = (x for x in self.settings["measure"].values() if x["kind"] == "flow")
        return next((flow["reference"] for flow in flows), None)

    @functools.cached_property
    def series(self) -> dict[str, Array]:
        """Every real number that is observed or measured, or follows from those, by name."""
        measured = self.measurements
        found = {name: x for name, x in measured.items() if x.ndim == 2}
        if "wilson_loops" in measured:
            for r, t in np.ndindex(measured["wilson_loops"].shape[2:]):
                found[f"wilson_loop_{r + 1}x{t + 1}"] = measured["wilson_loops"][..., r, t]
        for name in ("energy_clover", "topological_charge"):
            if f"flow_{name}" in measured:
                found[f"flowed_{name}"] = measured[f"flow_{name}"][..., -1]
        if self.flow_reference and measured["flow_t"].size:
            times, curves = measured["flow_t"][0, 0], measured["flow_t2_energy"]
            scales = {x: scale_series(x, times, curves, self.flow_reference) for x in SCALES}
            found |= {name: x for name, x in scales.items() if x is not None}
        return self.observables | {n: x for n, x in found.items() if n not in self.observables}

    @property
    def charge(self) -> Array | None:
        """The topological charge, where it has been measured without its ultraviolet noise."""
        is_geometric = len(self.settings["about"].get("shape", ())) == 2
        return self.series.get(f"{'' if is_geometric else 'flowed_'}topological_charge")

    def estimate(self, name: str | Callable[[Array], Any]) -> Estimate:
        """The mean of one of the `series`, of a stat, or of a function of one draw."""
        if callable(name):
            if self.draws is None:
                raise InputError("a lattice run keeps no draws: give sample() the observable")
            return estimate([[np.squeeze(name(q)) for q in chain] for chain in self.draws])
        series = {**self.stats, **self.series}
        if name in SCALES and name not in series:
            raise InputError(f"{name} needs {self._lack_of_scale()}")
        if name not in series:
            raise InputError(f"this run has no observable {name!r}: {suggestion(name, series)}")
        return estimate(series[name])

    def _lack_of_scale(self) -> str:
        if "flow_t" not in self.measurements or not self.measurements["flow_t"].size:
            return "measurements of a Flow"
        if self.flow_reference is None:
            return "Flow(reference=...), for any theory but SU(N) in 4 dimensions"
        time, reached = self.measurements["flow_t"][0, 0, -1], self.measurements["flow_t2_energy"]
        return f"a longer flow: at t = {time:g}, t²⟨E⟩ is {reached[..., -1].mean():.3g}"

    @functools.cached_property
    def _estimates(self) -> dict[str, Estimate]:
        return {name: estimate(values) for name, values in self.series.items()}

    def summary(self) -> dict[str, Any]:
        """Plain numbers, as JSON has them: one that is not known or not finite is None."""
        chains, trajectories = self.stats["accepted"].shape

        def average(values: Array, how: Callable[..., Any] = np.mean) -> float | None:
            return float(how(values)) if trajectories else None

        return {
            "target": self.target,
            "seed": self.seed,
            "chains": chains,
            "warmup": self.warmup,
            "trajectories": trajectories,
            "finished": self.is_finished,
            "method": self.method.as_json(),
            "acceptance": average(self.stats["accepted"]),
            "divergent": int(self.stats["divergent"].sum()),
            "non_finite": int(self.stats["non_finite"].sum()),
            "failures": self._failures(),
            "seconds_per_trajectory": average(self.seconds, np.median),
            "forces_per_trajectory": average(self.stats["force_evaluations"]),
            "exp_minus_delta_h": _plain(self._exp_minus_delta_h()),
            "observables": {name: _plain(value) for name, value in self._estimates.items()},
            "terms": self._terms(),
            "warnings": self.warnings,
        }

    def _terms(self) -> list[dict[str, Any]]:
        method, names = self.method, self.settings["about"]["terms"]
        if not (
            isinstance(method, HMC) and method.steps and self.terms and self.terms["force"].size
        ):
            return []
        moves: Any = method.moves(len(names))
        return [
            {
                "name": name,
                "force": float(self.terms["force"][..., i].mean()),
                "forces_per_trajectory": moves.force_evaluations(method.steps, i),
                "seconds_per_force": float(np.median(self.terms["seconds"][..., i])),
            }
            for i, name in enumerate(names)
        ]

    def _exp_minus_delta_h(self) -> Estimate:
        with np.errstate(over="ignore"):
            ratio = np.exp(self.stats["log_jacobian"] - self.stats["delta_h"])
        # The identity holds among the proposals that were completed, so the others count as 1.
        return estimate(np.where(np.isfinite(self.stats["delta_h"]), ratio, 1.0))

    def _failures(self) -> dict[str, int]:
        return {kind.name.lower(): int(np.sum(self.stats["failure"] == kind)) for kind in Failure}

    @functools.cached_property
    def warnings(self) -> list[str]:
        if not len(self.seconds):
            return ["no draws have been kept yet"]
        is_biased = isinstance(self.method, HMC) and self.method.allow_bias
        found = ["allow_bias is on, so these may not be draws of the target"] * is_biased
        found += diagnostics.of_transitions(self.stats)
        for name in ("action", "flowed_energy_clover") if self.draws is None else ():
            if name in self.series:
                found += diagnostics.of_thermalisation(name, self.series[name])
        if self.charge is not None:
            found += diagnostics.of_topology(self.charge)
        return found + list(diagnostics.of_length(self.series, self._estimates))

    def overview(self) -> dict[str, str]:
        """How the run went, in words."""
        summary, method = self.summary(), self.method
        planned = "" if self.is_finished else f" of {self.planned}"
        heated = self.settings["thermalise"]
        rows = {
            "chains": f"{summary['chains']}, with seed {self.seed}",
            "trajectories": f"{summary['trajectories']}{planned}, after "
            + f"{heated} heat-bath updates and " * bool(heated)
            + f"{self.warmup} of warm-up",
        }
        if summary["trajectories"] and isinstance(method, HeatBath):
            rows["update"] = f"heat bath, and {method.overrelaxation} sweeps of over-relaxation"
            rows["cost"] = f"{summary['seconds_per_trajectory']:.3g} s an update"
        elif summary["trajectories"] and isinstance(method, HMC):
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
        return rows

    def results(self) -> dict[str, str]:
        """The estimates in words. Of the Wilson loops, only the square ones."""
        rows = {
            name: str(value)
            for name, value in self._estimates.items()
            if self.series[name].size and not re.fullmatch(r"wilson_loop_(\d+)x(?!\1$)\d+", name)
        }
        if self.flow_reference and self.measurements["flow_t"].size:
            rows |= {x: f"needs {self._lack_of_scale()}" for x in SCALES if x not in rows}
        return rows

    def __str__(self) -> str:
        table = [*self.overview().items(), *self.results().items()]
        table += [("warning", warning) for warning in self.warnings]
        width = max(len(label) for label, _ in table)
        return "\n".join([self.target, *(f"{label:{width}}  {text}" for label, text in table)])

    def __repr__(self) -> str:
        chains, draws = self.stats["accepted"].shape
        return f"<Run of {self.target}: {chains} × {draws} draws>"


def _plain(value: Estimate) -> dict[str, float | None]:
    return {key: x if math.isfinite(x) else None for key, x in dataclasses.asdict(value).items()}
