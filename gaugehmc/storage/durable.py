"""Writes that outlast a loss of power, and the message for one that fails."""

from __future__ import annotations

import contextlib
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.parallel.files import shared_file
from gaugehmc.parallel.spread import Spread
from manifolds.tracing import Array


@contextlib.contextmanager
def synced(path: Path, mode: str) -> Iterator[IO[bytes]]:
    with path.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _whole_or_removed(path: Path) -> Iterator[IO[bytes]]:
    try:
        with synced(path, "wb") as file:
            yield file
    except OSError:
        path.unlink(missing_ok=True)
        raise


def save_array(path: Path, array: Array) -> None:
    """All ranks write a `Spread` array together."""
    if isinstance(array, Spread):
        header = {
            "descr": np.lib.format.dtype_to_descr(array.dtype),
            "fortran_order": False,
            "shape": array.shape,
        }
        with shared_file(path, array.domain.ranks) as shared:
            np.lib.format.write_array_header_1_0(shared, header)
            shared.write_array(array)
    else:
        with _whole_or_removed(path) as file:
            # Given a real file, NumPy writes through C, and misses a disk that fills at the end.
            np.save(types.SimpleNamespace(write=file.write), array)


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    with _whole_or_removed(path) as file:
        np.savez(file, **arrays)


def rename(source: Path, target: Path) -> None:
    """Atomically."""
    source.replace(target)
    # Not every system can open a directory, or sync one.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        raise OSError(
            cause.errno,
            f"cannot write in {path}: {cause.strerror or cause}. What was stored is whole, "
            "and the same command goes on from there",
        ) from error
