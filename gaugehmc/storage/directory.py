"""Run directories. `docs/run-directories.md` gives the format.

Columns are only appended to, and each checkpoint has a new name. Nothing counts until the manifest,
which is replaced atomically, says so. A reader therefore needs no lock, and a run that is killed
at any moment goes on from its last manifest.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import math
import os
import re
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.parallel.ranks import ALONE, Ranks
from gaugehmc.run import Run
from gaugehmc.sampler.model import Period
from gaugehmc.storage import durable
from gaugehmc.storage.history import Columns, History, as_run
from manifolds.tracing import Array

FORMAT = 2
_MANIFEST = "manifest.json"
_DRAFT = "manifest.draft"
_LOCK = "lock"
_MOMENTA = ".p.npy"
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


def _state_name(manifest: Manifest) -> str:
    stages = (manifest["thermalised"], manifest["warmup"]["done"], manifest["trajectories"])
    return f"state-{sum(map(int, stages))}.npy"


def _column_name(number: int) -> str:
    return f"column-{number}.bin"


def _rows(column: Mapping[str, Any], manifest: Manifest) -> int:
    return Period(column["every"], column["first"]).count(manifest["trajectories"])


def holds_run(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


def read_manifest(path: Path) -> Manifest:
    if not holds_run(path):
        cause = f"it has no {_MANIFEST}" if path.exists() else "it does not exist"
        raise InputError(f"{path} is not a run directory: {cause}")
    with reading(path):
        manifest = json.loads((path / _MANIFEST).read_bytes())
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
        shape = (_rows(column, manifest), *column["shape"])
        file, dtype = path / _column_name(i), np.dtype(column["dtype"])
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
    return np.load(path / _state_name(manifest), mmap_mode="c", allow_pickle=False)


def read_memory(path: Path, manifest: Manifest) -> dict[str, Array]:
    """The other arrays of a checkpoint."""
    state = path / _state_name(manifest)
    found = {}
    if manifest["has_memory"]:
        with np.load(state.with_suffix(".npz"), allow_pickle=False) as arrays:
            found = dict(arrays)
    # Format 1 has the momenta in the archive.
    if manifest.get("has_momenta"):
        found["p"] = np.load(state.with_suffix(_MOMENTA), mmap_mode="c", allow_pickle=False)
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


class RunWriter:
    """Sole access to a directory that is new, is empty, or holds the run of `manifest`.

    The first rank holds the lock, and writes all but the fields.
    """

    def __init__(self, out: str | os.PathLike[str], ranks: Ranks = ALONE) -> None:
        self.path, self._ranks = Path(out), ranks
        self.manifest: Manifest | None = ranks.on_first(self._open)

    def _open(self) -> Manifest | None:
        import filelock

        path = self.path
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, not a run directory")
        self._created = [folder for folder in (path, *path.parents) if not folder.exists()]
        names = set() if self._created else {entry.name for entry in path.iterdir()}
        if _MANIFEST in names:
            read_manifest(path)
        elif names - {_LOCK, _DRAFT}:
            raise InputError(
                f"{path} holds other files and no run: choose a new or empty directory"
            )
        path.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(path / _LOCK, blocking=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another process is running in {path}") from None
        manifest = read_manifest(path) if holds_run(path) else None
        with reading(path):
            # A run that kept nothing, and cannot go on, is no loss.
            if manifest and not (
                manifest["trajectories"]
                or (manifest["has_state"] and manifest["settings"]["physics"])
            ):
                return None
        return manifest

    def stored(self, setting: str) -> Any:
        assert self.manifest is not None
        with reading(self.path):
            return self.manifest["settings"][setting]

    def check_same_run(self, settings: Mapping[str, Any]) -> None:
        """Refuse to continue the stored run with other settings."""
        assert self.manifest is not None
        with reading(self.path):
            stored, wanted = _flattened(self.manifest["settings"]), _flattened(settings)
        if settings["physics"] is None:
            raise InputError(
                f"{self.path} already holds a run, and one of a FieldTheory "
                "or your own drift cannot go on"
            )
        now, then = (np.array(x.pop("readings", None) or [], float) for x in (wanted, stored))
        for key in wanted | stored:
            # "about" only describes the physics, in words that may change.
            if not key.startswith("about.") and stored.get(key) != wanted.get(key):
                raise InputError(
                    f"{self.path} holds a run with {key.removeprefix('physics.')} = "
                    f"{stored.get(key)!r}, not {wanted.get(key)!r}: choose another directory"
                )
        self.check_same_potential(now, then, 1e-11)

    def check_same_potential(self, now: Array, then: Array, tolerance: float) -> None:
        if not np.allclose(now, then, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise InputError(
                f"{self.path} holds a run of another potential, or of other data: "
                "choose another directory"
            )

    def close(self) -> None:
        if self._ranks.rank:
            return
        self._lock.release()
        if self._created and self.manifest is None:
            with contextlib.suppress(OSError):
                (self.path / _LOCK).unlink(missing_ok=True)
                for folder in self._created:
                    folder.rmdir()

    def commit(
        self,
        record: Mapping[str, Any],
        history: History,
        state: Array | None,
        memory: dict[str, Array],
    ) -> None:
        """Store the whole history so far, of which only the new rows are written."""
        manifest = {
            "format": FORMAT,
            "versions": {name: _version(name) for name in ("gaugehmc", "numpy", "llvmlite")},
            **record,
            "trajectories": history.length,
            "columns": [
                {"name": name, "dtype": x.dtype.str, "shape": x.shape[1:]}
                | history.periods[name]._asdict()
                for name, x in history.columns.items()
            ],
            "has_state": state is not None,
            "has_memory": state is not None and bool(memory.keys() - {"p"}),
            "has_momenta": state is not None and "p" in memory,
        }
        with durable.writing(self.path):
            self._write(manifest, history.columns, state, memory)

    def _write(
        self, manifest: Manifest, columns: Columns, state: Array | None, memory: dict[str, Array]
    ) -> None:
        on_first = self._ranks.on_first
        name = _state_name(manifest)
        if self.manifest is None:
            # First of all, so that a directory with any data in it always has a manifest.
            empty = dict.fromkeys(["has_state", "has_memory", "has_momenta"], False)
            self._publish({**manifest, "trajectories": 0, **empty})
        earlier = self.manifest
        assert earlier is not None
        on_first(lambda: self._append(manifest, earlier, columns))
        if state is not None and not (earlier["has_state"] and name == _state_name(earlier)):
            on_first(lambda: self._remove_states(but=_state_name(earlier)))
            checkpoint = self.path / name
            durable.save_array(checkpoint, state)
            if manifest["has_momenta"]:
                durable.save_array(checkpoint.with_suffix(_MOMENTA), memory["p"])
            if manifest["has_memory"]:
                others = {key: x for key, x in memory.items() if key != "p"}
                on_first(lambda: durable.save_arrays(checkpoint.with_suffix(".npz"), others))
        elif state is not None:
            # The checkpoint stays as it is, in the format that wrote it.
            manifest |= {key: earlier.get(key, False) for key in ("has_memory", "has_momenta")}
        self._publish(manifest)
        on_first(lambda: self._remove_states(but=name))

    def _append(self, manifest: Manifest, earlier: Manifest, columns: Columns) -> None:
        for i, column in enumerate(manifest["columns"]):
            values = columns[column["name"]]
            stored = _rows(column, earlier)
            with durable.synced(self.path / _column_name(i), "ab") as file:
                file.truncate(values[:stored].nbytes)
                file.write(values[stored:].tobytes())

    def _remove_states(self, but: str) -> None:
        for old in self.path.glob("state-*.np[yz]"):
            found = re.fullmatch(r"(state-\d+)(\.p\.npy|\.np[yz])", old.name)
            if found and found[1] != Path(but).stem:
                old.unlink()

    def _publish(self, manifest: Manifest) -> None:
        def replace() -> None:
            with durable.synced(self.path / _DRAFT, "wb") as file:
                file.write(json.dumps(manifest, indent=1).encode())
            durable.rename(self.path / _DRAFT, self.path / _MANIFEST)

        self._ranks.on_first(replace)
        self.manifest = manifest


def _flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
