"""Paths of links, and the words for them, such as "mu nu -mu -nu"."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gaugehmc.errors import InputError
from gaugehmc.jit.layout import Offset

MAX_LINKS = 128
"""In the paths of one function, all of which one kernel multiplies out."""

PLAQUETTE = "mu nu -mu -nu"
RECTANGLE = "mu mu nu -mu -mu -nu"

_ANY_AXIS = ("mu", "nu", "rho", "sigma")
_SPATIAL_AXIS = ("i", "j", "k")
STEP_NAMES = (*"xyzt", *_SPATIAL_AXIS, *_ANY_AXIS)
_GREEK = str.maketrans(dict(zip("μνρσ−,", (*_ANY_AXIS, "-", " "), strict=True)))


def axis_names(dimensions: int) -> str:
    return "xyz"[: dimensions - 1] + "t"


def planes(dimensions: int) -> list[tuple[int, int]]:
    return list(itertools.combinations(range(dimensions), 2))


class Link(NamedTuple):
    """U_axis(x + offset), or its inverse where a path runs against it."""

    axis: int
    offset: Offset
    is_forward: bool


@dataclass(frozen=True)
class Path:
    """Steps (axis, ±1) from a site."""

    dimensions: int
    steps: tuple[tuple[int, int], ...]

    @classmethod
    def plaquette(cls, dimensions: int, mu: int, nu: int) -> Path:
        return cls(dimensions, ((mu, 1), (nu, 1), (mu, -1), (nu, -1)))

    @functools.cached_property
    def sites(self) -> list[Offset]:
        """Those that it visits, from its start to its end."""
        sites = [(0,) * self.dimensions]
        for axis, sign in self.steps:
            sites.append(tuple(x + sign * (i == axis) for i, x in enumerate(sites[-1])))
        return sites

    @functools.cached_property
    def links(self) -> list[Link]:
        return [
            Link(axis, self.sites[i] if sign > 0 else self.sites[i + 1], sign > 0)
            for i, (axis, sign) in enumerate(self.steps)
        ]

    @property
    def is_spatial(self) -> bool:
        return all(axis < self.dimensions - 1 for axis, _ in self.steps)

    def is_closed(self, shape: Sequence[int]) -> bool:
        return not any(x % extent for x, extent in zip(self.sites[-1], shape, strict=True))

    def reversed(self) -> Path:
        return Path(self.dimensions, tuple((axis, -sign) for axis, sign in self.steps[::-1]))


class Argument(NamedTuple):
    """The product of the links of a path or, given a field's name, that field at the path's end."""

    path: Path
    field: str = ""
    element: int = 0


Use = tuple[Argument, ...]
"""The arguments of one term of a sum at a site."""


class _Word(NamedTuple):
    axis: str
    sign: int
    repeats: int | None
    """None goes once round the lattice."""


def _words(text: str) -> list[_Word]:
    words = []
    for word in re.sub(r"([+-])\s*", r" \1", text.lower().translate(_GREEK)).split():
        match = re.fullmatch(r"([+-]?)([a-z]+)(?:(\*)([0-9]{0,4}))?", word)
        if not match or match[2] not in STEP_NAMES:
            raise InputError(
                f"{word!r} in {text!r} is not a step: write one of {', '.join(STEP_NAMES)}, "
                "with - before it to go back, *3 after it to repeat, or * to go round the lattice"
            )
        sign, axis, star, digits = match.groups()
        repeats = None if star and not digits else int(digits or 1)
        words.append(_Word(axis, -1 if sign == "-" else 1, repeats))
    return words


def _parse(text: str, fields: Collection[str]) -> tuple[str, list[_Word]]:
    name, at, steps = (part.strip() for part in text.partition("@"))
    if name in fields:
        return name, _words(steps)
    if at:
        raise InputError(f"{text!r} needs a site field called {name!r}, and there is none")
    return "", _words(text)


def expand(texts: Sequence[str], shape: Sequence[int], fields: Collection[str] = ()) -> list[Use]:
    """The uses that put distinct axes for mu, nu, … and distinct spatial axes for i, j, k.

    A use that repeats an earlier one, or only runs its loops backwards, is left out.
    """
    dimensions = len(shape)
    parsed = [_parse(text, fields) for text in texts]
    letters = list(dict.fromkeys(word.axis for _, words in parsed for word in words))
    fixed = {name: axis for axis, name in enumerate(axis_names(dimensions))}

    def choices(letter: str) -> Sequence[int]:
        if letter in _ANY_AXIS:
            return range(dimensions)
        if letter in _SPATIAL_AXIS:
            return range(dimensions - 1)
        if letter not in fixed:
            raise InputError(f"this lattice has the axes {', '.join(fixed)}, and no {letter}")
        return [fixed[letter]]

    def path(words: Sequence[_Word], axes: dict[str, int]) -> Path:
        steps = []
        for letter, sign, count in words:
            steps += [(axes[letter], sign)] * (shape[axes[letter]] if count is None else count)
        return Path(dimensions, tuple(steps))

    uses: list[Use] = []
    for chosen in itertools.product(*map(choices, letters)):
        if len(set(chosen)) == len(chosen):
            axes = dict(zip(letters, chosen, strict=True))
            use = tuple(Argument(path(words, axes), field) for field, words in parsed)
            backwards = tuple(
                x if x.field or any(x.path.sites[-1]) else Argument(x.path.reversed()) for x in use
            )
            if use not in uses and backwards not in uses:
                uses.append(use)
    if not uses:
        raise InputError(f"{', '.join(texts)} needs more than {dimensions} dimensions")
    for use in uses:
        _check(use, texts, shape)
    return uses


def _check(use: Use, texts: Sequence[str], shape: Sequence[int]) -> None:
    if (links := sum(len(x.path.steps) for x in use)) > MAX_LINKS:
        raise InputError(f"the paths of one function may have {MAX_LINKS} links, not {links}")
    for argument, text in zip(use, texts, strict=True):
        if not (argument.field or argument.path.steps):
            raise InputError(f"the path {text!r} has no step")
        if not (argument.path.is_closed(shape) or any(other.field for other in use)):
            raise InputError(f"the path {text!r} is not closed, and no site field is at its ends")
