"""What each projection does to reversibility and volume, and then to a chain."""

import numpy as np
import pytest
import scipy.linalg
from helpers import assert_agrees, phase_point, torus
from hypothesis import given
from hypothesis import strategies as st

import gaugehmc as gh
from gaugehmc.checks.sampler import Sampler
from gaugehmc.checks.subject import Subject
from gaugehmc.checks.volume import log_determinant
from gaugehmc.jit import Direct
from manifolds import SU, Drift, Implicit, Sphere, Stiefel
from manifolds.tracing import while_loop

EXACT = None
SU_DRIFTS = ["polar", "cayley", "gram-schmidt-rows", "gram-schmidt-columns"]
# The order in ε of one drift's defects of reversibility and of volume.
TABLE = [
    (SU(3), EXACT, EXACT),
    (SU(5), EXACT, EXACT),
    (SU(3, "polar"), EXACT, EXACT),
    (SU(3, "cayley"), EXACT, EXACT),
    (SU(3, "gram-schmidt-rows"), 2, EXACT),
    (SU(3, "gram-schmidt-columns"), 2, 2),
    *((SU(2, drift), EXACT, EXACT) for drift in SU_DRIFTS),
    (SU(2, "project"), 2, 2),
    (SU(3, "project"), 2, 2),
    (Sphere(4, "project"), 2, 2),
    (Sphere(4, "project-rescale"), EXACT, EXACT),
    (Stiefel(5, 2, "project"), 2, 2),
    (Stiefel(5, 2, "project-rescale"), 2, 2),
    (Stiefel(4, 4, "project-rescale"), 2, 2),
    (Stiefel(5, 1, "project-rescale"), EXACT, EXACT),
    (Stiefel(2, 2, "project-rescale"), EXACT, EXACT),
    (Stiefel(3, 3, "project-rescale"), EXACT, EXACT),
    (Sphere(4, "rattle"), EXACT, EXACT),
    (Stiefel(5, 2, "rattle"), EXACT, EXACT),
    (Implicit(torus, [1.5, 0, 0], measure="conditional", mass=[1, 2, 3]), EXACT, EXACT),
]
generators = st.integers(0, 2**32).map(np.random.default_rng)


def return_error(space, q, p, dt):
    there = space.drift(q, p, dt)
    back = space.drift(there.q, -there.p, dt)
    return np.hypot(np.linalg.norm(back.q - q), np.linalg.norm(back.p + p))


def log_volume(space, q, p, dt):
    method = gh.HMC(integrator="leapfrog", steps=1, length=dt, jitter=0)
    sampler = Sampler(gh.Target(space, lambda q: 0.0), method, Direct(), np.random.default_rng(0))
    return log_determinant(Subject(sampler, q[None]), q[None], p[None], dt, 1)[0]


@pytest.mark.parametrize(("space", "reversibility", "volume"), TABLE, ids=repr)
def test_the_table_of_defects(space, reversibility, volume, rng):
    q, p = phase_point(space, rng)
    for defect, order, rounding in (
        (return_error, reversibility, 1e-13),
        (log_volume, volume, 1e-8),
    ):
        if order is EXACT:
            assert abs(defect(space, q, p, 0.15)) < rounding
        else:
            ratio = defect(space, q, p, 0.004) / defect(space, q, p, 0.002)
            assert np.log2(ratio) == pytest.approx(order, abs=0.1)
    assert space.drift_info.exact == (reversibility is EXACT and volume is EXACT)


@given(st.integers(1, 7), generators, st.floats(0.01, 1))
def test_the_jacobian_of_projecting_on_the_sphere(d, rng, dt):
    space = Sphere(d + 1, "project")
    q, p = phase_point(space, rng)
    assert log_volume(space, q, p, dt) == pytest.approx(
        -(d + 2) / 2 * np.log1p(dt**2 * p @ p), abs=1e-7
    )


exact_projections = st.one_of(
    st.builds(SU, st.integers(2, 5), st.sampled_from(["polar", "cayley"])),
    st.builds(SU, st.just(2), st.sampled_from(SU_DRIFTS)),
    st.builds(Sphere, st.integers(2, 8), st.just("project-rescale")),
)


@given(exact_projections, generators, st.floats(0.01, 0.8))
def test_exact_projections_are_exact_at_any_size_point_momentum_and_step(space, rng, dt):
    q, p = phase_point(space, rng)
    assert return_error(space, q, p, dt) < 1e-12
    assert abs(log_volume(space, q, p, dt)) < 1e-7
    assert space.distance(space.drift(q, p, dt).q) < 1e-13


@given(st.integers(2, 6), st.integers(1, 3), generators, st.floats(0.01, 1))
def test_rattle_either_comes_back_or_says_that_it_failed(n, k, rng, dt):
    space = Stiefel(n, min(k, n), "rattle")
    q, p = phase_point(space, rng)
    assert space.drift(q, p, dt).failure or return_error(space, q, p, dt) < 1e-10


def test_the_su3_maps_are_what_their_names_say(rng):
    q, p = phase_point(SU(3), rng)
    one, step = np.eye(3), 0.4 * p

    def special(u):
        return u / np.linalg.det(u) ** (1 / 3)

    def gram_schmidt(columns):
        u, r = np.linalg.qr(columns)
        u = u * np.sign(np.diag(r))
        return u / [1, 1, np.linalg.det(u)]

    expected = {
        "polar": special(scipy.linalg.polar(q + step @ q)[0]),
        "cayley": special(np.linalg.solve(one - step / 2, one + step / 2)) @ q,
        "gram-schmidt-rows": gram_schmidt((q + step @ q).T).T,
        "gram-schmidt-columns": gram_schmidt(q + step @ q),
    }
    for name, u in expected.items():
        np.testing.assert_allclose(SU(3, name).drift(q, p, 0.4).q, u, atol=1e-14)


def test_cayley_without_its_determinant_leaves_the_group_at_third_order(rng):
    _, p = phase_point(SU(3), rng)
    off = [
        SU(3).distance(np.linalg.solve(np.eye(3) - e * p / 2, np.eye(3) + e * p / 2))
        for e in (0.02, 0.01)
    ]
    assert np.log2(off[0] / off[1]) == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("space", [SU(3, "polar"), SU(3, "cayley"), Sphere(3, "rattle")], ids=repr)
def test_omf4_over_an_exact_projection_has_order_two(space):
    target = gh.Target(space, lambda q: -2 * np.ravel(q)[0].real)
    report = gh.verify(
        target, gh.HMC(integrator="omf4", steps=4, length=1), seed=1, checks=["energy"]
    )
    assert report.passed
    assert report["energy"].measures[0].figure == pytest.approx(2, abs=0.15)


LINK_OBSERVABLES = {
    "trace": lambda u: np.trace(u).real / 3,
    "asymmetry": lambda u: (u[0, 0] - u[2, 2]).real,
}


def biased_run(space, potential, dt, steps, draws, **options):
    method = gh.HMC(integrator="leapfrog", steps=steps, length=dt * steps, allow_bias=True)
    return gh.sample(
        gh.Target(space, potential),
        **{"draws": draws, "chains": 32, "seed": 1, "method": method, **options},
    )


def link_run(drift, draws, **options):
    return biased_run(
        SU(3, drift),
        lambda u: -np.trace(u).real,
        0.5,
        3,
        draws,
        observables=LINK_OBSERVABLES,
        **options,
    )


def test_row_gram_schmidt_hides_its_bias_from_the_trace_and_from_exp_minus_delta_h():
    run = link_run("gram-schmidt-rows", 15_000)
    assert_agrees(run.estimate("trace"), 0.2030750500, 1e-3)
    assert_agrees(run.estimate("asymmetry"), 0.0275, 1.5e-3, exact_error=0.0015)
    assert run.estimate("asymmetry").mean > 10 * run.estimate("asymmetry").error
    exact_draws = link_run(None, 20, chains=50_000, warmup=0).final
    one_step = link_run("gram-schmidt-rows", 1, chains=50_000, warmup=0, init=exact_draws, seed=2)
    assert_agrees(gh.estimate(np.exp(-one_step.stats["delta_h"]).T), 1.0, 4e-3)


def test_projecting_the_momentum_cools_a_link_and_a_sphere():
    assert_agrees(link_run("project", 10_000).estimate("trace"), 0.319, 1e-3, exact_error=0.001)
    run = biased_run(Sphere(3, "project"), lambda q: -5 * q[2], 0.2, 4, 20_000)
    assert_agrees(gh.estimate(run.draws[..., 2]), 0.8378, 4e-4, exact_error=0.0002)


def rattle_without_the_reverse_check(q, p, dt):
    def normal(x):
        return np.concatenate([x[:2] * (1 - 1 / np.sqrt(x[:2] @ x[:2])), x[2:]]) * 2

    def newton(x):
        return x - torus(x) / (normal(x) @ normal(q)) * normal(q)

    x = while_loop(lambda x: np.abs(torus(x)) > 1e-13, newton, q + dt * p, limit=50)
    v, n = (x - q) / dt, normal(x)
    return Drift(x, v - (v @ n) / (n @ n) * n, np.where(np.abs(torus(x)) < 1e-12, 0, 1))


def test_rattle_without_the_reverse_check_is_biased_on_the_torus():
    space = Implicit(torus, [1.5, 0, 0], measure="surface", drift=rattle_without_the_reverse_check)
    run = biased_run(space, lambda q: 0.0, 0.5, 1, 30_000)
    cos_phi = gh.estimate(2 * (np.hypot(run.draws[..., 0], run.draws[..., 1]) - 1))
    assert_agrees(cos_phi, 0.292, 2e-3, exact_error=0.001)
    with pytest.raises(gh.InputError, match="not reversible"):
        gh.sample(
            gh.Target(space, lambda q: 0.0), draws=1, seed=1, method=gh.HMC(steps=1, length=0.5)
        )


@pytest.mark.parametrize("space", [row[0] for row in TABLE if row[1] is not EXACT], ids=repr)
def test_sample_refuses_a_drift_that_is_known_to_be_biased(space):
    with pytest.raises(gh.InputError, match="allow_bias"):
        gh.sample(gh.Target(space, lambda q: 0.0), draws=1, init=space.origin)


def test_a_biased_drift_is_refused_when_the_sizes_are_numpy_integers():
    space = Stiefel(*np.array([5, 2]), "project-rescale")
    with pytest.raises(gh.InputError, match="allow_bias"):
        gh.sample(gh.Target(space, lambda q: 0.0), draws=1)
