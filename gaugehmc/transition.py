"""`Transition`: one update at a time, for a loop of the user's own."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gaugehmc.checks.gate import Gate
from gaugehmc.errors import InputError, whole_number
from gaugehmc.jit import Device, Direct, open_device
from gaugehmc.jit.direct import HostMemory
from gaugehmc.jit.gpu_arrays import any_on_gpu, bare, on_gpu, on_host
from gaugehmc.sampler.adaptation import Adaptation
from gaugehmc.sampler.hmc import Setting
from gaugehmc.sampler.methods import Method
from gaugehmc.sampler.model import Request, as_numbers, checked_arguments
from gaugehmc.sampler.points import PointChains
from gaugehmc.sampler.randomness import fresh_seed
from gaugehmc.sampler.target import Target
from gaugehmc.storage.history import stats_of
from manifolds.tracing import Array

# A potential that has changed is run directly, until it has stayed the same for this many calls.
_CALLS_BEFORE_COMPILING = 100


class Transition:
    """`q, stats = transition(q)`, for one point or for an array of one for each chain.

    Points come back as they were given: in NumPy or CuPy arrays, and in parts for a product. The
    first `warmup` calls tune what the method leaves out, and are not yet draws of the target.
    Left out, the device is "cuda" for CuPy arrays and "cpu" otherwise.

    Each call samples the potential as it is then, with whatever it has captured.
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
        _, _, seed = checked_arguments(target, method, None, seed)
        self.target = target
        self.seed = fresh_seed() if seed is None else seed
        self._asked, self._device, self._threads = method, device, threads
        self._planned = None if warmup is None else whole_number("warmup", warmup, 0)
        self._chains: PointChains | None = None
        self._calls = self._latest_change = 0
        self._is_direct = False
        self._returned: Array = None

    @property
    def is_tuning(self) -> bool:
        return self._chains is None or not self._warmup.is_over

    @property
    def method(self) -> Method | None:
        """As it stands now."""
        return self._asked if self._chains is None else self._warmup.tuned()

    def _open(self, points: Array, uses_gpu: bool) -> None:
        target = self.target
        device = open_device(self._device or ("cuda" if uses_gpu else "cpu"), self._threads)
        method = target.completed(self._asked)
        stays = uses_gpu and not isinstance(device, HostMemory)
        moves = method.moves(target.term_count)
        self._request = Request(device, len(points), self.seed, moves, {}, method, stays)
        self._gate = Gate(target, method, device, self.seed)
        self._warmup = Adaptation(target, method, moves, self._planned)
        if self._planned is None and not self._warmup.has_work:
            self._warmup.state.planned = 0
        self._has_passed_gate = False

    def _started(self, points: Array, is_direct: bool) -> PointChains:
        request = dataclasses.replace(self._request, chains=len(points))
        direct = dataclasses.replace(request, device=Direct(), stays_on_gpu=False)
        chains = self.target.start(direct if is_direct else request, points, "q")
        if self._chains and request.chains == self._request.chains:
            chains.recall(self._chains.memory())
        self._request, self._is_direct = request, is_direct
        return chains

    def _chains_at(self, points: Array) -> PointChains:
        """Chains at these points, of the potential as it is now."""
        chains, count = self._chains, self._request.chains
        if chains is None:
            return self._started(points, is_direct=False)
        if len(points) != count and self.is_tuning:
            raise InputError(
                f"this Transition is tuning on {count} chains, and can take {len(points)} only "
                "once that is over"
            )
        if self.target.has_changed_since(chains.system):
            self._latest_change = self._calls
            return self._started(points, is_direct=True)
        is_settled = self._calls - self._latest_change >= _CALLS_BEFORE_COMPILING
        if len(points) != count or (self._is_direct and is_settled):
            return self._started(points, self._is_direct and not is_settled)
        chains.load(points, "q")
        return chains

    def _pass_gate(self, chains: PointChains) -> None:
        """At the start, and again for the tuned method. A refusal stands for every later call."""
        if self._gate.must_measure and not self._has_passed_gate:
            self._gate.measure(self._warmup.tuned(), chains.points(), self._warmup.is_over)
            self._has_passed_gate = True

    def _setting(self, points: Array) -> Setting:
        warmup, last = self._warmup, self._returned
        setting = warmup.tuned().setting() if warmup.is_over else warmup.setting()
        # Kept momenta belong to the points at which they were left.
        is_same = last is not None and last.shape == points.shape and np.all(last == points)
        return setting if is_same else setting._replace(persistence=0.0)

    def __call__(self, q: Any) -> tuple[Any, dict[str, Any]]:
        manifold = self.target.manifold
        uses_gpu = any_on_gpu(q)
        points = as_numbers(q, manifold, "q")
        if not getattr(points, "size", 0):
            raise InputError(f"a Transition takes one or more points, not {q!r}")
        is_single = points.ndim <= len(manifold.shape)
        points = points[None] if is_single else points
        if self._chains is None:
            self._open(points, uses_gpu)
        self._chains = chains = self._chains_at(points)
        self._pass_gate(chains)
        if not self.is_tuning:
            chains.check_precision()

        setting = self._setting(points)
        batch = chains.advance(self._calls, 1, setting)
        self._calls += 1
        ends, potential = batch.draws[0], batch.potential[0]
        if self.is_tuning:
            self._warmup.update(batch)
            # Warm-up may have moved a chain that was stuck.
            ends, potential = chains.present(), chains.potential()
            if not self.is_tuning:
                self._has_passed_gate = False  # the tuned method has yet to be measured

        own = 0 if is_single else slice(None)
        ends = on_gpu(ends) if uses_gpu else on_host(ends)
        moved = manifold.to_user(ends[own].copy())
        if self._request.keeps_momenta:
            self._returned = manifold.from_user(moved).reshape(points.shape).copy()
        forces = self._request.moves.force_evaluations(setting.steps_for(batch.outcome.length))
        stats = {name: x[0, own] for name, x in stats_of(batch, forces).items()}
        return bare(moved), stats | {"potential": potential[own]}
