"""The record of the kept trajectories: one array for each column, in memory and on disk alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import psutil

from gaugehmc.errors import InputError
from gaugehmc.run import Run
from gaugehmc.sampler.hmc import HMC
from gaugehmc.sampler.model import Batch
from manifolds.tracing import Array

DIVERGENCE = 1000.0
"""A ΔH beyond this means that the integration has left the true path."""

Columns = dict[str, Array]
"""Arrays with the axes (trajectory, chain, …), named `stats/…`, `observables/…` or `draws`.

`seconds` has no axis of chains.
"""


def columns_of(
    batch: Batch, observables: Mapping[str, Array], forces: int, seconds: float
) -> Columns:
    outcome = batch.outcome
    stats = {
        "delta_h": outcome.delta_h,
        "accepted": outcome.accepted != 0,
        "divergent": outcome.delta_h > DIVERGENCE,
        "non_finite": np.isinf(outcome.delta_h) & (outcome.failure == 0),
        "force_evaluations": np.full(outcome.delta_h.shape, forces, np.int64),
        "length": outcome.length,
    }
    count = len(outcome.delta_h)
    return {
        **{f"stats/{name}": values for name, values in stats.items()},
        **{f"observables/{name}": values for name, values in observables.items()},
        **({} if batch.draws is None else {"draws": batch.draws}),
        "seconds": np.full(count, seconds / max(count, 1)),
    }


class History:
    """Room for `capacity` trajectories, with the columns of an example."""

    def __init__(self, example: Columns, capacity: int) -> None:
        row_bytes = sum(x.itemsize * int(np.prod(x.shape[1:])) for x in example.values())
        needed, free = capacity * row_bytes, psutil.virtual_memory().available
        if needed > free:
            raise InputError(
                f"{capacity} draws would need {needed / 1e9:.3g} GB of memory, "
                f"and {free / 1e9:.3g} GB is free"
            )
        self._room = {
            name: np.empty((capacity, *x.shape[1:]), x.dtype) for name, x in example.items()
        }
        self.length = 0

    def append(self, columns: Columns) -> None:
        end = self.length + len(columns["seconds"])
        for name, room in self._room.items():
            room[self.length : end] = columns[name]
        self.length = end

    @property
    def columns(self) -> Columns:
        return {name: room[: self.length] for name, room in self._room.items()}


def as_run(
    columns: Columns, settings: Mapping[str, Any], method: HMC, warmup: int, final: Array
) -> Run:
    def group(prefix: str) -> Columns:
        return {n.removeprefix(prefix): x.T for n, x in columns.items() if n.startswith(prefix)}

    return Run(
        target=settings["target"],
        method=method,
        seed=settings["seed"],
        warmup=warmup,
        observables=group("observables/"),
        stats=group("stats/"),
        draws=columns["draws"].swapaxes(0, 1) if "draws" in columns else None,
        final=final,
        seconds=columns["seconds"],
    )
