"""The record of the kept trajectories: one array for each column, in memory and on disk alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit.memory import free_host_memory
from gaugehmc.run import Run
from gaugehmc.sampler.hmc import HMC
from gaugehmc.sampler.model import Batch
from manifolds.product import Product
from manifolds.protocol import Failure, Manifold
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
        "divergent": (outcome.delta_h > DIVERGENCE) & (outcome.failure == 0),
        "non_finite": np.isinf(outcome.delta_h) & (outcome.failure == 0),
        "force_evaluations": np.full(outcome.delta_h.shape, forces, np.int64),
        "length": outcome.length,
        "failure": np.minimum(outcome.failure, Failure.OTHER).astype(np.int64),
        "solver_iterations": outcome.iterations.astype(np.int64),
        "log_jacobian": outcome.log_jacobian.astype(float),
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
        needed, free = capacity * row_bytes, free_host_memory()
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


def parts_of(manifold: Manifold) -> list[Any] | None:
    """How the numbers of a product's point divide: [name, parts or type, shape] for each part."""
    if not isinstance(manifold, Product):
        return None
    return [
        [name, parts_of(part), []]
        if isinstance(part, Product)
        else [name, np.dtype(part.dtype).str, list(part.shape)]
        for name, part in manifold.parts.items()
    ]


def _record_type(parts: Any) -> np.dtype[Any]:
    if isinstance(parts, str):
        return np.dtype(parts)
    return np.dtype([(name, _record_type(kind), tuple(shape)) for name, kind, shape in parts])


def _in_parts(points: Array | None, parts: list[Any] | None) -> Array | None:
    if points is None or parts is None:
        return points
    return points.view(_record_type(parts))[..., 0].view(np.recarray)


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
        draws=_in_parts(columns["draws"].swapaxes(0, 1), settings["parts"])
        if "draws" in columns
        else None,
        final=_in_parts(final, settings["parts"]),
        seconds=columns["seconds"],
    )
