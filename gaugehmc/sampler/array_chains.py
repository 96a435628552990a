"""Chains for which Python makes each step, on NumPy's or CuPy's arrays of them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gaugehmc.jit import Grid, plain_codec
from gaugehmc.jit.gpu_arrays import on_gpu, on_host
from gaugehmc.sampler import model
from gaugehmc.sampler.array_streams import ArrayStreams
from gaugehmc.sampler.hmc import Setting, State
from gaugehmc.sampler.masses import Masses
from gaugehmc.sampler.model import Batch, Request
from gaugehmc.sampler.point_system import PointSystem
from gaugehmc.sampler.points import PointChains
from manifolds.tracing import Array

# About how many copies of the chains' points a transition holds at once.
_WORKING_COPIES = 40


class ArrayChains(PointChains):
    def __init__(self, system: PointSystem, request: Request, uses_gpu: bool) -> None:
        super().__init__(system, request)
        grid = Grid(request.device, request.chains)
        grid.field(plain_codec(model.point_spec(system.manifold)), _WORKING_COPIES)
        grid.check_memory()
        self._moved: Callable[[Any], Any] = on_gpu if uses_gpu else on_host
        self._streams = ArrayStreams(request.device, request.chains, request.seed, self._moved)
        self._state = State(None, None)
        self._masses: Masses | None = None
        self._with_masses = system

    def _place(self, q: Array) -> None:
        q, p = self._moved(q), self._state.p
        if p is None and self._request.keeps_momenta:
            p = np.zeros_like(q)
        self._state = State(q, None, p)

    def _evaluate(self) -> tuple[Array, Array]:
        potential, force = self.system.potential_and_force(self._state.q)
        self._state = self._state._replace(potential=potential)
        return potential, force

    def present(self) -> Array:
        return self._state.q if self._request.stays_on_gpu else on_host(self._state.q)

    @np.errstate(all="ignore")
    def advance(self, first: int, count: int, setting: Setting) -> Batch:
        if setting.masses is not self._masses:
            operators = setting.masses.operators if setting.masses else ()
            self._with_masses = self.system.with_masses(operators)
            self._masses = setting.masses
        stream = self._streams.at(first)
        self._state, record = self._transition(self._with_masses, setting, self._state, stream)
        zeros = np.zeros_like(self._state.potential)
        records = on_host(np.stack([zeros + member for member in record]))
        return self._batch(records[:, None], self.present()[None])

    def memory(self) -> dict[str, Array]:
        return {"p": on_host(self._state.p)[:, None]} if self._request.keeps_momenta else {}

    def recall(self, memory: Mapping[str, Array]) -> None:
        if "p" in memory:
            self._state = self._state._replace(p=self._moved(memory["p"][:, 0]))
