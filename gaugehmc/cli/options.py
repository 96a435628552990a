"""Options that several commands take, and the words that people type for them."""

import re
from typing import Annotated

import typer

from gaugehmc.errors import InputError

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as action.beta=5.8."),
]
DeviceName = Annotated[str, typer.Option("--device", metavar="cpu|cuda", help="Where to run.")]
Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Left out: every core.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?"


def parse_duration(text: str) -> float:
    """In seconds. Batch systems differ on what "12:30" means, so that is refused."""
    words = "".join(text.lower().split())
    if clock := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-9]+):([0-9]+)", words):
        return sum(
            float(n or 0) * x for n, x in zip(clock.groups(), _SECONDS.values(), strict=True)
        )
    if re.fullmatch(_NUMBER, words):
        return float(words)
    if not re.fullmatch(f"(?:{_NUMBER}(?:[dhms]|min))+", words):
        raise InputError(
            f"a time is seconds, or such as 11:30:00, 1-12:00:00 or 1h30m, not {text!r}"
        )
    return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(f"({_NUMBER})([dhms])", words))


def extents_in(text: str) -> list[int]:
    """Those of "4x4x8" or "[4, 4, 8]", and none for any other text."""
    words = re.split(r"[\s,x×]+", text.lower().strip(" []()"))
    return list(map(int, words)) if all(re.fullmatch("0*[1-9][0-9]{0,8}", n) for n in words) else []


def parse_shape(text: str) -> list[int]:
    if not 2 <= len(extents := extents_in(text)) <= 4:
        raise InputError(f"a shape is 2 to 4 extents, such as 4x4x4x8, not {text!r}")
    return extents


def parse_size(text: str) -> list[int]:
    if len(sides := extents_in(text)) != 2:
        raise InputError(f"--wilson-loops takes two sizes, such as 4x8, not {text!r}")
    return sides


def parse_twist(text: str) -> dict[str, int]:
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([+-]?[0-9]{1,9})\s*", x) for x in text.split(",")]
    if not all(pairs):
        raise InputError(f"a twist is such as xy=1 or xy=1,zt=2, not {text!r}")
    return {pair[1]: int(pair[2]) for pair in pairs if pair}
