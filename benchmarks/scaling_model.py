"""Count one rank's messages in a large job, and model that job's speed on GPUs.

The rank has its true share of the lattice, in a GPU's layout, and runs here on the CPU. Its
messages go nowhere. So sizes and counts are measured, and every time is a model.

    python benchmarks/scaling_model.py --shape 64x64x64x128 --ranks 16 32 64
"""

import argparse
import collections

import numpy as np

import gaugehmc as gh
from gaugehmc.fermions.board import Board, copy
from gaugehmc.fermions.even_odd import EvenOdd
from gaugehmc.jit import Grid
from gaugehmc.jit.cpu import Cpu
from gaugehmc.jit.cuda_emitter import WARP
from gaugehmc.parallel.domain import divide
from gaugehmc.parallel.ranks import MpiRanks
from manifolds import SU

HOPPING_BYTES = 4 * (108 + 2 * 24)
"""In float32, at each site: its links, one new spinor, and the result."""


class Echo(MpiRanks):
    def __init__(self, size):
        self.rank, self.size, self.exchanges = 0, size, []

    def group(self, number):
        return self

    def shared(self, purpose, size):
        return {}

    def start(self, sends, receives):
        self.exchanges.append([data.nbytes for _, data in sends])
        return lambda: None


def traffic(ranks, launch):
    ranks.exchanges.clear()
    launch()
    sizes = [size for exchange in ranks.exchanges for size in exchange]
    return collections.Counter(
        exchanges=len(ranks.exchanges), messages=len(sizes), bytes=sum(sizes)
    )


def report(name, found, compute, interior, options):
    """The interior's work hides the transfer, but not the packing or the waits of the host."""
    wire = found["bytes"] / (options.network * 1e9) + found["messages"] * options.latency * 1e-6
    packing = 2 * found["bytes"] / (options.memory * 1e9) + found["exchanges"] * options.wait * 1e-6
    total = packing + max(compute * interior, wire) + compute * (1 - interior)
    print(
        f"  {name}: {found['exchanges']} exchanges, {found['messages']} messages, "
        f"{found['bytes'] / 1e6:.1f} MB; "
        f"model {total * 1e3:.2f} ms, efficiency {compute / total:.0%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", default="64x64x64x128")
    parser.add_argument("--ranks", type=int, nargs="+", default=[64])
    parser.add_argument("--network", type=float, default=50, help="GB/s that a GPU can send")
    parser.add_argument("--latency", type=float, default=5, help="µs for each message")
    parser.add_argument("--wait", type=float, default=50, help="µs of Python for each exchange")
    parser.add_argument("--memory", type=float, default=2000, help="GB/s of a GPU's memory")
    parser.add_argument("--link", type=float, default=0.35, help="ns for a force and drift")
    options = parser.parse_args()

    shape = [int(n) for n in options.shape.split("x")]
    theory, device = gh.GaugeTheory(shape, SU(3), gh.Wilson(6.0)), Cpu(lanes=WARP)
    device.single_lanes = WARP
    for size in options.ranks:
        domain = divide(ranks := Echo(size), 1, shape, multiple=2)
        grid, (_, *local), (_, *split) = Grid(device, 1, shape, domain), domain.local, domain.split
        print(f"{size} ranks, split {split}, each with {local}")
        sites = np.prod(local)
        inner = [
            np.prod([1 - faces / n for n, k in zip(local, split, strict=True) if k > 1])
            for faces in (1, 2)
        ]

        (term,), content = theory.terms(grid), theory.content
        fields = (grid.field(content.points), grid.field(content.momenta), 0.0)
        force = traffic(ranks, lambda term=term, fields=fields: term.kick(*fields))
        # The drift comes later, and hides nothing.
        report("Wilson force", force, 4 * sites * options.link * 1e-9, 0.7 * inner[0], options)

        board = Board(grid, theory.lattice, np.float32)
        sweep = EvenOdd(board, None, False).sweep(0, copy, [], ["result"])
        spinors = {
            "source": board.odd.field(board.spinor),
            "result": board.even.field(board.spinor),
        }
        hopping = traffic(ranks, lambda sweep=sweep, spinors=spinors: sweep(**spinors))
        compute = sites / 2 * HOPPING_BYTES / (options.memory * 1e9)
        report("hopping term", hopping, compute, inner[1], options)
        device.wait()


if __name__ == "__main__":
    main()
