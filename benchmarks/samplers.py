"""Effective samples a second on three posteriors, with every setting left out.

The effective sample size is the least over the coordinates and their squares. Warm-up and
compilation are left out. A peer's figure, measured the same way, can be given to compare with.

    python benchmarks/samplers.py schools --chains 4 --peer 40000
"""

import argparse

import numpy as np
from constrained import least_ess
from posteriors import POSTERIORS

import gaugehmc as gh
from manifolds import Euclidean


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
            run = gh.sample(
                gh.Target(Euclidean(size), potential),
                draws=max(20_000 // chains, 100),
                chains=chains,
                seed=1,
                method=method,
                device=options.device,
                threads=options.threads,
            )
            ess, forces = least_ess(run.draws), run.stats["force_evaluations"]
            rate = ess / run.seconds.sum()
            print(
                f"{name}, chains {chains}, {type(run.method).__name__}, {run.method.mass} mass: "
                f"{rate:,.0f} ESS/s, {forces.sum() / ess:.1f} forces for each, "
                f"{1e6 * run.seconds.sum() / forces.sum():.3g} µs a force, "
                f"{np.mean(run.stats['divergent']):.2%} divergent"
                + (f"; {rate / options.peer:.1f} times the peer" if options.peer else "")
            )


if __name__ == "__main__":
    main()
