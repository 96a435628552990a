"""Reading and writing a file in any of the formats, with the checks that all of them share."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gaugehmc.errors import InputError, one_of, whole_number
from gaugehmc.lattice.gauge.boundaries import checked_twist
from gaugehmc.lattice.gauge.field import GaugeField
from gaugehmc.lattice.gauge.groups import gauge_group
from gaugehmc.parallel.files import SharedFile, shared_file
from gaugehmc.parallel.ranks import ALONE, Ranks
from gaugehmc.storage.formats import ildg, milc, nersc, npy, openqcd
from gaugehmc.storage.formats.protocol import (
    HEAD_BYTES,
    Format,
    Reading,
    Source,
    Writing,
    group_name,
)
from gaugehmc.storage.formats.survey import survey
from gaugehmc.storage.formats.text import extents, printable
from manifolds import MatrixGroup

FORMATS: Mapping[str, Format] = {
    "nersc": nersc.NERSC,
    "ildg": ildg.ILDG,
    "milc": milc.MILC,
    "npy": npy.NPY,
    # Last, since it alone has no magic number.
    "openqcd": openqcd.OPENQCD,
}

_SLACK = {32: 1e-6, 64: 1e-11}
"""How far a stated mean may be off, beyond its printed digits."""
_LONGEST_LABEL = 200


def read_gauge(
    path: str | os.PathLike[str],
    *,
    shape: Sequence[int] | None = None,
    group: MatrixGroup | None = None,
    twist: Mapping[str, int] | None = None,
    ranks: Ranks = ALONE,
    split: Sequence[int] | None = None,
) -> GaugeField:
    """The links as they are stored, in 64 bits, once every check that the file allows has passed.

    `shape`, `group` and `twist` supply what the file does not state, and must agree with the rest.
    """
    path = Path(path)
    with _refusing(f"cannot read {path}"):
        lattice = None if shape is None else _checked_shape(shape)
        group = None if group is None else gauge_group(group)
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError("it is not a regular file")
        with path.open("rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(HEAD_BYTES)
            found = next((each for each in FORMATS.values() if each.recognises(head)), None)
            if found is None:
                titles = ", ".join(each.title for each in FORMATS.values())
                raise InputError(
                    f"it is in none of the formats {titles}" if size else "it is empty"
                )
            reading = found.read(Source(file, size, head, lattice, group, ranks, split))
        field = _as_expected(reading.field, group, twist)
        _verify(field, reading)
    return field


def write_gauge(
    path: str | os.PathLike[str],
    field: Any,
    format: str,
    *,
    precision: int | None = None,
    label: str = "",
    overwrite: bool = False,
) -> None:
    """Write a `GaugeField`, or its links, whole or not at all. Equal fields give equal bytes."""
    path = Path(path)
    with _refusing(f"cannot write {path}"):
        field = field if isinstance(field, GaugeField) else GaugeField(field)
        check_writable(format, field.shape, field.group, field.boundary, field.twist)
        chosen = _format(format)
        if precision not in (None, *chosen.precisions):
            choices = " or ".join(map(str, chosen.precisions))
            raise InputError(f"the precision of {chosen.title} is {choices}, not {precision!r}")
        bits = int(precision or chosen.precisions[0])
        label = printable(str(label)[:_LONGEST_LABEL])
        with _atomically(path, overwrite, field.ranks) as file:
            chosen.write(file, Writing(field, bits, survey(field, chosen.has_plaquette), label))


def check_writable(
    format: str,
    shape: Sequence[int],
    group: MatrixGroup,
    boundary: str,
    twist: Mapping[str, int] | None,
) -> None:
    """Refuse a kind of field that the format cannot hold."""
    chosen, name = _format(format), group_name(group)
    for is_beyond, cause in (
        (chosen.only_su3 and name != "SU(3)", f"only SU(3), not {name}"),
        (chosen.only_4d and len(shape) != 4, f"only 4 dimensions, not {len(shape)}"),
        (
            chosen.only_even and any(n % 2 for n in shape),
            f"only even extents, not {extents(shape)}",
        ),
        (not chosen.takes_open and boundary == "open", "no open boundaries"),
        (not chosen.takes_twist and checked_twist(twist, len(shape), group), "no twist"),
    ):
        if is_beyond:
            raise InputError(f"the {chosen.title} format holds {cause}: choose nersc or npy")


def _format(name: str) -> Format:
    return FORMATS[one_of("format", name, FORMATS)]


def _checked_shape(shape: Any) -> tuple[int, ...]:
    given = tuple(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else ()
    if not 2 <= len(given) <= 4:
        raise InputError(f"a shape is 2 to 4 extents, as (4, 4, 4, 8), not {shape!r}")
    return tuple(whole_number("an extent", extent, 1) for extent in given)


def _as_expected(
    stored: GaugeField, group: MatrixGroup | None, twist: Mapping[str, int] | None
) -> GaugeField:
    """With the caller's own group, which may have a drift, and twist."""
    field = GaugeField(
        stored.links, group or stored.group, stored.twist if twist is None else twist
    )
    if stored.twist and stored.twist != field.twist:
        raise InputError(f"its twist is {stored.twist}, not {field.twist}")
    return field


def _verify(field: GaugeField, reading: Reading) -> None:
    found = survey(field, reading.plaquette is not None)
    # A header may date from before its links were widened.
    slack = _SLACK[32 if found.typical_error > _SLACK[64] else reading.precision]
    for name, mean, stated in (
        ("plaquette", found.plaquette, reading.plaquette),
        ("link trace", found.link_trace, reading.link_trace),
    ):
        if stated is not None and not abs(mean - stated.value) <= stated.rounding + slack:
            raise InputError(
                f"it is corrupt: its {name} is {mean:.13g}, and it states {stated.value:.13g}"
            )


@contextlib.contextmanager
def _refusing(action: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(printable(f"{action}: {error}")) from None
    except OSError as error:
        raise InputError(printable(f"{action}: {error.strerror or error}")) from error
    except MemoryError:
        raise InputError(printable(f"{action}: there is not enough memory")) from None


@contextlib.contextmanager
def _atomically(path: Path, overwrite: bool, ranks: Ranks) -> Iterator[SharedFile]:
    def check_replaceable() -> None:
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError("it exists, and is not a regular file")
            if status.st_size and not overwrite:
                raise InputError("it exists already: --overwrite, or overwrite=True, replaces it")

    def put_in_place() -> None:
        # Writing may have taken minutes.
        check_replaceable()
        draft.replace(target)

    ranks.on_first(check_replaceable)
    target = path.resolve()
    draft = target.with_name(f".gaugehmc-{ranks.first(secrets.token_hex(8))}.draft")
    try:
        with shared_file(draft, ranks) as file:
            yield file
        ranks.on_first(put_in_place)
    finally:
        draft.unlink(missing_ok=True)
