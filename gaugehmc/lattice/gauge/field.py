"""One gauge field in host memory, as files and measurements take it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from gaugehmc.lattice.gauge.boundaries import Boundaries, checked_twist
from gaugehmc.lattice.gauge.groups import gauge_group, group_of_family, usual_family
from gaugehmc.parallel.spread import Spread, domain_of, mapped, own_part, whole
from manifolds import MatrixGroup
from manifolds.tracing import Array


class GaugeField:
    """`links[x, y, z, t, mu, row, column]`, with what is needed to make sense of them.

    Left out, the group is U(1) for 1×1 links, SO(N) for real ones and SU(N) otherwise. The
    boundaries are open if the time links that leave the last slice are all zero.

    Under MPI the links may be `Spread`. All ranks then work on the field together.
    """

    def __init__(
        self, links: Any, group: MatrixGroup | None = None, twist: Mapping[str, int] | None = None
    ) -> None:
        links = links if isinstance(links, Spread) else np.asarray(links)
        dimensions = links.ndim - 3
        if (
            not 2 <= dimensions <= 4
            or links.shape[-3:-1] != (dimensions, links.shape[-1])
            or links.dtype.kind not in "fc"
            or not links.size
        ):
            has_chains = links.ndim > 5 and links.shape[-3] == dimensions - 1
            hint = ": take one chain, as in run.final[0]" if has_chains else ""
            raise InputError(
                "links are real or complex numbers with the axes (x, y, z, t, mu, row, column), "
                f"in 2 to 4 dimensions, not {links.dtype} of shape {links.shape}{hint}"
            )
        n = links.shape[-1]
        family = usual_family(n, links.dtype)
        self.group = group_of_family(family, n) if group is None else gauge_group(group)
        if self.group.n != n or not np.can_cast(links.dtype, self.group.dtype, "same_kind"):
            raise InputError(f"{n}×{n} matrices of {links.dtype} are not links of {self.group}")
        self.links: Array = mapped(lambda own: own.astype(self.group.dtype, copy=False), links)
        self.domain = domain_of(self.links, dimensions)
        self.ranks = self.domain.ranks
        self.shape: tuple[int, ...] = links.shape[:dimensions]
        self.twist = checked_twist(twist, dimensions, self.group)
        # Agreed on now, since later one rank may ask alone.
        self._agreed_boundary = None
        if self.ranks.size > 1:
            is_periodic = "periodic" in self.ranks.gathered(self._own_boundary())
            self._agreed_boundary = "periodic" if is_periodic else "open"

    @property
    def boundary(self) -> str:
        return self._agreed_boundary or self._own_boundary()

    def _own_boundary(self) -> str:
        last = own_part(self.links, self.domain)[..., -1, -1, :, :]
        # The first link nearly always tells, which spares a pass over a mapped file.
        is_there = last[(0,) * (last.ndim - 2)].any() or last.any()
        return "periodic" if is_there and self.domain.box[-1].stop == self.shape[-1] else "open"

    @property
    def boundaries(self) -> Boundaries:
        return Boundaries(self.shape, self.group, self.boundary == "open", self.twist)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(whole(self.links), dtype, copy=copy)

    def __repr__(self) -> str:
        return (
            f"<GaugeField of {self.group} on {'x'.join(map(str, self.shape))}, {self.boundaries}>"
        )
