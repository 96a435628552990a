"""A new file that all ranks write, each its own run of bytes."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gaugehmc.parallel.ranks import Ranks
from gaugehmc.parallel.spread import Spread, own_places


class SharedFile:
    """Every rank follows the position. Only the first makes a plain `write`."""

    def __init__(self, file: BinaryIO, ranks: Ranks) -> None:
        self._file, self.ranks, self._position = file, ranks, 0
        self.error: OSError | None = None
        """The first. It waits for the end, so that no rank leaves the others behind."""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def write(self, data: Any) -> None:
        if self.ranks.rank == 0:
            self.write_at(self._position, data)
        self._position += memoryview(data).nbytes

    def write_at(self, position: int, data: Any) -> None:
        try:
            if self.error is None:
                self._file.seek(position)
                self._file.write(data)
        except OSError as error:
            self.error = error

    def write_array(self, array: Spread) -> None:
        """In C order."""
        extents = array.domain.extents
        item_bytes = array.dtype.itemsize * math.prod(array.shape[len(extents) :])
        for places in own_places(math.prod(extents), item_bytes, self.ranks):
            values = array[np.unravel_index(places, extents)]
            self.write_at(self._position + int(places[0]) * item_bytes, values.view(np.uint8).data)
        self._position += array.size * array.dtype.itemsize


@contextlib.contextmanager
def shared_file(path: Path, ranks: Ranks) -> Iterator[SharedFile]:
    """At the end, all of it is on the disk. If not, it is removed and every rank has the error."""
    try:
        with contextlib.ExitStack() as stack:
            ranks.on_first(lambda: path.open("wb").close())
            with ranks.agreeing():
                file = stack.enter_context(path.open("r+b"))
            yield (shared := SharedFile(file, ranks))
            with ranks.agreeing(), stack:
                if shared.error:
                    raise shared.error
                file.flush()
                os.fsync(file.fileno())
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
        raise
