"""The operator, its inverse and what is measured with it, against a matrix from the definition."""

import fermion_formulas as formulas
import mpmath
import numpy as np
import pytest
from fermion_formulas import dirac_matrix, rough_links, spinors

import gaugehmc as gh
from gaugehmc.jit.cpu import Cpu
from manifolds import SO, SU, U1, U

pytestmark = pytest.mark.usefixtures("mixed_precision")


def couplings(quarks):
    return quarks.kappa, quarks.csw, quarks.twisted_mass


def by_matrix(links, quarks, psi):
    return (dirac_matrix(links, *couplings(quarks)) @ psi.ravel()).reshape(psi.shape)


def test_the_gamma_matrices_of_the_tests_are_a_clifford_algebra_with_the_stated_gamma5():
    for d, gammas in formulas.GAMMAS.items():
        for mu, nu in np.ndindex(d, d):
            anticommutator = gammas[mu] @ gammas[nu] + gammas[nu] @ gammas[mu]
            np.testing.assert_array_equal(anticommutator, 2 * (mu == nu) * np.eye(d))
    x, y, z, t = formulas.GAMMAS[4]
    np.testing.assert_array_equal(t @ x @ y @ z, formulas.gamma5(4))


CASES = [
    (U1(), (6, 10), gh.WilsonFermions(0.22), "cpu"),
    (U1(), (2, 2), gh.WilsonFermions(0.22, csw=1.0, twisted_mass=-0.1), "cpu"),
    (SU(2), (4, 2, 6, 2), gh.WilsonFermions(0.11, twisted_mass=0.3), "cpu"),
    (SU(3), (6, 2, 4, 4), gh.WilsonFermions(0.11, csw=1.4, twisted_mass=-0.2), "cpu"),
    (SU(3), (2, 2, 2, 4), gh.WilsonFermions(0.11, csw=1.4), "numpy"),
    (SU(5), (4, 2), gh.WilsonFermions(0.2, csw=1.0), "numpy"),
    (SO(3), (2, 4), gh.WilsonFermions(0.2, csw=1.0), "numpy"),
    (U(2), (2, 4), gh.WilsonFermions(0.2, csw=1.0), "numpy"),
    pytest.param(SU(3), (6, 6, 6, 6), gh.WilsonFermions(0.12), "cpu", marks=pytest.mark.slow),
    pytest.param(
        SU(5), (2, 4, 2, 6), gh.WilsonFermions(0.1, csw=1.0), "cpu", marks=pytest.mark.slow
    ),
]


@pytest.mark.parametrize(("group", "shape", "quarks", "device"), CASES, ids=repr)
def test_the_operator_and_its_inverse_are_those_of_the_definition(
    group, shape, quarks, device, rng
):
    links = rough_links(group, shape, rng)
    dirac, psi = gh.Dirac(gh.GaugeField(links, group), quarks, device=device), spinors(links, rng)
    np.testing.assert_allclose(dirac(psi), by_matrix(links, quarks, psi), atol=1e-13)
    np.testing.assert_allclose(by_matrix(links, quarks, dirac.solve(psi)), psi, atol=1e-9)


@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_a_solution_is_the_same_bit_for_bit_at_any_width(lanes, rng):
    links, quarks = rough_links(U1(), (10, 12), rng), gh.WilsonFermions(0.24)
    psi = spinors(links, rng)
    narrow, usual = (gh.Dirac(links, quarks, device=x).solve(psi) for x in (Cpu(2, lanes), "cpu"))
    np.testing.assert_array_equal(narrow, usual)


def test_the_operator_on_a_gpu(cuda, rng):
    links, quarks = rough_links(SU(2), (6, 8), rng), gh.WilsonFermions(0.2, csw=1.1)
    dirac, psi = gh.Dirac(links, quarks, device=cuda), spinors(links, rng)
    np.testing.assert_allclose(dirac(psi), by_matrix(links, quarks, psi), atol=1e-13)
    np.testing.assert_array_equal(dirac.solve(psi), gh.Dirac(links, quarks).solve(psi))


SYMMETRIC = [(U1(), (4, 6)), (SU(3), (2, 4, 2, 2))]


@pytest.mark.parametrize(("group", "shape"), SYMMETRIC, ids=repr)
def test_gamma5_turns_the_operator_into_the_adjoint_of_its_partner(group, shape, rng):
    links, gamma5 = rough_links(group, shape, rng), formulas.gamma5(len(shape))
    up, down = (
        gh.Dirac(links, gh.WilsonFermions(0.13, csw=1.2, twisted_mass=mu), device="numpy")
        for mu in (0.3, -0.3)
    )
    a, b = spinors(links, rng), spinors(links, rng)
    assert np.vdot(a, up(b)) == pytest.approx(np.vdot(gamma5 @ down(gamma5 @ a), b), rel=1e-13)


@pytest.mark.parametrize(("group", "shape"), SYMMETRIC, ids=repr)
def test_the_operator_on_smeared_links_is_gauge_covariant(group, shape, rng):
    links, gauge = rough_links(group, shape, rng), formulas.random_gauge(group, shape, rng)
    quarks, psi = gh.WilsonFermions(0.13, csw=1.2, stout=gh.Stout(0.1, 2)), spinors(links, rng)
    before, after = (
        gh.Dirac(u, quarks, device="numpy") for u in (links, formulas.transformed(links, gauge))
    )
    np.testing.assert_allclose(after(psi @ gauge.mT), before(psi) @ gauge.mT, atol=1e-13)
    smeared = gh.smear(links, quarks.stout, device="numpy").links
    np.testing.assert_allclose(before(psi), by_matrix(smeared, quarks, psi), atol=1e-13)


def as_matrix(function, shape):
    return np.transpose([function(row.reshape(shape)).ravel() for row in np.eye(np.prod(shape))])


@pytest.mark.parametrize("shape", [(4, 6), (2, 4, 2, 4)])
def test_the_free_spectrum_is_that_of_antiperiodic_plane_waves(shape):
    quarks, d = gh.WilsonFermions(0.11, csw=1.0, twisted_mass=0.2), len(shape)
    dirac = gh.Dirac(np.ones((*shape, d, 1, 1), complex), quarks)
    p = formulas.free_momenta(shape).reshape(-1, d)
    real, imag = 0.5 / 0.11 - np.cos(p).sum(axis=1), np.sqrt(np.sum(np.sin(p) ** 2, axis=1) + 0.04)
    expected = np.tile(np.concatenate([real + 1j * imag, real - 1j * imag]), d // 2)
    found = np.linalg.eigvals(as_matrix(dirac, dirac.shape))
    # Along a generic direction, sorting pairs them off.
    np.testing.assert_allclose(*(np.sort((x * np.exp(0.3j)).real) for x in (found, expected)))


def test_a_source_of_any_size_is_solved_for(rng):
    links = rough_links(U1(), (4, 4), rng)
    dirac, psi = gh.Dirac(links, gh.WilsonFermions(0.22)), spinors(links, rng)
    for size in (1e-200, 1e200):
        np.testing.assert_allclose(dirac.solve(size * psi) / size, dirac.solve(psi), atol=1e-10)
    np.testing.assert_array_equal(dirac.solve(0 * psi), 0)


def test_a_nearly_singular_operator_is_solved_as_far_as_float64_allows(rng):
    links, near = rough_links(U1(), (8, 8), rng, 0.3), 1 + 3e-6
    # A uniform flux gives the hopping term a real eigenvalue.
    x, t = np.indices((8, 8))
    links[..., 1, 0, 0] *= np.exp(2j * np.pi * x / 64)
    links[..., 0, 0, 0] *= np.exp(-2j * np.pi * t / 8 * (x == 7))
    hopping = np.linalg.eigvals(np.eye(128) - dirac_matrix(links, 0.5).toarray())
    mass = hopping.real[np.abs(hopping.imag) < 1e-10].max() * near
    quarks, psi = gh.WilsonFermions(0.5 / mass), spinors(links, rng)
    assert np.linalg.cond(dirac_matrix(links, quarks.kappa).toarray()) > 1e5
    solution = gh.Dirac(links, quarks).solve(psi)
    np.testing.assert_allclose(by_matrix(links, quarks, solution), psi, atol=1e-4)


def test_a_solve_that_does_not_converge_is_an_error(rng):
    links = rough_links(U1(), (8, 8), rng)
    dirac = gh.Dirac(links, gh.WilsonFermions(0.24, solver=gh.Solver(max_iterations=6)))
    with pytest.raises(gh.InputError, match="did not reach a residual of 1e-12 in 6 iterations"):
        dirac.solve(spinors(links, rng))


def inverse_of(links, quarks):
    """With the axes (space, t, entry) twice."""
    *shape, d, n, _ = links.shape
    inverse = np.linalg.inv(dirac_matrix(links, *couplings(quarks)).toarray())
    return inverse.reshape((np.prod(shape[:-1]), shape[-1], d * n) * 2)


@pytest.mark.parametrize(
    ("group", "shape", "quarks"),
    [(U1(), (6, 10), CASES[0][2]), (SU(2), (2, 2, 2, 4), CASES[2][2])],
    ids=repr,
)
def test_the_pion_correlator_is_that_of_the_dense_inverse(group, shape, quarks, rng):
    links = rough_links(group, shape, rng)
    squares = np.sum(np.abs(inverse_of(links, quarks)) ** 2, axis=(0, 2, 5))
    times = (0, shape[-1] // 2)
    expected = np.mean([np.roll(squares[:, 0, t], -t) for t in times], axis=0)
    found = gh.measure(links, gh.Pion(quarks, sources=2))
    np.testing.assert_allclose(found["pion_correlator"], expected, rtol=1e-9)


def test_noise_gives_the_correlator_and_the_condensates_on_average(rng):
    links, quarks = rough_links(U1(), (6, 8), rng), gh.WilsonFermions(0.22, twisted_mass=0.2)
    inverse = inverse_of(links, quarks)
    diagonal = np.einsum("xtixti->i", inverse) / 48
    correlator = np.sum(np.abs(inverse) ** 2, axis=(0, 2, 5))[:, :, 0].mean(axis=1)
    # A chain that never moves measures the same field with new noise each time.
    theory = gh.GaugeTheory((6, 8), U1(), gh.Wilson(1.0))
    measure = [gh.Pion(quarks, source="wall"), gh.Condensate(quarks, noises=2)]
    method = gh.HMC(steps=1, length=1e-12)
    run = gh.sample(
        theory, draws=50, warmup=0, chains=16, seed=1, method=method, init=links, measure=measure
    )
    walls = run.measurements["pion_correlator"]
    for found, exact in (
        (run.estimate("chiral_condensate"), diagonal.sum().real),
        (run.estimate("chiral_condensate_twisted"), (1j * (diagonal[0] - diagonal[1])).real),
        *((gh.estimate(walls[..., t]), correlator[t]) for t in range(8)),
    ):
        assert found.error < 0.03 * exact
        assert abs(found.mean - exact) < 4 * found.error


def test_a_heavy_pion_is_right_across_a_long_lattice():
    """On a free field, each momentum falls as its own exponential."""
    shape, mass = (4, 96), 6.0
    with mpmath.workdps(100):
        expected = np.zeros(96)
        waves = [mpmath.pi * (2 * k + 1) / 96 for k in range(96)]
        for p in (mpmath.pi * k / 2 for k in range(4)):
            real = [mass - mpmath.cos(p) - mpmath.cos(w) for w in waves]
            squares = [
                m**2 + mpmath.sin(p) ** 2 + mpmath.sin(w) ** 2
                for m, w in zip(real, waves, strict=True)
            ]
            for t in range(0, 49, 8):
                for tops in (real, [mpmath.sin(p)] * 96, list(map(mpmath.sin, waves))):
                    terms = zip(tops, squares, waves, strict=True)
                    total = mpmath.fsum(a / b * mpmath.expj(w * t) for a, b, w in terms) / 96
                    expected[t] += float(2 * abs(total) ** 2 / 4)
    found = gh.measure(np.ones((*shape, 2, 1, 1), complex), gh.Pion(gh.WilsonFermions(0.5 / mass)))
    assert expected[48] < 1e-60
    np.testing.assert_allclose(found["pion_correlator"][:49:8], expected[:49:8], rtol=1e-6)


def test_the_effective_mass_of_a_cosh_has_its_mass_and_the_error_of_a_jackknife(rng):
    exact = np.cosh(0.4 * (np.arange(16) - 8))
    np.testing.assert_allclose([x.mean for x in gh.effective_mass(exact)], 0.4)
    noisy = exact * (1 + 0.02 * rng.normal(size=(400, 16)))
    left_out = (noisy.sum(axis=0) - noisy.reshape(40, 10, 16).sum(axis=1)) / 390
    jackknife = np.std([gh.effective_mass(x)[3].mean for x in left_out]) * np.sqrt(39)
    assert gh.effective_mass(noisy)[3].error == pytest.approx(jackknife, rel=0.3)
    assert np.isnan(gh.effective_mass(np.ones(8))[0].mean)
