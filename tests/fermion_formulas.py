"""The Dirac operator as a matrix, from its definition and with nothing from the package."""

import itertools

import numpy as np
import scipy.linalg
import scipy.sparse
from gauge_formulas import path
from helpers import dagger, haar

X, Y, Z = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
GAMMAS = {
    2: [Y, -X],
    4: [np.kron(Y, X), np.kron(Y, Y), np.kron(Y, Z), -np.kron(X, np.eye(2))],
}


def gamma5(dimensions):
    return np.kron(Z, np.eye(dimensions // 2))


def rough_links(group, shape, rng, roughness=0.6):
    """Between a cold field and a hot one, in a random gauge."""
    d = len(shape)
    normals = rng.normal(size=(*shape, d, group.dimension))
    links = scipy.linalg.expm(roughness * group.from_coefficients(normals))
    return transformed(links, random_gauge(group, shape, rng))


def random_gauge(group, shape, rng):
    if group.dtype is np.float64:
        return group.draw(rng.normal(size=(*shape, *group.shape)))
    return haar(group, rng, *shape)


def transformed(links, gauge):
    ahead = np.stack([np.roll(gauge, -1, mu) for mu in range(links.shape[-3])], axis=-3)
    return gauge[..., None, :, :] @ links @ dagger(ahead)


def field_strength(links, mu, nu):
    """With its trace, unlike that of the gauge observables."""
    turns = [mu, nu, ~mu, ~nu]
    leaves = sum(path(links, *turns[i:], *turns[:i]) for i in range(4))
    return (leaves - dagger(leaves)) / 8


def dirac_matrix(links, kappa, csw=0.0, twisted_mass=0.0):
    """Sparse, with rows in the order (x, …, t, spin, colour)."""
    *shape, d, n, _ = links.shape
    gammas, sites = GAMMAS[d], np.arange(np.prod(shape)).reshape(shape)

    def blocks(spin, colour, columns):
        values = np.einsum("st,xab->xsatb", spin, colour.reshape(-1, n, n))
        values = values.reshape(-1, d * n, d * n)
        return scipy.sparse.bsr_array((values, columns.ravel(), np.arange(sites.size + 1)))

    ones = np.broadcast_to(np.eye(n), (*shape, n, n))
    matrix = blocks(np.eye(d) / (2 * kappa) + 1j * twisted_mass * gamma5(d), ones, sites)
    for mu, sign in itertools.product(range(d), (1, -1)):
        u = path(links, mu if sign > 0 else ~mu)
        if mu == d - 1:
            u[..., -1 if sign > 0 else 0, :, :] *= -1
        matrix = matrix - blocks(np.eye(d) - sign * gammas[mu], u, np.roll(sites, -sign, mu)) / 2
    for mu, nu in itertools.permutations(range(d), 2) if csw else ():
        sigma = 0.5j * (gammas[mu] @ gammas[nu] - gammas[nu] @ gammas[mu])
        matrix = matrix + blocks(csw * 0.25j * sigma, field_strength(links, mu, nu), sites)
    return matrix.tocsr()


def is_even(links):
    """For each row of the matrix."""
    *shape, d, n, _ = links.shape
    return np.repeat(sum(np.indices(shape)).ravel() % 2 == 0, d * n)


def schur_complement(links, *couplings):
    """D̂ on the even sites, and the block of D on the odd ones."""
    matrix, even = dirac_matrix(links, *couplings).toarray(), is_even(links)
    (ee, eo), (oe, oo) = ([matrix[np.ix_(a, b)] for b in (even, ~even)] for a in (even, ~even))
    return ee - eo @ np.linalg.solve(oo, oe), oo


def free_momenta(shape):
    axes = [
        2 * np.pi * (np.arange(n) + 0.5 * (i == len(shape) - 1)) / n for i, n in enumerate(shape)
    ]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def spinors(links, rng):
    real, imag = rng.normal(size=(2, *links.shape[:-1]))
    return real + 1j * imag
