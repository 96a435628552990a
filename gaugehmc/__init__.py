"""Hamiltonian Monte Carlo on Lie groups and constrained spaces."""

from gaugehmc.analysis.estimates import Estimate, estimate
from gaugehmc.checks.report import Report
from gaugehmc.checks.verification import verify
from gaugehmc.errors import InputError
from gaugehmc.lattice.gauge import GaugeTheory
from gaugehmc.lattice.scalar import Phi4
from gaugehmc.lattice.site_field import FieldTheory
from gaugehmc.lattice.wilson import Wilson
from gaugehmc.run import Run
from gaugehmc.sampler.hmc import HMC
from gaugehmc.sampler.schemes import Scheme, nested
from gaugehmc.sampler.target import Target
from gaugehmc.sampling import sample
from gaugehmc.storage.directory import load
from manifolds.tracing import TraceError

__all__ = [
    "HMC",
    "Estimate",
    "FieldTheory",
    "GaugeTheory",
    "InputError",
    "Phi4",
    "Report",
    "Run",
    "Scheme",
    "Target",
    "TraceError",
    "Wilson",
    "estimate",
    "load",
    "nested",
    "sample",
    "verify",
]
