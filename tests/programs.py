"""Functions of one 4-vector that use every feature of the graph, each with a plain NumPy twin."""

import numpy as np

from manifolds.tracing import Data, Function, Scratch, Spec, grad, repeat, sum_over, while_loop

_rng = np.random.default_rng(5)
ROWS = _rng.normal(size=(50, 4))
WIDE = _rng.normal(size=(31, 23))
_TILES = _rng.normal(size=(4, 5, 7)) + 1j * _rng.normal(size=(4, 5, 7))


def newton_root(x):
    """Lanes need different numbers of turns."""
    a = np.exp(4 * x[0])
    _, turns = while_loop(
        lambda s: np.abs(s[0] * s[0] - a) > 1e-6 * a,
        lambda s: ((s[0] + a / s[0]) / 2, s[1] + 1),
        (a, 0),
        limit=6,
    )
    return turns + x[1]


def swapping_loop(x):
    a, b = repeat(5, lambda i, s: (s[1], s[0] + i * s[1] * 0.1), (x[0], x[1]))
    return a - 2 * b


def likelihood(x):
    rows = Data(ROWS)
    return sum_over(len(rows), lambda i: np.log1p(np.exp(rows[i] @ x)))


def nested_sums(x):
    rows = Data(ROWS)
    return sum_over(3, lambda i: np.sin(sum_over(i + 1, lambda j: rows[i + j] @ x * x[0])))


def stack_of_halvings(x):
    """Each lane pushes its own number of values, then reads at its own index."""

    def push(state):
        value, top, stack = state
        return value / 2, top + 1, stack.set(top, np.stack([value, x[1] * top]))

    start = (np.abs(x[0]) * 8, 0, Scratch(8, Spec((2,))))
    _, top, stack = while_loop(lambda state: state[0] > 1, push, start, limit=7)
    return stack[top - 1].sum() + stack[top][0] + stack[0][0]


def stack_of_halvings_in_python(x):
    stack, value = [], abs(x[0]) * 8
    while value > 1 and len(stack) < 7:
        stack.append((value, x[1] * len(stack)))
        value /= 2
    return sum(stack[-1]) + stack[0][0] if stack else 0.0


def integers(x):
    n = np.floor(x[0] * 100).astype(np.int64)
    mixed = (n // 7) * (n % 5) + ((n << 3) ^ (n >> 1)) + (~n & 12) - abs(n)
    return mixed + Data(ROWS)[n][2] + (x[1] > 0) * 2


def _inner(y, flag):
    return np.where(flag, np.sin(y), y * y) * likelihood(y), y[0] > 0


_SUBROUTINE = Function(_inner, Spec((4,)), Spec((), bool), inline=False)


def calls(x, inner=_SUBROUTINE):
    y, flag = inner(x, x[0] < x[1])
    return inner(y / 40, flag)[0].sum()


def large_products(x):
    a = np.tensordot(x, _TILES, 1)
    vector = np.tile(x, 6)[:23]
    return np.trace(a @ (a.conj().T @ a) @ a.T).imag / 100 + np.sum(np.sin(WIDE @ vector) @ WIDE)


def library(x):
    small, positive = np.tanh(x[0]) / 2, 1 + x[1] ** 2
    inverse = np.arcsin(small) + 2 * np.arccos(small) + np.arctan(x[2]) + np.arctan2(x[2], x[3])
    return (
        inverse + np.tan(small) + np.sinh(x[3]) * np.cosh(x[2]) + np.expm1(x[0]) + positive ** x[2]
    )


SMOOTH = [likelihood, nested_sums, calls, large_products, library]


def _summed_derivatives(function, order):
    def derived(x):
        return grad(function)(x) @ np.arange(1.0, 5)

    return derived if order == 1 else _summed_derivatives(derived, order - 1)


PROGRAMS = {
    **{f.__name__: (f, f) for f in (newton_root, swapping_loop, integers, *SMOOTH)},
    "calls": (calls, lambda x: calls(x, _inner)),
    "stack": (stack_of_halvings, stack_of_halvings_in_python),
    "second_derivative_of_sum": (_summed_derivatives(likelihood, 2),) * 2,
    "derivative_of_calls": (_summed_derivatives(calls, 1),) * 2,
}
