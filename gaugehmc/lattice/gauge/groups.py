"""The groups that links may lie in."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from gaugehmc.errors import InputError
from manifolds import SO, SU, U1, MatrixGroup, U

MAX_COLOURS = 32
"""A kernel's code grows as N², and its compile time faster still."""


def gauge_group(group: Any) -> MatrixGroup:
    if not isinstance(group, MatrixGroup):
        raise InputError(
            "the group must be U1(), SU(n), U(n) or SO(n) from manifolds, "
            f"or a MatrixGroup of your own, not {group!r}"
        )
    if group.n > MAX_COLOURS:
        raise InputError(f"{group} is too large for a lattice: the limit is N = {MAX_COLOURS}")
    return group


def parse_group(name: str, drift: str | None = None) -> MatrixGroup:
    """U(1) or SU(N), however it is spaced and bracketed."""
    match = re.fullmatch(r"\s*(s?u)[\s_-]*(?:\(\s*(\d{1,9})\s*\)|(\d{1,9}))\s*", name.lower())
    family, n = (match[1], int(match[2] or match[3])) if match else ("", 0)
    if not ((family == "su" and n >= 2) or (family == "u" and n == 1)):
        raise InputError(f"unknown group {name!r}: choose U(1), or SU(N) with N at least 2")
    try:
        return gauge_group(SU(n, drift) if family == "su" else U1(drift))
    except ValueError as error:
        raise InputError(str(error).replace("give a function, or one of", "choose from")) from None


def group_of_family(family: str, n: int) -> MatrixGroup:
    """The inverse of `family_of`."""
    kinds: dict[str, Any] = {"SU": SU, "SO": SO, "U": U}
    return U1() if (family, n) == ("U", 1) else gauge_group(kinds[family](n))


def usual_family(n: int, dtype: np.dtype) -> str:
    """That of n×n links whose group is not stated."""
    if n == 1:
        return "U"
    return "SO" if dtype.kind == "f" else "SU"


def family_of(group: MatrixGroup) -> str:
    return "SU" if isinstance(group, SU) else "SO" if isinstance(group, SO) else "U"
