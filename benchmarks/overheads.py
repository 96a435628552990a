"""What a given gradient and a call of a Transition cost, on a target that costs next to nothing."""

import argparse
import time

import numpy as np

import gaugehmc as gh
from manifolds import Euclidean

CHAINS = 4
METHODS = (gh.HMC(steps=10, length=1.5, integrator="leapfrog"), gh.NUTS(step_size=0.1, max_depth=4))


def per_gradient(size, method, device):
    def value_and_grad(q):
        return (q * q).sum(axis=1) / 2, q

    target, draws = gh.Target(Euclidean(size), value_and_grad=value_and_grad), 100
    options = {"warmup": 0, "chains": CHAINS, "seed": 1, "device": device, "threads": 1}
    run = gh.sample(target, draws=draws, method=method, **options)
    return np.median(run.seconds / run.stats["force_evaluations"].max(axis=0))


def per_call(size, method, device, kind):
    centre = np.zeros(size)
    if kind == "value_and_grad":
        target = gh.Target(Euclidean(size), value_and_grad=lambda q: ((q * q).sum(axis=1) / 2, q))
    else:
        target = gh.Target(Euclidean(size), lambda q: np.sum((q - centre) ** 2) / 2)
    transition = gh.Transition(target, method, seed=1, device=device, threads=1)
    q, seconds = np.zeros((CHAINS, size)), []
    for _ in range(40):
        centre += 0.01 * (kind == "traced, changing")
        began = time.perf_counter()
        q, _ = transition(q)
        seconds.append(time.perf_counter() - began)
    return np.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print("| | dimensions | HMC | NUTS |\n|---|---|---|---|")
    for size in (10, 10_000):
        times = (f"{1e6 * per_gradient(size, method, device):.0f} µs" for method in METHODS)
        print(f"| `sample`, for each gradient | {size:,} | {' | '.join(times)} |")
    for kind in ("value_and_grad", "traced", "traced, changing"):
        for size in (10, 100):
            times = (f"{1e3 * per_call(size, method, device, kind):.2g} ms" for method in METHODS)
            print(f"| a call of `Transition`: {kind} | {size} | {' | '.join(times)} |")


if __name__ == "__main__":
    main()
