"""SU(2) with a Higgs doublet, on either side of its transition:

S = S_Wilson + Σₓ [φ†φ + λ(φ†φ - 1)² - 2κ Σ_μ Re φ(x)† U_μ(x) φ(x+μ)].
"""

import numpy as np

import gaugehmc as gh
from manifolds import SU, Euclidean


def doublet(phi):
    return phi[:2] + 1j * phi[2:]


def hopping(phi, link, phi_ahead):
    return np.vdot(doublet(phi), link @ doublet(phi_ahead)).real


def potential(phi):
    return phi @ phi + 0.5 * (phi @ phi - 1) ** 2


hops = gh.Loops(hopping, "phi", "mu", "phi@mu")
observables = {"hopping": hops, "length": gh.Loops(lambda phi: phi @ phi, "phi")}
for kappa in (0.2, 0.35):
    action = gh.Wilson(beta=2.25) + gh.Loops(potential, "phi") - 2 * kappa * hops
    theory = gh.GaugeTheory((6, 6, 6, 6), SU(2), action, site_fields={"phi": Euclidean(4)})
    run = gh.sample(theory, draws=500, seed=1, observables=observables)
    for name in ("plaquette", *observables):
        print(f"κ = {kappa}: {name} {run.estimate(name)}")
