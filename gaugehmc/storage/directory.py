"""The files of a run directory, and reading them. `docs/run-directories.md` gives the format.

Only what the manifest counts is part of the run, so a reader needs no lock.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.parallel.ranks import Ranks
from gaugehmc.run import Run
from gaugehmc.sampler.model import Period
from gaugehmc.storage.history import Columns, as_run
from manifolds.tracing import Array

FORMAT = 2
MANIFEST = "manifest.json"
CONFIGURATIONS = "configurations"
MOMENTA = ".p.npy"
# A network file system may show a machine an old manifest for a minute.
_PAUSES = (0.0, 0.0, 0.1, 1.0, 4.0, 15.0, 45.0)
_COLUMN_TYPES = ("|b1", "<i8", "<f8", "<c16")
_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    EOFError,
    zipfile.BadZipFile,
    FileNotFoundError,
)

Manifest = dict[str, Any]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever is wrong with a directory's contents as damage."""
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"the run in {path} is damaged: {type(error).__name__}: {error}"
        ) from error


def state_name(manifest: Manifest) -> str:
    stages = (manifest["thermalised"], manifest["warmup"]["done"], manifest["trajectories"])
    return f"state-{sum(map(int, stages))}.npy"


def column_name(number: int) -> str:
    return f"column-{number}.bin"


def rows_stored(column: Mapping[str, Any], manifest: Manifest) -> int:
    return Period(column["every"], column["first"]).count(manifest["trajectories"])


def holds_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def read_manifest(path: Path) -> Manifest:
    if not holds_run(path):
        cause = f"it has no {MANIFEST}" if path.exists() else "it does not exist"
        raise InputError(f"{path} is not a run directory: {cause}")
    with reading(path):
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] not in range(1, FORMAT + 1):
            raise InputError(
                f"the run in {path} has format {manifest['format']}, and this gaugehmc reads "
                f"up to format {FORMAT}: upgrade gaugehmc"
            )
    return manifest


def read_columns(path: Path, manifest: Manifest) -> Columns:
    columns = {}
    for i, column in enumerate(manifest["columns"]):
        if column["dtype"] not in _COLUMN_TYPES:
            raise ValueError(f"unknown column type {column['dtype']!r}")
        shape = (rows_stored(column, manifest), *column["shape"])
        file, dtype = path / column_name(i), np.dtype(column["dtype"])
        size = math.prod(shape)
        if size and file.stat().st_size < size * dtype.itemsize:
            raise ValueError(f"{file.name} is cut short")
        values = np.fromfile(file, dtype, size) if size else np.empty(0, dtype)
        columns[column["name"]] = values.reshape(shape)
    return columns


def read_state(path: Path, manifest: Manifest) -> Array | None:
    """Mapped, so that it is read only if it is used. None before the first trajectory."""
    if not manifest["has_state"]:
        return None
    return np.load(path / state_name(manifest), mmap_mode="c", allow_pickle=False)


def read_memory(path: Path, manifest: Manifest) -> dict[str, Array]:
    """The other arrays of a checkpoint."""
    state = path / state_name(manifest)
    found = {}
    if manifest["has_memory"]:
        with np.load(state.with_suffix(".npz"), allow_pickle=False) as arrays:
            found = dict(arrays)
    # Format 1 has the momenta in the archive.
    if manifest.get("has_momenta"):
        found["p"] = np.load(state.with_suffix(MOMENTA), mmap_mode="c", allow_pickle=False)
    return found


def load(out: str | os.PathLike[str]) -> Run:
    """The run in a directory, as of its last checkpoint. It may still be going on."""
    path = Path(out)
    manifest = read_manifest(path)
    with reading(path):
        try:
            state = read_state(path, manifest)
        except FileNotFoundError:
            # A running job has just replaced its checkpoint.
            manifest = read_manifest(path)
            state = read_state(path, manifest)
        return as_run(read_columns(path, manifest), manifest, state)


def load_together(path: Path, ranks: Ranks) -> Run:
    """As of the same checkpoint on every rank, though a running job may replace it meanwhile."""
    for pause in _PAUSES:
        time.sleep(pause)
        with ranks.agreeing():
            run = load(path)
        if len(set(ranks.gathered((run.thermalised, run.warmup, len(run.seconds))))) == 1:
            return run
    raise InputError(f"the ranks see different checkpoints in {path}: they need one file system")
