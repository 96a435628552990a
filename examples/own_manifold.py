"""A manifold of your own: the hyperbolic plane, as the sheet t² - x² - y² = 1."""

import numpy as np

import gaugehmc as gh
from manifolds import Drift, Manifold

SIGNS = np.array([-1.0, 1.0, 1.0])


def dot(a, b):
    return np.sum(SIGNS * a * b, axis=-1, keepdims=True)


class Hyperbolic(Manifold):
    shape, dtype, dimension, measure = (3,), np.float64, 2, "hyperbolic area"

    def __repr__(self):
        return "Hyperbolic()"

    def momentum(self, q, normals):
        """The normals, carried from the apex to q."""
        along = np.sum(q[..., 1:] * normals, axis=-1, keepdims=True)
        return np.concatenate([along, normals + along * q[..., 1:] / (1 + q[..., :1])], axis=-1)

    def kinetic_energy(self, q, p):
        """dot(p, p)/2, in a form that rounding cannot make negative far from the apex."""
        (t, x, y), (_, u, v) = np.moveaxis(q, -1, 0), np.moveaxis(p, -1, 0)
        return (u * u + v * v + (x * v - y * u) ** 2) / (2 * t * t)

    def tangent(self, q, p):
        time = np.sum(q[..., 1:] * p[..., 1:], axis=-1, keepdims=True) / q[..., :1]
        return np.concatenate([time, p[..., 1:]], axis=-1)

    def force(self, q, gradient):
        return -SIGNS * gradient - dot(q, SIGNS * gradient) * q

    def drift(self, q, p, dt):
        """Along a geodesic. Errors off the sheet would grow, so each step removes them."""
        speed = np.sqrt(2 * self.kinetic_energy(q, p))[..., None]
        cosh, sinh = np.cosh(speed * dt), np.sinh(speed * dt)
        end = self.project(cosh * q + sinh / speed * p)
        return Drift(end, self.tangent(end, cosh * p + sinh * speed * q))

    def project(self, q):
        space = q[..., 1:]
        time = np.sqrt(1 + np.sum(space**2, axis=-1, keepdims=True))
        return np.concatenate([time, space], axis=-1)

    draw = project

    def distance(self, q):
        return np.abs(dot(q, q) + 1)[..., 0]


# The area element is dt dφ, so t - 1 is exponential with mean 1/2.
target = gh.Target(Hyperbolic(), lambda q: 2 * q[0])
report = gh.verify(target, seed=1)
print(report)
run = gh.sample(target, draws=5000, chains=4, seed=1)
print(f"t: {run.estimate('q[0]')}; exactly 1.5")
