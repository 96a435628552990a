"""Potentials in plain NumPy, on a group and in flat space. The forces are derived."""

import numpy as np

import gaugehmc as gh
from manifolds import SU, Euclidean

# One SU(3) matrix, with a fundamental and an adjoint term.
link = gh.Target(SU(3), lambda u: -np.trace(u).real - 0.2 * np.abs(np.trace(u)) ** 2)
trace = {"trace": lambda u: np.trace(u).real / 3}
print(gh.sample(link, draws=5000, chains=4, seed=1, observables=trace))

# A soft well and a stiff one, each on its own time scale.
wells = gh.Target(Euclidean(2), [lambda q: np.sum(q**4) / 4, lambda q: 50 * (q[0] - q[1]) ** 2])
method = gh.HMC(integrator=gh.nested("omf2", "leapfrog", steps=4))
run = gh.sample(wells, draws=5000, chains=4, seed=1, method=method)
print("<q0 q1> =", run.estimate(lambda q: q[0] * q[1]))
