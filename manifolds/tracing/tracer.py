"""`Tracer`: an array that records what NumPy is asked to do with it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from manifolds.tracing import graph, products, scalars
from manifolds.tracing.graph import Kind, TraceError
from manifolds.tracing.products import Scalars
from manifolds.tracing.scalars import Complex, Scalar

_KINDS = {"b": Kind.BOOL, "i": Kind.INT, "f": Kind.REAL}


def _map(function: Callable[..., Any], *arrays: Any) -> Scalars:
    # Folding constants may raise floating-point flags, which NumPy would blame on this loop.
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


def _entry(value: Any) -> Scalar:
    return value.entries.item() if isinstance(value, Tracer) else scalars.scalar(value)


def entries_of(value: Any) -> Scalars:
    """Any array, number or nested list, as an array of traced scalars."""
    if isinstance(value, Tracer):
        return value.entries
    if isinstance(value, np.matrix | np.ma.MaskedArray):
        raise TraceError(f"a {type(value).__name__} cannot be traced: use a plain array")
    if isinstance(value, list | tuple) and any(isinstance(x, Tracer | list | tuple) for x in value):
        return _of_one_type(np.stack([entries_of(part) for part in value]))
    return _of_one_type(_map(_entry, np.asarray(value, dtype=object)))


def _of_one_type(entries: Scalars) -> Scalars:
    """As in NumPy, where mixing promotes every entry."""
    kinds = {entry.kind if isinstance(entry, graph.Node) else None for entry in entries.flat}
    if len(kinds) < 2:
        return entries
    return _cast(entries, complex if None in kinds else graph.DTYPES[max(filter(None, kinds))])


def _cast(entries: Scalars, dtype: Any) -> Scalars:
    code = np.dtype(dtype).kind
    if code == "c":
        return _map(lambda a: a if isinstance(a, Complex) else Complex(a, a.imag), entries)
    if code not in _KINDS:
        raise TraceError(f"numbers of type {np.dtype(dtype)} cannot be traced")
    return _map(lambda a: graph.cast(a.real, _KINDS[code]), entries)


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


class Tracer(NDArrayOperatorsMixin):
    """Stands for one point's array while a function is recorded."""

    __slots__ = ("entries",)

    def __init__(self, entries: Any) -> None:
        self.entries = entries_of(entries)

    @classmethod
    def _sharing(cls, entries: Any) -> Tracer:
        """Wrap traced scalars without a copy, so that a slice is a view, as in NumPy."""
        tracer = object.__new__(cls)
        tracer.entries = np.asarray(entries, dtype=object)
        return tracer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entries.shape

    @property
    def ndim(self) -> int:
        return self.entries.ndim

    @property
    def size(self) -> int:
        return self.entries.size

    @property
    def dtype(self) -> np.dtype[Any]:
        if products.count_parts(self.entries) == 2:
            return np.dtype(np.complex128)
        return np.dtype(graph.DTYPES[max((a.kind for a in self.entries.flat), default=Kind.REAL)])

    @property
    def real(self) -> Tracer:
        return self._part("real") if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Tracer:
        return self._part("imag")

    def _part(self, name: str) -> Tracer:
        # NumPy's would be a view, so a write to this copy must not pass in silence.
        part = elementwise(operator.attrgetter(name), self)
        part.entries.flags.writeable = False
        return part

    @property
    def T(self) -> Tracer:
        return self._sharing(self.entries.T)

    @property
    def mT(self) -> Tracer:
        return self._sharing(self.entries.mT)

    def reshape(self, *shape: Any) -> Tracer:
        return self._sharing(self.entries.reshape(*shape))

    def transpose(self, *axes: Any) -> Tracer:
        return self._sharing(self.entries.transpose(*axes))

    def copy(self) -> Tracer:
        return self._sharing(self.entries.copy())

    def flatten(self) -> Tracer:
        return self._sharing(self.entries.flatten())

    def astype(self, dtype: Any) -> Tracer:
        return self._sharing(_cast(self.entries, dtype))

    def view(self, dtype: Any) -> Tracer:
        """The same 64 bits, as an integer or as a real number."""
        kind = _KINDS[np.dtype(dtype).kind]
        op = "to_bits" if kind is Kind.INT else "from_bits"
        return elementwise(lambda a: a if a.kind is kind else graph.apply(op, kind, a), self)

    conj = conjugate = _method(np.conjugate)
    all, any, clip, cumsum = map(_method, (np.all, np.any, np.clip, np.cumsum))
    diagonal, dot, max, mean = map(_method, (np.diagonal, np.dot, np.max, np.mean))
    min, prod, ravel, squeeze = map(_method, (np.min, np.prod, np.ravel, np.squeeze))
    sum, swapaxes, trace = map(_method, (np.sum, np.swapaxes, np.trace))

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Tracer]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Tracer:
        return self._sharing(self.entries[_plain_index(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        entries = _cast(entries_of(value), self._sharing(self.entries.flat[:1]).dtype)
        self.entries[_plain_index(key)] = entries if entries.ndim else entries.item()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Scalars:
        """For `np.array([x, y])`. NumPy would take the `.imag` of such an array to be zero."""
        if self.dtype.kind == "c" or dtype not in (None, object):
            raise TraceError("np.array cannot hold these traced values: use np.stack")
        return np.fromiter(map(self._sharing, self.entries.flat), object).reshape(self.shape)

    def __bool__(self) -> NoReturn:
        raise TraceError("Python cannot branch on a traced value: use np.where(condition, a, b)")

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a traced value has no number yet: use NumPy's functions (np.exp, not math.exp), "
            "and build arrays with np.stack or np.zeros_like"
        )

    __int__ = __index__ = __complex__ = __float__

    def __repr__(self) -> str:
        return f"Tracer(shape={self.shape})"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Tracer:
        (out,) = kwargs.pop("out", (None,))
        if method != "__call__" or kwargs or not (ufunc in scalars.UFUNCS or ufunc is np.matmul):
            raise TraceError(f"this use of {ufunc.__name__} cannot be traced")
        result = _matmul(*args) if ufunc is np.matmul else elementwise(scalars.UFUNCS[ufunc], *args)
        # `total += x` rebinds a NumPy scalar, but writes into an array.
        if out is None or out.ndim == 0:
            return result
        if not isinstance(out, Tracer):
            raise TraceError("a traced value cannot go into a NumPy array: write a = a + b")
        out[...] = result
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _COMPOSED:
            return _COMPOSED[function](*args, **kwargs)
        if function not in _REARRANGING and function not in _POLYNOMIAL:
            raise TraceError(f"{function.__module__}.{function.__name__} cannot be traced")
        result = function(*_unwrap(args), **{key: _unwrap(value) for key, value in kwargs.items()})
        if isinstance(result, list | tuple):
            return [self._sharing(part) if function in _VIEWS else Tracer(part) for part in result]
        if function in _VIEWS:
            return self._sharing(result)
        return Tracer(result)


def _plain_index(key: Any) -> Any:
    if any(isinstance(part, Tracer) for part in (key if isinstance(key, tuple) else (key,))):
        raise TraceError("a traced value cannot be an index or a mask: use np.where")
    return key


def _unwrap(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    if isinstance(value, Tracer) or (isinstance(value, np.ndarray) and value.dtype.kind in "cO"):
        return entries_of(value)
    return value


def elementwise(function: Callable[..., Scalar], *args: Any) -> Tracer:
    return Tracer._sharing(_map(function, *map(entries_of, args)))


def _is_large_real_matrix(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.ndim == 2
        and value.dtype.kind in "biuf"
        and value.size > products.MAX_UNROLLED
    )


def _matmul(a: Any, b: Any) -> Tracer:
    if _is_large_real_matrix(b) and a.ndim in (1, 2):
        return _matmul(b.T, a.T).T
    if _is_large_real_matrix(a) and b.ndim in (1, 2) and len(b) == a.shape[1]:
        real = Tracer(products.data_matmul(a, b.real.entries))
        return real + 1j * _matmul(a, b.imag) if b.dtype.kind == "c" else real
    return Tracer(products.matmul(entries_of(a), entries_of(b)))


def _reduction(combine: Callable[..., Any], *initial: Any) -> Callable[..., Tracer]:
    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        entries = entries_of(a)
        axes = normalize_axis_tuple(range(entries.ndim) if axis is None else axis, entries.ndim)
        kept = [i for i in range(entries.ndim) if i not in axes]
        result = np.empty([entries.shape[i] for i in kept], dtype=object)
        moved = entries.transpose(*kept, *axes)
        for index in np.ndindex(result.shape):
            terms = moved[(*index, ...)].flat
            result[index] = functools.reduce(combine, terms, *map(scalars.scalar, initial))
        return Tracer(np.expand_dims(result, axes) if keepdims else result)

    return reduce


_sum = _reduction(operator.add, 0)


def _mean(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    total = _sum(a, axis, keepdims=keepdims)
    return total / (a.size // total.size)


def _norm(a: Tracer, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = a.ndim == 1 or isinstance(axis, int)
    if ord not in (None, 2 if is_vector else "fro"):
        raise TraceError("of the norms, only the Euclidean and Frobenius ones can be traced")
    return elementwise(
        scalars.root_of_square, _sum((a * a.conj()).real * 1.0, axis, keepdims=keepdims)
    )


def _dot(a: Any, b: Any) -> Tracer:
    if {np.ndim(a), np.ndim(b)} <= {1, 2}:
        return _matmul(a, b)
    return Tracer(np.dot(entries_of(a), entries_of(b)))


def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    lowest, highest = -math.inf if a_min is None else a_min, math.inf if a_max is None else a_max
    return np.minimum(np.maximum(a, lowest), highest)


def _filled_like(a: Tracer, fill_value: Any, dtype: Any = None, shape: Any = None) -> Tracer:
    filled = np.broadcast_to(entries_of(fill_value), a.shape if shape is None else shape)
    return Tracer(filled).astype(dtype or a.dtype)


_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.sum: _sum,
    np.prod: _reduction(operator.mul, 1),
    np.max: _reduction(scalars.maximum),
    np.min: _reduction(scalars.minimum),
    np.all: _reduction(scalars.UFUNCS[np.logical_and], True),
    np.any: _reduction(scalars.UFUNCS[np.logical_or], False),
    np.mean: _mean,
    np.linalg.norm: _norm,
    np.dot: _dot,
    np.vdot: lambda a, b: _matmul(np.conjugate(np.ravel(a)), np.ravel(b)),
    np.where: functools.partial(elementwise, scalars.where),
    np.clip: _clip,
    np.real: operator.attrgetter("real"),
    np.imag: operator.attrgetter("imag"),
    np.angle: lambda z: elementwise(scalars.angle, z),
    np.shape: operator.attrgetter("shape"),
    np.ndim: operator.attrgetter("ndim"),
    np.size: lambda a, axis=None: np.size(a.entries, axis),
    np.full_like: _filled_like,
    np.zeros_like: lambda a, *args, **kwargs: _filled_like(a, 0, *args, **kwargs),
    np.ones_like: lambda a, *args, **kwargs: _filled_like(a, 1, *args, **kwargs),
}

# NumPy's own code serves for these: they only move entries, or add and multiply them.
_VIEWS = {
    *(np.broadcast_to, np.diagonal, np.expand_dims, np.flip, np.matrix_transpose, np.moveaxis),
    *(np.ravel, np.reshape, np.squeeze, np.swapaxes, np.transpose, np.atleast_1d, np.split),
}
_REARRANGING = {
    *_VIEWS,
    *(np.append, np.broadcast_arrays, np.concatenate, np.copy, np.diag, np.hstack),
    *(np.repeat, np.roll, np.stack, np.take, np.tile, np.tril, np.triu, np.vstack),
}
_POLYNOMIAL = {
    *(np.cumprod, np.cumsum, np.diff, np.einsum, np.inner, np.kron, np.outer, np.tensordot),
    *(np.trace, np.linalg.trace),
}
