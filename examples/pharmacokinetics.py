"""A nonlinear mixed-effects model: one compartment, an oral dose, and simulated patients."""

import numpy as np

import gaugehmc as gh
from manifolds import Positive, Product, Real

DOSE, PATIENTS = 320.0, 12
HOURS = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
NAMES = ("absorption rate", "clearance", "volume")


def concentration(individual):
    absorption, clearance, volume = individual.T[..., None]
    elimination = clearance / volume
    decay = np.exp(-elimination * HOURS) - np.exp(-absorption * HOURS)
    return DOSE / volume * absorption / (absorption - elimination) * decay


rng = np.random.default_rng(0)
truth = np.array([1.5, 2.8, 32.0])
patients = truth * np.exp([0.5, 0.25, 0.15] * rng.normal(size=(PATIENTS, 3)))
observed = concentration(patients) + 0.7 * rng.normal(size=(PATIENTS, len(HOURS)))
guess = np.array([1.0, 3.0, 30.0])


def potential(q):
    """Log-normal priors. Patients vary about the typical values, in the non-centred form."""
    misfit = concentration(q.typical * np.exp(q.spread * q.patients)) - observed
    scales = np.concatenate([q.typical / guess, q.spread / 0.3])
    prior = np.sum(2 * np.log(scales) ** 2 + np.log(scales)) + np.sum(q.patients**2) / 2
    return prior + np.sum(misfit**2) / (2 * q.noise**2) + (observed.size + 1) * np.log(q.noise)


space = Product(
    typical=Positive(3), spread=Positive(3), noise=Positive(), patients=Real(PATIENTS, 3)
)
# Swapping absorption and elimination fits as well, so the chains start on the right side of that.
start = {"typical": guess, "spread": [0.3] * 3, "noise": 1.0, "patients": np.zeros((PATIENTS, 3))}
run = gh.sample(gh.Target(space, potential), draws=1000, chains=4, seed=1, init=start)

for i, name in enumerate(NAMES):
    row = run.convergence[f"typical[{i}]"]
    print(f"{name}: {row.mean:.2f} ± {row.sd:.2f}, simulated with {truth[i]}")
print(*(f"warning: {text}" for text in run.warnings), sep="\n")
