"""Determinants of W as Gaussian integrals over a field φ on the even sites.

Each action draws φ from noise η in such a way that it starts as η†η. Its operator must have been
loaded with the links at which it is asked for.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from gaugehmc.fermions.inverter import Inverter
from gaugehmc.fermions.rational import Rational, inverse_root
from gaugehmc.fermions.solver import Solver
from gaugehmc.fermions.spin import dot
from gaugehmc.jit import At, Field
from gaugehmc.lattice.totals import Density, Summation
from manifolds.tracing import Array, choose

# Each time that the spectrum is found outside the range, the range grows by these factors.
_WIDENING = np.array([1 / 8, 2.0])
_WIDENINGS = 4
# The range of the action beyond that of the force, and the room that is left for the error of the
# Lanczos estimates.
_ALLOWANCE = np.array([1 / 2, 1.2])
_ROOM = np.array([1.5, 1 / 1.05])

Pair = tuple[float, Field, Field]
"""w, X and Y in δS = -2w Re Y†δW X."""


def square(b: Array, weight: Array) -> list[Array]:
    return [weight * dot(b, b)]


def inverse_form(b: Array, x: Array, image: Array, weight: Array) -> list[Array]:
    """b†(W†W)⁻¹b, in the form whose error is of second order in that of x."""
    return [weight * (2 * dot(b, x) - dot(image, image))]


class Forms:
    """Sums over the even sites, as limbs (chain, limb)."""

    def __init__(self, inverter: Inverter) -> None:
        self._inverter = inverter
        even = inverter.board.even
        self._square = Summation(even, Density(square, [[At("b")]]))
        self._inverse = Summation(even, Density(inverse_form, [[At("b"), At("x"), At("image")]]))

    def square(self, weight: float, b: Field) -> Array:
        return self._square(weight, b=b).limbs[:, 0]

    def inverse(self, weight: float, b: Field) -> Array:
        """After a solve for b."""
        x, image = self._inverter.x, self._inverter.image
        return self._inverse(weight, b=b, x=x, image=image).limbs[:, 0]


class Pseudofermion(ABC):
    def __init__(self, inverter: Inverter) -> None:
        self._inverter, self._forms = inverter, Forms(inverter)
        self._board = board = inverter.board
        self._phi, self._source = board.even.field(board.spinor), board.work("source")
        self.singular_values = np.full((2, board.grid.chains), np.nan)
        """The least and greatest of W for each chain at the latest draw, if they were needed."""

    @property
    def _tolerance(self) -> float:
        return self._inverter.solver.for_action(self._board.components)

    @abstractmethod
    def draw(self, noise: Field) -> None: ...

    @abstractmethod
    def action(self) -> Array:
        """As limbs (chain, limb)."""

    @abstractmethod
    def pairs(self) -> Iterator[Pair]:
        """The fields of one are overwritten by the next."""


class TwoFlavours(Pseudofermion):
    """det W†W / det V†V, where V has the greater ρ. With no such V, det W†W.

    S = |W⁻†V†φ|².
    """

    def __init__(self, inverter: Inverter, rho: float, greater_rho: float | None) -> None:
        super().__init__(inverter)
        self._rho, self._greater = rho, greater_rho

    def draw(self, noise: Field) -> None:
        inverter = self._inverter
        inverter.operator.apply(-1.0, self._rho, noise, self._phi)
        if self._greater is not None:
            # V⁻† = V (V†V)⁻¹.
            inverter.solve(self._greater, self._phi, self._tolerance)
            self._board.combine(self._phi, 1.0, inverter.image, keeps=False)

    def _solve(self, tolerance: float) -> Field:
        b = self._phi
        if self._greater is not None:
            b = self._inverter.operator.apply(-1.0, self._greater, b, self._source)
        self._inverter.solve(self._rho, b, tolerance)
        return b

    def action(self) -> Array:
        return self._forms.inverse(1.0, self._solve(self._tolerance))

    def pairs(self) -> Iterator[Pair]:
        self._solve(self._inverter.solver.force_tolerance)
        if self._greater is not None:
            self._board.combine(self._inverter.image, -1.0, self._phi)
        yield 1.0, self._inverter.x, self._inverter.image


class OneFlavour(Pseudofermion):
    """|det W| for μ = 0, by S = φ†R(W†W)φ with R(y) ≈ 1/√y.

    In the draw and in the action, R is exact to the solver's tolerance over the whole spectrum:
    that is checked each time, and its range grows if need be. The force has a fixed and rougher R,
    whose errors can only cost acceptance.
    """

    def __init__(self, inverter: Inverter, solver: Solver, spectrum: tuple[float, float]) -> None:
        super().__init__(inverter)
        self._spectrum = spectrum
        inverter.reserve(len(self._of_force(solver).mu))

    def _of_force(self, solver: Solver) -> Rational:
        return inverse_root(*self._spectrum, solver.for_rational_force(self._board.components))

    def _over_whole_spectrum(
        self, field: Field, attempt: Callable[[Rational, Field, Array], None]
    ) -> tuple[Array, Array]:
        """Call `attempt(R, source, chains)` until R has held for each chain.

        The source is the field in those chains, and zero in the others. Returns the singular
        values, and the chains for which no R held.
        """
        inverter = self._inverter
        found = np.full_like(self.singular_values, np.nan)
        pending = np.ones(found.shape[1], bool)
        for times in range(_WIDENINGS + 1):
            lowest, highest = bounds = _ALLOWANCE * self._spectrum * _WIDENING**times
            self._board.combine(self._source, pending, field, keeps=False)
            attempt(inverse_root(lowest, highest, self._tolerance), self._source, pending)
            found = np.where(pending, inverter.singular_values, found)
            lowest, highest = bounds * _ROOM
            pending = pending & ((found[0] < lowest) | (found[1] > highest))
            if not pending.any():
                break
        inverter.failed |= pending
        return found, pending

    def draw(self, noise: Field) -> None:
        """φ = Gη/√scale, in which 1/(W + iν) = (W - iν)/(W†W + ν²)."""
        inverter, combine, phi = self._inverter, self._board.combine, self._phi

        def attempt(r: Rational, eta: Field, chains: Array) -> None:
            combine(phi, r.scale**-0.5, eta, keeps=~chains)
            weights = r.root_residues * r.scale**-0.5
            for k in inverter.solve_each(r.nu, eta, self._tolerance, watches=True):
                # The image is (W + iν)x.
                combine(phi, 1j * weights[k], inverter.image)
                combine(phi, 2 * r.nu[k] * weights[k], inverter.x)

        self.singular_values, _ = self._over_whole_spectrum(noise, attempt)

    def action(self) -> Array:
        limbs: Array = 0.0

        def attempt(r: Rational, phi: Field, chains: Array) -> None:
            nonlocal limbs
            total = self._forms.square(r.scale, phi)
            for k in self._inverter.solve_each(r.mu, phi, self._tolerance, watches=True):
                total = total + self._forms.inverse(r.residues[k], phi)
            limbs = choose(chains, total, limbs)

        _, is_outside = self._over_whole_spectrum(self._phi, attempt)
        return choose(is_outside, np.nan, limbs)

    def pairs(self) -> Iterator[Pair]:
        inverter, r = self._inverter, self._of_force(self._inverter.solver)
        for k in inverter.solve_each(r.mu, self._phi, inverter.solver.force_tolerance):
            yield float(r.residues[k]), inverter.x, inverter.image
