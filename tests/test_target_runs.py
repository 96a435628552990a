"""What a run of a `Target` says about itself, and how it is stored."""

import itertools
import json

import numpy as np
import pytest
from arviz_stats.base import array_stats
from helpers import assert_agrees

import gaugehmc as gh
from gaugehmc.sampling.stopping import Clock
from manifolds import SU, Euclidean, Interval, Positive, Product, Real, Simplex, Sphere

METHODS = pytest.mark.parametrize("method", [None, gh.NUTS()], ids=["default", "nuts"])
FUNNEL_SPACE = Product(v=Real(), x=Real(9))
MIXED = gh.Target(
    Product(axis=Sphere(3), scale=Positive(), weights=Simplex(3)),
    lambda q: q.scale - 6 * np.log(q.scale) - q.scale * q.axis[2] / 4 - 5 * np.log(q.weights).sum(),
)


@METHODS
def test_the_funnel_diverges_in_its_neck(method):
    def funnel(q):
        return q.v**2 / 18 + 4.5 * q.v + q.x @ q.x * np.exp(-q.v) / 2

    run = gh.sample(gh.Target(FUNNEL_SPACE, funnel), draws=5000, chains=16, seed=1, method=method)
    assert np.median(run.divergences["v"]) < -2
    assert "diverged, mostly where v is low" in str(run)
    assert "E-BFMI is" in str(run)


@METHODS
def test_the_non_centred_funnel_does_not(method):
    target = gh.Target(FUNNEL_SPACE, lambda q: q.v**2 / 18 + q.x @ q.x / 2)
    run = gh.sample(target, draws=5000, chains=16, seed=1, method=method)
    assert not len(run.divergences)
    assert not run.warnings
    assert_agrees(gh.estimate(run.draws["v"] ** 2), 9, 0.1)


def test_chains_in_separate_modes_are_said_to_disagree():
    target = gh.Target(Euclidean(2), lambda q: 30 * (q[0] ** 2 - 1) ** 2 + q[1] ** 2)
    run = gh.sample(target, draws=500, chains=4, seed=1, init=[[1, 0], [-1, 0]] * 2)
    assert run.convergence["q[0]"].r_hat > 1.5
    assert "disagree about q[0]," in str(run)
    assert "several modes" in str(run)


def test_warm_up_leaves_a_chain_in_a_narrow_mode_where_it_is():
    def mixture(x):
        return -np.logaddexp(np.log(10) - (x + 1) ** 2 / 2e-4, -((x - 1) ** 2) / 2e-2)

    for seed in range(4):
        run = gh.sample(
            gh.Target(Real(), mixture), draws=500, chains=4, seed=seed, init=[-1.0, 1, 1, 1]
        )
        assert (run.draws[0] < 0).all()
        assert "disagree" in str(run)


@pytest.mark.parametrize(
    ("space", "potential"),
    [
        (Interval(0, 1), lambda x: 0.95 * np.log(x * (1 - x))),
        (Positive(), lambda x: x + 0.999 * np.log(x)),
        (Positive(), lambda x: 0 * x),
        (Positive(), lambda x: 1 / x),
    ],
)
@pytest.mark.filterwarnings("error")
def test_weight_that_floating_point_cannot_reach_is_reported(space, potential):
    run = gh.sample(gh.Target(space, potential), draws=1000, seed=1)
    assert "limits of floating point" in str(run)


@pytest.mark.parametrize("space", [Interval(0, 1), Product(Interval(0, 1), Real(2))], ids=repr)
def test_verify_passes_the_force_on_an_interval(space):
    def potential(q):
        p, rest = (q[0], q[1] @ q[1]) if isinstance(space, Product) else (q, 0)
        return rest - np.log(p) - 4 * np.log(1 - p)

    assert gh.verify(gh.Target(space, potential), seed=1, checks="force")["force"].passed


def test_each_chain_may_start_from_a_dict_of_its_own():
    starts = [{"v": float(i), "x": np.zeros(9)} for i in range(2)]
    target, still = gh.Target(FUNNEL_SPACE, lambda q: 0.0), gh.HMC(steps=1, length=1e-9)
    run = gh.sample(target, draws=1, warmup=0, chains=2, init=starts, method=still)
    np.testing.assert_allclose(run.draws["v"][:, 0], [0, 1], atol=1e-7)
    with pytest.raises(gh.InputError, match="one state or 3"):
        gh.sample(target, draws=1, chains=3, init=starts)


@METHODS
def test_a_density_that_cannot_be_normalised_gets_a_warning(method):
    run = gh.sample(gh.Target(Euclidean(2), lambda q: q[0] ** 2), draws=300, seed=1, method=method)
    assert "normalised" in str(run)


def test_the_table_and_arviz_agree():
    run = gh.sample(MIXED, draws=300, chains=3, seed=1, method=gh.NUTS())
    tree = run.to_arviz()
    assert tree.posterior["weights"].shape == (3, 300, 3)
    np.testing.assert_array_equal(tree.sample_stats["diverging"], run.stats["divergent"])
    np.testing.assert_array_equal(tree.sample_stats["lp"], -run.observables["potential"])
    scale, row = tree.posterior["scale"].values, run.convergence["scale"]
    assert row.r_hat == pytest.approx(array_stats.rhat(scale))
    assert row.ess_bulk == pytest.approx(array_stats.ess(scale, method="bulk"))
    energy = run.stats["energy"]
    e_bfmi = np.mean(np.diff(energy) ** 2, axis=1) / energy.var(axis=1, ddof=1)
    assert run.summary()["e_bfmi"] == pytest.approx(np.median(e_bfmi))
    json.dumps(run.summary(), allow_nan=False)


def test_complex_draws_are_shown_by_their_parts():
    run = gh.sample(gh.Target(SU(2), lambda u: 0.0), draws=500, seed=1)
    assert "Im q[0, 1]" in str(run)


def test_a_notebook_gets_names_as_text():
    run = gh.sample(MIXED, draws=50, seed=1, observables={"<b>": lambda q: q.scale})
    page = run._repr_html_()
    assert "<th>&lt;b&gt;</th>" in page
    assert "<th>weights[2]</th>" in page
    assert "too short" in page


def large(q):
    return np.sum(q * q, axis=-1) / 2, q


@pytest.mark.parametrize(
    ("target", "method"),
    [
        (MIXED, None),
        (MIXED, gh.NUTS(mass="dense")),
        (MIXED, gh.HMC(persistence=0.7)),
        (gh.Target(Euclidean(250), value_and_grad=large), gh.HMC(persistence=0.7)),
        (gh.Phi4((3, 4), 1, 1), gh.HMC(mass=gh.Fourier(1), persistence=0.7)),
    ],
    ids=["default", "nuts", "persistent", "large", "lattice"],
)
def test_a_run_that_keeps_being_stopped_equals_an_unbroken_one(
    target, method, tmp_path, monkeypatch
):
    options = {"draws": 60, "warmup": 100, "chains": 3, "seed": 1, "method": method}
    whole = gh.sample(target, **options)
    updates = itertools.count(1)
    monkeypatch.setattr(Clock, "must_stop", lambda self: next(updates) in (13, 40, 66, 101))
    runs = [gh.sample(target, out=tmp_path, **options) for _ in range(5)]
    assert [run.is_finished for run in runs] == [False] * 4 + [True]
    for run in (runs[-1], gh.load(tmp_path)):
        assert run.method == whole.method
        np.testing.assert_array_equal(run.draws, whole.draws)
        np.testing.assert_array_equal(run.final, whole.final)
        np.testing.assert_array_equal(run.stats["delta_h"], whole.stats["delta_h"])


@pytest.mark.parametrize("wall", [-np.inf, 40])
def test_a_run_does_not_go_on_with_other_data(wall, tmp_path):
    data = 50 + np.arange(5.0)
    target = gh.Target(
        Euclidean(1), lambda q: np.where(q[0] > wall, np.sum((q - data) ** 2), np.inf)
    )
    gh.sample(target, draws=10, seed=1, init=[50.0], out=tmp_path)
    data[3] += 1e-3
    with pytest.raises(gh.InputError, match="other data"):
        gh.sample(target, draws=20, init=[50.0], out=tmp_path)
    assert len(gh.load(tmp_path).seconds) == 10


def test_the_commands_read_a_stored_run(command):
    run = gh.sample(MIXED, draws=200, chains=2, seed=1, method=gh.NUTS(), out="run")
    assert command("summary", "run")[1].strip() == str(run)
    assert command("report", "run")[0] == 0
    assert "weights[1]" in gh.report("run").read_text("utf-8")
    status, _, errors = command("measure", "run")
    assert status == 2
    assert "gauge" in errors
