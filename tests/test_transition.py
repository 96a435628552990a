"""`Transition`: one update at a time, in a loop of the user's own."""

import numpy as np
import pytest
from helpers import assert_agrees

import gaugehmc as gh
from gaugehmc.sampler.compiled_chains import CompiledChains
from manifolds import SU, Euclidean, Implicit, Positive, Product, Real, Sphere
from manifolds.tracing import Data, repeat, sum_over

FIXED = {"hmc": gh.HMC(steps=4, length=1.3), "nuts": gh.NUTS(step_size=0.5, max_depth=3)}
SCALES = np.array([0.1, 3.0])
TRACED_OR_GIVEN = pytest.mark.parametrize("is_traced", [True, False], ids=["traced", "given"])
FIXED_OR_PERSISTENT = pytest.mark.parametrize(
    "method",
    [*FIXED.values(), gh.HMC(steps=2, length=0.5, persistence=0.9)],
    ids=[*FIXED, "persistent"],
)


def normal(q):
    return np.sum(q * q, axis=-1) / 2, q


def scaled(q):
    return normal(q / SCALES)[0], q / SCALES**2


def target_of(function, is_traced, space=None):
    space = space or Euclidean(2)
    if is_traced:
        return gh.Target(space, lambda q: function(q)[0])
    return gh.Target(space, value_and_grad=function)


def walk(transition, q, calls):
    """(chain, call, …)"""
    return np.stack([q := transition(q)[0] for _ in range(calls)], axis=1)


@TRACED_OR_GIVEN
@pytest.mark.parametrize("method", [gh.HMC(), gh.NUTS()], ids=["hmc", "nuts"])
def test_it_tunes_then_stays_frozen_and_has_the_exact_moments(method, is_traced):
    transition = gh.Transition(target_of(scaled, is_traced), method, seed=1, warmup=100)
    q = np.ones((40, 2))
    for _ in range(100):
        assert transition.is_tuning
        q, stats = transition(q)
        np.testing.assert_allclose(stats["potential"], scaled(q)[0], rtol=1e-12)
    tuned = transition.method
    assert not transition.is_tuning
    draws = walk(transition, q, 150) / SCALES
    assert transition.method == tuned
    for own in (draws[..., 0], draws[..., 1]):
        assert_agrees(gh.estimate(own), 0, 0.03)
        assert_agrees(gh.estimate(own**2), 1, 0.05)


@TRACED_OR_GIVEN
@FIXED_OR_PERSISTENT
def test_a_loop_gives_the_chain_and_the_stats_of_sample(method, is_traced):
    target, q = target_of(normal, is_traced, Positive(2)), np.ones((3, 2))
    run = gh.sample(target, draws=6, warmup=0, chains=3, seed=5, method=method, init=q)
    transition = gh.Transition(target, method, seed=5, warmup=0)
    for i in range(6):
        q, stats = transition(q)
        np.testing.assert_allclose(q, run.draws[:, i], rtol=1e-12)
        for name, expected in (run.stats | run.observables).items():
            np.testing.assert_allclose(stats[name], expected[:, i], atol=1e-12)


@pytest.mark.parametrize(
    ("space", "q"),
    [(Euclidean(2), [1, 2]), (Positive(), 2.0), (Real(2, 3), np.ones((2, 3))), (SU(2), np.eye(2))],
    ids=["list", "number", "matrix", "complex"],
)
def test_one_point_comes_back_as_one_and_many_as_many(space, q):
    target = gh.Target(space, lambda q: np.sum(np.abs(q - 1) ** 2))
    one, stats = gh.Transition(target, FIXED["hmc"], seed=1, device="numpy")(q)
    assert one.shape == np.shape(q)
    assert {np.shape(x) for x in stats.values()} == {()}
    for count in (1, 2):
        transition = gh.Transition(target, FIXED["hmc"], seed=1, device="numpy")
        many, stats = transition(np.array([q] * count))
        assert many.shape == (count, *one.shape)
        assert {x.shape for x in stats.values()} == {(count,)}
        np.testing.assert_allclose(many[0], one, rtol=1e-13)


@TRACED_OR_GIVEN
@pytest.mark.parametrize("method", FIXED)
def test_cupy_parts_come_back_as_cupy_parts(method, is_traced, cp):
    def function(q):
        return q.scale + q.axis.sum(axis=-1), (np.ones_like(q.axis), np.ones_like(q.scale))

    target = target_of(function, is_traced, Product(axis=Sphere(2), scale=Positive()))
    host = {"scale": np.array([1.0, 2.0]), "axis": np.array([[0.0, 1.0], [1.0, 0.0]])}
    card = {name: cp.asarray(x) for name, x in host.items()}
    on_host = gh.Transition(target, FIXED[method], seed=1, device="numpy")
    on_card = gh.Transition(target, FIXED[method], seed=1)
    for _ in range(3):
        host, card = on_host(host)[0], on_card(card)[0]
    assert isinstance(card.axis, cp.ndarray)
    assert not np.any(host.scale == [1, 2])
    for found, expected in zip(card, host, strict=True):
        np.testing.assert_allclose(found.get(), expected, rtol=1e-10)


@pytest.mark.parametrize("kind", ["traced", "given", "jax"])
@pytest.mark.parametrize("method", FIXED)
def test_a_gibbs_loop_over_a_captured_array_has_the_joint_law(method, kind, rng):
    """Pairs (x, y) of unit variance and correlation 0.6, in which x | y is left to HMC."""
    y = np.zeros(12)

    def conditional(x):
        return ((x - 0.6 * y) ** 2).sum(axis=-1) / 1.28, (x - 0.6 * y) / 0.64

    if kind == "jax":
        pytest.importorskip("jax")
        target = gh.Target(Euclidean(12), value_and_grad=gh.from_jax(lambda x: conditional(x)[0]))
    else:
        target = target_of(conditional, kind == "traced", Euclidean(12))
    transition, x, products = gh.Transition(target, FIXED[method], seed=1), np.zeros(12), []
    for _ in range(120):
        x, stats = transition(x)
        assert stats["potential"] == pytest.approx(conditional(x)[0], rel=1e-12)
        products.append(x * y)
        y[:] = 0.6 * x + 0.8 * rng.normal(size=12)
    assert_agrees(gh.estimate(np.transpose(products[10:])), 0.6, 0.06)


ROWS = np.linspace(-1, 1, 100)
CHANGES = {
    "far from any probe": lambda a: lambda q: q[0] ** 2 + np.where(q[0] > 20, a[0], 0.0),
    "in long data": lambda a: lambda q: np.sum((q[0] - ROWS * a[0]) ** 2) / 100,
    "in a sum": lambda a: lambda q: sum_over(3, lambda i: (q[0] - a[0] * i) ** 2),
    "in Data": lambda a: lambda q: sum_over(1, lambda i: (q[0] - Data(a)[i]) ** 2),
    "in a loop": lambda a: lambda q: q[0] ** 2 + repeat(3, lambda i, x: x * a[0] + i, 1.0),
    "beside a NaN": lambda a: lambda q: np.where(q[0] > -99, a[0] * q[0] ** 2, np.nan),
}


@pytest.mark.parametrize("name", CHANGES)
def test_any_change_of_a_traced_potential_is_seen_and_no_other(name):
    captured = np.ones(1)
    potential = CHANGES[name](captured)
    target = gh.Target(Euclidean(1), potential)
    assert not target.has_changed_since(target.system())
    transition = gh.Transition(target, gh.HMC(steps=1, length=0.01), seed=1, device="numpy")
    q = transition(np.array([[0.0], [30.0]]))[0]
    captured += 1e-7
    q, stats = transition(q)
    np.testing.assert_allclose(stats["potential"], [potential(x) for x in q], rtol=1e-13)


def test_a_potential_is_compiled_again_once_it_has_stopped_changing(monkeypatch):
    centre, compiled = np.zeros(1), []
    advance = CompiledChains.advance
    monkeypatch.setattr(
        CompiledChains, "advance", lambda *args: compiled.append(args[1]) or advance(*args)
    )
    target = gh.Target(Euclidean(1), lambda q: (q - centre) @ (q - centre))
    transition, q = gh.Transition(target, gh.HMC(steps=1, length=0.5), seed=1), np.zeros(1)
    for call in range(105):
        centre[0] = min(call, 3)
        q, stats = transition(q)
    assert compiled == [0, 103, 104]
    assert stats["potential"] == pytest.approx((q[0] - 3) ** 2)


def test_a_traced_potential_that_changes_still_takes_and_gives_cupy_arrays(cp):
    centre = np.zeros(1)
    target = gh.Target(Euclidean(1), lambda q: (q - centre) @ (q - centre))
    transition, q = gh.Transition(target, FIXED["hmc"], seed=1), cp.zeros(1)
    for _ in range(3):
        q, stats = transition(q)
        assert stats["potential"] == pytest.approx((q.get() - centre)[0] ** 2)
        centre += 1


@TRACED_OR_GIVEN
def test_a_constraint_that_has_changed_is_refused(is_traced):
    radius = np.ones(())
    circle = Implicit(lambda q: q @ q - radius**2, [1.0, 0.0], measure="surface")
    transition = gh.Transition(target_of(normal, is_traced, circle), FIXED["hmc"], device="numpy")
    q = transition(circle.start)[0]
    radius += 1
    with pytest.raises(gh.InputError, match="constraint has changed"):
        transition(q)


@TRACED_OR_GIVEN
@FIXED_OR_PERSISTENT
def test_a_point_that_the_caller_has_overwritten_keeps_nothing_of_the_old_one(method, is_traced):
    ends = []
    for start in (1.0, -2.0):
        transition = gh.Transition(target_of(normal, is_traced), method, seed=1)
        given = np.full((2, 2), start)
        q = transition(given)[0]
        assert (given == start).all()
        q[:] = 0.5
        ends.append(transition(q))
    np.testing.assert_equal(*ends)


@TRACED_OR_GIVEN
def test_the_number_of_chains_may_change_once_tuning_is_over(is_traced):
    first, second = (
        gh.Transition(target_of(normal, is_traced), gh.HMC(steps=2), seed=1, warmup=3)
        for _ in range(2)
    )
    q = np.ones((4, 2))
    for _ in range(3):
        first(q)
        second(q)
        if second.is_tuning:
            with pytest.raises(gh.InputError, match="tuning on 4 chains"):
                second(q[0])
    np.testing.assert_allclose(second(q[:3])[0], first(q)[0][:3], rtol=1e-13)
    np.testing.assert_allclose(second(q[0])[0], first(q)[0][0], rtol=1e-13)


def test_warm_up_hands_back_a_stuck_chain_in_a_better_place():
    target = gh.Target(Euclidean(1), value_and_grad=lambda q: (q[:, 0] ** 4, 4 * q**3))
    transition = gh.Transition(target, gh.HMC(steps=3), seed=1, warmup=100)
    start = np.array([[0.0]] * 15 + [[1000.0]])
    assert np.abs(walk(transition, start, 100)[:, -1]).max() < 3


@pytest.mark.parametrize(
    ("q", "words"),
    [
        (None, "takes one or more points"),
        ("cold", "takes one or more points"),
        (np.zeros((0, 2)), "takes one or more points"),
        (np.ones(3), "q must have shape"),
        (np.ones((2, 2, 2)), "q must have shape"),
        ([1j, 0], "q must hold float64"),
        ([2.0, 0], "q must be finite, and within"),
        ([np.nan, 0], "q must be finite"),
        ([-1.0, 0], "not finite at q"),
    ],
)
def test_a_bad_point_is_refused_and_the_next_call_is_unharmed(q, words):
    target = gh.Target(Sphere(2), lambda q: -np.log(q[0]))
    first, second = (gh.Transition(target, FIXED["hmc"], seed=1, device="numpy") for _ in range(2))
    for _ in range(2):
        with pytest.raises(gh.InputError, match=words):
            first(q)
        np.testing.assert_equal(first([1.0, 0]), second([1.0, 0]))


def test_a_biased_drift_is_refused_at_every_call():
    space = Euclidean(2, drift=lambda q, p, dt: (q + dt * p, 0.9 * p))
    transition = gh.Transition(target_of(normal, True, space), FIXED["hmc"], seed=1, device="numpy")
    for _ in range(2):
        with pytest.raises(gh.InputError, match="not reversible"):
            transition(np.ones(2))
