"""Arrays of values on the sites of a layout."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.jit.layout import Layout
from manifolds.tracing import Array, Spec


def _same(value: Array) -> Array:
    return value


@dataclass(frozen=True)
class Codec:
    """How a value is stored as `size` numbers. Both maps take leading batch axes.

    The numbers are float64, int64 or float32. A kernel that writes only float32 computes in it,
    if it holds only arithmetic.
    """

    size: int
    pack: Callable[[Array], Array] = _same
    unpack: Callable[[Array], Array] = _same
    dtype: Any = np.float64


def plain_codec(spec: Spec, dtype: Any = np.float64) -> Codec:
    """Every entry of a real or complex array."""
    return Codec(spec.size, spec.to_reals, spec.from_reals, dtype)


class Buffer:
    """Device memory, which is taken only when it is first used."""

    def __init__(self, zeros: Callable[..., Array], dtype: Any) -> None:
        self._zeros, self.dtype, self.size = zeros, dtype, 0
        self.memory: Array = None

    def first(self, count: int) -> Array:
        if self.memory is None:
            self.memory = self._zeros((self.size,), self.dtype)
        return self.memory[:count]


class Field:
    """One value for each codec at every site, as a device array (block, number, lane)."""

    def __init__(self, codecs: Sequence[Codec], buffer: Buffer, layout: Layout) -> None:
        self.codecs, self.buffer, self.layout = tuple(codecs), buffer, layout
        *self.starts, self.numbers = itertools.accumulate((c.size for c in codecs), initial=0)
        self._shape = (layout.blocks, self.numbers, layout.lanes)
        buffer.size = max(buffer.size, math.prod(self._shape))

    @functools.cached_property
    def array(self) -> Array:
        return self.buffer.first(math.prod(self._shape)).reshape(self._shape)

    @functools.cached_property
    def address(self) -> int:
        """Of an array in host memory."""
        return self.array.ctypes.data

    def release(self) -> None:
        """Give up the contents and their memory, which no launch may still be using."""
        self.buffer.memory = None
        for name in ("array", "address"):
            vars(self).pop(name, None)

    def seen_through(self, codec: Codec) -> Field:
        """The same numbers, as elements of another codec."""
        return Field([codec] * (self.numbers // codec.size), self.buffer, self.layout)
