"""`Transition`: one update at a time, for a loop of the user's own."""

from __future__ import annotations

import dataclasses
import secrets
from typing import Any

import numpy as np

from gaugehmc.checks.gate import Gate
from gaugehmc.errors import InputError, whole_number
from gaugehmc.jit import Device, Direct, open_device
from gaugehmc.jit.direct import HostMemory
from gaugehmc.jit.gpu_arrays import bare, is_on_gpu, map_arrays, on_gpu, on_host
from gaugehmc.sampler.adaptation import Adaptation
from gaugehmc.sampler.methods import Method
from gaugehmc.sampler.model import Request, as_numbers, checked_arguments
from gaugehmc.sampler.points import PointChains
from gaugehmc.sampler.target import Target
from gaugehmc.storage.history import stats_of
from manifolds.tracing import Array


class Transition:
    """`q, stats = transition(q)`, for one point or for an array of one for each chain.

    Points come back as they were given: in NumPy or CuPy arrays, and in parts for a product. The
    first `warmup` calls tune what the method leaves out, and are not yet draws of the target.
    Left out, the device is "cuda" for CuPy arrays and "cpu" otherwise.
    """

    def __init__(
        self,
        target: Target,
        method: Method | None = None,
        *,
        seed: int | None = None,
        warmup: int | None = None,
        device: str | Device | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(target, Target):
            raise InputError(f"a Transition needs a Target, not {target!r}")
        seed = checked_arguments(target, method, None, seed)[2]
        self.target, self.seed = target, secrets.randbits(53) if seed is None else seed
        self._asked, self._device, self._threads = method, device, threads
        self._planned = None if warmup is None else whole_number("warmup", warmup, 0)
        self._chains: PointChains | None = None
        self._calls = self._changes = 0

    @property
    def is_tuning(self) -> bool:
        return self._chains is None or not self._warmup.is_over

    @property
    def method(self) -> Method | None:
        """As it stands now."""
        return self._asked if self._chains is None else self._warmup.tuned()

    def _open(self, points: Array, uses_gpu: bool) -> None:
        target, count = self.target, len(points)
        device = open_device(self._device or ("cuda" if uses_gpu else "cpu"), self._threads)
        method = target.completed(self._asked, count)
        moves, stays = (
            method.moves(target.term_count),
            uses_gpu and not isinstance(device, HostMemory),
        )
        self._request = Request(device, count, self.seed, moves, {}, method, stays)
        self._gate = Gate(target, method, device, self.seed)
        self._warmup = Adaptation(target, method, moves, self._planned)
        if self._planned is None and not self._warmup.has_work:
            self._warmup.state.planned = 0
        self._start(points)
        self._gate.measure(self._warmup.tuned(), on_host(points), self._warmup.is_over)

    def _start(self, points: Array) -> None:
        memory = self._chains.memory() if self._chains else {}
        self._chains = self.target.start(self._request, points)
        self._chains.recall(memory)
        self._readings = self.target.readings() if self.target.is_traced else None

    def _has_changed(self, chains: PointChains) -> bool:
        """Whether the potential is no longer the one that was traced."""
        if self._readings is None:
            return False
        if not np.array_equal(self.target.readings(), self._readings, equal_nan=True):
            return True
        here = self.target.readings(on_host(chains.present()[:1]))
        return not np.allclose(here, chains.first_potential(), rtol=1e-9, atol=1e-9)

    def __call__(self, q: Any) -> tuple[Any, dict[str, Any]]:
        manifold, places = self.target.manifold, list[bool]()
        map_arrays(lambda x: places.append(is_on_gpu(x)), q)
        points = as_numbers(on_gpu(q) if any(places) else q, manifold)
        if not hasattr(points, "ndim"):
            raise InputError(f"a Transition takes points, not {q!r}")
        is_single = points.ndim <= len(manifold.shape)
        points = points[None] if is_single else points
        if self._chains is None:
            self._open(points, any(places))
        else:
            self._chains.load(points)
            if self._has_changed(self._chains):
                self._changes += 1
                # One that keeps changing is better run directly than compiled each time.
                if self._changes == 2 and isinstance(self._request.device, HostMemory):
                    self._request = dataclasses.replace(self._request, device=Direct())
                self._start(points)
        assert self._chains is not None
        warmup = self._warmup
        setting = warmup.tuned().setting() if warmup.is_over else warmup.setting()
        batch = self._chains.advance(
            self._calls, 1, setting if self._calls else setting._replace(persistence=0.0)
        )
        self._calls += 1
        if not warmup.is_over:
            warmup.update(batch)
            if warmup.is_over:
                self._chains.check_precision()
                self._gate.measure(warmup.tuned(), self._chains.points(), True)
        own = 0 if is_single else slice(None)
        steps = setting.steps_for(batch.outcome.length)
        stats = stats_of(batch, self._request.moves.force_evaluations(steps))
        moved = manifold.to_user((on_gpu if any(places) else on_host)(batch.draws[0])[own].copy())
        return bare(moved), {name: x[0, own] for name, x in {**stats, **batch.observables}.items()}
