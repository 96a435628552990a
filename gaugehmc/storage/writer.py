"""Writing a run directory.

Columns are only appended to, and each checkpoint has a new name. Nothing counts until the manifest,
which is replaced atomically, says so. A run that is killed at any moment therefore goes on from its
last manifest.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.parallel.ranks import ALONE, Ranks
from gaugehmc.storage import durable
from gaugehmc.storage.directory import (
    FORMAT,
    MANIFEST,
    MOMENTA,
    Manifest,
    column_name,
    holds_run,
    read_manifest,
    reading,
    rows_stored,
    state_name,
)
from gaugehmc.storage.history import Columns, History
from manifolds.tracing import Array

_DRAFT = "manifest.draft"
_LOCK = "lock"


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
        if MANIFEST in names:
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
        name = state_name(manifest)
        if self.manifest is None:
            # First of all, so that a directory with any data in it always has a manifest.
            empty = dict.fromkeys(["has_state", "has_memory", "has_momenta"], False)
            self._publish({**manifest, "trajectories": 0, **empty})
        earlier = self.manifest
        assert earlier is not None
        on_first(lambda: self._append(manifest, earlier, columns))
        if state is not None and not (earlier["has_state"] and name == state_name(earlier)):
            on_first(lambda: self._remove_states(but=state_name(earlier)))
            checkpoint = self.path / name
            durable.save_array(checkpoint, state)
            if manifest["has_momenta"]:
                durable.save_array(checkpoint.with_suffix(MOMENTA), memory["p"])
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
            stored = rows_stored(column, earlier)
            with durable.synced(self.path / column_name(i), "ab") as file:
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
            durable.rename(self.path / _DRAFT, self.path / MANIFEST)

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
