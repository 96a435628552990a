"""NumPy's own format, holding `links`, or records with a member of that name.

`np.load` would allocate whatever a header asks for, and a second copy to change the layout.
"""

from __future__ import annotations

import io
import math
import warnings
from typing import Any

import numpy as np
from numpy.lib import format as numpy_format

from gaugehmc.errors import InputError
from gaugehmc.lattice.gauge.field import GaugeField
from gaugehmc.lattice.gauge.groups import usual_family
from gaugehmc.parallel.files import SharedFile
from gaugehmc.parallel.slabs import slabs
from gaugehmc.parallel.spread import spread
from gaugehmc.storage.formats.payload import Payload, number_type
from gaugehmc.storage.formats.protocol import Format, Reading, Source, Writing, check_size
from gaugehmc.storage.formats.survey import TOLERANCE
from gaugehmc.storage.formats.text import stated_group
from manifolds import SU, MatrixGroup, U
from manifolds.tracing import Array


def _header(head: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """The shape, whether the order is Fortran's, the type, and where the data begin."""
    stream = io.BytesIO(head)
    try:
        with warnings.catch_warnings(action="ignore"):
            if numpy_format.read_magic(stream)[0] == 1:
                header = numpy_format.read_array_header_1_0(stream)
            else:
                header = numpy_format.read_array_header_2_0(stream)
    except Exception as error:
        # The header is a Python literal, and its parser raises errors of many kinds.
        raise InputError(f"its header is truncated or corrupt: {str(error)[:80]}") from None
    return (*header, stream.tell())


def _group(shape: tuple[int, ...], number: np.dtype, expected: MatrixGroup | None) -> MatrixGroup:
    """The expected one if such links can lie in it, or else the one that they suggest."""
    if (
        number.char not in "fdFD"
        or not 5 <= len(shape) <= 7
        or shape[-3:-1] != (len(shape) - 3, shape[-1])
        or not all(type(extent) is int and extent > 0 for extent in shape)
    ):
        raise InputError(
            f"it holds {number.name} of shape {shape}, and links are 32- or 64-bit numbers "
            "with the axes (x, y, z, t, mu, row, column), in 2 to 4 dimensions"
        )
    n = shape[-1]
    if expected is not None and expected.n == n and np.can_cast(number, expected.dtype):
        return expected
    return stated_group(usual_family(n, number), str(n))


def _read(source: Source) -> Reading:
    shape, is_fortran, item, offset = _header(source.head)
    member: Any = (item.fields or {"links": (item, 0)}).get("links")
    if member is None or item.hasobject:
        raise InputError("it holds Python objects, or records with no member 'links'")
    member_type, member_offset = member[:2]
    number = member_type.base
    links_shape = shape + member_type.shape
    lattice = links_shape[:-3]
    group = _group(links_shape, number, source.group)
    check_size(source.size - offset, math.prod(shape) * item.itemsize, f"an array of {shape}")
    if not shape:
        # One record of whole fields.
        shape, is_fortran, item = links_shape, False, number
        offset += member_offset
    source.check_expected(lattice, group)
    source.check_memory(lattice, group, item.itemsize)
    domain = source.domain(lattice)
    links = np.empty(domain.local + links_shape[-3:], group.dtype)
    if source.ranks.size == 1:
        _fill(links, source, offset, item, len(shape), is_fortran)
    else:
        items = np.memmap(source.file, item, "r", offset, shape, "F" if is_fortran else "C")
        links[...] = (items["links"] if item.names else items)[domain.box]
    if source.group is None and isinstance(group, SU) and source.ranks.first(_has_phases(links)):
        group = U(group.n)
    return Reading(GaugeField(spread(links, domain), group), np.finfo(number).bits)


def _fill(
    links: Array, source: Source, offset: int, item: np.dtype, count: int, is_fortran: bool
) -> None:
    """From items that stand for all but the first `count` axes."""
    axes = range(count)
    stored = np.moveaxis(links, axes, axes[::-1]) if is_fortran else links
    for slab in slabs(stored.shape[:count], item.itemsize):
        part = stored[slab]
        items = source.array(offset, item, math.prod(part.shape[:count]))
        with np.errstate(all="ignore"):
            part[...] = (items["links"] if item.names else items).reshape(part.shape)
        offset += items.nbytes


def _has_phases(links: Array) -> bool:
    """Whether most determinants differ from 1. A few that do are damage to SU(N), not U(N)."""
    sample = links.reshape(-1, *links.shape[-2:])[:256]
    with np.errstate(all="ignore"):
        return bool(np.mean(np.abs(np.linalg.det(sample) - 1) > TOLERANCE) > 0.5)


def _write(file: SharedFile, writing: Writing) -> None:
    field, precision = writing.field, writing.precision
    descr = number_type(field.group, precision, "<").str
    header = {"descr": descr, "fortran_order": False, "shape": field.links.shape}
    numpy_format.write_array_header_1_0(file, header)
    payload = Payload(
        field.shape,
        field.group,
        precision,
        "<",
        order=lambda shape, places: np.unravel_index(places, shape),
    )
    payload.write(file, field.links)


NPY = Format(
    "NumPy",
    ".npy",
    lambda head: head.startswith(numpy_format.MAGIC_PREFIX),
    _read,
    _write,
    has_plaquette=False,
)
