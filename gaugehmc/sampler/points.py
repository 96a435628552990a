"""Chains whose state is one point: compiled whole, a chain in each lane, or run on arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.jit import At, Codec, Grid, Row, Stencil, Sweep, plain_codec
from gaugehmc.jit.gpu_arrays import on_gpu, on_host
from gaugehmc.sampler import hmc, model, nuts
from gaugehmc.sampler.array_streams import ArrayStreams
from gaugehmc.sampler.given_gradient import Given
from gaugehmc.sampler.hmc import Outcome, Setting, State, draw_luck
from gaugehmc.sampler.masses import Masses
from gaugehmc.sampler.methods import NUTS
from gaugehmc.sampler.model import Batch, Request
from gaugehmc.sampler.point_system import PointSystem
from gaugehmc.sampler.randomness import Stream
from manifolds.mass import Mass
from manifolds.protocol import Manifold
from manifolds.tracing import Array, Spec, choose, faithful

_MAX_BATCH = 512
_NUMBERS_PER_BATCH = 2**18
_START_ATTEMPTS = 100
# About how many copies of the chains' points a transition on arrays holds at once.
_WORKING_COPIES = 40
# The position, row, seed and first trajectory, and a setting without its masses.
_NUMBERS = 3 + len(Setting._fields)
_HMC_STATS = ("energy", "acceptance_rate")
_NUTS_STATS = (
    *_HMC_STATS,
    "divergent",
    "non_finite",
    "force_evaluations",
    "tree_depth",
    "reached_max_depth",
)


class PointChains(ABC):
    batch_size = 1

    def __init__(self, system: PointSystem, request: Request) -> None:
        self.system, self._request, self._manifold = system, request, system.manifold
        self._stats = _NUTS_STATS if isinstance(request.method, NUTS) else _HMC_STATS
        given = (term.value_and_gradient for term in system.terms)
        self._given = [function for function in given if isinstance(function, Given)]
        self._observables = {
            name: _batched(name, f, system.manifold) for name, f in request.observables.items()
        }

    @abstractmethod
    def _place(self, q: Array) -> None:
        """Make these the chains' points."""

    @abstractmethod
    def _evaluate(self) -> tuple[Array, Array]:
        """The potential and the force at the present points."""

    @abstractmethod
    def present(self) -> Array:
        """The points, which stay on a GPU if the request says so."""

    @abstractmethod
    def advance(self, first: int, count: int, setting: Setting) -> Batch: ...

    @abstractmethod
    def memory(self) -> dict[str, Array]: ...

    @abstractmethod
    def recall(self, memory: Mapping[str, Array]) -> None: ...

    def _transition(
        self, system: PointSystem, setting: Setting, state: State, stream: Stream
    ) -> tuple[State, list[Array]]:
        """With the potential, the outcome and the stats, as one list."""
        method, moves = self._request.method, self._request.moves
        if isinstance(method, NUTS):
            schedule: Any = moves
            state, outcome, stats = nuts.transition(
                system, schedule, method.max_depth, setting, state.q, stream
            )
        else:
            luck = draw_luck(stream)
            state, outcome, energy = hmc.transition(system, moves, setting, state, stream, luck)
            stats = {
                "energy": sum(energy) + np.where(outcome.accepted, outcome.delta_h, 0.0),
                "acceptance_rate": np.exp(-np.maximum(outcome.surprise, 0.0)),
            }
        return state, [state.potential, *outcome, *(stats[name] for name in self._stats)]

    def _batch(self, records: Array, draws: Array) -> Batch:
        """The records have the axes (member, trajectory, chain)."""
        potential, *members = records
        stats = dict(zip(self._stats, members[len(Outcome._fields) :], strict=True))
        outcome = Outcome(*members[: len(Outcome._fields)])
        return Batch(
            outcome,
            potential,
            {"potential": potential},
            draws,
            stats,
            self,
        )

    def _is_usable(self, q: Array) -> Array:
        self._place(q)
        potential, force = self._evaluate()
        return on_host(np.isfinite(potential) & model.is_finite(self._manifold, force))

    @np.errstate(all="ignore")
    def load(self, init: Any, name: str = "init") -> None:
        """Nothing that was worked out for earlier points is kept."""
        manifold, request = self._manifold, self._request
        for function in self._given:
            function.forget()
        if isinstance(init, str):
            raise InputError(f"{name} must be an array for a Target, not {init!r}")
        if init is not None:
            given = model.start_array(init, manifold, manifold.shape, request.chains, name)
            q, is_near = model.settle(manifold, given)
            if not np.all(is_near):
                raise model.off_manifold_error(manifold, name)
            if not self._is_usable(q).all():
                raise InputError(f"the potential or its gradient is not finite at {name}")
            return
        q, found = 0.0, np.zeros(request.chains, bool)
        for attempt in range(_START_ATTEMPTS):
            stream = Stream(request.seed, np.arange(request.chains), attempt)
            q = choose(found, q, model.random_point(manifold, stream))
            if (found := self._is_usable(q)).all():
                return
        raise InputError(
            f"the potential or its gradient is not finite at {_START_ATTEMPTS} random starts: "
            "give init"
        )

    def example(self) -> Batch:
        records = np.zeros((1 + len(Outcome._fields) + len(self._stats), 1, self._request.chains))
        return self._batch(records, self.present()[None])

    def measure(self, batch: Batch) -> dict[str, Array]:
        assert batch.draws is not None
        points, shape = batch.draws.reshape(-1, *self._manifold.shape), batch.potential.shape
        return {name: f(points).reshape(shape) for name, f in self._observables.items()}

    def forces(self) -> Array:
        return self._evaluate()[1]

    def copy_from(self, chains: Array) -> None:
        """Move each chain to the point of the one with that number."""
        self._is_usable(self.present()[chains])

    def potential(self) -> Array:
        return on_host(self._evaluate()[0])

    def check_precision(self) -> None:
        for function in self._given:
            if function.is_coarse:
                self._evaluate()
                function.check_precision()

    def meters(self) -> list[model.Meter]:
        return []

    def points(self) -> Array:
        return on_host(self.present())

    stored = points


class CompiledChains(PointChains):
    def __init__(self, system: PointSystem, request: Request) -> None:
        super().__init__(system, request)
        device = request.device
        device = device.for_chains(request.chains) if hasattr(device, "for_chains") else device
        self._grid = grid = Grid(device, request.chains)
        point = plain_codec(model.point_spec(system.manifold))
        record = Codec(1 + len(Outcome._fields) + len(self._stats))
        per_draw = (point.size + record.size) * request.chains
        self.batch_size = min(max(_NUMBERS_PER_BATCH // per_draw, 1), _MAX_BATCH)
        self._fields = {
            **{name: grid.field(point) for name in ("q", "p", "force")},
            "potential": grid.field(plain_codec(Spec())),
            "draws": grid.field(point, self.batch_size),
            "records": grid.field(record, self.batch_size),
        }
        grid.check_memory()
        self._fields["positions"] = grid.positions
        self._state = [At("q"), At("potential"), At("p")][: 2 + request.keeps_momenta]
        row = Row([At("q")], [At("potential"), At("force")])
        self._evaluation = grid.sweep(Stencil(system.potential_and_force, [row]))
        self._sweeps: dict[tuple[int, ...], Sweep] = {}

    def _sweep(self, masses: Masses | None) -> Sweep:
        """Masses reach a kernel at run time, so only another kind of them needs another."""
        ranks, members = tuple(x.ndim for x in masses.arrays) if masses else (), len(self._state)

        def transition(*args: Array) -> tuple[Array, ...]:
            position, row, seed, first, *numbers = args[members : members + _NUMBERS]
            operators = iter(args[members + _NUMBERS :])
            own = [
                Mass(*(_operator(next(operators), rank) for _ in Mass._fields)) for rank in ranks
            ]
            state, record = self._transition(
                self.system.with_masses(own),
                Setting(*numbers),
                State(*args[:members]),
                Stream(seed, position[..., 0], first + row),
            )
            return *state[:members], state.q, np.stack(np.broadcast_arrays(*record), axis=-1)

        if ranks not in self._sweeps:
            rows = [
                Row(
                    [*self._state, At("positions")],
                    [*self._state, At("draws", i), At("records", i)],
                    [i],
                )
                for i in range(self.batch_size)
            ]
            self._sweeps[ranks] = self._grid.sweep(Stencil(transition, rows))
        return self._sweeps[ranks]

    def _read(self, name: str, elements: int = 1) -> Array:
        return self._grid.by_element(self._fields[name], elements, self._request.stays_on_gpu)

    def _place(self, q: Array) -> None:
        if self._request.stays_on_gpu:
            self._grid.scatter(self._fields["q"], on_gpu(q)[:, None])
        else:
            self._grid.upload(self._fields["q"], on_host(q)[:, None])

    def _evaluate(self) -> tuple[Array, Array]:
        self._evaluation(**self._fields)
        return self._read("potential")[0], self._read("force")[0]

    def present(self) -> Array:
        return self._read("q")[0]

    def advance(self, first: int, count: int, setting: Setting) -> Batch:
        length, steps, *reals, masses = setting
        numbers = (float(length), steps, *map(float, reals))
        operators = [
            x[()] for mass in (masses.operators if masses else ()) for x in map(np.asarray, mass)
        ]
        parameters = (self._request.seed, first, *numbers, *operators)
        self._sweep(masses).launch(parameters, self._fields, count)
        records = self._grid.by_element(self._fields["records"], count, False)
        return self._batch(np.moveaxis(records, -1, 0), self._read("draws", count))

    def memory(self) -> dict[str, Array]:
        return {"p": self._grid.download(self._fields["p"])} if self._request.keeps_momenta else {}

    def recall(self, memory: Mapping[str, Array]) -> None:
        if "p" in memory:
            self._grid.upload(self._fields["p"], memory["p"])


def _operator(given: Any, rank: int) -> Array:
    return np.stack(list(given)) if rank == 1 else given


class ArrayChains(PointChains):
    """Python makes each step, on NumPy's or CuPy's arrays of all the chains."""

    def __init__(self, system: PointSystem, request: Request, uses_gpu: bool) -> None:
        super().__init__(system, request)
        grid = Grid(request.device, request.chains)
        grid.field(plain_codec(model.point_spec(system.manifold)), _WORKING_COPIES)
        grid.check_memory()
        self._moved: Callable[[Any], Any] = on_gpu if uses_gpu else on_host
        self._streams = ArrayStreams(request.device, request.chains, request.seed, self._moved)
        self._state = State(None, None)
        self._weighted: tuple[Masses | None, PointSystem] = (None, system)

    def _place(self, q: Array) -> None:
        q, p = self._moved(q), self._state.p
        self._state = State(
            q, None, np.zeros_like(q) if p is None and self._request.keeps_momenta else p
        )

    def _evaluate(self) -> tuple[Array, Array]:
        potential, force = self.system.potential_and_force(self._state.q)
        self._state = self._state._replace(potential=potential)
        return potential, force

    def present(self) -> Array:
        return self._state.q if self._request.stays_on_gpu else on_host(self._state.q)

    @np.errstate(all="ignore")
    def advance(self, first: int, count: int, setting: Setting) -> Batch:
        if setting.masses is not self._weighted[0]:
            operators = setting.masses.operators if setting.masses else ()
            self._weighted = (setting.masses, self.system.with_masses(operators))
        stream = self._streams.at(first)
        self._state, record = self._transition(self._weighted[1], setting, self._state, stream)
        zeros = np.zeros_like(self._state.potential)
        records = on_host(np.stack([zeros + member for member in record]))
        return self._batch(records[:, None], self.present()[None])

    def memory(self) -> dict[str, Array]:
        return {"p": on_host(self._state.p)[:, None]} if self._request.keeps_momenta else {}

    def recall(self, memory: Mapping[str, Array]) -> None:
        if "p" in memory:
            self._state = self._state._replace(p=self._moved(memory["p"][:, 0]))


def _batched(
    name: str, function: Callable[[Any], Any], manifold: Manifold
) -> Callable[[Array], Array]:
    """An observable of many points: all at once if it can be traced, and else one by one."""

    def one_by_one(points: Array) -> Array:
        return model.observe(name, function, manifold, on_host(points).copy())

    if model.point_spec(manifold).size > model.MAX_TRACED_SIZE:
        return one_by_one
    try:
        traced = faithful(lambda q: function(manifold.to_user(q)), model.example_point(manifold))
    except Exception:
        return one_by_one
    return lambda points: model.as_observable(name, np.asarray(traced(on_host(points))))
