"""Potentials as a newcomer writes them, against NumPy and finite differences."""

import numpy as np
import pytest
from helpers import map_kernel
from scipy import special

import gaugehmc as gh
from gaugehmc.jit.cpu import Cpu
from manifolds import Euclidean
from manifolds.tracing import (
    Function,
    Spec,
    faithful,
    log_softmax,
    logsumexp,
    value_and_grad,
)

N = 3000
_rng = np.random.default_rng(11)
X = _rng.normal(size=(N, 3))
y = X @ [0.5, -1.0, 0.2] + _rng.normal(size=N)
t = _rng.uniform(0.1, 5, N)
success = y > 0
counts = _rng.poisson(3.0, N)
group, rater, label = _rng.integers(0, 12, N), _rng.integers(0, 5, N), _rng.integers(0, 3, N)
A = _rng.normal(size=(4, 4))

DENSITIES = {}


def density(size):
    def register(function):
        DENSITIES[function.__name__] = (function, size)
        return function

    return register


@density(5)
def linear_regression(q):
    intercept, beta, sigma = q[0], q[1:4], np.exp(q[4])
    residual = y - intercept - X @ beta
    return residual @ residual / (2 * sigma**2) + N * np.log(sigma)


@density(3)
def logistic_regression(beta):
    return np.sum(np.logaddexp(0, -(2 * success - 1) * (X @ beta))) + beta @ beta / 2


@density(3)
def logistic_by_probabilities(beta):
    p = special.expit(np.dot(X, beta))
    return -np.sum(success * np.log(p) + (1 - success) * np.log1p(-p))


@density(3)
def poisson_regression(beta):
    rate = np.exp(beta @ X.T)
    return -(special.xlogy(counts, rate) - rate - special.gammaln(counts + 1)).sum()


@density(3)
def probit_regression(beta):
    eta = np.einsum("ij,j->i", X, beta)
    return -np.where(success, special.log_ndtr(eta), np.log(special.ndtr(-eta))).sum()


@density(9)
def softmax_regression(q):
    return -np.sum(np.eye(3)[label] * log_softmax(X @ q.reshape(3, 3), axis=1))


@density(9)
def softmax_by_indexing(q):
    scores = X @ q.reshape(3, 3)
    return np.sum(logsumexp(scores, axis=1) - scores[np.arange(N), label])


@density(3)
def student_t(q):
    mu, sigma, nu = q[0], np.exp(q[1]), 2 + np.exp(q[2])
    constant = special.gammaln((nu + 1) / 2) - special.gammaln(nu / 2) - np.log(nu * np.pi) / 2
    return -np.sum(constant - np.log(sigma) - (nu + 1) / 2 * np.log1p(((y - mu) / sigma) ** 2 / nu))


@density(10)
def eight_schools(q):
    effects, errors = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
    mu, tau, z = q[0], np.exp(q[1]), q[2:]
    misfit = (effects - (mu + tau * z)) / errors
    return (misfit @ misfit + z @ z + (mu / 5) ** 2) / 2 + np.log1p((tau / 5) ** 2) - q[1]


@density(19)
def crossed_effects(q):
    alpha, gamma, slope, tau = q[:12], q[12:17], q[17], np.exp(q[18])
    mu = tau * alpha[group]
    mu += gamma[rater] + slope * X[:, 0]
    return np.sum((y - mu) ** 2) / 2 + np.sum(alpha**2) / 2 + np.sum(gamma**2) / 2


@density(36)
def varying_slopes(q):
    beta = q.reshape(12, 3)
    return np.mean((y - np.sum(X * beta[group], axis=1)) ** 2) + beta.var(axis=0).sum()


@density(12)
def bradley_terry(skill):
    return -special.log_expit(skill[group] - skill[rater]).sum()


@density(9)
def gaussian_mixture(q):
    mu, sigma, log_weights = q[:3], np.exp(q[3:6]), log_softmax(q[6:])
    parts = log_weights - np.log(sigma) - ((y[:, None] - mu) / sigma) ** 2 / 2
    return -np.logaddexp.reduce(parts, axis=1).sum()


@density(3)
def gaussian_process(q):
    scale, length, noise = np.exp(q)
    kernel = scale * np.exp(-(np.subtract.outer(t[:7], t[:7]) ** 2) / length) + noise * np.eye(7)
    factor = np.linalg.cholesky(kernel)
    white = np.linalg.solve(factor, y[:7])
    return white @ white / 2 + np.log(np.diag(factor)).sum()


@density(9)
def multivariate_normal(q):
    factor = np.zeros((3, 3), like=q)
    factor[np.tril_indices(3, -1)] = q[:3]
    np.fill_diagonal(factor, np.exp(q[3:6]))
    centred = X - q[6:]
    white = np.linalg.solve(factor @ factor.T, centred.T)
    return np.sum(centred.T * white) / 2 + N * q[3:6].sum()


@density(16)
def wishart(q):
    root = q.reshape(4, 4) + A
    sigma = root @ root.T + np.eye(4)
    return np.trace(np.linalg.inv(sigma) @ A @ A.T) / 2 + 3 * np.linalg.slogdet(sigma)[1]


@density(3)
def lkj(q):
    a, b, c = np.tanh(q) / 2
    return -2 * np.log(np.linalg.det(np.array([[1, a, b], [a, 1, c], [b, c, 1]], like=q)))


@density(2)
def beta_binomial(q):
    a, b = np.exp(np.array([q[0], q[1]]))
    return -np.sum(special.betaln(counts + a, 20 - counts + b) - special.betaln(a, b))


@density(4)
def negative_binomial(q):
    mu, r = np.exp(X @ q[:3]), np.exp(q[3])
    choices = special.gammaln(counts + r) - special.gammaln(r)
    return -np.sum(choices + r * np.log(r / (r + mu)) + counts * np.log(mu / (r + mu)))


@density(4)
def censored(q):
    z = (np.minimum(y, 1) - X @ q[:3]) / np.exp(q[3])
    return np.sum(z[y < 1] ** 2 / 2 + q[3]) - np.sum(np.log(special.erfc(z[y >= 1] / 2**0.5) / 2))


@density(2)
def weibull(q):
    shape, scale = np.exp(q)
    return -np.sum(np.log(shape / scale) + (shape - 1) * np.log(t / scale) - (t / scale) ** shape)


@density(4)
def autoregressive_errors(q):
    residual = y - X @ q[:3]
    return np.sum((residual[1:] - np.tanh(q[3]) * residual[:-1]) ** 2) / 2 + residual[0] ** 2


@density(42)
def stochastic_volatility(q):
    mu, phi, h = q[0], np.tanh(q[1]), q[2:]
    prior = np.sum((h[1:] - mu - phi * (h[:-1] - mu)) ** 2)
    return (prior + np.sum(h + (y[:40] - mu) ** 2 * np.exp(-h))) / 2


@density(2)
def von_mises(q):
    kappa = np.exp(q[1])
    return N * np.log(special.i0(kappa)) - kappa * np.cos(t - q[0]).sum()


@density(4)
def bingham(q):
    x = q / np.linalg.norm(q)
    return -x @ (A + A.T) @ x


@density(8)
def matrix_von_mises_fisher(q):
    return -np.trace(A[:, :2].T @ q.reshape(4, 2))


@density(8)
def complex_determinant(q):
    u = (q[:4] + 1j * q[4:]).reshape(2, 2)
    return np.trace(u.conj().T @ u).real - np.log(np.abs(np.linalg.det(np.eye(2) + u)) ** 2)


@density(3)
def complex_signal(q):
    return np.sum(np.abs(X[:, 0] + 1j * X[:, 1] - (q[0] + 1j * q[1]) * np.exp(1j * q[2] * t)) ** 2)


@density(6)
def rosenbrock(q):
    return sum(100 * (q[i + 1] - q[i] ** 2) ** 2 + (1 - q[i]) ** 2 for i in range(5))


@density(6)
def funnel(q):
    return q[0] ** 2 / 18 + np.sum(q[1:] ** 2) * np.exp(-q[0]) / 2 + 2.5 * q[0]


@density(3)
def pharmacokinetic(q):
    elimination, volume = np.exp(q[:2])
    absorption = elimination + np.exp(q[2])
    level = (np.exp(-elimination * t) - np.exp(-absorption * t)) / volume
    return np.sum((y - np.log(level * absorption / (absorption - elimination))) ** 2) / 2


@density(4)
def polynomial_with_huber_loss(q):
    miss = np.abs(y - np.polyval(q, X[:, 0]))
    return np.where(miss < 1, miss**2 / 2, miss - 0.5).mean()


def packed(function):
    def both(q):
        value, gradient = value_and_grad(function)(q)
        return np.concatenate([value[None], gradient])

    return both


def check(name, run):
    function, size = DENSITIES[name]
    points = np.random.default_rng(3).normal(size=(3, size)) / 2
    traced = faithful(function, points[0]).inlined()
    # Even one operation for each row would be more than this.
    assert traced.subroutine.size < N
    result = run(packed(traced), points, size)
    np.testing.assert_allclose(result[:, 0], [function(q) for q in points], rtol=1e-11)
    for q, gradient in zip(points, result[:, 1:], strict=True):
        differences = [(function(q + h) - function(q - h)) / 2e-6 for h in 1e-6 * np.eye(size)]
        np.testing.assert_allclose(gradient, differences, atol=1e-6 * np.abs(differences).max())


@pytest.mark.parametrize("name", DENSITIES)
def test_value_and_gradient_on_arrays(name):
    check(name, lambda f, points, size: Function(f, Spec((size,)))(points))


@pytest.mark.parametrize("name", DENSITIES)
def test_value_and_gradient_in_a_kernel(name):
    check(name, lambda f, points, size: map_kernel("cpu", f, points, size + 1))


@pytest.mark.parametrize(
    "name",
    [
        "autoregressive_errors",
        "crossed_effects",
        "gaussian_process",
        "negative_binomial",
        "stochastic_volatility",
        "varying_slopes",
    ],
)
def test_value_and_gradient_have_the_same_bits_however_the_lanes_are_shared_out(name):
    function, size = DENSITIES[name]
    points = np.random.default_rng(3).normal(size=(3, size)) / 2
    full, *spread = (
        map_kernel(Cpu(1, lanes, copies), packed(function), points, size + 1)
        for lanes, copies in [(8, 1), (4, 2), (2, 4), (1, 8), (1, 2)]
    )
    np.testing.assert_array_equal(spread, [full] * len(spread))


@pytest.mark.parametrize("name", ["crossed_effects", "negative_binomial", "probit_regression"])
def test_value_and_gradient_on_cuda(name, cuda):
    check(name, lambda f, points, size: map_kernel(cuda, f, points, size + 1))


def test_a_run_sees_the_data_as_they_are_when_it_starts():
    data = y.copy()
    target = gh.Target(Euclidean(1), lambda q: np.mean((data - q) ** 2) / 2)
    for _ in range(2):
        mean = gh.sample(target, draws=200, warmup=100, seed=1).estimate(lambda q: q[0])
        assert abs(mean.mean - data.mean()) < 4 * mean.error < 1
        data += 5
