"""Measure `gaugehmc run` from outside: start-up from a cold cache, speed, and peak memory.

Given numbers of ranks, it measures the peak memory of a rank under mpiexec instead.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

COMMAND = [sys.executable, "-m", "gaugehmc"]


def run(cache, *settings):
    """Seconds to the first trajectory, peak resident bytes, and the summary."""
    with tempfile.TemporaryDirectory() as out:
        arguments = [*COMMAND, "run", "--out", out, *(f"--set={text}" for text in settings)]
        began = time.perf_counter()
        process = subprocess.Popen(
            arguments,
            env={**os.environ, "GAUGEHMC_CACHE_DIR": cache},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        first_line = process.stderr.readline()
        first = time.perf_counter() - began
        _, status, usage = os.wait4(process.pid, 0)
        if status or not first_line.startswith("warm-up 1/"):
            sys.exit(first_line + process.stderr.read())
        summary = json.loads(subprocess.check_output([*COMMAND, "summary", out, "--json"]))
    return first, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), summary


def peak_of_a_rank(ranks, *arguments):
    """In bytes, of the largest."""
    process = subprocess.Popen(
        ["mpiexec", "-n", ranks, *COMMAND, *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors.decode())
    return usage.ru_maxrss * 1024


def memory_by_ranks(counts):
    settings = ["lattice.shape=32x32x32x32", "hmc.warmup=1", "hmc.steps=1", "hmc.length=0.1"]
    settings += ["save.every=1", "save.format=ildg"]
    for ranks in counts:
        with tempfile.TemporaryDirectory() as out:
            run = ["run", "--out", out, *(f"--set={text}" for text in settings)]
            commands = {
                "run": [*run, "--set=hmc.trajectories=1"],
                "resumed": [*run, "--set=hmc.trajectories=2"],
                "convert": [
                    "convert",
                    f"{out}/configurations/00000001.ildg",
                    f"{out}/x",
                    "--format=openqcd",
                ],
            }
            peaks = (
                f"{name} {peak_of_a_rank(ranks, *x) / 1e6:.0f} MB" for name, x in commands.items()
            )
            print(f"SU(3) 32^4 on {ranks} ranks: {', '.join(peaks)}")


def main():
    short = ["hmc.warmup=1", "hmc.trajectories=1"]
    for group, beta in (("SU(3)", 6.0), ("SU(8)", 45.0)):
        with tempfile.TemporaryDirectory() as cache:
            settings = [f"lattice.group={group}", f"action.beta={beta}", *short]
            cold, warm = (run(cache, *settings)[0] for _ in range(2))
        print(f"{group} 8^4, first trajectory: {cold:.2f} s from a cold cache, {warm:.2f} s warm")
    with tempfile.TemporaryDirectory() as cache:
        for extent, draws in ((8, 100), (16, 10), (32, 3)):
            settings = [
                f"lattice.shape={[extent] * 4}",
                "hmc.warmup=2",
                f"hmc.trajectories={draws}",
            ]
            _, peak, summary = run(cache, *settings, "hmc.integrator=leapfrog", "hmc.steps=20")
            each = summary["seconds_per_trajectory"] / (21 * 4 * extent**4) * 1e9
            print(
                f"SU(3) {extent}^4: {each:.3g} ns a link a force, "
                f"peak memory {peak / 1e6:.0f} MB, {peak / extent**4 / 1e3:.2f} kB a site"
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        memory_by_ranks(sys.argv[1:])
    else:
        main()
