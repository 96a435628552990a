import subprocess
import sys

import mpmath
import numpy as np
import pytest
import scipy.linalg
from helpers import EPS, dagger, haar, map_kernel
from hypothesis import given
from hypothesis import strategies as st

from manifolds import SU, U1, Euclidean
from manifolds.matrices import unitary_determinant

GROUPS = [U1(), SU(2), SU(3), SU(4), SU(5), SU(8)]
groups = st.sampled_from(GROUPS)
generators = st.integers(0, 2**32).map(np.random.default_rng)


def test_manifolds_import_nothing_but_numpy():
    check = "import sys, manifolds; assert not {'gaugehmc', 'scipy', 'llvmlite'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def hard_arguments(group, rng):
    """Generic, degenerate and nearly degenerate spectra, from tiny to huge."""
    n = group.n
    spectra = [rng.normal(size=n), np.eye(n)[0], np.eye(n)[0] + 1e-8 * rng.normal(size=n)]
    u = haar(group, rng)
    for spectrum in spectra:
        for basis in (u, np.eye(n)):
            x = group.to_algebra(1j * basis * spectrum @ dagger(basis))
            x = group.unpack_algebra(group.pack_algebra(x / np.linalg.norm(x)))
            yield from (norm * x for norm in (0, 1e-160, 1e-9, 0.79, 0.81, 3.0, 50.0, 1e4))


@pytest.mark.parametrize("group", GROUPS[:5], ids=repr)
def test_exponential_is_good_to_a_few_times_the_norm_in_roundings(group, rng):
    xs = np.array(list(hard_arguments(group, rng)))
    with mpmath.workdps(40):
        exact = np.array([mpmath.expm(mpmath.matrix(x.tolist())).tolist() for x in xs], complex)

    def exponential(entries):
        u = group.exp(group.unpack_algebra(entries)).reshape(-1)
        return np.concatenate([u.real, u.imag])

    real, imag = np.split(
        map_kernel("cpu", exponential, group.pack_algebra(xs), 2 * group.n**2), 2, 1
    )
    allowed = 4 * EPS * np.maximum(1, np.linalg.norm(xs, axis=(1, 2)))
    for result in (group.exp(xs), (real + 1j * imag).reshape(xs.shape)):
        assert (np.abs(result - exact).max(axis=(1, 2)) <= allowed).all()


@given(groups, generators, st.floats(-3, 3))
def test_drift_stays_on_the_group_and_is_undone_by_reversing_the_momentum(group, rng, dt):
    q = haar(group, rng)
    p = group.momentum(q, rng.normal(size=group.dimension))
    end = group.drift(q, p, dt)
    np.testing.assert_allclose(end.q, scipy.linalg.expm(dt * p) @ q, atol=1e-13)
    np.testing.assert_allclose(group.drift(end.q, -end.p, dt).q, q, atol=1e-13)
    assert group.distance(end.q) < 1e-13


@given(groups, generators)
def test_kinetic_energy_is_half_the_square_of_the_normals(group, rng):
    normals = rng.normal(size=group.dimension)
    p = group.momentum(None, normals)
    assert group.kinetic_energy(None, p) == pytest.approx(normals @ normals / 2)
    np.testing.assert_array_equal(p, -dagger(p))
    np.testing.assert_array_equal(group.unpack_algebra(group.pack_algebra(p)), p)
    if group.n > 1:
        assert abs(np.trace(p)) < 1e-14
        assert -np.trace(p @ p).real == pytest.approx(normals @ normals / 2)


@given(groups, generators)
def test_product_and_transport_are_the_matrix_ones(group, rng):
    a, b, c = haar(group, rng, 3)
    x = group.from_coefficients(rng.normal(size=group.dimension))
    np.testing.assert_allclose(group.product(a, b, c), a @ b @ c, atol=1e-14)
    np.testing.assert_allclose(group.transport(a, x), dagger(a) @ x @ a, atol=1e-14)


@given(groups, generators)
def test_force_offsets_the_change_of_the_potential(group, rng):
    q, weights = haar(group, rng), rng.normal(size=group.shape) + 1j * rng.normal(size=group.shape)
    p, h = group.momentum(q, rng.normal(size=group.dimension)), 1e-5

    def energy(t):
        potential = np.vdot(weights, group.drift(q, p, t).q).real
        return potential + group.kinetic_energy(q, p + t * group.force(q, weights))

    assert abs(energy(h) - energy(-h)) / (2 * h) < 1e-7


@given(groups, generators)
def test_projection_removes_a_small_error_and_distance_sees_it(group, rng):
    q = haar(group, rng)
    off = q * (1 + 1e-7) * np.exp(1e-7j)
    assert 1e-8 < group.distance(off) < 1e-5
    assert group.distance(group.project(off)) < 20 * EPS
    assert np.abs(group.project(off) - q).max() < 1e-6


@pytest.mark.parametrize("n", [2, 3, 5])
def test_distance_sees_a_wrong_determinant(n):
    assert SU(n).distance(np.diag([-1.0 + 0j] + [1] * (n - 1))) == pytest.approx(2)


@given(st.permutations(range(6)), generators)
def test_determinant_needs_no_pivot_even_for_a_permutation(order, rng):
    for u in (np.eye(6)[order] * np.exp(1j * rng.normal(size=6)), 1j * haar(SU(6), rng)):
        assert unitary_determinant(u) == pytest.approx(np.linalg.det(u), abs=1e-14)


@pytest.mark.parametrize("group", GROUPS[:5], ids=repr)
def test_draws_have_the_moments_of_the_haar_measure(group, rng):
    u = haar(group, rng, 40_000)
    t = np.trace(u, axis1=1, axis2=2)
    # On SU(N), but not on U(N), (tr U)^N has mean 1.
    moments = [
        (t, 0),
        (abs(t) ** 2, 1),
        (t**group.n, group.n > 1),
        (abs(u[:, -1, 0]) ** 2, 1 / group.n),
    ]
    for values, exact in moments:
        error = values.std() / np.sqrt(len(values))
        assert abs(values.mean() - exact) < 4 * error + 10 * EPS < 0.25
    assert group.distance(u).max() < 20 * EPS


DENSE = np.array([[2.0, 0.5, 0.0], [0.5, 1.0, -0.3], [0.0, -0.3, 4.0]])


@pytest.mark.parametrize(
    ("mass", "matrix"), [(2.5, 2.5 * np.eye(3)), ([1, 2, 3], np.diag([1, 2, 3])), (DENSE, DENSE)]
)
def test_momenta_have_the_mass_as_covariance_and_move_by_its_inverse(mass, matrix, rng):
    space = Euclidean(3, mass)
    root = space.momentum(None, np.eye(3))
    np.testing.assert_allclose(root.T @ root, matrix, atol=1e-14)
    q, p = rng.normal(size=(2, 3))
    velocity = np.linalg.solve(matrix, p)
    assert space.kinetic_energy(q, p) == pytest.approx(p @ velocity / 2)
    np.testing.assert_allclose(space.drift(q, p, 0.3).q, q + 0.3 * velocity)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: SU(1), "n ≥ 2"),
        (lambda: SU(2.0), "whole number"),
        (lambda: Euclidean(0), "n ≥ 1"),
        (lambda: Euclidean(2, [1, 2, 3]), "shape"),
        (lambda: Euclidean(2, [1, 0]), "positive"),
        (lambda: Euclidean(2, np.nan), "finite"),
        (lambda: Euclidean(2, [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: Euclidean(2, [[1, 2], [2, 1]]), "positive definite"),
    ],
)
def test_bad_spaces_are_refused_with_the_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
