"""Exponential and geodesic drifts beside projections: what each does to reversibility and volume.

python examples/projection_vs_exponential.py [FIGURE.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import gaugehmc as gh
from manifolds import SU, Sphere

STEP_SIZES = np.array([0.01, 0.04, 0.16])
SU3_DRIFTS = [
    "exponential",
    "polar",
    "cayley",
    "gram-schmidt-rows",
    "gram-schmidt-columns",
    "project",
]
SPACES = {f"SU(3), {drift}": SU(3, drift) for drift in SU3_DRIFTS}
SPACES |= {
    f"sphere, {drift}": Sphere(3, drift) for drift in ("geodesic", "project-rescale", "project")
}


def defects(space, step_size):
    """The worst ‖T(Tz) - z‖ and |log det DT| of a single drift, and whether each check passed."""
    method = gh.HMC(integrator="leapfrog", steps=1, length=step_size)
    free = gh.Target(space, lambda q: 0.0)
    report = gh.verify(free, method, seed=1, checks=["reversibility", "volume"], effort=0.25)
    return [(check.figure, check.passed) for check in report.checks.values()]


figure = Figure(figsize=(10, 4), layout="constrained")
panels = figure.subplots(1, 2, sharey=True)
print(f"{'one drift':32}{'reversibility':24}volume")
for name, space in SPACES.items():
    results, row = np.array([defects(space, size) for size in STEP_SIZES]), f"{name:32}"
    for panel, (sizes, passed) in zip(panels, results.transpose(1, 2, 0), strict=True):
        panel.loglog(STEP_SIZES, sizes, "o-" if "SU" in name else "s--", label=name, markersize=4)
        order = np.log(sizes[1] / sizes[0]) / np.log(STEP_SIZES[1] / STEP_SIZES[0])
        row += f"{f'exact, to {sizes.max():.0e}' if passed.all() else f'order ε^{order:.1f}':24}"
    print(row.rstrip())

print("\nOne SU(3) link with density exp(Re tr U), by 3 steps of 0.5. Exact: 0.2031, and 0.")
method = gh.HMC(integrator="leapfrog", steps=3, length=1.5, allow_bias=True)
observables = {
    "Re tr U/3": lambda u: np.trace(u).real / 3,
    "Re(U11 - U33)": lambda u: (u[0, 0] - u[2, 2]).real,
}
for drift in ("exponential", "polar", "gram-schmidt-rows", "project"):
    link = gh.Target(SU(3, drift), lambda u: -np.trace(u).real)
    run = gh.sample(link, draws=10_000, chains=16, seed=1, method=method, observables=observables)
    estimates = {name: run.estimate(name) for name in observables}
    print(f"{drift:20}", *(f"{k} = {e.mean:7.4f} ± {e.error:.4f}  " for k, e in estimates.items()))

panels[0].set(xlabel="step size ε", ylabel="worst defect of one drift", title="‖T(Tz) − z‖")
panels[1].set(xlabel="step size ε", title="|log det DT|")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "projection_vs_exponential.png", dpi=100)
