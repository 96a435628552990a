"""An array with a long axis means what NumPy's does, whether it stays a loop or is unrolled."""

import numpy as np
import pandas as pd
import pytest
from helpers import map_kernel

from manifolds.tracing import Data, Function, Spec, faithful, grad, sum_over, value_and_grad

N = 150
VECTOR = Spec((3,))
_rng = np.random.default_rng(7)
X, y = _rng.normal(size=(N, 3)), _rng.normal(size=N)
group = _rng.integers(-3, 3, N)
frame = pd.DataFrame({"x": X[:, 0], "y": y, "group": group, "flag": y > 0})


def updated_in_place(q):
    mu = X @ q
    before = 2 * mu
    mu -= q[0] * y
    return mu @ before


def data_changed_after_use(q):
    data, weights, places = y.copy(), q.copy(), group.copy()
    rows = data * weights[0] + weights[places]
    data[:], weights[:], places[:] = 0, 0, 0
    return np.sin(rows).sum() + np.cumsum(rows)[70]


def written_through_a_view(q):
    rows = X * q
    column = rows[:, 1]
    column *= 3
    return np.sum(rows**2)


def viewed_then_updated(q):
    rows = X * q
    tail, copied = rows.T[:, 10:], rows.copy()
    rows += 1
    rows[20] = 5
    return np.sum(tail**2) + np.sum(copied**3)


def long_chain(q):
    rows = y[:33] * q[0]
    for _ in range(400):
        rows = -rows
    return np.max(rows)


LOOPED = [
    lambda q: np.var(X @ q) + np.std(X * q, axis=0, ddof=1) @ q,
    lambda q: np.sum((X.T @ np.tanh(X @ q)) ** 2) + np.linalg.norm(y - q[0]),
    lambda q: np.log(np.sum(np.exp(X @ q))) * np.mean(np.sin(X @ q)),
    lambda q: np.sum(np.column_stack([y * q[0], y, np.cos(X @ q)]) @ q * y),
    lambda q: np.max(np.stack([X @ q, y * q[1]]), axis=0).sum() + np.prod(X + q, axis=1).sum(),
    lambda q: np.sum(np.diff(X @ q) ** 2) + np.roll(X @ q, 3) @ y + (X @ q)[::-2] @ y[::2],
    lambda q: np.einsum("ni,ij,nj", X, np.outer(q, q), X) + np.vdot(y * q[0] + 1j, y - 2j).imag,
    lambda q: np.sum(X @ q > 0) * q[0] + np.sum((group * (q[0] > 0)) // 2) * q[1],
    lambda q: np.sum(np.sin(q[group] * y)) + np.sum(np.abs((q + 1j)[group] - y)),
    lambda q: np.sum(np.outer(q, q)[group, group[::-1]] ** 2) + np.take(q, list(group)) @ y,
    lambda q: np.sum((X * q)[np.arange(N), group] ** 3) + np.sum((X @ q)[y > 0] ** 2),
    lambda q: np.sum((list(y) - q[0]) ** 2) + np.clip(X @ q, -1, 1).reshape(-1, 1).sum(),
    lambda q: np.sum((frame.y - frame.x * q[0] - q[frame.group] * frame.flag) ** 2),
    lambda q: np.sum(np.dot(frame[["x", "y"]], q[:2]) ** 2) + np.sum(np.zeros_like(X @ q) + q[0]),
    lambda q: sum_over(3, lambda i: np.sin(np.sum(np.cos(q[group] * i + Data(X)[i] @ q)))),
    lambda q: np.sum((X[:, :, None] * X[:, None, :] * q[0]) @ q * X),
    lambda q: np.sum(np.sin(X @ q), where=y > 0, dtype=float) + (X * q).mean(0, where=X > 0) @ q,
    lambda q: np.average(np.sin(X @ q), weights=y**2) + np.average(X * q, 0, y**2) @ q,
    lambda q: np.nansum((np.where(y > 0, y, np.nan) - X @ q) ** 2),
    updated_in_place,
]
UNROLLED = [
    lambda q: np.max(X @ q) + np.cumsum(y * q[0]) @ y + np.sum((X @ q)[:5]),
    lambda q: np.sum(np.concatenate([X @ q, q]) ** 2) + np.sum((X * q).ravel()[::7]),
    lambda q: sum(row**2 for row in X @ q),
    lambda q: np.sum(np.sin((X @ q)[:, None] - (X @ q)[:40])),
    lambda q: np.sum(np.sin(np.cumsum(y * q[0]) * (X @ q))),
    data_changed_after_use,
    written_through_a_view,
    viewed_then_updated,
    long_chain,
]


def differences(function, q):
    return np.array([function(q + h) - function(q - h) for h in 1e-6 * np.eye(3)]) / 2e-6


@pytest.mark.parametrize("formula", LOOPED + UNROLLED)
def test_value_and_two_derivatives_agree_with_numpy(formula, rng):
    points, traced = rng.normal(size=(2, 3)), Function(formula, VECTOR).inlined()
    np.testing.assert_allclose(traced(points), [formula(q) for q in points], rtol=1e-11)
    q, gradient = points[0], Function(grad(traced), VECTOR).inlined()
    np.testing.assert_allclose(gradient(q), differences(formula, q), rtol=1e-6, atol=1e-6)
    if formula in LOOPED:
        assert traced.subroutine.size < N
        hessian_row = grad(lambda x: gradient(x)[1])
        expected = differences(gradient, q)[:, 1]
        np.testing.assert_allclose(hessian_row(q), expected, rtol=1e-5, atol=1e-5)


def test_second_derivatives_of_lookups_compile(rng):
    row = grad(lambda x: grad(lambda q: np.sum(np.sin(q[group] * y)))(x)[1])
    points = rng.normal(size=(5, 3))
    mine = group % 3 == 1
    expected = -np.sin(points[:, 1:2] * y[mine]) @ y[mine] ** 2
    np.testing.assert_allclose(map_kernel("cpu", row, points, 3), np.outer(expected, [0, 1, 0]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_branch_not_taken_leaves_no_nan_in_the_gradient(compiled):
    gappy = np.where(y > 0, y, np.nan)

    def potential(q):
        inside = np.where(y > 0, np.log(gappy * q[0]), 0.0)
        never = np.where(y > 100, np.sqrt(-q[1]) * y, 0.0)
        looked_up = np.where(group % 3 == 0, np.sqrt(q * [1, -1, -1])[group], 0.0)
        return np.sum(inside + never + looked_up) + np.where(q[2] < 0, np.sum(gappy * q[2]), 0.0)

    q = np.array([[4.0, 1.0, 1.0]])
    found = map_kernel("cpu", grad(potential), q, 3)[0] if compiled else grad(potential)(q[0])
    np.testing.assert_allclose(found, [(np.sum(y > 0) + np.sum(group % 3 == 0)) / 4, 0, 0])


def test_a_value_and_its_gradient_take_one_pass_and_share_their_work():
    def potential(q):
        rate = np.exp(X @ q)
        return np.log(np.sum(rate)) + np.sum(y * rate) / q[0]

    counts = Function(value_and_grad(faithful(potential, np.ones(3))), VECTOR).subroutine.operations
    assert counts["exp"] == N


def test_data_of_whole_numbers_are_read_anew_by_each_trace():
    counts = np.arange(5)
    data = Data(counts)
    counts[2] = 40
    assert Function(lambda q: data[2] * q[0], VECTOR)(np.ones(3)) == 40
