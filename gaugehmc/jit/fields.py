"""Arrays of values on the sites of a layout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifolds.tracing import Array, Spec


def _same(value: Array) -> Array:
    return value


@dataclass(frozen=True)
class Codec:
    """How a value is stored as `size` 64-bit numbers. Both maps take leading batch axes."""

    size: int
    pack: Callable[[Array], Array] = _same
    unpack: Callable[[Array], Array] = _same
    dtype: Any = np.float64


def plain_codec(spec: Spec) -> Codec:
    """Every entry of a real or complex array."""
    return Codec(spec.size, spec.to_reals, spec.from_reals)


class Field:
    """`elements` values at every site, as a device array (block, element, number, lane)."""

    __slots__ = ("array", "codec", "elements", "handle")

    def __init__(self, codec: Codec, array: Array, handle: Any) -> None:
        self.codec = codec
        self.array = array
        self.elements: int = array.shape[1]
        self.handle = handle
        """What the device passes to a kernel for this field."""
