"""Time writing and reading an SU(3) field in each format, and take the peak memory of reading.

Each reading is done by a new process, from the page cache. Extents may be given, as 32x32x32x32.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gaugehmc.storage.formats import FORMATS, read_gauge, write_gauge
from manifolds import SU


def write(shape, path, format, precision):
    rng, group = np.random.default_rng(1), SU(3)
    # Neither task's time depends on the values, so a few links stand for all.
    pool = group.draw(rng.normal(size=(4096, 3, 3)) + 1j * rng.normal(size=(4096, 3, 3)))
    links = pool[rng.integers(len(pool), size=(*map(int, shape.split("x")), 4))]
    began = time.perf_counter()
    write_gauge(path, links, format, precision=int(precision), overwrite=True)
    print(f"write {time.perf_counter() - began:.2f} s")


def read(path):
    began = time.perf_counter()
    size = read_gauge(path).links.nbytes
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"read {seconds:.2f} s, peak {peak / 1e6:.0f} MB, {peak / size:.2f} times the field")


def child(*arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.check_output(command, text=True).strip()


def main(shapes):
    for shape in shapes or ["32x32x32x32"]:
        is_even = not any(int(extent) % 2 for extent in shape.split("x"))
        for name, format in FORMATS.items():
            for precision in format.precisions if is_even or not format.only_even else ():
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder) / "field"
                    written = child("write", shape, path, name, precision)
                    print(f"{shape} {name} {precision}: {written}, {child('read', path)}")


if __name__ == "__main__":
    task = {"write": write, "read": read}.get("".join(sys.argv[1:2]))
    if task:
        task(*sys.argv[2:])
    else:
        main(sys.argv[1:])
