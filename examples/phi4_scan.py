"""The two-dimensional φ⁴ field across its transition. Only the first run compiles."""

import numpy as np

import gaugehmc as gh

for mass_squared in (-0.6, -1.0, -1.4, -1.8):
    run = gh.sample(gh.Phi4((16, 16), mass_squared, coupling=6.0), draws=1500, chains=8, seed=1)
    print(f"m^2 = {mass_squared}: |phi| = {gh.estimate(np.abs(run.observables['phi']))}")
