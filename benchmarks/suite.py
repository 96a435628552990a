"""Time every feature, through Python and through the command line, beside its floor and its peer.

An update's floor is the longer of two times: its counted arithmetic at the machine's measured rate,
and one pass over the fields of each sweep at the bandwidth of memory. Fields that fit in the caches
can beat the second. "kernels" is the share of the time that is not Python's.

    python benchmarks/suite.py --threads 1 --only wilson --peers peers.json
    GAUGEHMC_AVX512=0 python benchmarks/suite.py
"""

import argparse
import collections
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from trajectory import floors

import gaugehmc as gh
from gaugehmc.cli import runfile
from gaugehmc.jit import At, Codec, Device, Grid, Row, Stencil
from gaugehmc.jit.cpu import Cpu
from gaugehmc.jit.kernel import trace_kernel
from manifolds.tracing import functions

COMMAND = [sys.executable, "-m", "gaugehmc"]
OTHER_SCRIPTS = (
    "samplers",
    "constrained",
    "long_data",
    "overheads",
    "start_up",
    "gauge_files",
    "tenfold",
)
LEAPFROG = "hmc.integrator=leapfrog hmc.steps=20"
QUARKS = "hmc.integrator=omf2 hmc.steps=6 hmc.thermalise=10 action.beta=5.6"
SCHWINGER = "hmc.integrator=omf2 hmc.steps=4 lattice.group=U1 action.beta=2 fermions.kappa=0.25"


def updates():
    """The settings of each, by name."""
    shapes = "4x4x4x4 6x6x6x6 8x8x8x8 5x7x9x11 10x10x10x20 12x12x12x24 16x16x16x16 24x24x24x24"
    found = {f"wilson {x}": LEAPFROG for x in [*shapes.split(), "32x32x32x32"]}
    for shape in ("8x8x8x8", "16x16x16x16"):
        found[f"iwasaki {shape}"] = f"{LEAPFROG} action.kind=iwasaki action.beta=2.6"
        found[f"stout {shape}"] = f"{LEAPFROG} action.stout.rho=0.1"
        found[f"open {shape}"] = f"{LEAPFROG} lattice.boundary=open"
        found[f"float32 {shape}"] = f"{LEAPFROG} hmc.precision=single"
    for name, beta in {"U1 16x16x16x16": 1, "SU2 32x32x32": 8, "SU2 16x16x16x16": 2.4}.items():
        found[name] = f"{LEAPFROG} lattice.group={name.split()[0]} action.beta={beta}"
    for n in (4, 6, 8):
        found[f"SU{n} 8x8x8x8"] = f"{LEAPFROG} lattice.group=SU{n} action.beta={0.7 * n * n}"
    found["U1, 256 chains 64x64"] = f"{LEAPFROG} lattice.group=U1 action.beta=2 chains=256"
    for shape in ("8x8x8x8", "7x9x9x11", "16x16x16x16"):
        found[f"heat bath {shape}"] = "heatbath.overrelaxation=4"
    for shape in ("4x4x4x4", "8x8x8x8", "10x10x10x20"):
        found[f"two flavours {shape}"] = f"{QUARKS} fermions.kappa=0.15"
    clover = "fermions.kappa=0.125 fermions.csw=1.5 fermions.flavours=3 fermions.hasenbusch=1.0"
    found["three clover flavours 8x8x8x8"] = f"{QUARKS} {clover}"
    found["schwinger 16x16"] = SCHWINGER
    found["schwinger, 64 chains 32x32"] = f"{SCHWINGER} chains=64"
    return {name: [f"lattice.shape={name.split()[-1]}", *x.split()] for name, x in found.items()}


class Timed(Cpu):
    seconds = 0.0

    def flush(self):
        began = time.perf_counter()
        super().flush()
        self.seconds += time.perf_counter() - began


class Counting(Cpu):
    """Of multiply-adds in float64, which take as long as two in float32, and of bytes."""

    recorded = Device.recorded

    def __init__(self, threads):
        super().__init__(threads)
        self.counts = collections.Counter()

    def compile(self, stencil, fields, parameters):
        kernel, program = (
            trace_kernel(stencil, fields, parameters),
            super().compile(stencil, fields, parameters),
        )
        # A floor must not count the turns of loops that may take none.
        with mock.patch.object(functions, "_TYPICAL_TURNS", 0):
            found = functions._count_operations(kernel.body.outputs, kernel.body.inputs)
        each = (found["fma"] + found["mul"]) / (1 + kernel.is_single)

        def bind(own, named, neighbours):
            launch, sites = program(own, named, neighbours), len(neighbours.entries) * kernel.lanes
            places = {
                (at.field, at.element, is_written)
                for row in own.rows
                for is_written, kind in enumerate((row.reads, row.writes))
                for at in kind
            }
            codecs = [named[name].codecs[element] for name, element, _ in places]
            size = sum(codec.size * np.dtype(codec.dtype).itemsize for codec in codecs)

            def counted(given, values, rows):
                self.counts.update(operations=sites * rows * each, bytes=sites * size)
                launch(given, values, rows)

            return counted

        return bind


def each_update(arguments, device, draws, read):
    """The median seconds of an update in the later half of a run, and the growth of `read()`."""
    readings = []
    advance = gh.sampling.job.Job._advance

    def watched(job, first, count, setting):
        batch = advance(job, first, count, setting)
        readings.append([first + count, time.perf_counter(), *read()])
        return batch

    with mock.patch.object(gh.sampling.job.Job, "_advance", watched):
        gh.sample(**arguments | {"draws": draws}, device=device)
    later = np.array([x for x in readings if x[0] >= readings[-1][0] - max(draws // 2, 3)])
    growth = np.diff(later, axis=0)
    return np.median(growth[:, 1:] / growth[:, :1], axis=0)


def time_update(name, settings, options, rates):
    stage, count = ("heatbath", "updates") if "heat bath" in name else ("hmc", "trajectories")
    text = f"seed = 1\n[action]\nbeta = 6.0\n[{stage}]\nwarmup = 1\n{count} = 1"
    arguments = runfile.parse(text, settings).sample_arguments() | {"measure": []}
    counting, timed = Counting(options.threads), Timed(options.threads)
    slow, operations, size = each_update(arguments, counting, 6, lambda: counting.counts.values())
    draws = int(np.clip(options.seconds / slow, 4, 2000))
    python, kernels = each_update(arguments, timed, draws, lambda: [timed.seconds])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.toml").write_text(text)
        changes = [f"--set={x}" for x in (*settings, f"{stage}.{count}={draws}")]
        command("run", f"{folder}/run.toml", "--out", f"{folder}/out", *changes, *options.common)
        line = json.loads(command("summary", f"{folder}/out", "--json"))["seconds_per_trajectory"]
    shape = arguments["target"].shape
    forces = 21 if LEAPFROG.split()[0] in settings else 1
    unit = 1e9 / (forces * arguments["chains"] * len(shape) * math.prod(shape))
    bandwidth, rate = rates
    cells = [f"{x * unit:.4g}" for x in (python, line, operations / rate, size / bandwidth)]
    cells += [f"{2e-9 * operations / python:.0f}", f"{kernels / python:.0%}"]
    show(name, *cells, f"{options.peers[name] / python:.2f}" if name in options.peers else "")


def command(*arguments):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def show(name, *cells):
    print(f"{name:34}" + "".join(f"{cell:>12}" for cell in cells).rstrip(), flush=True)


def tasks(folder, shape, options):
    """For each name: a function, and the arguments of the command that does the same."""
    out, file, toml = (Path(folder, name) for name in ("out", "field.ildg", "run.toml"))
    stages = "trajectories = 20, thermalise = 10, warmup = 0, steps = 4"
    toml.write_text(f"seed = 1\nlattice.shape = '{shape}'\naction.beta = 6.0\nhmc = {{ {stages} }}")
    command("run", toml, "--out", out)
    command("convert", out, file, "--format", "ildg")
    quarks, own = gh.WilsonFermions(0.14), {"threads": options.threads}

    def measuring(*wanted):
        return lambda: gh.measure(gh.read_gauge(file), *wanted, **own)

    measure = ["measure", file, *options.common]
    theory = runfile.read(toml).sample_arguments()
    return {
        "observables": (measuring(), measure),
        "flow to 1": (measuring(gh.Flow(1.0)), [*measure, "--flow-time=1"]),
        "wilson loops": (measuring(gh.WilsonLoops(4, 4)), [*measure, "--wilson-loops=4x4"]),
        "pion, condensate": (
            measuring(gh.Pion(quarks), gh.Condensate(quarks)),
            [*measure, "--kappa=0.14"],
        ),
        "convert": (
            lambda: gh.write_gauge(out / "a", gh.read_gauge(file), "nersc", overwrite=True),
            ["convert", file, out / "a", "--format=nersc", "--overwrite"],
        ),
        "summary": (lambda: str(gh.load(out)), ["summary", out]),
        "report": (lambda: gh.report(out), ["report", out]),
        "verify": (
            lambda: gh.verify(theory["target"], theory["method"], seed=1, **own),
            ["verify", toml, *options.common],
        ),
    }


def seconds_of(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def hand_off_microseconds(threads):
    """What a launch and a whole queue cost beyond their work, when threads share them."""
    device = Cpu(threads)
    team = device._team
    grid = Grid(device, device.lanes * team.size)
    sweep = grid.sweep(Stencil(lambda x: x + 1, [Row([At("x")], [At("x")])]))
    sweep(x=grid.field(Codec(1)))
    queue = device._taken()

    def each(launches):
        times = [
            seconds_of(team.run, queue.packed * launches, launches, team.size) for _ in range(200)
        ]
        return np.median(times) / launches * 1e6

    return each(1000), each(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    parser.add_argument("--seconds", type=float, default=1.0, help="about how long to time each")
    parser.add_argument("--peers", type=Path, help="JSON: a peer's seconds, by the name of a case")
    options = parser.parse_args()
    options.peers = json.loads(options.peers.read_bytes()) if options.peers else {}
    options.common = [f"--threads={options.threads}"] * bool(options.threads)

    device = Cpu(options.threads)
    rates = floors(device)
    print(f"{device.lanes} lanes, {rates[0] / 1e9:.3g} GB/s, {2 * rates[1] / 1e9:.3g} Gflop/s")
    launch, queue = hand_off_microseconds(options.threads)
    print(f"a launch costs the threads {launch:.2f} µs, and a queue {queue:.1f} µs\n")
    show(
        "ns a link (a force, if leapfrog)",
        "Python",
        "command",
        "arithmetic",
        "memory",
        "Gflop/s",
        "kernels",
        "peer/ours",
    )
    for name, settings in updates().items():
        if options.only in name:
            time_update(name, settings, options, rates)

    show("\nseconds in all", "Python", "command")
    for shape in ("4x4x4x4", "12x12x12x24"):
        with tempfile.TemporaryDirectory() as folder:
            wanted = options.only in f"commands {shape}"
            for name, (function, arguments) in (
                tasks(folder, shape, options) if wanted else {}
            ).items():
                # The command comes first, and fills the cache of kernels for a second time.
                line = min(seconds_of(command, *arguments) for _ in range(1 + (name != "verify")))
                show(f"{name} {shape}", f"{seconds_of(function):.3g}", f"{line:.3g}")

    for script in OTHER_SCRIPTS:
        if options.only in script:
            print(f"\n{script}.py", flush=True)
            subprocess.run([sys.executable, Path(__file__).with_name(f"{script}.py")], check=True)


if __name__ == "__main__":
    main()
