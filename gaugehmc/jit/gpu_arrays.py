"""Lets NumPy code run on CuPy arrays, which CuPy will not mix with NumPy's constants."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from manifolds.tracing import Array


def _cupy() -> Any:
    return importlib.import_module("cupy")


def is_on_gpu(value: Any) -> bool:
    return isinstance(value, OnGpu) or hasattr(value, "__cuda_array_interface__")


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_arrays(function, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        parts = [map_arrays(function, x) for x in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return function(value)


def bare(value: Any) -> Any:
    """With CuPy's own arrays in place of `OnGpu` ones, as users get them."""
    return map_arrays(lambda x: x.array if isinstance(x, OnGpu) else x, value)


def on_host(value: Any) -> Any:
    return map_arrays(lambda x: _cupy().asarray(x).get() if is_on_gpu(x) else x, bare(value))


def on_gpu(value: Any) -> Any:
    """Arrays of NumPy, CuPy, or anything else that lives on the card, as `OnGpu` ones."""

    def wrapped(x: Any) -> Any:
        return OnGpu(_cupy().asarray(x)) if isinstance(x, np.ndarray) or is_on_gpu(x) else x

    return map_arrays(wrapped, bare(value))


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = bare(on_gpu((args, kwargs)))
    return on_gpu(function(*args, **kwargs))


class OnGpu(NDArrayOperatorsMixin):
    """A CuPy array. Any NumPy array that it meets is sent to the card, and nothing comes back."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        function = getattr(_cupy(), ufunc.__name__)
        return _call(
            function if method == "__call__" else getattr(function, method), *args, **kwargs
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        path = (*function.__module__.split(".")[1:], function.__name__)
        return _call(functools.reduce(getattr, path, _cupy()), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self.array, name)
        return functools.partial(_call, member) if callable(member) else on_gpu(member)

    @property
    def mT(self) -> OnGpu:
        return OnGpu(self.array.swapaxes(-1, -2))

    def __getitem__(self, key: Any) -> Any:
        return _call(self.array.__getitem__, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _call(self.array.__setitem__, key, value)

    def __len__(self) -> int:
        return int(self.array.shape[0])

    def __iter__(self) -> Iterator[OnGpu]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.array)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("this would copy an array from the GPU to the host")
