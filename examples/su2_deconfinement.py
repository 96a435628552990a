"""The deconfinement transition of SU(2) at N_t = 4, which is known to lie at β = 2.2986.

The transition is in the class of the three-dimensional Ising model. There ⟨L⁴⟩/⟨L²⟩², for the
Polyakov loop L on a periodic cube, is 1.6036 whatever the size. One run is reweighted to the β at
which it takes that value.
"""

import numpy as np
import scipy.optimize

import gaugehmc as gh
from manifolds import SU

BETA, CHAINS, ISING_RATIO = 2.3, 8, 1.6036

theory = gh.GaugeTheory((12, 12, 12, 4), SU(2), gh.Wilson(BETA))
run = gh.sample(theory, draws=1500, chains=CHAINS, seed=1, method=gh.HeatBath(), measure="polyakov")
loop, action = run.measurements["polyakov_re"], run.observables["action"]


def average(values, beta, chains=slice(None)):
    weights = np.exp((1 - beta / BETA) * (action[chains] - action.mean()))
    return np.average(values[chains], weights=weights)


def crossing(chains):
    def excess(beta):
        return average(loop**4, beta, chains) / average(loop**2, beta, chains) ** 2 - ISING_RATIO

    return scipy.optimize.brentq(excess, BETA - 0.02, BETA + 0.02)


for beta in (2.285, 2.3, 2.315):
    print(f"β = {beta:.3f}: ⟨|L|⟩ = {average(abs(loop), beta):.4f}")
jackknife = [crossing(np.arange(CHAINS) != left_out) for left_out in range(CHAINS)]
beta_c, error = crossing(slice(None)), np.std(jackknife) * np.sqrt(CHAINS - 1)
print(f"β_c = {beta_c:.4f} ± {error:.4f}, against the known 2.2986")
