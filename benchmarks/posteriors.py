"""Three posteriors, each as NumPy code that JAX can also trace: `xp` is either module.

All are in flat coordinates, so that any sampler can take them as they stand.
"""

import numpy as np

SCALES = np.geomspace(0.01, 1, 100)
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
HOURS = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
SUBJECTS = 12


def gaussian(q, xp=np):
    return xp.sum((q / SCALES) ** 2) / 2


def eight_schools(q, xp=np):
    """Non-centred, with μ ~ N(0, 5²) and τ ~ half-Cauchy(5)."""
    mu, log_tau, z = q[0], q[1], q[2:]
    tau = xp.exp(log_tau)
    prior = mu**2 / 50 + xp.log(1 + tau**2 / 25) - log_tau + xp.sum(z**2) / 2
    return prior + xp.sum(((mu + tau * z - EFFECTS) / ERRORS) ** 2) / 2


def concentration(logs, xp=np):
    """After an oral dose, from each subject's log absorption, elimination and volume."""
    rates = xp.exp(logs)
    ka, ke, volume = rates[:, :1], rates[:, 1:2], rates[:, 2:]
    return 4.5 * ka / (volume * (ka - ke)) * (xp.exp(-ke * HOURS) - xp.exp(-ka * HOURS))


TYPICAL = np.log([1.5, 0.08, 0.5])
_rng = np.random.default_rng(0)
OBSERVED = concentration(TYPICAL + [0.5, 0.25, 0.15] * _rng.normal(size=(SUBJECTS, 3)))
OBSERVED += 0.7 * _rng.normal(size=OBSERVED.shape)


def mixed_effects(q, xp=np):
    """Non-centred, on simulated data. The priors tell absorption from elimination."""
    mean, log_spread, log_noise, z = q[:3], q[3:6], q[6], q[7:].reshape(SUBJECTS, 3)
    spread = 0.3 * xp.exp(0.5 * log_spread)
    residuals = concentration(TYPICAL + 0.3 * mean + spread * z, xp) - OBSERVED
    return (
        xp.sum(q**2) / 2
        + xp.sum(residuals**2) * xp.exp(-2 * log_noise) / 2
        + OBSERVED.size * log_noise
    )


POSTERIORS = {
    "gaussian": (gaussian, 100),
    "schools": (eight_schools, 10),
    "mixed": (mixed_effects, 7 + 3 * SUBJECTS),
}
