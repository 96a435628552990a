import math

import numpy as np
import programs
import pytest

from manifolds import tracing
from manifolds.tracing import Data, Function, Scratch, Spec, TraceError, grad, repeat

VECTOR = Spec((4,))
MATRIX = np.arange(16.0).reshape(4, 4) / 10


def in_place_updates(x):
    y = np.zeros_like(x)
    y[1:] = x[:-1]
    view = y[2:]
    view *= 3
    total = kept = y[1]
    total += 5
    return y.sum() + total * kept


def through_views(x):
    y = x.copy()
    first, _ = np.split(y, 2)
    first -= 1
    np.atleast_1d(y).real[3] = 2
    return y @ x


def casts_on_assignment(x):
    flags, whole = np.zeros_like(x), np.zeros_like(x, dtype=int)
    flags[:], whole[:] = x > 0, 3 * x
    return (flags + flags) @ x + whole @ x


FORMULAS = [
    lambda x: np.sum(x**2) / 2 + np.prod(x) - np.mean(x**3) + x[0] ** -2,
    lambda x: x @ MATRIX @ x + np.dot(x, x) + np.linalg.norm(x),
    lambda x: np.einsum("i,ij,j->", x, MATRIX, np.cos(x)),
    lambda x: np.sum(np.diff(x) ** 2) + np.sum(np.roll(x, 1) * np.cumsum(x)),
    lambda x: np.trace(np.outer(x, x[::-1]) @ np.diag(x)) + np.triu(np.outer(x, x)).sum(),
    lambda x: np.where(x > 0, np.sqrt(x), np.log(-x)).sum(),
    lambda x: np.max(x) - 2 * x.min() + np.clip(x, -0.5, 0.5).sum() + np.abs(x).sum(),
    lambda x: np.logaddexp(x[0], 3 * x[1]) + np.hypot(x[2], x[3]) + 2.0 ** x[0],
    lambda x: np.abs(np.exp(1j * x).sum()) + np.angle(x[0] + 1j * x[1]) + (1 / (x[2] + 2j)).imag,
    lambda x: np.vdot(x + 1j, x[::-1] * (2 - 1j)).imag + np.log(x[0] + 1j).real,
    lambda x: np.array([x[0], x[1] * 2]) @ x[2:] + sum(a * a for a in x),
    lambda x: x.reshape(2, 2).sum(axis=0, keepdims=True).T[1, 0] * np.stack([x, -x])[1, 2],
    lambda x: np.sum(x > 0) * x[0] + (x[1] % 0.7) + np.all(x < 1) * x[2],
    in_place_updates,
    through_views,
    casts_on_assignment,
    lambda x: np.exp(-np.linalg.norm(x[:, None, None] - x[:, None], axis=-1)).sum(),
    lambda x: (
        np.sum(np.abs(1j * (x[:, None] - x)) ** 2) + np.sum(np.arange(4.0) ** (x[0] ** 2 + 1))
    ),
    lambda x: np.full_like(x**0, 0.5) @ x + np.concatenate([x > 0, x])[:4] @ x,
    lambda x: sum(row @ x for row in Data(MATRIX)) + Data(MATRIX)[-1] @ x,
]


def central_differences(function, x, h=1e-6):
    return np.array([function(x + h * e) - function(x - h * e) for e in np.eye(len(x))]) / (2 * h)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("formula", FORMULAS + programs.SMOOTH)
def test_trace_and_two_derivatives_agree_with_numpy(formula, rng):
    points = rng.normal(size=(2, 3, 4))
    expected = [[formula(x) for x in row] for row in points]
    np.testing.assert_allclose(Function(formula, VECTOR)(points), expected, rtol=1e-12)
    x, gradient = points[0, 0], Function(grad(formula), VECTOR)
    np.testing.assert_allclose(gradient(x), central_differences(formula, x), rtol=1e-6, atol=1e-6)
    hessian_row = grad(lambda y: gradient(y)[1])(x)
    np.testing.assert_allclose(
        hessian_row, central_differences(gradient, x)[:, 1], rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_batched_evaluation_equals_python_point_by_point(name, rng):
    traced, plain = programs.PROGRAMS[name]
    points = rng.normal(size=(9, 4))
    np.testing.assert_allclose(
        Function(traced, VECTOR)(points), [plain(x) for x in points], rtol=1e-11
    )


@pytest.mark.parametrize("n", [2, 6])
def test_gradient_of_a_complex_matrix_is_by_real_and_imaginary_parts(n, rng):
    u = rng.normal(size=(n, n)) + 1j * rng.normal(size=(n, n))
    np.testing.assert_allclose(grad(lambda a: np.trace(a @ a).real)(u), 2 * u.conj().T)


def test_gradient_tells_apart_entries_that_hold_the_same_value():
    partials = Function(lambda x: grad(lambda y: y[0] * y[1] ** 2)(np.stack([x, x])), Spec())
    np.testing.assert_allclose(partials(3.0), [9, 18])


def test_a_loop_stays_a_loop_in_the_graph():
    def iterated(x):
        return repeat(10**6, lambda i, y: np.sin(y) + i, x)

    assert Function(iterated, VECTOR).subroutine.size < 30


def test_equal_expressions_share_their_nodes_and_constants_fold():
    def wasteful(x):
        return (x[0] * x[1] + x[2]) / (x[1] * x[0] * 1 + x[2] + 0 * x[3])

    assert Function(wasteful, VECTOR).subroutine.size == 2


def overwrites_then_reads(x):
    memory = Scratch(2)
    memory.set(0, x[0])
    return memory[0]


def reads_memory_in_a_sum(x):
    memory = Scratch(2).set(0, 3.0)
    return tracing.sum_over(2, lambda i: memory[i] * x[0])


def writes_outer_memory_in_a_loop(x):
    memory = Scratch(2)
    return repeat(2, lambda i, y: memory.set(i, y)[0], x[0])


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x[0] if x[0] > 0 else 0, "np.where"),
        (lambda x: math.exp(x[0]), "np.exp"),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: np.argsort(x), "numpy.argsort"),
        (lambda x: None, "NoneType"),
        (lambda x: tracing.real_number(x), "one number"),
        (lambda x: tracing.real_number(1j * x[0]), ".real"),
        (lambda x: repeat(2, lambda i, y: y * 1j, x), "complex"),
        (lambda x: repeat((x[0] > 0) + 1, lambda i, y: y, x), "same for every point"),
        (grad(lambda x: repeat(2, lambda i, y: y * y, x[0])), "sum_over"),
        (lambda x: np.array([1j * x[0], x[1]]).imag, "np.stack"),
        (lambda x: x - np.ma.masked_equal([1, 2, 3, 4], 2), "MaskedArray"),
        (grad(reads_memory_in_a_sum), "scratch"),
        (overwrites_then_reads, "overwritten"),
        (writes_outer_memory_in_a_loop, "part of its state"),
        (lambda x: Function(lambda y: y * x, VECTOR), "as an argument"),
    ],
)
def test_what_cannot_be_traced_says_so(function, advice):
    with pytest.raises(TraceError, match=advice):
        Function(function, VECTOR)
