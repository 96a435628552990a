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
from gaugehmc.fermions.spin import BLOCKS, GAMMA5, half, whole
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
    return group.n - is_implied


@functools.cache
def _link_codec(rows: int, colours: int, entries: Any, dtype: Any) -> Codec:
    return plain_codec(Spec((rows, colours), entries), dtype)


class EvenOdd:
    """W in one precision. With sign = -1, its methods apply the adjoint."""

    def __init__(self, board: Board, clover: Clover | None, is_twisted: bool) -> None:
        self.board, self.clover, self._is_twisted = board, clover, is_twisted
        self.couplings = Couplings(0.0, 0.0, 0.0)
        lattice, self._grids = board.lattice, (board.even, board.odd)
        self._group, self._dimensions = lattice.group, lattice.dimensions
        self._rows = [
            _stored_rows(self._group, mu == self._dimensions - 1) for mu in range(self._dimensions)
        ]
        codec = _link_codec(2 * sum(self._rows), self._group.n, self._group.dtype, board.dtype)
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
        self._apply = self.on_even(_image, [], ["result"])

    def _narrowed(self, grid: Grid, original: Field) -> Field:
        """A field of clover blocks in this precision."""
        if original.layout is grid.layout:
            return original
        codec = hermitian_codec(self.board.spinor.size // 4, self.board.dtype)
        own, elements = grid.field(codec, len(original.codecs)), range(len(original.codecs))
        sweep = grid.sweep(Stencil(copy, [Row([At("old", i)], [At("new", i)]) for i in elements]))
        self._copies.append(lambda: sweep(old=original, new=own))
        return own

    def _loading(self) -> Stencil:
        """Each site keeps the links to all its neighbours, so that a sweep reads them in order."""
        d, sign = self._dimensions, self.board.time_sign
        reads = [At("q", mu, x) for mu in range(d) for x in ((), step(d, mu, -1))]
        reads += [sign, At(sign.field, sign.element, step(d, d - 1, -1))]

        def outward_links(*args: Array) -> Array:
            links = [dagger(u) if i % 2 else u for i, u in enumerate(args[:-2])]
            links[-2:] = [per_matrix(x) * u for x, u in zip(args[-2:], links[-2:], strict=True)]
            kept = [u[..., : self._rows[i // 2], :] for i, u in enumerate(links)]
            return np.concatenate(kept, axis=-2)

        return Stencil(outward_links, [Row(reads, [At("links")])])

    def load(self, links: Field, couplings: Couplings) -> None:
        """The clover term must have been loaded already."""
        self.couplings = couplings
        for sweep, own in zip(self._load, self._links, strict=True):
            sweep(q=links, links=own, **self.board.table)
        for narrow in self._copies:
            narrow()

    def _hopping(self, links: Array, *neighbours: Array) -> Array:
        """2H, from the spinors ahead and behind on each axis."""
        group: Any = self._group
        total, first = 0, 0
        for i, psi in enumerate(neighbours):
            e, rows = (-1) ** i * BLOCKS[self._dimensions][i // 2], self._rows[i // 2]
            u, first = links[..., first : first + rows, :], first + rows
            total = total + whole(
                half(psi, e) @ (u if rows == group.n else group.completed(u)).mT, e
            )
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
        neighbours = [At("source", 0, step(d, mu, sign)) for mu in range(d) for sign in (1, -1)]

        def hop(*args: Array) -> Any:
            return formula(self._hopping(*args[: 1 + 2 * d]), *args[1 + 2 * d :])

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


def _image(image: Array) -> Array:
    return image
