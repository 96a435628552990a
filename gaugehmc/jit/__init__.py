"""Compiles formulas about one site for the CPU or a GPU, and runs them. Knows no physics."""

from __future__ import annotations

from gaugehmc.errors import one_of, whole_number
from gaugehmc.jit.device import Device
from gaugehmc.jit.direct import Direct
from gaugehmc.jit.fields import Codec, Field, plain_codec
from gaugehmc.jit.grid import Grid, Sweep
from gaugehmc.jit.stencil import At, Row, Stencil
from gaugehmc.parallel.ranks import ALONE, Ranks

__all__ = [
    "At",
    "Codec",
    "Device",
    "Direct",
    "Field",
    "Grid",
    "Row",
    "Stencil",
    "Sweep",
    "open_device",
    "plain_codec",
]

MAX_THREADS = 1024


def open_device(device: str | Device, threads: int | None = None, ranks: Ranks = ALONE) -> Device:
    """The device of this name. Only the back end that is asked for is imported."""
    if threads is not None:
        whole_number("threads", threads, 1, MAX_THREADS)
    if not isinstance(device, str) and hasattr(device, "lanes"):
        return device
    match one_of("device", device, ("cpu", "cuda", "numpy")):
        case "cpu":
            from gaugehmc.jit.cpu import Cpu

            return Cpu(threads or ranks.node.threads)
        case "cuda":
            from gaugehmc.jit.cuda import Cuda

            return Cuda(ranks.node.rank if ranks.size > 1 else None)
        case _:
            return Direct()
