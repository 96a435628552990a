"""A lattice Hamiltonian on a device. Each move sweeps the manifold's formula over the sites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.jit import At, Codec, Field, Grid, Row, Stencil, Sweep
from gaugehmc.lattice.drifts import drift_numbers, drift_sweep
from gaugehmc.lattice.terms import Density, Term
from gaugehmc.lattice.totals import Summation, Totals, fetch, summation_numbers
from gaugehmc.sampler.hmc import State, System
from gaugehmc.sampler.randomness import Purpose, Stream
from manifolds.protocol import Drift, Manifold
from manifolds.tracing import Array, Data, choose


@dataclass(frozen=True)
class Content:
    """What one site holds."""

    manifold: Manifold
    elements: int
    point_codec: Codec
    momentum_codec: Codec
    site_shape: tuple[int, ...]
    """The axes that follow those of the lattice, in the arrays that users see."""


@dataclass(frozen=True)
class Momenta:
    """sign·field, so that a flip costs nothing."""

    field: Field
    sign: float = 1.0

    def __neg__(self) -> Momenta:
        return Momenta(self.field, -self.sign)


def _workspace(terms: Sequence[Term]) -> dict[str, tuple[Codec, int]]:
    """Forces run one at a time, so they share fields of the same name."""
    return {name: kind for term in terms for name, kind in term.force.workspace.items()}


def numbers_per_site(content: Content, terms: Sequence[Term], displaces: bool) -> int:
    """What a `LatticeSystem` and the state of its chains will allocate."""
    points, momenta = (
        content.elements * c.size for c in (content.point_codec, content.momentum_codec)
    )
    workspace = sum(codec.size * elements for codec, elements in _workspace(terms).values())
    sums = 2 * summation_numbers(1) + sum(
        summation_numbers(1 + len(t.density.means)) for t in terms
    )
    return (
        points
        + (points + momenta) * (1 + displaces)
        + workspace
        + sums
        + drift_numbers(content.manifold)
    )


class LatticeSystem(System):
    """The state of the chains is never written: the first drift goes to another field."""

    def __init__(self, grid: Grid, content: Content, terms: Sequence[Term]) -> None:
        self.grid, self.content, self.terms = grid, content, terms
        self._fields: dict[str, Field] = {}
        manifold = content.manifold

        def refresh(
            q: Array, position: Array, element: Array, seed: Array, trajectory: Array
        ) -> Array:
            stream = Stream(seed, position[..., 0], trajectory, position[..., 1])
            normals = stream.normals(Purpose.MOMENTUM, manifold.normals_per_momentum, element)
            return manifold.momentum(q, normals)

        def project(q: Array, _: Array) -> Array:
            return manifold.project(q)

        def clear(p: Array, _: Array) -> Array:
            return np.zeros_like(p)

        def select(new: Array, old: Array, position: Array, _: Array, accepted: Data) -> Array:
            return choose(accepted[position[..., 0]] > 0, new, old)

        def kinetic(q: Array, p: Array) -> list[Array]:
            return [manifold.kinetic_energy(q, p)]

        self._refresh = self.each_element(refresh, ["q", "positions"], "p")
        self._drift = drift_sweep(grid, manifold, content.elements)
        self._project = self.each_element(project, ["q"], "q")
        self._clear = self.each_element(clear, ["p"], "p")
        self._select = self.each_element(select, ["q", "old", "positions"], "q")
        elements = range(content.elements)
        self._kinetic = Summation(
            grid, Density(kinetic, [[At("q", e), At("p", e)] for e in elements])
        )
        self._actions = [Summation(grid, term.density) for term in terms]
        self._forces = [[grid.sweep(stencil) for stencil in term.force.stencils] for term in terms]
        self._workspace = {name: grid.field(*kind) for name, kind in _workspace(terms).items()}

    def each_element(
        self, formula: Callable[..., Array], reads: Sequence[str], write: str
    ) -> Sweep:
        """The sweep `write = formula(*reads, element, *parameters)`, which needs no neighbours."""
        rows = [
            Row([At(name, 0 if name == "positions" else e) for name in reads], [At(write, e)], [e])
            for e in range(self.content.elements)
        ]
        return self.grid.sweep(Stencil(formula, rows))

    def _field(self, name: str, codec: Codec) -> Field:
        if name not in self._fields:
            self._fields[name] = self.grid.field(codec, self.content.elements)
        return self._fields[name]

    def release_proposal(self) -> None:
        """Between trajectories, make room for a copy of the state."""
        self._fields.pop("proposal", None)

    def refresh(self, q: Field, stream: Stream) -> Momenta:
        p = self._field("momenta", self.content.momentum_codec)
        self._refresh(stream.seed, stream.trajectory, q=q, p=p, positions=self.grid.positions)
        return Momenta(p)

    def kick(self, q: Field, p: Momenta, terms: Sequence[int], dt: float) -> Momenta:
        for i in terms:
            for sweep in self._forces[i]:
                sweep(p.sign * dt, *self.terms[i].couplings, q=q, p=p.field, **self._workspace)
        return p

    def drift(self, q: Field, p: Momenta, dt: float, into: str = "proposal") -> Drift:
        moved = self._field(into, self.content.point_codec)
        self._drift.move(q, p.field, moved, p.sign, dt, is_detour=into != "proposal")
        return Drift(moved, p)

    def displace(self, q: Field, terms: Sequence[int], amount: float) -> Drift:
        force = self._field("force", self.content.momentum_codec)
        self._clear(p=force)
        return self.drift(q, self.kick(q, Momenta(force), terms, 1.0), amount, into="displaced")

    def finish(self, end: Drift) -> Drift:
        self._project(q=end.q)
        return Drift(end.q, end.p, *self._drift.totals())

    def kinetic_energy(self, q: Field, p: Momenta) -> list[Totals]:
        return [self._kinetic(q=q, p=p.field)]

    def potential(self, q: Field) -> list[Totals]:
        pairs = zip(self._actions, self.terms, strict=True)
        return [action(*term.couplings, q=q) for action, term in pairs]

    def energy_change(self, before: tuple[Any, Any], after: tuple[Any, Any]) -> Array:
        old, new = before[0] + before[1], after[0] + after[1]
        fetch(self.grid, old + new)
        return Totals.change_of_action(old, new)

    def select(self, accepted: Array, new: State, old: State) -> State:
        if not accepted.any():
            return old
        if not accepted.all():
            self._select(accepted, q=new.q, old=old.q, positions=self.grid.positions)
            pairs = zip(new.potential, old.potential, strict=True)
            new = State(new.q, [Totals(choose(accepted, a.limbs, b.limbs)) for a, b in pairs])
        self._fields["proposal"] = old.q
        return new
