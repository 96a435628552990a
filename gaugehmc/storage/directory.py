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
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.run import Run
from gaugehmc.sampler.hmc import HMC
from gaugehmc.storage.history import Columns, as_run
from manifolds.tracing import Array

FORMAT = 1
_MANIFEST = "manifest.json"
_DRAFT = "manifest.draft"
_LOCK = "lock"
_COLUMN_TYPES = ("|b1", "<i8", "<f8", "<c16")

Manifest = dict[str, Any]


@contextlib.contextmanager
def _durably(path: Path, mode: str) -> Iterator[IO[bytes]]:
    with path.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever is wrong with a directory's contents as damage."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, FileNotFoundError) as error:
        raise InputError(
            f"the run in {path} is damaged: {type(error).__name__}: {error}"
        ) from error


def _state_name(manifest: Manifest) -> str:
    return f"state-{int(manifest['warmup']['done']) + int(manifest['trajectories'])}.npy"


def read_manifest(path: Path) -> Manifest:
    if not (path / _MANIFEST).is_file():
        cause = f"it has no {_MANIFEST}" if path.exists() else "it does not exist"
        raise InputError(f"{path} is not a run directory: {cause}")
    with reading(path):
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise InputError(
                f"the run in {path} has format {manifest['format']}, and this gaugehmc reads "
                f"format {FORMAT}: upgrade gaugehmc"
            )
    return manifest


def read_columns(path: Path, manifest: Manifest) -> Columns:
    columns = {}
    for i, column in enumerate(manifest["columns"]):
        if column["dtype"] not in _COLUMN_TYPES:
            raise ValueError(f"unknown column type {column['dtype']!r}")
        shape = (manifest["trajectories"], *column["shape"])
        file, dtype = path / f"column-{i}.bin", np.dtype(column["dtype"])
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
        method, warmup = HMC.from_json(manifest["method"]), manifest["warmup"]["done"]
        return as_run(read_columns(path, manifest), manifest["settings"], method, warmup, state)


class RunWriter:
    """Sole access to a directory that is new, is empty, or holds the run of `manifest`."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        import filelock

        self.path = path = Path(out)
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
        self.manifest = read_manifest(path) if (path / _MANIFEST).exists() else None
        with reading(path):
            # A run that kept nothing, and cannot go on, is no loss.
            if self.manifest and not (
                self.manifest["trajectories"] or self.manifest["settings"]["physics"]
            ):
                self.manifest = None

    @property
    def stored_seed(self) -> int:
        assert self.manifest is not None
        with reading(self.path):
            return int(self.manifest["settings"]["seed"])

    def check_same_run(self, settings: Mapping[str, Any]) -> None:
        """Refuse to continue the stored run with other settings."""
        assert self.manifest is not None
        with reading(self.path):
            stored, wanted = _flattened(self.manifest["settings"]), _flattened(settings)
        if settings["physics"] is None:
            raise InputError(
                f"{self.path} already holds a run, and one with functions of your own cannot go on"
            )
        for key in wanted | stored:
            # "target" only describes the physics, in words that may change.
            if key != "target" and stored.get(key) != wanted.get(key):
                raise InputError(
                    f"{self.path} holds a run with {key.removeprefix('physics.')} = "
                    f"{stored.get(key)!r}, not {wanted.get(key)!r}: choose another directory"
                )

    def close(self) -> None:
        self._lock.release()
        if self._created and self.manifest is None:
            with contextlib.suppress(OSError):
                (self.path / _LOCK).unlink(missing_ok=True)
                for folder in self._created:
                    folder.rmdir()

    def commit(
        self,
        settings: Mapping[str, Any],
        warmup: Mapping[str, Any],
        method: HMC,
        columns: Columns,
        state: Array | None,
    ) -> None:
        """Store the whole history so far, of which only the new rows are written."""
        manifest = {
            "format": FORMAT,
            "versions": {name: _version(name) for name in ("gaugehmc", "numpy", "llvmlite")},
            "settings": dict(settings),
            "warmup": dict(warmup),
            "method": method.as_json(),
            "trajectories": len(columns["seconds"]),
            "columns": [
                {"name": name, "dtype": x.dtype.str, "shape": x.shape[1:]}
                for name, x in columns.items()
            ],
            "has_state": state is not None,
        }
        if self.manifest is None:
            # First of all, so that a directory with any data in it always has a manifest.
            self._publish({**manifest, "trajectories": 0, "has_state": False})
        assert self.manifest is not None
        stored = self.manifest["trajectories"]
        for i, values in enumerate(columns.values()):
            with _durably(self.path / f"column-{i}.bin", "ab") as file:
                file.truncate(values[:stored].nbytes)
                file.write(np.ascontiguousarray(values[stored:]).data)
        state_name = _state_name(manifest)
        is_stored = self.manifest["has_state"] and state_name == _state_name(self.manifest)
        if state is not None and not is_stored:
            with _durably(self.path / state_name, "wb") as file:
                np.save(file, state)
        self._publish(manifest)
        for old in self.path.glob("state-*.npy"):
            if old.name != state_name and old.stem.removeprefix("state-").isdigit():
                old.unlink()

    def _publish(self, manifest: Manifest) -> None:
        with _durably(self.path / _DRAFT, "wb") as file:
            file.write(json.dumps(manifest, indent=1).encode())
        (self.path / _DRAFT).replace(self.path / _MANIFEST)
        self.manifest = manifest


def _flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= _flattened(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
