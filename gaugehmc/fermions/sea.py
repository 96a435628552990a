"""One kind of fermion in a run: its pseudofermion terms, which share an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gaugehmc.fermions.forces import PairForce
from gaugehmc.fermions.inverter import Inverter
from gaugehmc.fermions.pseudofermions import Forms, OneFlavour, Pseudofermion, TwoFlavours
from gaugehmc.jit import At, Field, Grid
from gaugehmc.lattice.gauge.setting import GaugeLattice
from gaugehmc.lattice.gauge.stout import SmearedLinks
from gaugehmc.lattice.terms import Tally
from gaugehmc.lattice.totals import Density, Summation, Totals
from gaugehmc.sampler.randomness import Stream
from manifolds.tracing import Array

if TYPE_CHECKING:
    from gaugehmc.fermions.wilson import WilsonFermions


def log_det(value: Array, weight: Array) -> list[Array]:
    return [weight * value]


class Sea:
    """The last term also holds the determinant of the odd sites, -flavours · log |det A_odd|."""

    def __init__(self, grid: Grid, lattice: GaugeLattice, quarks: WilsonFermions, first: int):
        self._quarks, self._first = quarks, first
        self._solver = solver = quarks.solver
        self.tolerance = solver.force_tolerance
        self._inverter = inverter = Inverter.of(grid, lattice, quarks.couplings, solver)
        self._board, self._forms = inverter.board, Forms(inverter)
        self._terms: list[Pseudofermion] = [
            TwoFlavours(inverter, *rhos) for rhos in quarks.two_flavour_terms
        ]
        if quarks.flavours % 2:
            spectrum = quarks.spectrum_in(lattice.dimensions)
            self._terms.append(OneFlavour(inverter, solver, spectrum))
        self.term_count = len(self._terms)
        self._force = PairForce(inverter.operator)
        self._noise = self._board.work("noise")
        self._smeared = SmearedLinks(grid, lattice, quarks.stout) if quarks.stout else None
        self._log_det = Summation(self._board.odd, Density(log_det, [[At("value")]]))
        self._iterations = np.zeros((grid.chains, self.term_count))
        self._failed = np.zeros(grid.chains, bool)

    def _load(self, links: Field) -> None:
        self._inverter.load(links, self._quarks.couplings, self._solver)

    def solve_to(self, tolerance: float | None) -> None:
        own, components = self._quarks.solver, self._board.components
        self._solver = own.with_force_tolerance(tolerance, components) if tolerance else own

    def _count(self, term: int) -> None:
        iterations, failed = self._inverter.take_counts()
        self._iterations[:, term] += iterations
        self._failed |= failed

    def _totals(self, limbs: Array) -> Totals:
        if clover := self._inverter.clover:
            odd_sites = self._log_det(-float(self._quarks.flavours), value=clover.log_det)
            limbs = limbs + odd_sites.limbs[:, 0]
        return Totals({}, limbs[:, None])

    def refresh(self, q: Field, stream: Stream) -> Totals:
        self._load(self._smeared(q) if self._smeared else q)
        limbs: Array = 0.0
        for i, term in enumerate(self._terms):
            self._board.draw(self._noise, stream, self._first + i)
            limbs = limbs + self._forms.square(1.0, self._noise)
            term.draw(self._noise)
            self._count(i)
        return self._totals(limbs)

    def value(self, q: Field) -> Totals:
        self._load(self._smeared(q) if self._smeared else q)
        limbs: Array = 0.0
        for i, term in enumerate(self._terms):
            limbs = limbs + term.action()
            self._count(i)
        return self._totals(limbs)

    def kick(self, q: Field, p: Field, dt: float, terms: Sequence[int]) -> None:
        if self._smeared:
            self._smeared.kick(q, p, dt, lambda links, force: self._kick(links, force, 1.0, terms))
        else:
            self._kick(q, p, dt, terms)

    def _kick(self, links: Field, p: Field, dt: float, terms: Sequence[int]) -> None:
        self._load(links)
        for i in terms:
            for weight, x, y in self._terms[i].pairs():
                self._force.kick(links, p, dt * weight, x, y)
            self._count(i)
        if self._force.clover and self._inverter.clover:
            if self.term_count - 1 in terms:
                self._force.clover.add_log_det(-dt * self._quarks.flavours, self._inverter.clover)
            self._force.clover.kick(links, p, self._quarks.csw)

    def tally(self) -> Tally:
        spectra = np.stack([term.singular_values for term in self._terms], axis=-1)
        tally = Tally(self._failed, self._iterations, *spectra)
        self._failed = np.zeros_like(self._failed)
        self._iterations = np.zeros_like(self._iterations)
        return tally
