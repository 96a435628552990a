"""The SU(3) Wilson trajectory of trajectory.py as jitted JAX in float64, for `--jax` to time.

The sites are the last axes, so that loads are contiguous. Of four ways to write a matrix product,
this was the fastest on a CPU: `einsum` took five times as long.
"""

import functools
import itertools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)

STEPS = 20
TAYLOR = [1 / math.factorial(k) for k in range(17)]


def product(*factors):
    return functools.reduce(lambda a, b: jnp.sum(a[:, :, None] * b[None], axis=1), factors)


def dagger(a):
    return a.conj().swapaxes(0, 1)


def identity(like):
    return jnp.eye(3).reshape(3, 3, *[1] * (like.ndim - 2))


def to_algebra(a):
    x = (a - dagger(a)) / 2
    return x - jnp.trace(x) / 3 * identity(x)


def ahead(a, axis, step=1):
    return jnp.roll(a, -step, axis + 2)


def plaquette(u, mu, nu):
    return product(u[mu], ahead(u[nu], mu), dagger(ahead(u[mu], nu)), dagger(u[nu]))


def energy(u, p, beta):
    planes = itertools.combinations(range(len(u)), 2)
    action = sum(jnp.sum(1 - jnp.trace(plaquette(u, *x)).real / 3) for x in planes)
    return beta * action + sum(jnp.sum(x.real**2 + x.imag**2) for x in p)


def kick(u, p, beta, dt):
    p = list(p)
    for mu, nu in itertools.combinations(range(len(u)), 2):
        x = to_algebra(plaquette(u, mu, nu)) * (-dt * beta / 6)
        p[mu] += x - ahead(product(dagger(u[nu]), x, u[nu]), nu, -1)
        p[nu] -= x - ahead(product(dagger(u[mu]), x, u[mu]), mu, -1)
    return p


def exp(x):
    """By Cayley and Hamilton. The steps here are too short to need scaling and squaring."""
    square = product(x, x)
    half_trace, determinant = jnp.trace(square) / 2, jnp.sum(square * x.swapaxes(0, 1), (0, 1)) / 3
    f0, f1, f2 = TAYLOR[-3:]
    for coefficient in reversed(TAYLOR[:-3]):
        f0, f1, f2 = coefficient + f2 * determinant, f0 + f2 * half_trace, f1
    return f0 * identity(x) + f1 * x + f2 * square


def unitarised(u):
    a = u[0] / jnp.linalg.norm(u[0], axis=0)
    b = u[1] - jnp.sum(a.conj() * u[1], axis=0) * a
    b = b / jnp.linalg.norm(b, axis=0)
    return jnp.stack([a, b, jnp.cross(a, b, axis=0).conj()])


@jax.jit
def transition(u, key, beta):
    """The links after the accept test, and ΔH."""
    *keys, luck = jax.random.split(key, len(u) + 1)
    p = [to_algebra(jax.random.normal(k, u[0].shape, jnp.complex128)) for k in keys]
    dt = 1 / STEPS

    def step(i, state):
        v, p = state
        p = kick(v, p, beta, jnp.where(i == 0, dt / 2, dt))
        return [product(exp(dt * x), link) for x, link in zip(p, v, strict=True)], p

    v, end = jax.lax.fori_loop(0, STEPS, step, (u, p))
    end, v = kick(v, end, beta, dt / 2), list(map(unitarised, v))
    delta_h = energy(v, end, beta) - energy(u, p, beta)
    accepted = jnp.log(jax.random.uniform(luck)) < -delta_h
    return [jnp.where(accepted, new, old) for new, old in zip(v, u, strict=True)], delta_h


def best_seconds(links, beta, count=4):
    """From links[x, …, mu, row, column]. The first trajectory compiles."""
    u, times = [jnp.asarray(x) for x in np.moveaxis(links, (-3, -2, -1), (0, 1, 2))], []
    for key in jax.random.split(jax.random.key(1), count):
        began = time.perf_counter()
        u, delta_h = jax.block_until_ready(transition(u, key, beta))
        times.append(time.perf_counter() - began)
        # A wrong force would leave an error of order one for each link.
        assert abs(delta_h) < 0.01 * links.size / 9, delta_h
    return min(times[1:])
