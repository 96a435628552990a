"""Seconds from the start of a process to the result of 4 × 1000 draws of eight schools.

python benchmarks/start_up.py --peer 4.2
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = """
import gaugehmc as gh
from manifolds import Euclidean
from posteriors import eight_schools
run = gh.sample(gh.Target(Euclidean(10), eight_schools), draws=1000, chains=4, seed=1)
print({result})
"""
RESULTS = {"the means": "run.draws.mean(axis=(0, 1))", "the whole summary": "run"}


def seconds(result, cache):
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", PROGRAM.format(result=result)],
        cwd=Path(__file__).parent,
        env=os.environ | {"GAUGEHMC_CACHE_DIR": cache},
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", type=float, metavar="SECONDS")
    peer = parser.parse_args().peer
    for name, result in RESULTS.items():
        pairs = []
        for _ in range(5):
            with tempfile.TemporaryDirectory() as cache:
                pairs.append([seconds(result, cache) for _ in range(2)])
        cold, warm = map(statistics.median, zip(*pairs, strict=True))
        ratio = f"; {peer / cold:.1f} times as fast as the peer" if peer else ""
        print(f"to {name}: {warm:.2f} s, or {cold:.2f} s from a cold cache{ratio}")


if __name__ == "__main__":
    main()
