"""One sampler, with nothing set by hand, against exact answers on three kinds of space.

It saves the figure under the name given, or as three_spaces.png.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import special, stats

import gaugehmc as gh
from manifolds import SU, Euclidean, Implicit

figure = Figure(figsize=(10, 2.6), layout="constrained")
flat, gauge, surface = figure.subplots(1, 3)


def compare(panel, draws, limits, density):
    heights, edges = np.histogram(draws, 40, limits)
    panel.stairs(heights / draws.size / np.diff(edges), edges, fill=True, color="C0", alpha=0.6)
    x = np.linspace(*limits, 200)
    panel.plot(x, density(x), "k", linewidth=1)


def exact_plaquette(beta):
    """Of SU(3) on a large 2-d lattice: d/dβ log Σ_q det I_{i-j+q}(β/3)."""
    orders = np.arange(-12, 13)[:, None, None] + np.arange(3)[:, None] - np.arange(3)
    above, below = (np.linalg.det(special.iv(orders, (beta + h) / 3)).sum() for h in (1e-4, -1e-4))
    return np.log(above / below) / 2e-4


# q₀ is normal, and q₁ is normal about q₀²/2.
banana = gh.Target(Euclidean(2), lambda q: (q[0] ** 2 + (q[1] - q[0] ** 2 / 2) ** 2) / 2)
run = gh.sample(banana, draws=10_000, chains=16, seed=1)
nodes, weights = special.roots_hermitenorm(100)
compare(
    flat,
    run.draws[..., 1],
    (-3, 6),
    lambda x: stats.norm.pdf(x[:, None] - nodes**2 / 2) @ weights / weights.sum(),
)
flat.set(title="a curved density in R²", xlabel="q₁", ylabel="density")
print(f"banana: <q[1]> = {run.estimate('q[1]')}, exact 0.5")

for beta in (2.0, 4.0, 6.0, 9.0, 12.0, 16.0, 20.0):
    theory = gh.GaugeTheory((16, 16), SU(3), gh.Wilson(beta))
    plaquette = gh.sample(theory, draws=1000, seed=1).estimate("plaquette")
    points = gauge.errorbar(beta, plaquette.mean, plaquette.error, fmt="o", color="C0")
    print(f"SU(3), beta {beta}: {plaquette}, exact {exact_plaquette(beta):.5f}")
betas = np.linspace(0, 21, 100)
(line,) = gauge.plot(betas, [exact_plaquette(beta) for beta in betas], "k", linewidth=1)
gauge.set(title="SU(3) gauge theory on 16²", xlabel="β", ylabel="plaquette")
gauge.legend([points, line], ["gaugehmc", "exact"], frameon=False, loc="lower right")

torus = Implicit(
    lambda q: (np.hypot(q[0], q[1]) - 1) ** 2 + q[2] ** 2 - 0.25,
    start=[1.5, 0.0, 0.0],
    measure="surface",
)
q = gh.sample(gh.Target(torus, lambda q: 0.0), draws=10_000, chains=16, seed=1).draws
phi = np.arctan2(q[..., 2], np.hypot(q[..., 0], q[..., 1]) - 1)
compare(surface, phi, (-np.pi, np.pi), lambda x: (1 + np.cos(x) / 2) / (2 * np.pi))
surface.set(
    title="a torus, given by its equation", xlabel="angle around the tube", ylabel="density"
)
print(f"torus: <cos phi> = {gh.estimate(np.cos(phi))}, exact 0.25")

figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "three_spaces.png", dpi=100)
