"""What ten times the volume, the draws or the chains cost, in time and in peak memory.

Each is the whole of a user's job: sample into a run directory, read it back, and summarise it.
The memory leaves out that of the smallest job of its kind, which is Python's and the compiler's.
"""

import os
import subprocess
import sys
import tempfile

PROGRAM = """
from time import perf_counter
import gaugehmc as gh
from manifolds import SU, Sphere

def su3(*shape):
    return gh.GaugeTheory(shape, SU(3), gh.Wilson(6.0))

gh.estimate(range(9))  # which imports all that a summary needs
sphere = gh.Target(Sphere(10), lambda q: -10 * q[0])
fixed = {{"method": gh.HMC(integrator="leapfrog", steps=20, length=0.1), "warmup": 0}}
began = perf_counter()
gh.sample({arguments}, seed=1, out={out!r})
sampled = perf_counter()
str(gh.load({out!r}))
print(sampled - began, perf_counter() - sampled)
"""
CASES = {
    "SU(3) on n⁴": ("su3(*[{}] * 4), draws=8, **fixed", (2, 18, 32)),
    "draws of SU(3) on 2⁴": ("su3(2, 2, 2, 2), draws={}, **fixed", (200, 5 * 10**4, 5 * 10**5)),
    "draws on a sphere": ("sphere, draws={}", (200, 2 * 10**5, 2 * 10**6)),
    "chains on a sphere": ("sphere, draws=200, chains={}", (8, 1000, 10_000)),
}


def cost(arguments):
    """Seconds to sample, seconds to summarise, and peak resident MB."""
    with tempfile.TemporaryDirectory() as out:
        program = PROGRAM.format(arguments=arguments, out=out)
        process = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(status)
        return *map(float, process.stdout.read().split()), usage.ru_maxrss / 1e3


def main():
    for name, (arguments, sizes) in CASES.items():
        cost(arguments.format(sizes[0]))  # which fills the cache of kernels
        least, one, ten = (cost(arguments.format(size)) for size in sizes)
        print(f"{name}, {sizes[1]} to {sizes[2]}")
        parts = {"s to sample": 0, "s to summarise": 0, "MB": least[2]}
        for (part, base), a, b in zip(parts.items(), one, ten, strict=True):
            print(f"  {a - base:.4g} to {b - base:.4g} {part}: {(b - base) / (a - base):.1f} times")


if __name__ == "__main__":
    main()
