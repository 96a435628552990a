from fractions import Fraction

import numpy as np
import pytest
from helpers import LatticeProbe, haar, propose
from hypothesis import given
from hypothesis import strategies as st

import gaugehmc as gh
from gaugehmc.sampler.integrator import integrate
from gaugehmc.sampler.point_system import PointSystem, Term
from gaugehmc.sampler.schemes import as_scheme, schedule
from manifolds import SU, U1, Euclidean

OSCILLATOR = PointSystem(Euclidean(1), [Term(lambda q: q[0] ** 2 / 2, lambda q: q, None)])
LEAPFROG = schedule(as_scheme("leapfrog"), 1)

# Yoshida's triple jump, a fourth-order scheme that the package does not have.
_W = 1 / (2 - 2 ** (1 / 3))
TRIPLE_JUMP = [_W / 2, _W, (1 - _W) / 2, 1 - 2 * _W, (1 - _W) / 2, _W, _W / 2]
ORDERS = [
    ("leapfrog", 2),
    ("omf2", 2),
    ("omf4", 4),
    ("force-gradient", 4),
    (TRIPLE_JUMP, 4),
    ([0, 0.5, 1, 0.5, 0], 2),
    (gh.nested("omf2", "leapfrog", 3), 2),
    (gh.nested("omf4", "omf4", 2), 4),
    (gh.nested("force-gradient", "force-gradient"), 4),
]


def leapfrog(q, p, dt, steps=1):
    end = integrate(OSCILLATOR, LEAPFROG, np.array([q]), np.array([p]), dt, steps)
    return end.q[0], end.p[0]


def energy(q, p):
    return q**2 / 2 + OSCILLATOR.kinetic_energy(None, np.array([p]))


def test_one_step_is_exact_in_rational_arithmetic():
    q, p = leapfrog(Fraction(0), Fraction(1), Fraction(1, 2))
    assert (q, p) == (Fraction(1, 2), Fraction(7, 8))
    delta_h = energy(q, p) - energy(Fraction(0), Fraction(1))
    assert isinstance(delta_h, Fraction)
    assert delta_h == Fraction(1, 128)


def test_the_proposal_with_its_flip_is_its_own_inverse_in_rational_arithmetic():
    q, p = np.array([Fraction(0)]), np.array([Fraction(1)])
    q, p, *_ = propose(OSCILLATOR, LEAPFROG, q, p, Fraction(1, 2), 1)
    assert (q[0], p[0]) == (Fraction(1, 2), Fraction(-7, 8))
    q, p, *_ = propose(OSCILLATOR, LEAPFROG, q, p, Fraction(1, 2), 1)
    assert (q[0], p[0]) == (0, 1)
    assert isinstance(q[0], Fraction)


def test_one_step_gives_the_values_worked_out_by_hand():
    end = leapfrog(1.0, -0.5, 0.2)
    assert end == pytest.approx((0.88, -0.688), abs=1e-15)
    assert energy(*end) - energy(1.0, -0.5) == pytest.approx(-0.001128, abs=1e-15)
    assert leapfrog(1.0, 0.0, 0.5) == (0.875, -0.46875)
    assert energy(0.875, -0.46875) == 0.49267578125


@given(st.fractions(-3, 3), st.integers(1, 4))
def test_steps_are_powers_of_the_leapfrog_matrix(e, steps):
    one_step = np.array([[1 - e**2 / 2, e], [-e * (1 - e**2 / 4), 1 - e**2 / 2]])
    columns = [leapfrog(Fraction(q), Fraction(p), e, steps) for q, p in ((1, 0), (0, 1))]
    assert (np.transpose(columns) == np.linalg.matrix_power(one_step, steps)).all()


def test_leapfrog_is_stable_below_two_and_grows_exponentially_above():
    assert max(energy(*leapfrog(1.0, 0.0, 1.99, steps)) for steps in range(1, 100)) <= 0.5
    half_trace = 2.1**2 / 2 - 1
    growth = leapfrog(1.0, 0.0, 2.1, 41)[0] / leapfrog(1.0, 0.0, 2.1, 40)[0]
    assert growth == pytest.approx(-half_trace - np.sqrt(half_trace**2 - 1))


def point_system(manifold, rng, count=20):
    weights = rng.normal(size=manifold.shape)
    terms = [lambda q: np.sum((weights * q).real), lambda q: np.sum(q.real**4) / 2]
    system = gh.Target(manifold, terms).system()
    q = haar(manifold, rng, count) if manifold.measure == "haar" else rng.normal(size=(count, 2))
    return system, q, manifold.momentum(q, rng.normal(size=(count, manifold.dimension)))


SPACES = [Euclidean(2, [[2, 0.5], [0.5, 1]]), U1(), SU(3)]


@pytest.mark.parametrize("manifold", SPACES, ids=["Euclidean", "U(1)", "SU(3)"])
@pytest.mark.parametrize(("integrator", "order"), ORDERS)
def test_order_of_delta_h_and_reversibility(integrator, order, manifold, rng):
    system, q, p = point_system(manifold, rng)
    moves, errors = schedule(as_scheme(integrator), 2), []
    for steps in (8, 16):
        end = propose(system, moves, q, p, 0.4 / steps, steps)
        energies = [
            (system.potential(a), system.kinetic_energy(a, b)) for a, b in ((q, p), end[:2])
        ]
        errors.append(np.linalg.norm(system.energy_change(*energies)))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.15)
    back = propose(system, moves, end.q, end.p, 0.4 / steps, steps)
    assert max(np.abs(back.q - q).max(), np.abs(back.p - p).max()) < 1e-13


@pytest.mark.parametrize(("integrator", "order"), ORDERS)
def test_order_and_reversibility_on_a_gauge_field(integrator, order, rng):
    links = haar(SU(3), rng, 3, 4, 2, 3)
    theory = gh.GaugeTheory((3, 4, 2), SU(3), [gh.Wilson(2.0), gh.Wilson(3.0)])
    probe = LatticeProbe(theory, links, integrator)
    ratio = probe.delta_h(0.4 / 8, 8) / probe.delta_h(0.4 / 16, 16)
    assert np.log2(ratio) == pytest.approx(order, abs=0.15)
    q, p = probe.q, probe.momenta()
    start = probe.host(p.field)
    for _ in range(2):
        q, p, *_ = propose(probe.system, probe.schedule, q, p, 0.1, 5)
    assert np.abs(probe.host(q) - links).max() < 1e-13
    assert np.abs(p.sign * probe.host(p.field) - start).max() < 1e-13


@pytest.mark.parametrize(
    ("integrator", "slow", "fast"),
    [
        ("leapfrog", 5, 5),
        ("omf4", 21, 21),
        ("force-gradient", 13, 13),
        ([0, 0.5, 1, 0.5, 0], 4, 4),
        (gh.nested("omf2", "leapfrog", 3), 9, 25),
    ],
)
def test_a_force_is_evaluated_once_at_each_point(integrator, slow, fast):
    calls = []
    terms = [Term(None, lambda q, i=i: calls.append(i) or q, None) for i in range(2)]
    scheme = as_scheme(integrator)
    moves = schedule(scheme, 2)
    integrate(PointSystem(Euclidean(1), terms), moves, np.ones(1), np.ones(1), 0.1, 4)
    assert (calls.count(0), calls.count(1)) == (slow, fast)
    assert moves.force_evaluations(4) == (slow + fast if scheme.inner else slow)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: gh.Scheme([0.4, 1, 0.6]), "backwards"),
        (lambda: gh.Scheme([1, 1]), "kick, drift"),
        (lambda: gh.Scheme([0.4, 1, 0.4]), "kicks must add up to 1"),
        (lambda: gh.Scheme([0.5, 1, 0.5], shifts=[0.1]), "as many shifts"),
        (lambda: gh.Scheme([0.5, 1, 0.5], shifts=None), "list of numbers"),
        (lambda: gh.Scheme([0.5, 1, 0.5], inner="omf2"), "must be a Scheme"),
        (lambda: gh.HMC(integrator="omf5"), "did you mean"),
        (lambda: gh.nested("omf2", "omf4", 0), "inner steps"),
        (lambda: schedule(gh.nested("omf2", "omf4"), 1), "2 time scales"),
    ],
)
def test_bad_schemes_are_refused(build, cause):
    with pytest.raises(gh.InputError, match=cause):
        build()
