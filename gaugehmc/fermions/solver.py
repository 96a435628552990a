"""How accurately, and by what means, the Dirac equation is solved."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gaugehmc.errors import InputError, one_of, positive_number, whole_number

PRECISIONS = ("mixed", "double")
LEAST_TOLERANCE = 1e-14
# Up to this many components, changing precision costs Python more time than it saves.
_TINY = 2000


@dataclass(frozen=True, kw_only=True)
class Solver:
    """Each tolerance is the largest |b - W†Wx|/|b|."""

    action_tolerance: float | None = None
    """Left out, 1e-10, and less on a large lattice."""
    force_tolerance: float = 1e-8
    rational_tolerance: float | None = None
    """The relative error of the rational function in one flavour's force."""
    precision: str | None = None
    """"mixed" or "double". Left out, mixed unless the lattice is tiny."""
    max_iterations: int = 20_000

    def __post_init__(self) -> None:
        for name in ("action_tolerance", "force_tolerance", "rational_tolerance"):
            if getattr(self, name) is not None or name == "force_tolerance":
                value = positive_number(name, getattr(self, name))
                if not LEAST_TOLERANCE <= value < 1:
                    raise InputError(f"{name} must be from {LEAST_TOLERANCE} to 1, not {value}")
                object.__setattr__(self, name, value)
        if self.precision is not None:
            object.__setattr__(self, "precision", one_of("precision", self.precision, PRECISIONS))
        most = whole_number("max_iterations", self.max_iterations, 1)
        object.__setattr__(self, "max_iterations", most)

    def is_mixed(self, components: int) -> bool:
        return self.precision == "mixed" if self.precision else components > _TINY

    def for_action(self, components: int) -> float:
        """The action is about `components`, and this bounds its error at first order."""
        return self.action_tolerance or max(min(1e-10, 1e-4 / components), 1e-13)

    def for_rational_force(self, components: int) -> float:
        """The errors of the modes add up like noise, to far less than 1 in ΔH."""
        return self.rational_tolerance or min(1e-4, 3e-3 / components**0.5)

    def with_force_tolerance(self, tolerance: float, components: int) -> Solver:
        """And with nothing else rougher than that."""
        return replace(
            self,
            action_tolerance=min(tolerance, self.for_action(components)),
            force_tolerance=tolerance,
            rational_tolerance=min(tolerance, self.for_rational_force(components)),
        )
