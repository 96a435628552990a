"""Logistic regression on 100,000 simulated rows. The sum over them stays a loop when compiled."""

import numpy as np

import gaugehmc as gh
from manifolds import Euclidean

rng = np.random.default_rng(0)
truth = np.linspace(-1, 1, 10)
X = rng.normal(size=(100_000, len(truth)))
y = np.where(rng.logistic(size=len(X)) < X @ truth, 1.0, -1.0)


def potential(beta):
    """Minus the log posterior, with the prior N(0, 2.5²) on each coefficient."""
    return np.sum(np.logaddexp(0, -y * (X @ beta))) + np.sum((beta / 2.5) ** 2) / 2


run = gh.sample(gh.Target(Euclidean(len(truth)), potential), draws=500, chains=4, seed=1)
for i, value in enumerate(truth):
    mean, spread = run.estimate(lambda beta, i=i: beta[i]), run.draws[..., i].std()
    print(f"beta[{i}]: true {value:+.3f}, posterior sd {spread:.4f}, mean {mean}")
