"""The error for bad input, and the checks that raise it."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection
from typing import Any

_MOST_CHOICES = 30


class InputError(ValueError):
    """A request that cannot be met. The message names the cause in one line."""


USERS_ERRORS = (InputError, OSError, MemoryError)
"""Their message says all that a user needs, without a traceback."""


def whole_number(name: str, value: Any, minimum: int, maximum: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    if int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum}, not {value}")
    return int(value)


def finite_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def positive_number(name: str, value: Any) -> float:
    if finite_number(name, value) <= 0:
        raise InputError(f"{name} must be positive, not {value!r}")
    return float(value)


def suggestion(word: str, known: Collection[str], prefix: str = "") -> str:
    """`prefix` is put before a near miss, and does not count towards its nearness."""
    if close := difflib.get_close_matches(word, known, n=1, cutoff=0.7):
        return f"did you mean {prefix + close[0]!r}?"
    more = f" and {len(known) - _MOST_CHOICES} more" if len(known) > _MOST_CHOICES else ""
    return f"choose from {', '.join(list(known)[:_MOST_CHOICES])}{more}"


def one_of(name: str, value: Any, known: Collection[str]) -> str:
    """`value` as it is spelled in `known`, whatever its letter case, spaces and hyphens."""

    def letters(word: Any) -> str:
        return "".join(filter(str.isalnum, str(word).lower()))

    for choice in known:
        if letters(choice) == letters(value):
            return choice
    raise InputError(f"unknown {name} {value!r}: {suggestion(str(value), known)}")
