"""Effective samples a second on constrained targets, all settings left out; and `verify`'s time.

The effective sample size is the least over the coordinates and their squares. Warm-up and
compilation are left out. A peer's figures, measured the same way, can be given to compare with.

    python benchmarks/constrained.py --peer torus=110 --peer sphere=235 --peer stiefel=190
"""

import argparse
import os
import tempfile
import time

import numpy as np

import gaugehmc as gh
from manifolds import Implicit, Sphere, Stiefel


def torus(q):
    return (np.sqrt(q[0] ** 2 + q[1] ** 2) - 1) ** 2 + q[2] ** 2 - 0.25


TARGETS = {
    "torus": gh.Target(Implicit(torus, [1.5, 0, 0], measure="surface"), lambda q: 0.0),
    "sphere": gh.Target(Sphere(10), lambda q: -10 * q[0]),
    "stiefel": gh.Target(Stiefel(10, 3), lambda x: -(10 * x[0, 0] + 5 * x[1, 1] + 2 * x[2, 2])),
}


def least_ess(draws):
    series = np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)
    return min(gh.estimate(x**power).ess for x in series for power in (1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", action="append", default=[], metavar="TARGET=ESS_PER_SECOND")
    peers = dict(text.split("=") for text in parser.parse_args().peer)
    for name, target in TARGETS.items():
        with tempfile.TemporaryDirectory() as os.environ["GAUGEHMC_CACHE_DIR"]:
            began = time.perf_counter()
            gh.verify(target, seed=1, threads=1)
            print(f"{name}: verify takes {time.perf_counter() - began:.1f} s from a cold cache")
            for chains in (1, 16):
                run = gh.sample(target, draws=100_000 // chains, chains=chains, seed=1, threads=1)
                rate = least_ess(run.draws) / run.seconds.sum()
                ratio = f", {rate / float(peers[name]):.0f} times the peer" if name in peers else ""
                forces = run.stats["force_evaluations"].mean()
                print(f"  chains {chains} ({forces:.1f} forces a draw): {rate:,.0f} ESS/s{ratio}")


if __name__ == "__main__":
    main()
