"""Bayesian PCA, with the principal axes as a point of the Stiefel manifold."""

import numpy as np

import gaugehmc as gh
from manifolds import Positive, Product, Stiefel

ROWS, COLUMNS, RANK = 200, 8, 2
rng = np.random.default_rng(0)
true_axes = np.linalg.qr(rng.normal(size=(COLUMNS, RANK)))[0]
data = rng.normal(size=(ROWS, RANK)) * [3.0, 1.5] @ true_axes.T
data += 0.5 * rng.normal(size=data.shape)
scatter = data.T @ data


def potential(q):
    """Rows are normal, with covariance W diag(signal) Wᵀ + noise. The gaps order the signal."""
    total = np.cumsum(q.gaps[::-1])[::-1] + q.noise
    along = np.einsum("ik,ij,jk->k", q.axes, scatter, q.axes)
    log_det = np.sum(np.log(total)) + (COLUMNS - RANK) * np.log(q.noise)
    misfit = np.sum(along / total) + (np.trace(scatter) - np.sum(along)) / q.noise
    return (ROWS * log_det + misfit) / 2 + (np.sum(q.gaps) + q.noise) / 10


space = Product(axes=Stiefel(COLUMNS, RANK), gaps=Positive(RANK), noise=Positive())
run = gh.sample(gh.Target(space, potential), draws=2000, seed=1)

print("noise variance, simulated with 0.25:", run.estimate("noise"))
for k in range(RANK):
    # An axis has no sign.
    overlap = np.abs(run.draws["axes"][..., k] @ true_axes[:, k])
    print(f"overlap of axis {k} with the true one:", gh.estimate(overlap))
print(*(f"warning: {text}" for text in run.warnings), sep="\n")
