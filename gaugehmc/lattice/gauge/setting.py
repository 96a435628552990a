"""What is fixed about a gauge theory before its action: the lattice, the group, the site fields."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from gaugehmc.lattice.content import Component, Content
from gaugehmc.lattice.gauge.boundaries import Boundaries
from manifolds import Manifold, MatrixGroup, Product
from manifolds.product import Copies


@dataclass(frozen=True, eq=False)
class GaugeLattice:
    """The elements of a site are its links, one for each axis, and then its site fields."""

    boundaries: Boundaries
    site_fields: Mapping[str, Manifold] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.boundaries.shape

    @property
    def dimensions(self) -> int:
        return len(self.shape)

    @property
    def group(self) -> MatrixGroup:
        return self.boundaries.group

    @functools.cached_property
    def content(self) -> Content:
        if not self.site_fields:
            return Content(self.group, (self.dimensions, *self.group.shape))
        site = Product(links=Copies(self.group, self.dimensions), **self.site_fields)
        return Content(site, site.shape, in_parts=True)

    @property
    def links(self) -> Component:
        return self.content.components[0]

    def component(self, name: str) -> Component:
        """That of a site field, or of the links for no name."""
        return self.content.components[["", *self.site_fields].index(name)]
