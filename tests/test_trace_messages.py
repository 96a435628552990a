"""What cannot be traced is reported with the user's line and the way out."""

import inspect
import math

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats

import gaugehmc as gh
from manifolds import Euclidean
from manifolds.tracing import TraceError, diagnosis

y = np.linspace(0, 1, 100_000)


def branches(q):
    if q[0] > 0:  # here
        return q[0]
    return q[1]


def calls_a_helper(q):
    def helper(x):
        return math.exp(x)  # here

    return helper(q[0])


def fills_a_numpy_array(q):
    scales = np.zeros(2)
    scales[0] = q[0]  # here
    return scales.sum()


def adds_into_a_numpy_array(q):
    mu = np.zeros(len(y))
    mu += q[0] * y  # here
    return mu.sum()


def loops_over_rows(q):
    return sum((value - q[0]) ** 2 for value in y)  # here


def needs_every_row(q):
    residual = y - q[0]
    return np.cumsum(residual)[-1]  # here


def uses_logsumexp(q):
    return scipy.special.logsumexp(q)  # here


def uses_softmax(q):
    return scipy.special.softmax(q)[0]  # here


def uses_a_distribution(q):
    return -scipy.stats.norm.logpdf(y, q[0]).sum()  # here


def uses_scipy_linalg(q):
    return scipy.linalg.solve_triangular(np.eye(2), q)[0]  # here


def solves_an_array_of_objects(q):
    return np.linalg.det(np.array([[q[0], 1], [1, q[1]]]))  # here


def uses_eigenvalues(q):
    return np.linalg.eigvalsh(np.outer(q, q))[0]  # here


class OnACard:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")


def captures_a_gpu_array(q):
    return np.sum(q * OnACard())  # here


def is_random(q):  # here
    return q[0] * np.random.default_rng().normal() * 1e9


def returns_a_vector(q):  # here
    return q**2


def forgets_the_sum(q):  # here
    return (y - q[0]) ** 2


def uses_an_unknown_option(q):
    return np.max(q, initial=0.0)  # here


@pytest.mark.parametrize(
    ("potential", "advice"),
    [
        (branches, "np.where"),
        (calls_a_helper, "np.exp"),
        (fills_a_numpy_array, "np.zeros(shape, like=q)"),
        (adds_into_a_numpy_array, "a = a + b"),
        (loops_over_rows, "sum_over"),
        (needs_every_row, "value_and_grad"),
        (uses_logsumexp, "manifolds.tracing"),
        (uses_softmax, "manifolds.tracing"),
        (uses_a_distribution, "write the log density out"),
        (uses_scipy_linalg, "np.linalg"),
        (solves_an_array_of_objects, "np.array([...], like=q)"),
        (uses_eigenvalues, "value_and_grad"),
        (captures_a_gpu_array, ".get()"),
        (is_random, "random"),
        (returns_a_vector, "one number"),
        (forgets_the_sum, "one number"),
        (uses_an_unknown_option, "numpy.max with initial cannot"),
    ],
)
def test_the_message_quotes_the_line_and_gives_the_way_out(potential, advice, monkeypatch):
    monkeypatch.setattr(diagnosis, "MAX_USER_NODES", 5000)
    lines, first = inspect.getsourcelines(potential)
    ((number, line),) = [pair for pair in enumerate(lines, first) if "# here" in pair[1]]
    with pytest.raises(TraceError) as caught:
        gh.Target(Euclidean(2), potential).system()
    assert advice in str(caught.value)
    assert f'File "{__file__}", line {number}\n    {line.strip()}' in str(caught.value)


def test_a_plain_mistake_is_reported_as_numpy_reports_it():
    with pytest.raises(ValueError, match="could not be broadcast"):
        gh.Target(Euclidean(2), lambda q: np.sum(y - q)).system()
