"""The Wilson-Dirac operator, preconditioned by even and odd sites.

    D = A - H,   A = 1/2κ + C + iμγ₅,
    Hψ(x) = ½ Σ_μ [(1 - γ_μ) U_μ(x) ψ(x + μ) + (1 + γ_μ) U_μ(x - μ)† ψ(x - μ)].

H joins sites of opposite parity, so det D = det A_odd · det D̂, with D̂ = A - H A⁻¹ H on the even
sites. Solvers and actions use W = γ₅D̂ + iρ, whose adjoint has -μ and -ρ. If μ = 0, then
W†W = D̂†D̂ + ρ², so ρ is both Hasenbusch's mass and the shift of a rational function's pole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gaugehmc.fermions.board import Board, copy
from gaugehmc.fermions.clover import Clover, hermitian_codec, times_blocks
from gaugehmc.fermions.spin import BLOCKS, GAMMA5, project, reconstruct
from gaugehmc.jit import At, Codec, Field, Grid, Row, Stencil, plain_codec
from gaugehmc.lattice.terms import step
from manifolds import SU, MatrixGroup
from manifolds.matrices import dagger, per_matrix
from manifolds.tracing import Array, Spec


class Couplings(NamedTuple):
    mass: float
    """1/2κ."""
    csw: float
    mu: float

    @property
    def kind(self) -> tuple[bool, bool]:
        """Operators of one kind share their kernels and fields."""
        return self.csw != 0, self.mu != 0


def _stored_rows(group: MatrixGroup, is_signed: bool) -> int:
    """The last row of SU(2) or SU(3) follows from the others, but not that of minus SU(3)."""
    is_implied = isinstance(group, SU) and (group.n == 2 or (group.n == 3 and not is_signed))
    return group.n - 1 if is_implied else group.n


@functools.cache
def _link_codec(rows: int, colours: int, entries: Any, dtype: Any) -> Codec:
    return plain_codec(Spec((rows, colours), entries), dtype)


class EvenOdd:
    """W in one precision. With sign = -1, its methods apply the adjoint."""

    def __init__(self, board: Board, clover: Clover | None, is_twisted: bool) -> None:
        self.board, self.clover, self._is_twisted = board, clover, is_twisted
        self.couplings = Couplings(0.0, 0.0, 0.0)
        self._grids = (board.even, board.odd)
        self._group: Any = board.lattice.group
        self._dimensions = d = board.lattice.dimensions
        self._directions = [(mu, sign) for mu in range(d) for sign in (1, -1)]
        self._rows = [_stored_rows(self._group, mu == d - 1) for mu, _ in self._directions]
        codec = _link_codec(sum(self._rows), self._group.n, self._group.dtype, board.dtype)
        self._links = [
            grid.once((grid, "links"), functools.partial(grid.field, codec)) for grid in self._grids
        ]
        self._load = [grid.sweep(self._loading()) for grid in self._grids]
        self._blocks: list[dict[str, Field]] = [{}, {}]
        self._copies: list[Callable[[], None]] = []
        if clover:
            originals = (clover.diagonal, clover.inverse)
            self._blocks = [{"blocks": x} for x in map(self._narrowed, self._grids, originals)]
        self.odd = board.work("odd", board.odd)
        """What `to_odd` left."""
        self._to_odd = self.on_odd(copy, [], ["odd"])
        self._apply = self.on_even(copy, [], ["result"])

    def _narrowed(self, grid: Grid, original: Field) -> Field:
        """A field of clover blocks in this precision."""
        if original.layout is grid.layout:
            return original
        codec = hermitian_codec(self.board.spinor.size // 4, self.board.dtype)
        elements = range(len(original.codecs))
        own = grid.field(codec, len(elements))
        sweep = grid.sweep(Stencil(copy, [Row([At("old", i)], [At("new", i)]) for i in elements]))
        self._copies.append(lambda: sweep(old=original, new=own))
        return own

    def _loading(self) -> Stencil:
        """Each site keeps the links to all its neighbours, so that a sweep reads them in order."""
        d, time_sign = self._dimensions, self.board.time_sign
        reads = [At("q", mu, () if sign > 0 else step(d, mu, -1)) for mu, sign in self._directions]
        reads += [time_sign, At(time_sign.field, time_sign.element, step(d, d - 1, -1))]

        def outward_links(*args: Array) -> Array:
            """U_μ(x) and U_μ(x - μ)†, of which the last two, in time, carry the boundary's sign."""
            *links, sign_here, sign_behind = args
            links[1::2] = map(dagger, links[1::2])
            links[-2] = per_matrix(sign_here) * links[-2]
            links[-1] = per_matrix(sign_behind) * links[-1]
            kept = [u[..., :rows, :] for u, rows in zip(links, self._rows, strict=True)]
            return np.concatenate(kept, axis=-2)

        return Stencil(outward_links, [Row(reads, [At("links")])])

    def load(self, links: Field, couplings: Couplings) -> None:
        """The clover term must have been loaded already."""
        self.couplings = couplings
        for sweep, own in zip(self._load, self._links, strict=True):
            sweep(q=links, links=own, **self.board.table)
        for narrow in self._copies:
            narrow()

    def _link(self, links: Array, direction: int) -> Array:
        first, rows = sum(self._rows[:direction]), self._rows[direction]
        u = links[..., first : first + rows, :]
        return u if rows == self._group.n else self._group.completed(u)

    def _hopping(self, links: Array, *neighbours: Array) -> Array:
        """2Hψ(x) = Σ_±μ (1 ∓ γ_μ) U_±μ(x) ψ(x ± μ), with U_-μ(x) = U_μ(x - μ)†."""
        total = 0
        for i, (mu, sign) in enumerate(self._directions):
            e = sign * BLOCKS[self._dimensions][mu]
            h = project(neighbours[i], e)
            u = self._link(links, i)
            # Colour is the last axis, so Uh is h Uᵀ.
            total = total + reconstruct(h @ u.mT, e)
        return total

    def sweep(
        self,
        parity: int,
        formula: Callable[..., Any],
        reads: Sequence[At],
        writes: Sequence[str],
    ) -> Callable[..., None]:
        """`writes = formula(2Hψ, *reads, *parameters)`, with ψ the field "source"."""
        d = self._dimensions
        neighbours = [At("source", 0, step(d, mu, sign)) for mu, sign in self._directions]

        def hop(links: Array, *args: Array) -> Any:
            return formula(self._hopping(links, *args[: 2 * d]), *args[2 * d :])

        hop.__name__ = formula.__name__
        row = Row([At("links"), *neighbours, *reads], [At(name) for name in writes])
        sweep = self._grids[parity].sweep(Stencil(hop, [row]))
        return functools.partial(sweep, links=self._links[parity])

    def _block_places(self, parity: int) -> list[At]:
        fields = self._blocks[parity].values()
        return [At("blocks", i) for field in fields for i in range(len(field.codecs))]

    def on_odd(
        self, before: Callable[..., Array], reads: Sequence[At], writes: Sequence[str]
    ) -> Callable[..., None]:
        """The function `(sign, source=ψ, …)` that writes A⁻¹ before(2Hψ, *reads)/2."""

        def to_odd(hop: Array, *args: Array) -> Array:
            *blocks, mass, mu, sign = args[len(reads) :]
            psi = before(hop, *args[: len(reads)])
            if blocks:
                inverse = blocks[0] - 1j * sign * blocks[1] if self._is_twisted else blocks[0]
                return times_blocks(inverse, psi) / 2
            if self._is_twisted:
                return (mass - 1j * sign * mu * GAMMA5) / (2 * (mass * mass + mu * mu)) * psi
            return 1 / (2 * mass) * psi

        sweep = self.sweep(1, to_odd, [*reads, *self._block_places(1)], writes)

        def launch(sign: float, **fields: Field) -> None:
            sweep(self.couplings.mass, self.couplings.mu, sign, **fields, **self._blocks[1])

        return launch

    def to_odd(self, sign: float, even: Field) -> Field:
        """A⁻¹Hψ, which completes ψ so that Dψ is zero on the odd sites."""
        self._to_odd(sign, source=even, odd=self.odd)
        return self.odd

    def on_even(
        self, then: Callable[..., Any], reads: Sequence[At], writes: Sequence[str]
    ) -> Callable[..., None]:
        """The function `(sign, ρ, ψ, …)` that writes `then(Wψ, *reads)`, in two sweeps."""

        def to_even(hop: Array, psi: Array, *args: Array) -> Any:
            return then(_gamma5_d(hop, psi, *args[len(reads) :]), *args[: len(reads)])

        to_even.__name__ = then.__name__
        sweep = self.sweep(0, to_even, [At("psi"), *reads, *self._block_places(0)], writes)

        def launch(sign: float, rho: float, psi: Field, **fields: Field) -> None:
            mass, _, mu = self.couplings
            source = self.to_odd(sign, psi)
            sweep(mass, sign * (mu + rho), psi=psi, source=source, **fields, **self._blocks[0])

        return launch

    def on_parity(self, parity: int, writes: Sequence[str]) -> Callable[..., None]:
        """The function `(psi, source, …)` that writes Aψ - H source: one parity's rows of D."""
        clover = self.clover

        def rows_of_d(hop: Array, psi: Array, *args: Array) -> Array:
            *strengths, mass, csw, mu = args
            blocks = [clover.blocks(strengths, mass, csw)] if clover else []
            return GAMMA5 * _gamma5_d(hop, psi, *blocks, mass, mu)

        sweep = self.sweep(
            parity, rows_of_d, [At("psi"), *(clover.reads if clover else ())], writes
        )
        strength = {"f": clover.strength.field} if clover else {}
        return lambda **fields: sweep(*self.couplings, **fields, **strength)

    def apply(self, sign: float, rho: float, psi: Field, result: Field) -> Field:
        self._apply(sign, rho, psi, result=result)
        return result


def _gamma5_d(hop: Array, psi: Array, *args: Array) -> Array:
    """γ₅(Aψ - Hχ), from 2Hχ, ψ, any clover blocks, the mass and the twisted mass."""
    *blocks, mass, twist = args
    diagonal = times_blocks(blocks[0], psi) if blocks else mass * psi
    return GAMMA5 * (diagonal - hop / 2) + 1j * twist * psi
