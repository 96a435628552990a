"""What ten times the volume, the draws or the chains cost, in time and in peak memory.

Each is the whole of a user's job: sample into a run directory, read it back, and summarise it.
Both figures leave out those of the smallest job of its kind, which are Python's and the compiler's.
"""

import os
import subprocess
import sys
import tempfile
import time

PROGRAM = """
import gaugehmc as gh
from manifolds import SU, Sphere

def su3(*shape):
    return gh.GaugeTheory(shape, SU(3), gh.Wilson(6.0))

gh.estimate(range(9))  # which imports all that a summary needs
sphere = gh.Target(Sphere(10), lambda q: -10 * q[0])
fixed = {{"method": gh.HMC(integrator="leapfrog", steps=20, length=0.1), "warmup": 0}}
gh.sample({arguments}, seed=1, out={out!r})
str(gh.load({out!r}))
"""
CASES = {
    "SU(3) on n⁴": ("su3(*[{}] * 4), draws=8, **fixed", (2, 18, 32)),
    "draws of SU(3) on 2⁴": ("su3(2, 2, 2, 2), draws={}, **fixed", (200, 5 * 10**4, 5 * 10**5)),
    "draws on a sphere": ("sphere, draws={}", (200, 2 * 10**5, 2 * 10**6)),
    "chains on a sphere": ("sphere, draws=200, chains={}", (8, 1000, 10_000)),
}


def cost(arguments):
    """Seconds, and peak resident MB."""
    with tempfile.TemporaryDirectory() as out:
        program = PROGRAM.format(arguments=arguments, out=out)
        began = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-c", program]).pid, 0)
        if status:
            sys.exit(status)
        return time.perf_counter() - began, usage.ru_maxrss / 1e3


def main():
    for name, (arguments, sizes) in CASES.items():
        cost(arguments.format(sizes[0]))  # which fills the cache of kernels
        least, *others = (cost(arguments.format(size)) for size in sizes)
        (t, m), (t10, m10) = ([a - b for a, b in zip(x, least, strict=True)] for x in others)
        print(
            f"{name}, {sizes[1]} to {sizes[2]}: {t:.2f} to {t10:.1f} s ({t10 / t:.1f} times), "
            f"{m:.0f} to {m10:.0f} MB ({m10 / m:.1f} times)"
        )


if __name__ == "__main__":
    main()
