"""How packed halos reach other ranks, while the interior of a box is worked on.

On one machine, a CPU packs straight into the memory of the rank that needs it. Otherwise there are
messages: from a device's memory as it is, or through the host if MPI cannot read that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from gaugehmc.jit.device import Device
from gaugehmc.jit.direct import HostMemory
from gaugehmc.parallel.domain import Domain
from gaugehmc.parallel.launch import mpi_takes_gpu_memory
from gaugehmc.parallel.ranks import Message, MpiRanks, Ranks
from manifolds.tracing import Array

_COUNTER_BYTES = 128


class _Meeting(IntEnum):
    """In turn, a rank waits for other ranks' counters, and adds to its own."""

    TARGETS_ARE_FREE = 0
    PACKED = 1
    SOURCES_HAVE_PACKED = 2
    FREE = 3


class Transit:
    """For one sweep. Other sweeps use the same memory, which a `pool` holds."""

    def __init__(self, device: Device, domain: Domain, pool: dict[Hashable, Array]) -> None:
        assert isinstance(domain.ranks, MpiRanks)
        self._device, self._domain, self._ranks, self._pool = device, domain, domain.ranks, pool
        self._is_staged = not isinstance(device, HostMemory) and not mpi_takes_gpu_memory()
        self._sends: list[Message] = []
        self._receives: list[Message] = []
        # Each rank counts up when it has packed, and again when it has done with its halos.
        self._counters = self._shared("counter", _COUNTER_BYTES)
        self._targets: set[int] = set()
        self._sources: set[int] = set()
        self._meetings: list[Callable[[], None]] = []

    def _shared(self, purpose: Hashable, size: int) -> dict[int, Array]:
        return self._ranks.shared(purpose, size) if hasattr(self._device, "meeting") else {}

    def _private(self, purpose: Hashable, dtype: Any, size: int) -> Array:
        if len(self._pool.get((purpose, dtype), ())) < size:
            self._pool[purpose, dtype] = self._device.zeros((size,), dtype)
        return self._pool[purpose, dtype][:size]

    def channel(
        self, number: int, dtype: Any, sizes: Mapping[int, int]
    ) -> tuple[Array, list[Array]]:
        """For so many numbers from each of some boxes: where all arrive, and where each leaves."""
        total, start, destinations = sum(sizes.values()), 0, []
        shared = self._shared(number, total * np.dtype(dtype).itemsize) if self._counters else {}
        shared = {rank: memory.view(dtype)[:total] for rank, memory in shared.items()}
        incoming = (
            shared[self._ranks.rank] if shared else self._private(("in", number), dtype, total)
        )
        for box, size in sizes.items():
            steps = np.array(np.unravel_index(box, self._domain.split))
            target, source = self._domain.rank_at(-steps), self._domain.rank_at(steps)
            own, start = slice(start, start + size), start + size
            if target in shared:
                self._targets.add(target)
                destinations.append(shared[target][own])
            else:
                destinations.append(self._private(("out", number), dtype, total)[own])
                self._sends.append(Message(target, destinations[-1]))
            if source in shared:
                self._sources.add(source)
            else:
                self._receives.append(Message(source, incoming[own]))
        return incoming, destinations

    def _meet(self, stage: _Meeting) -> None:
        if self._counters and not self._meetings:
            device: Any = self._device
            own = self._counters[self._ranks.rank]
            for step, others in ((0, self._targets), (1, ()), (0, self._sources), (1, ())):
                self._meetings.append(
                    device.meeting(own, step, [self._counters[x] for x in others])
                )
        if self._meetings:
            self._meetings[stage]()

    def run(
        self, pack: Callable[[], None], interior: Callable[[], None], outer: Callable[[], None]
    ) -> None:
        device, has_messages = self._device, bool(self._sends or self._receives)
        self._meet(_Meeting.TARGETS_ARE_FREE)
        pack()
        self._meet(_Meeting.PACKED)
        if has_messages:
            device.between(self._start)
        interior()
        if has_messages:
            device.between(self._finish)
        self._meet(_Meeting.SOURCES_HAVE_PACKED)
        outer()
        self._meet(_Meeting.FREE)
        # Another rank may be waiting for what is still in the queue.
        device.flush()

    def _start(self) -> None:
        self._device.wait()
        self._leaving, self._landing = self._sends, self._receives
        if self._is_staged:
            self._leaving = [Message(peer, self._device.to_host(x)) for peer, x in self._sends]
            self._landing = [
                Message(peer, np.empty(x.shape, x.dtype)) for peer, x in self._receives
            ]
        self._wait = self._ranks.start(self._leaving, self._landing)

    def _finish(self) -> None:
        self._wait()
        if self._is_staged:
            for (_, target), (_, landed) in zip(self._receives, self._landing, strict=True):
                target[...] = self._device.from_host(landed)


def add_up(device: Device, ranks: Ranks, array: Array) -> None:
    """A few numbers on a device, over the ranks. They always go through the host."""
    total = ranks.add_up(device.to_host(array))
    if total is not array:
        array[...] = device.from_host(total)
