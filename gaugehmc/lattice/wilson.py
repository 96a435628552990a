"""The Wilson action S = β Σ (1 - Re tr P/N), over the plaquettes P with μ < ν,

    P_μν(x) = U_μ(x) U_ν(x+μ) U_μ(x+ν)† U_ν(x)†.

With X_μν = -X_νμ the part of P_μν in the algebra, the force is a covariant divergence,

    F_μ(x) = -β/(2κN) Σ_ν [X_μν(x) - U_ν(x-ν)† X_μν(x-ν) U_ν(x-ν)],

where the kinetic energy is -κ tr P². Each plaquette is thus multiplied out once for its four
links. For SU(3) that takes half the arithmetic of summing staples.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from gaugehmc.errors import finite_number
from gaugehmc.jit import At, Codec, Row, Stencil
from gaugehmc.lattice.terms import Density, Force, Term, step
from manifolds import MatrixGroup
from manifolds.matrices import dagger, trace
from manifolds.tracing import Array


def algebra_codec(group: MatrixGroup) -> Codec:
    return Codec(group.dimension, group.pack_algebra, group.unpack_algebra)


@dataclass(frozen=True)
class Wilson:
    """The plaquette action at inverse coupling β."""

    beta: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta", finite_number("beta", self.beta))

    def term(self, group: MatrixGroup, dimensions: int) -> Term:
        planes = list(itertools.combinations(range(dimensions), 2))

        def links(mu: int, nu: int) -> list[At]:
            forward_mu, forward_nu = step(dimensions, mu), step(dimensions, nu)
            return [At("q", mu), At("q", nu, forward_mu), At("q", mu, forward_nu), At("q", nu)]

        def plaquette(a: Array, b: Array, c: Array, d: Array) -> Array:
            return group.product(a, b, dagger(c), dagger(d))

        def wilson_action(a: Array, b: Array, c: Array, d: Array, beta: Array) -> list[Array]:
            mean_trace = trace(plaquette(a, b, c, d)).real / group.n
            return [beta * (1 - mean_trace), mean_trace]

        def field_strength(a: Array, b: Array, c: Array, d: Array, *_: Array) -> Array:
            return group.to_algebra(plaquette(a, b, c, d))

        def wilson_kick(p: Array, *args: Array) -> Array:
            *fields, dt, beta = args
            fields, signs = fields[: 3 * (dimensions - 1)], fields[3 * (dimensions - 1) :]
            scale = dt * beta * (-1 / (2 * group.kappa * group.n))
            for i, sign in enumerate(signs):
                here, behind, link = fields[3 * i : 3 * i + 3]
                p = p + (sign * scale) * (here - group.transport(link, behind))
            return p

        def kick_row(mu: int) -> Row:
            reads, signs = [At("p", mu)], []
            for nu in range(dimensions):
                if nu != mu:
                    plane, back = planes.index((min(mu, nu), max(mu, nu))), step(dimensions, nu, -1)
                    reads += [At("strength", plane), At("strength", plane, back), At("q", nu, back)]
                    signs.append(1.0 if mu < nu else -1.0)
            return Row(reads, [At("p", mu)], signs)

        strength_rows = [Row(links(*plane), [At("strength", i)]) for i, plane in enumerate(planes)]
        kick_rows = [kick_row(mu) for mu in range(dimensions)]
        return Term(
            Density(wilson_action, [links(*plane) for plane in planes], means=["plaquette"]),
            Force(
                [Stencil(field_strength, strength_rows), Stencil(wilson_kick, kick_rows)],
                workspace={"strength": (algebra_codec(group), len(planes))},
            ),
            couplings=[self.beta],
        )
