"""Effective samples a second on three posteriors, with every setting left out.

The effective sample size is the least over the coordinates and their squares. Warm-up and
compilation are left out, and storing the draws is not.
A peer's figure, measured the same way, can be given to compare with.

    python benchmarks/samplers.py schools --chains 4 --peer 40000
"""

import argparse
import time

import numpy as np
from constrained import least_ess
from posteriors import POSTERIORS

import gaugehmc as gh
from manifolds import Euclidean


def best_of_three(target, **options):
    times = []
    for _ in range(3):
        run = None  # a virtual machine can be very slow to give memory that it has not yet used
        began = time.perf_counter()
        run = gh.sample(target, **options)
        times.append(time.perf_counter() - began)
    return min(times), run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("posteriors", nargs="*", default=list(POSTERIORS), metavar="POSTERIOR")
    parser.add_argument("--chains", type=int, nargs="+", default=[1, 4, 1024])
    parser.add_argument("--method", choices=["nuts", "hmc"], help="left out: the default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--peer", type=float, metavar="ESS_PER_SECOND")
    options = parser.parse_args()
    method = {"nuts": gh.NUTS(), "hmc": gh.HMC(), None: None}[options.method]
    for name in options.posteriors:
        potential, size = POSTERIORS[name]
        for chains in options.chains:
            target = gh.Target(Euclidean(size), potential)
            common = {
                "chains": chains,
                "seed": 1,
                "device": options.device,
                "threads": options.threads,
            }
            tuned = gh.sample(target, draws=1, method=method, **common)
            common |= {"method": tuned.method, "init": tuned.final, "warmup": 0}
            set_up, _ = best_of_three(target, draws=1, **common)
            whole, run = best_of_three(target, draws=100_000 // chains, **common)
            ess, forces = least_ess(run.draws), run.stats["force_evaluations"]
            seconds = whole - set_up
            rate = ess / seconds
            print(
                f"{name}, chains {chains}, {type(run.method).__name__}, {run.method.mass} mass: "
                f"{rate:,.0f} ESS/s, {forces.sum() / ess:.1f} forces for each, "
                f"{1e6 * seconds / forces.sum():.3g} µs a force, "
                f"{np.mean(run.stats['divergent']):.2%} divergent"
                + (f"; {rate / options.peer:.1f} times the peer" if options.peer else "")
            )


if __name__ == "__main__":
    main()
