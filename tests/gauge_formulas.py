"""Gauge theory on whole arrays of links, as textbooks have it. Nothing here is from the package."""

import itertools

import numpy as np
import scipy.linalg
from helpers import dagger

C1 = {"Wilson": 0.0, "Symanzik": -1 / 12, "Iwasaki": -0.331, "DBW2": -1.4067}


def trace(a):
    return np.trace(a, axis1=-2, axis2=-1)


def at(field, offset):
    """field(x + offset)."""
    return np.roll(field, [-n for n in offset], range(len(offset)))


def unit(links, axis, length=1):
    return length * np.eye(links.shape[-3], dtype=int)[axis]


def path(links, *steps):
    """The product along steps from each site: mu goes forward, and ~mu back."""
    product, offset = np.eye(links.shape[-1]), unit(links, 0, 0)
    for step in steps:
        if step < 0:
            offset = offset - unit(links, ~step)
            product = product @ dagger(at(links[..., ~step, :, :], offset))
        else:
            product = product @ at(links[..., step, :, :], offset)
            offset = offset + unit(links, step)
    return product


def flux(links, twist, mu, nu):
    """The centre element on each plaquette P_mu,nu."""
    d, n = links.shape[-3], links.shape[-1]
    names, z = "xyz"[: d - 1] + "t", np.ones(links.shape[:d], complex)
    turns = twist.get(names[mu] + names[nu], 0) - twist.get(names[nu] + names[mu], 0)
    z[tuple(-1 if axis in (mu, nu) else slice(None) for axis in range(d))] = np.exp(
        2j * np.pi * turns / n
    )
    return z


def rectangle(links, mu, nu, a=1, b=1, twist=None):
    loop = path(links, *[mu] * a, *[nu] * b, *[~mu] * a, *[~nu] * b)
    for i, j in np.ndindex(a, b) if twist else ():
        tile = at(flux(links, twist, mu, nu), unit(links, mu, i) + unit(links, nu, j))
        loop = tile[..., None, None] * loop
    return loop


def weights(links, mu, nu, a, b, is_open):
    time, w = links.shape[-3] - 1, np.ones(links.shape[:-3])
    height = a * (mu == time) + b * (nu == time)
    if is_open and height:
        w[..., -height:] = 0
    elif is_open:
        w[..., [0, -1]] = 0.5
    return w


def action(links, beta, c1=0.0, anisotropy=1.0, is_open=False, twist=None):
    d, n, total = links.shape[-3], links.shape[-1], 0.0
    for mu, nu in itertools.combinations(range(d), 2):
        for a, b, c in ((1, 1, 1 - 8 * c1), (2, 1, c1), (1, 2, c1)):
            deficit = 1 - trace(rectangle(links, mu, nu, a, b, twist)).real / n
            coupling = beta * c * (anisotropy if nu == d - 1 else 1 / anisotropy)
            total += coupling * np.sum(weights(links, mu, nu, a, b, is_open) * deficit)
    return total


def mean_loop(links, sides, is_open=False, twist=None):
    """The weighted mean of Re tr/N over (mu, nu, a, b) rectangles."""
    values = [trace(rectangle(links, *x, twist)).real / links.shape[-1] for x in sides]
    return np.average(values, weights=[weights(links, *x, is_open) for x in sides])


def to_algebra(a, is_traceless=True):
    x, n = (a - dagger(a)) / 2, a.shape[-1]
    return x - trace(x)[..., None, None] / n * np.eye(n) * (is_traceless and n > 1)


def generator(links, c1=0.0, is_open=False, twist=None, axes=None):
    """Z for the flow, by summing every loop that starts along each link."""
    d, z = links.shape[-3], np.zeros_like(links)
    for mu, nu in itertools.permutations(range(axes or d), 2):
        for a, b, c in ((1, 1, 1 - 8 * c1), (2, 1, c1), (1, 2, c1)):
            w = weights(links, mu, nu, a, b, is_open)[..., None, None]
            loop = w * rectangle(links, mu, nu, a, b, twist)
            for i in range(a):
                below, above = path(links, *[~mu] * i), path(links, *[~mu] * i, *[~nu] * b)
                lower = below @ at(loop, unit(links, mu, -i)) @ dagger(below)
                upper = at(loop, unit(links, mu, -i) + unit(links, nu, -b))
                z[..., mu, :, :] -= c * to_algebra(lower - above @ upper @ dagger(above))
    if is_open:
        z[..., [0, -1], :-1, :, :] *= 2
    return z


def zeuthen_generator(links, is_open=False, twist=None):
    z, d = generator(links, -1 / 12, is_open, twist), links.shape[-3]
    for mu in range(d):
        own, second = z[..., mu, :, :], -2 * z[..., mu, :, :]
        for step, sign in ((mu, 1), (~mu, -1)):
            u = path(links, step)
            second = second + u @ at(own, unit(links, mu, sign)) @ dagger(u)
        if is_open and mu == d - 1:
            second[..., [0, -2, -1], :, :] = 0
        z[..., mu, :, :] = own + second / 12
    return z


def stout(links, rho, steps=1, **options):
    for _ in range(steps):
        links = scipy.linalg.expm(rho * generator(links, **options)) @ links
    return links


def flow_step(links, z, size):
    z0 = size * z(links)
    w1 = scipy.linalg.expm(z0 / 4) @ links
    z1 = size * z(w1)
    w2 = scipy.linalg.expm(8 / 9 * z1 - 17 / 36 * z0) @ w1
    return scipy.linalg.expm(3 / 4 * size * z(w2) - 8 / 9 * z1 + 17 / 36 * z0) @ w2


def field_strength(links, mu, nu, twist=None):
    z, turns, leaves = flux(links, twist or {}, mu, nu), [mu, nu, ~mu, ~nu], 0
    corners = [
        unit(links, mu, -i) + unit(links, nu, -j) for i, j in ((0, 0), (1, 0), (1, 1), (0, 1))
    ]
    for k, corner in enumerate(corners):
        leaves = leaves + at(z, corner)[..., None, None] * path(links, *turns[k:], *turns[:k])
    return to_algebra(leaves) / 4


def clover_densities(links, twist=None):
    """The spatial and temporal energy at each site, and in four dimensions the charge."""
    d = links.shape[-3]
    f = {x: field_strength(links, *x, twist) for x in itertools.combinations(range(d), 2)}
    spatial, temporal = (
        sum(-trace(x @ x).real for (_, nu), x in f.items() if (nu == d - 1) == t) for t in (0, 1)
    )
    if d < 4:
        return spatial, temporal, None
    dual = f[0, 1] @ f[2, 3] - f[0, 2] @ f[1, 3] + f[0, 3] @ f[1, 2]
    return spatial, temporal, -trace(dual).real / (4 * np.pi**2)


def random_links(group, shape, rng, spread=None, is_open=False):
    """Haar distributed, or within about `spread` of the identity."""
    coefficients = rng.normal(size=(*shape, len(shape), group.dimension))
    links = scipy.linalg.expm((spread or 10) * group.from_coefficients(coefficients))
    if is_open:
        links[..., -1, -1, :, :] = 0
    return links


def assert_is_force(force, of_links, links, group, rng):
    """Against centred differences of an action, along random directions."""
    for _ in range(2):
        x = group.from_coefficients(rng.normal(size=(*links.shape[:-2], group.dimension)))
        s = [of_links(scipy.linalg.expm(k * 2e-4 * x) @ links) for k in (-2, -1, 1, 2)]
        slope = (8 * (s[2] - s[1]) - (s[3] - s[0])) / (12 * 2e-4)
        work = 2 * group.kappa * np.vdot(x, force).real
        assert abs(work + slope) < 1e-8 * np.linalg.norm(force), (work, -slope)
