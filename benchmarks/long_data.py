"""One value and gradient of a logistic regression, beside hand-written NumPy and, if asked, JAX.

Times are processor time for each chain, on one thread, and the best of several tries.

    python benchmarks/long_data.py --rows 100000 --columns 10 --chains 1 4 64 --jax
"""

import argparse
import time

import numpy as np

from gaugehmc.jit import At, Codec, Grid, Row, Stencil, open_device
from manifolds.tracing import value_and_grad

TRIES = 20


def potential(beta, x, y, xp=np):
    return xp.sum(xp.logaddexp(0, -y * (x @ beta)))


def compiled(points, x, y):
    def formula(beta):
        value, gradient = value_and_grad(potential)(beta, x, y)
        return np.append(gradient, value)

    chains, columns = points.shape
    grid = Grid(open_device("cpu", 1).for_chains(chains), chains)
    given, found = grid.field(Codec(columns)), grid.field(Codec(columns + 1))
    grid.upload(given, points[:, None])
    sweep = grid.sweep(Stencil(formula, [Row([At("given")], [At("found")])]))

    def evaluate():
        sweep(given=given, found=found)
        both = grid.download(found)[:, 0]
        return both[:, -1], both[:, :-1]

    return evaluate


def by_hand(points, x, y):
    signed = -y[:, None] * x

    def evaluate():
        z = points @ signed.T
        small = np.exp(-np.abs(z))
        value = np.sum(np.maximum(z, 0) + np.log1p(small), axis=1)
        return value, (np.where(z < 0, small, 1) / (1 + small)) @ signed

    return evaluate


def with_jax(points, x, y):
    import jax

    jax.config.update("jax_enable_x64", True)
    points, x, y = map(jax.numpy.asarray, (points, x, y))
    one = jax.value_and_grad(lambda beta, x, y: potential(beta, x, y, jax.numpy))
    function = jax.jit(jax.vmap(one, (0, None, None)))
    return lambda: jax.block_until_ready(function(points, x, y))


def seconds(evaluate):
    began = time.process_time()
    evaluate()
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--columns", type=int, default=10)
    parser.add_argument("--chains", type=int, nargs="+", default=[1, 4, 64])
    parser.add_argument("--jax", action="store_true")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(options.rows, options.columns)), rng.choice([-1.0, 1.0], options.rows)
    peers = {"NumPy": by_hand} | ({"JAX": with_jax} if options.jax else {})
    for chains in options.chains:
        points = rng.normal(size=(chains, options.columns))
        ours = compiled(points, x, y)
        value, gradient = ours()
        own = min(seconds(ours) for _ in range(TRIES)) / chains
        line = f"chains {chains}: {1e3 * own:.3g} ms"
        for name, build in peers.items():
            peer = build(points, x, y)
            for found, expected in zip((value, gradient), peer(), strict=True):
                np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)
            theirs = min(seconds(peer) for _ in range(TRIES)) / chains
            line += f"; {name} {1e3 * theirs:.3g} ms, {theirs / own:.1f} times as long"
        print(line)


if __name__ == "__main__":
    main()
