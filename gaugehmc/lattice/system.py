"""A lattice Hamiltonian on a device. Each move sweeps the manifold's formula over the sites."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gaugehmc.jit import At, Codec, Field, Grid
from gaugehmc.jit.reduction import PerChain
from gaugehmc.lattice.content import Component, Content, EachElement, clearing
from gaugehmc.lattice.drifts import drift_sweep, is_silent
from gaugehmc.lattice.terms import Matter, Tally, Term
from gaugehmc.lattice.totals import Density, Summation, Totals, change_of_action, fetch
from gaugehmc.sampler.hmc import Energy, State, System
from gaugehmc.sampler.model import Request
from gaugehmc.sampler.randomness import Purpose, Stream
from manifolds.protocol import Drift
from manifolds.tracing import Array, choose

_BURST_SECONDS = 0.005
_LONGEST_BURST = 20


@dataclass(frozen=True)
class Momenta:
    """sign·field, so that a flip costs nothing."""

    field: Field
    sign: float = 1.0

    def __neg__(self) -> Momenta:
        return Momenta(self.field, -self.sign)


def refresh(
    own: Component, q: Array, position: Array, element: Array, seed: Array, trajectory: Array
) -> Array:
    stream = Stream(seed, position[..., 0], trajectory, position[..., 1], own.number)
    normals = stream.normals(Purpose.MOMENTUM, own.manifold.normals_per_momentum, element)
    return own.manifold.momentum(q, normals)


def project(own: Component, q: Array, element: Array) -> Array:
    return own.manifold.project(q)


def select(own: Component, new: Array, old: Array, accepted: Array, element: Array) -> Array:
    return choose(accepted[..., 0] > 0, new, old)


def mix(own: Component, q: Array, old: Array, fresh: Array, _: Array, persistence: Array) -> Array:
    p = own.manifold.tangent(q, persistence * old + np.sqrt(1 - persistence**2) * fresh)
    return p, p


def keep(own: Component, new: Array, old: Array, accepted: Array, element: Array) -> Array:
    return choose(accepted[..., 0] > 0, new, -old)


def _kinetic_density(own: Component) -> Density:
    def kinetic(q: Array, p: Array) -> list[Array]:
        return [own.manifold.kinetic_energy(q, p)]

    return Density(kinetic, [[At("q", e), At("p", e)] for e in own.elements])


class LatticeSystem(System):
    """No move writes the state of the chains: the first drift goes to another field.

    The terms of the matter are numbered first, and its values come last in a potential.
    """

    rounding = 0.0
    """Of its trajectories, if that is coarser than float64's."""

    def __init__(
        self,
        grid: Grid,
        content: Content,
        terms: Sequence[Term],
        request: Request,
        matter: Sequence[Matter] = (),
    ) -> None:
        self.grid, self.content, self._terms, self.matter = grid, content, terms, matter
        *self._firsts, self._matter_terms = itertools.accumulate(
            (own.term_count for own in matter), initial=0
        )
        self.term_count = self._matter_terms + len(terms)
        components = content.components
        self.proposal = grid.field(content.points)
        self.momenta = grid.field(content.momenta, shared="momenta")
        self.kept = Momenta(grid.field(content.momenta)) if request.keeps_momenta else None
        self.per_chain = PerChain(grid)
        self.accepted = self.per_chain.grid.field(Codec(1))
        self._mix = EachElement(grid, components, mix, ["q", "kept", "p"], "kept", "p")
        self._keep = EachElement(grid, components, keep, ["p", "kept", "accepted"], "kept")
        if request.moves.has_shifts:
            self._displaced, self._force = grid.field(content.points), grid.field(content.momenta)
        self._refresh = EachElement(grid, components, refresh, ["q", "positions"], "p")
        self._drifts = [drift_sweep(grid, own.manifold, own.elements) for own in components]
        self._project = EachElement(grid, components, project, ["q"], "q")
        self._clear = clearing(grid, components)
        self._select = EachElement(grid, components, select, ["new", "q", "accepted"], "q")
        self._kinetic = Summation(grid, *map(_kinetic_density, components), pending=2)

    @property
    def only_launches(self) -> bool:
        """Whether a trajectory does nothing else, and so can be recorded."""
        spaces = (own.manifold for own in self.content.components)
        return not self.matter and all(map(is_silent, spaces))

    def solve_to(self, tolerance: float | None) -> None:
        """Make forces this accurate, or with None as accurate as they were asked to be."""
        for matter in self.matter:
            matter.solve_to(tolerance)

    def release_proposal(self) -> None:
        """Between trajectories, make room for a copy of the state."""
        self.grid.device.flush()
        self.proposal.release()

    def refresh(self, q: Field, stream: Stream) -> Momenta:
        p = self.momenta
        self._refresh(stream.seed, stream.trajectory, q=q, p=p, positions=self.grid.positions)
        return Momenta(p)

    def mix(
        self, q: Field, old: Momenta, fresh: Momenta, persistence: float
    ) -> tuple[Momenta, Momenta]:
        self._mix(float(persistence), q=q, kept=old.field, p=fresh.field)
        return fresh, old

    def kick(self, q: Field, p: Momenta, terms: Sequence[int], dt: float) -> Momenta:
        for first, matter in zip(self._firsts, self.matter, strict=True):
            if own := [i - first for i in terms if 0 <= i - first < matter.term_count]:
                matter.kick(q, p.field, p.sign * dt, own)
        for i in terms:
            if i >= self._matter_terms:
                self._terms[i - self._matter_terms].kick(q, p.field, p.sign * dt)
        return p

    def drift(self, q: Field, p: Momenta, dt: float, is_detour: bool = False) -> Drift:
        moved = self._displaced if is_detour else self.proposal
        for drift in self._drifts:
            drift.move(q, p.field, moved, p.sign, dt, is_detour)
        return Drift(moved, p)

    def force(self, q: Field, terms: Sequence[int], into: Field | None = None) -> Momenta:
        """Left out, `into` is the field of the momenta."""
        into = into or self.momenta
        self._clear(p=into)
        return self.kick(q, Momenta(into), terms, 1.0)

    def displace(self, q: Field, terms: Sequence[int], amount: float) -> Drift:
        return self.drift(q, self.force(q, terms, self._force), amount, is_detour=True)

    def finish(self, end: Drift) -> Drift:
        self._project(q=end.q)
        parts = (Drift(end.q, end.p, *drift.totals()) for drift in self._drifts)
        return functools.reduce(Drift.then, parts)

    def kinetic_energy(self, q: Field, p: Momenta) -> list[Totals]:
        return [self._kinetic(q=q, p=p.field)]

    def own_potential(self, q: Field) -> list[Totals]:
        """Without the matter: the part that is a function of q alone."""
        return [totals for term in self._terms for totals in term.value(q)]

    def potential(self, q: Field) -> list[Totals]:
        return self.own_potential(q) + [matter.value(q) for matter in self.matter]

    def refresh_matter(self, q: Field, stream: Stream) -> list[Totals]:
        """The tally starts here."""
        for matter in self.matter:
            matter.tally()
        return [matter.refresh(q, stream) for matter in self.matter]

    def tally(self) -> Tally:
        """With a column for every term."""
        chains, others = self.grid.chains, len(self._terms)
        unknown = np.full((chains, others), np.nan)
        rest = Tally(np.zeros(chains, bool), np.zeros((chains, others)), unknown, unknown)
        failed, *columns = zip(*(matter.tally() for matter in self.matter), rest, strict=True)
        return Tally(np.any(failed, axis=0), *map(np.hstack, columns))

    def energy_change(self, before: Energy, after: Energy) -> Array:
        old, new = before[0] + before[1], after[0] + after[1]
        fetch(self.grid, old + new)
        return change_of_action([x.limbs for x in old], [x.limbs for x in new])

    def select(self, accepted: Array, new: State, old: State) -> State:
        is_mixed = accepted.any() and not accepted.all()
        if self.kept or is_mixed:
            self.per_chain.write(self.accepted, accepted[None].astype(float))
            self.select_momenta(new)
        new, old = new._replace(p=self.kept), old._replace(p=self.kept)
        if is_mixed:
            self.select_points(new, old)
            potential = [
                dataclasses.replace(a, limbs=choose(accepted, a.limbs, b.limbs))
                for a, b in zip(new.potential, old.potential, strict=True)
            ]
            return old._replace(potential=potential)
        if not accepted.any():
            return old
        self.proposal = old.q
        return new

    def select_points(self, new: State, old: State) -> None:
        """By the field `accepted`, into that of the old state."""
        self._select(new=new.q, q=old.q, accepted=self.accepted)

    def select_momenta(self, new: State) -> None:
        if self.kept:
            self._keep(p=new.p.field, kept=self.kept.field, accepted=self.accepted)

    def force_sizes(self, q: Field) -> Array:
        """The RMS force on an element, for each chain and term."""
        idle: Any = ([], self.kinetic_energy(q, self.force(q, [])))
        sizes = []
        for i in range(self.term_count):
            sizes.append(
                2 * self.energy_change(idle, ([], self.kinetic_energy(q, self.force(q, [i]))))
            )
        return np.sqrt(np.transpose(sizes) / (self.grid.volume * len(self.content.points)))

    def force_seconds(self, q: Field) -> Array:
        """The time of each term's force, from a burst long enough to outweigh starting threads."""

        def timed(term: int, repeats: int) -> float:
            self.grid.device.wait()
            began = time.perf_counter()
            self.kick(q, Momenta(self.momenta), [term] * repeats, 0.0)
            self.grid.device.wait()
            return self.grid.domain.ranks.first(time.perf_counter() - began) / repeats

        terms = range(self.term_count)
        seconds = [
            timed(i, min(math.ceil(_BURST_SECONDS / timed(i, 1)), _LONGEST_BURST)) for i in terms
        ]
        return np.tile(seconds, (self.grid.chains, 1))
