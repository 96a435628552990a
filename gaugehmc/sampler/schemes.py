"""Integration schemes as data: palindromic tables of kicks and drifts, which may nest."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from gaugehmc.errors import InputError, finite_number, one_of, whole_number

_TOLERANCE = 1e-12
_MAX_DRIFTS_PER_STEP = 1000


@dataclass(frozen=True)
class Scheme:
    """One step: `table` lists the weights of kick, drift, kick, …, kick, as fractions of the step.

    The table must be a palindrome, which makes the step reversible. To begin with a drift, give
    the first kick no weight. A kick with a shift s takes its force at the point reached by moving
    along the force by s·dt², which adds a force-gradient term with no Hessian.
    """

    table: Sequence[Any]
    shifts: Sequence[Any] = ()
    """Empty, or one for each kick."""
    order: int = 2
    """The order that `verify` expects of it."""
    inner: Scheme | None = None
    inner_steps: int = 1
    terms: int | None = None
    """How many terms it takes before the inner scheme has the rest. Left out, one."""

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Scheme | None):
            raise InputError(f"an inner integrator must be a Scheme, not {self.inner!r}")
        for name in ("table", "shifts"):
            if not isinstance(getattr(self, name), Iterable):
                raise InputError(f"an integrator's {name} must be a list of numbers")
            values = [_weight(value) for value in getattr(self, name)]
            if any(abs(a - b) > _TOLERANCE for a, b in zip(values, values[::-1], strict=True)):
                raise InputError(f"an integrator's {name} must read the same backwards: {values}")
            # Mirrored, since reversibility needs more than equality within a tolerance.
            half = len(values) // 2
            object.__setattr__(self, name, (*values[: len(values) - half], *values[:half][::-1]))
        kicks, drifts = self.table[::2], self.table[1::2]
        if len(kicks) != len(drifts) + 1 or not drifts:
            raise InputError("an integrator's table must run kick, drift, kick, …, kick")
        for name, weights in (("kicks", kicks), ("drifts", drifts)):
            if abs(sum(weights) - 1) > 1e-8:
                raise InputError(f"an integrator's {name} must add up to 1, not {sum(weights)}")
        if len(self.shifts) not in (0, len(kicks)):
            raise InputError(f"an integrator with {len(kicks)} kicks needs as many shifts")
        if self.shifts and self.shifts[0]:
            raise InputError("the first and last kick cannot have a shift")
        whole_number("an integrator's order", self.order, 1)
        whole_number("the number of inner steps", self.inner_steps, 1)
        if self.terms is not None:
            whole_number("the number of terms on a time scale", self.terms, 1)
        if self.drifts > _MAX_DRIFTS_PER_STEP:
            raise InputError(f"one step may have at most {_MAX_DRIFTS_PER_STEP} drifts")

    @property
    def depth(self) -> int:
        """The number of time scales."""
        return 1 + (self.inner.depth if self.inner else 0)

    @property
    def name(self) -> str:
        def weights(scheme: Scheme) -> list[float]:
            return list(map(float, (*scheme.table, *scheme.shifts)))

        own = next(
            (x for x, known in SCHEMES.items() if weights(known) == weights(self)), "own table"
        )
        return f"{own} over {self.inner_steps} × {self.inner.name}" if self.inner else own

    @property
    def least_terms(self) -> int:
        return (self.terms or 1) + self.inner.least_terms if self.inner else 1

    @property
    def drifts(self) -> int:
        return len(self.table) // 2 * (self.inner_steps * self.inner.drifts if self.inner else 1)

    def as_json(self) -> dict[str, Any]:
        return {
            "table": [float(weight) for weight in self.table],
            "shifts": [float(shift) for shift in self.shifts],
            "order": int(self.order),
            "inner": self.inner and self.inner.as_json(),
            "inner_steps": int(self.inner_steps),
        } | ({"terms": int(self.terms)} if self.terms else {})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Scheme:
        return cls(**{**stored, "inner": stored["inner"] and cls.from_json(stored["inner"])})


def _weight(value: Any) -> Any:
    return value if isinstance(value, Fraction) else finite_number("an integrator's weight", value)


def _omf4() -> Scheme:
    k1, k2 = 0.08398315262876693, 0.6822365335719091
    d1, d2 = 0.2539785108410595, -0.03230286765269967
    half = [k1, d1, k2, d2, 1 / 2 - k1 - k2]
    return Scheme([*half, 1 - 2 * (d1 + d2), *reversed(half)], order=4)


_LAMBDA = 0.1931833275037836

# OMF: Omelyan, Mryglod and Folk's schemes of least error, of orders 2 and 4.
SCHEMES = {
    "leapfrog": Scheme([Fraction(1, 2), Fraction(1), Fraction(1, 2)]),
    "omf2": Scheme([_LAMBDA, 1 / 2, 1 - 2 * _LAMBDA, 1 / 2, _LAMBDA]),
    "omf4": _omf4(),
    "force-gradient": Scheme([1 / 6, 1 / 2, 2 / 3, 1 / 2, 1 / 6], shifts=[0, 1 / 24, 0], order=4),
}


def name_or_scheme(integrator: Any) -> str | Scheme:
    """A name as `SCHEMES` spells it, or a table as a `Scheme`."""
    if isinstance(integrator, Scheme):
        return integrator
    if isinstance(integrator, str):
        return one_of("integrator", integrator, SCHEMES)
    if not hasattr(integrator, "__len__"):
        raise InputError(f"an integrator is a name, a table or a Scheme, not {integrator!r}")
    return Scheme(integrator)


def as_scheme(integrator: Any) -> Scheme:
    scheme = name_or_scheme(integrator)
    return SCHEMES[scheme] if isinstance(scheme, str) else scheme


def nested(outer: Any, inner: Any, steps: int = 1, terms: int | None = None) -> Scheme:
    """`outer`, with each of its drifts replaced by `steps` steps of `inner`, which may nest too.

    `outer` takes the force of the first `terms` terms.
    """
    outer, inner = as_scheme(outer), as_scheme(inner)
    if outer.inner is not None:
        raise InputError("nest from the inside: nested(a, nested(b, c))")
    order = min(outer.order, inner.order)
    return dataclasses.replace(outer, order=order, inner=inner, inner_steps=steps, terms=terms)


class Kick(NamedTuple):
    """p ← p + weight·F, with the force of these terms of the potential."""

    terms: tuple[int, ...]
    weight: Any
    shift: Any
    """None, or how far along the force to go before taking it."""

    def scaled(self, dt: Any) -> Kick:
        shift = None if self.shift is None else self.shift * dt * dt
        return Kick(self.terms, self.weight * dt, shift)


class Stage(NamedTuple):
    """Kicks, then a drift."""

    kicks: tuple[Kick, ...]
    drift: Any


@dataclass(frozen=True)
class Schedule:
    """A step of size 1 without its closing kicks, which are those of the first stage again."""

    stages: tuple[Stage, ...]

    def scaled(self, dt: Any) -> list[Stage]:
        return [
            Stage(tuple(kick.scaled(dt) for kick in kicks), drift * dt)
            for kicks, drift in self.stages
        ]

    def force_evaluations(self, steps: int, term: int | None = None) -> int:
        """In a trajectory: all of them, or those that take one term's force."""

        def count(stage: Stage) -> int:
            kicks = (kick for kick in stage.kicks if term is None or term in kick.terms)
            return sum(2 if kick.shift else 1 for kick in kicks)

        return steps * sum(map(count, self.stages)) + count(self.stages[0])

    @property
    def forces_per_step(self) -> int:
        return max(self.force_evaluations(2) - self.force_evaluations(1), 1)

    @property
    def has_shifts(self) -> bool:
        return any(kick.shift for stage in self.stages for kick in stage.kicks)


def _moves(scheme: Scheme, terms: tuple[int, ...], size: Any) -> Iterator[Any]:
    """Kicks and drift weights. Each scale takes the next terms, and the innermost all the rest."""
    own = terms[: scheme.terms or 1] if scheme.inner else terms
    for i, weight in enumerate(scheme.table):
        if weight == 0:
            continue
        if i % 2 == 0:
            shift = scheme.shifts[i // 2] if scheme.shifts else 0
            yield Kick(own, weight, shift or None).scaled(size)
        elif scheme.inner is None:
            yield weight * size
        else:
            for _ in range(scheme.inner_steps):
                yield from _moves(
                    scheme.inner, terms[len(own) :], weight * size / scheme.inner_steps
                )


def schedule(scheme: Scheme, terms: int) -> Schedule:
    """Flatten a scheme. Kicks with no drift between them share one evaluation of each force."""
    if scheme.least_terms > terms:
        if scheme.least_terms > scheme.depth:
            raise InputError(
                f"the integrator's time scales take at least {scheme.least_terms} terms, "
                f"and there are {terms}"
            )
        raise InputError(
            f"the integrator has {scheme.depth} time scales, so the potential must be a list of "
            f"at least {scheme.depth} terms, slowest first; it has {terms}"
        )
    stages = []
    weights: dict[tuple[Any, ...], Any] = defaultdict(int)
    for move in _moves(scheme, tuple(range(terms)), 1):
        if isinstance(move, Kick):
            weights[move.terms, move.shift] += move.weight
        else:
            kicks = tuple(Kick(own, weight, shift) for (own, shift), weight in weights.items())
            stages.append(Stage(kicks, move))
            weights.clear()
    return Schedule(tuple(stages))
