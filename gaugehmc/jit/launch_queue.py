"""Launches that wait for a team of threads, as the words that it reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from manifolds.tracing import Array


@dataclass(slots=True)
class Queue:
    packed: bytearray = field(default_factory=bytearray)
    owners: list[Any] = field(default_factory=list)
    """Of what the launches point to."""
    launches: int = 0
    work: int = 0
    most_blocks: int = 0
    varying: dict[int, Array] = field(default_factory=dict)
    """In a recording: the words that differ from turn to turn, by their place."""

    def add(
        self, packed: bytes | bytearray, owner: Any, work: int, blocks: int, launches: int = 1
    ) -> None:
        self.packed += packed
        self.owners.append(owner)
        self.launches += launches
        self.work += work
        if blocks > self.most_blocks:
            self.most_blocks = blocks

    def extend(self, other: Queue) -> None:
        self.add(other.packed, other.owners, other.work, other.most_blocks, other.launches)

    def vary(self, word: int, values: Array) -> None:
        """Of the launch that is added next."""
        self.varying[len(self.packed) // 8 + word] = values.view(np.int64)

    def repeater(self) -> Callable[[int, int], Queue]:
        """(first, count) ↦ those turns of a recording."""
        places, words = np.array(list(self.varying)), np.transpose(list(self.varying.values()))

        def turns(first: int, count: int) -> Queue:
            packed = self.packed * count
            if self.varying:
                table = np.frombuffer(packed, np.int64).reshape(count, -1)
                table[:, places] = words[first : first + count]
            return Queue(
                packed, self.owners, self.launches * count, self.work * count, self.most_blocks
            )

        return turns
