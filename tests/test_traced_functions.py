"""Special functions against SciPy, and linear algebra and array functions against NumPy."""

import mpmath
import numpy as np
import pytest
from helpers import EPS, map_kernel
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from manifolds import tracing
from manifolds.tracing import Function, Spec, grad

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

_rng = np.random.default_rng(1)
_SIZES = np.concatenate([10.0 ** _rng.uniform(-30, 30, 2000), _rng.uniform(0, 30, 3000), [0.5, 8]])
WIDE = np.concatenate([_SIZES, -_SIZES, [0, 1, 2, 20, np.nan]])

# The error allowed, in roundings of the value and of 1. exp(-x²) magnifies the rounding of x², and
# gammaln and digamma are differences of numbers near 10.
TOLERANCES = {
    **dict.fromkeys([special.expit, special.log_expit, special.logit, special.erf], (8, 0)),
    **dict.fromkeys([np.arcsinh, np.arccosh, np.arctanh, np.exp2], (8, 0)),
    **dict.fromkeys([special.i0, special.i1, special.i0e, special.i1e, np.cbrt], (32, 0)),
    **dict.fromkeys([special.erfc, special.erfcx, special.ndtr, special.log_ndtr], (1000, 0)),
    special.gammaln: (8, 64),
    special.gamma: (1000, 0),
}


@pytest.mark.parametrize("function", TOLERANCES, ids=lambda f: f.__name__)
def test_special_functions_agree_with_scipy(function):
    # At a pole, only the sign of the infinity is a matter of convention.
    x = WIDE[(np.floor(WIDE) != WIDE) | (WIDE > 0)] if function is special.gamma else WIDE
    relative, absolute = TOLERANCES[function]
    compiled = map_kernel("cpu", lambda y: function(y), x[:, None], 1)[:, 0]
    for found in (compiled, Function(function, Spec())(x)):
        np.testing.assert_allclose(found, function(x), relative * EPS, absolute * EPS + 1e-300)


def test_digamma_agrees_with_mpmath():
    """SciPy's loses digits just above a pole."""
    x = WIDE[np.isfinite(WIDE) & ((np.floor(WIDE) != WIDE) | (WIDE > 0))][::5]
    found = map_kernel("cpu", lambda y: special.digamma(y), x[:, None], 1)[:, 0]
    with mpmath.workdps(40):
        exact = [float(mpmath.digamma(y)) for y in x]
    np.testing.assert_allclose(found, exact, 64 * EPS, 64 * EPS)


EXACT = {
    special.expit: lambda x: 1 / (1 + mpmath.exp(-x)),
    special.log_expit: lambda x: -mpmath.log1p(mpmath.exp(-x)),
    special.gammaln: lambda x: mpmath.log(abs(mpmath.gamma(x + 0.25))),
    special.erf: mpmath.erf,
    special.erfcx: lambda x: mpmath.erfc(x) * mpmath.exp(x * x),
    special.log_ndtr: lambda x: mpmath.log(mpmath.ncdf(x)),
    special.i0: lambda x: mpmath.besseli(0, x),
    special.i1: lambda x: mpmath.besseli(1, x),
    np.arcsinh: mpmath.asinh,
}


@pytest.mark.parametrize("function", EXACT, ids=lambda f: f.__name__)
def test_two_derivatives_are_right_also_where_formulas_meet(function):
    x = np.array([-21, -7.5, -0.5, 0, 0.5, 0.75, 3, 7.75, 20, 25])
    shift = 0.25 if function is special.gammaln else 0
    derived = lambda y: function(y + shift)  # noqa: E731
    for order in (1, 2):
        derived = grad(derived)
        with mpmath.workdps(30):
            exact = [float(mpmath.diff(EXACT[function], y, order)) for y in x]
        np.testing.assert_allclose(Function(derived, Spec())(x), exact, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("function", [np.log1p, np.expm1, np.tanh])
def test_vector_formulas_are_good_to_three_roundings(function):
    x = np.concatenate([WIDE, WIDE / 30, [-1, np.inf, -np.inf, 709.7, 709.8, 5e-324, 1e308]])
    found = map_kernel("cpu", lambda y: function(y), x[:, None], 1)[:, 0]
    np.testing.assert_allclose(found, function(x), rtol=3 * EPS)


_edges = st.sampled_from([0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]) | st.floats(-800, 800)


@given(st.lists(st.tuples(_edges, _edges), min_size=20, max_size=20))
def test_functions_of_two_arguments_agree_at_their_edges(pairs):
    def all_three(x):
        return np.stack([f(x[0], x[1]) for f in (np.logaddexp, special.xlogy, special.xlog1py)])

    x = np.array(pairs)
    found = map_kernel("cpu", all_three, x, 3)
    np.testing.assert_allclose(found, all_three(x.T).T, rtol=4 * EPS, atol=2 * EPS)


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_our_softmax_family_equals_scipy(name, axis):
    x = np.array([[1000.0, 999.5, -np.inf], [-2000.0, -2001, -2000.5]])
    ours, expected = getattr(tracing, name), getattr(special, name)(x, axis=axis)
    for found in (ours(x, axis), Function(lambda a: ours(a, axis), Spec(x.shape))(x)):
        np.testing.assert_allclose(found, expected, rtol=1e-14, atol=1e-15)


def hermitian(a):
    return a @ a.conj().mT + np.eye(a.shape[-1])


MATRIX_FUNCTIONS = [
    np.linalg.det,
    np.linalg.inv,
    lambda a: np.linalg.slogdet(a).sign * np.linalg.slogdet(a).logabsdet,
    lambda a: np.linalg.solve(a, np.arange(len(a))) + np.linalg.solve(np.eye(len(a))[::-1], a[1]),
    lambda a: np.linalg.solve(np.stack([a, a.T]), a[:, :2]),
    lambda a: np.linalg.solve(np.tril(a) + np.eye(len(a)), a[0]),
    lambda a: np.linalg.cholesky(hermitian(a)) + 2 * np.linalg.cholesky(hermitian(a), upper=True),
    lambda a: np.linalg.matrix_power(a, 5) + np.linalg.matrix_power(a, -2),
]


@pytest.mark.parametrize(("n", "dtype"), [(2, float), (3, complex), (5, float)])
@pytest.mark.parametrize("function", MATRIX_FUNCTIONS)
def test_linear_algebra_agrees_with_numpy_where_it_must_pivot(function, n, dtype, rng):
    a = rng.normal(size=(4, n, n)) + (1j * rng.normal(size=(4, n, n)) if dtype is complex else 0)
    a[:2, 0, 0] = 0, 1e-18
    found = Function(function, Spec((n, n), dtype))(a)
    np.testing.assert_allclose(found, [function(x) for x in a], rtol=1e-10, atol=1e-12)


def test_gradient_of_a_determinant_is_the_cofactors(rng):
    a = rng.normal(size=(5, 5)) * (1 - np.eye(5))
    np.testing.assert_allclose(grad(np.linalg.det)(a), np.linalg.det(a) * np.linalg.inv(a).T)
    assert Function(np.linalg.det, Spec((5, 5)))(np.ones((5, 5))) == 0


@pytest.mark.parametrize(
    "function",
    [
        np.sort,
        lambda a: np.sort(a, axis=None),
        lambda a: np.diff(a > 0) * 1.0 + np.diff(a < 0),
        lambda a: np.sort(a, axis=0) + np.cross(a, a[::-1]) + np.cross([1, 2, 3], a),
        lambda a: np.maximum.reduce(a) + np.add.reduce(a, axis=1) + np.multiply.outer(a, a[0]),
        lambda a: np.linalg.norm(a, 1, axis=0) + np.linalg.norm(a[0], np.inf) + np.vecdot(a, a),
        lambda a: np.float_power(np.abs(a), a.T) + np.fmax(a, a.T) + np.heaviside(a, 0.5),
        lambda a: np.pad(a, 1) + np.convolve(a[0], a[1]) + np.inner(a, a[0]).sum(),
        lambda a: np.block([[a, np.eye(3)], [a.T, np.full((3, 3), a[0, 0], like=a)]]),
        lambda a: np.sum(np.log(np.sqrt(np.array([a[0, 0] ** 2, a[1, 1] ** 2])))),
        lambda a: special.beta(a, a.T) + tracing.logsumexp([a[0], a[1]], b=[1, 0, 2], axis=1)[0],
    ],
)
def test_array_functions_agree_with_numpy(function, rng):
    a = rng.normal(size=(3, 3))
    np.testing.assert_allclose(Function(function, Spec((3, 3)))(a), function(a), rtol=1e-12)
