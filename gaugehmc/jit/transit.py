"""Messages from and to a device's memory: as it is, or through the host if MPI cannot read it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gaugehmc.jit.device import Device
from gaugehmc.jit.direct import HostMemory
from gaugehmc.parallel.launch import mpi_takes_gpu_memory
from gaugehmc.parallel.ranks import Message, MpiRanks, Ranks
from manifolds.tracing import Array


def _is_staged(device: Device) -> bool:
    return not isinstance(device, HostMemory) and not mpi_takes_gpu_memory()


class Transit:
    """The same messages, again and again. Between `start` and `finish` the device may work."""

    def __init__(
        self, device: Device, ranks: Ranks, sends: Sequence[Message], receives: Sequence[Message]
    ) -> None:
        assert isinstance(ranks, MpiRanks)
        self._device, self._ranks, self._is_staged = device, ranks, _is_staged(device)
        self.sends, self._receives = sends, receives
        self._landing = receives
        if self._is_staged:
            self._landing = [Message(peer, np.empty(x.shape, x.dtype)) for peer, x in receives]

    def start(self) -> None:
        self._device.wait()
        self._leaving = self.sends
        if self._is_staged:
            self._leaving = [Message(peer, self._device.to_host(x)) for peer, x in self.sends]
        self._wait = self._ranks.start(self._leaving, self._landing)

    def finish(self) -> None:
        self._wait()
        if self._is_staged:
            for (_, target), (_, landed) in zip(self._receives, self._landing, strict=True):
                target[...] = self._device.from_host(landed)


def add_up(device: Device, ranks: Ranks, array: Array) -> None:
    """A few numbers on a device, over the ranks. They always go through the host."""
    total = ranks.add_up(device.to_host(array))
    if total is not array:
        array[...] = device.from_host(total)
