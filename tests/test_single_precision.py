"""Trajectories in float32."""

import numpy as np
import pytest
from helpers import assert_agrees, su_n_plaquette_in_2d

import gaugehmc as gh
from gaugehmc.jit.cpu import Cpu
from manifolds import SU, U1, Euclidean, Sphere

WEIGHTS = np.linspace(0.5, 1.0, 40)


def one_trajectory(theory, precision, integrator="omf2", **options):
    method = gh.HMC(integrator=integrator, steps=3, length=0.3, precision=precision)
    run = gh.sample(
        theory, draws=1, warmup=0, chains=3, seed=1, method=method, init="hot", **options
    )
    assert run.stats["accepted"].all()
    return run


def with_data(loop):
    return (np.trace(loop).real * np.ones(40)) @ WEIGHTS / 40


@pytest.mark.parametrize(
    ("theory", "integrator"),
    [
        (gh.GaugeTheory((4, 2, 6, 2), SU(3), gh.Wilson(5.0)), "omf2"),
        (
            gh.GaugeTheory((5, 6), U1(), gh.Iwasaki(0.5) + gh.Loops(with_data, "mu nu -mu -nu")),
            "omf4",
        ),
        (gh.Phi4((7, 3), 1.0, 1.0), "force-gradient"),
        pytest.param(gh.GaugeTheory((3, 4), SU(5), gh.Wilson(5.0)), "omf2", marks=pytest.mark.slow),
        pytest.param(
            gh.GaugeTheory((4, 5), SU(3), gh.Stout(0.1)(gh.Wilson(2.0)), boundary="open"),
            "omf2",
            marks=pytest.mark.slow,
        ),
    ],
    ids=repr,
)
def test_a_trajectory_is_that_of_double_precision_but_for_the_rounding_of_float32(
    theory, integrator
):
    single, double = (one_trajectory(theory, x, integrator) for x in ("single", "double"))
    assert 1e-9 < np.abs(single.final - double.final).max() < 1e-5
    np.testing.assert_allclose(single.stats["delta_h"], double.stats["delta_h"], atol=1e-3)


def test_a_chain_is_the_same_at_any_width_and_on_a_gpu_and_stays_on_the_group(cuda):
    theory = gh.GaugeTheory((6, 4), SU(3), gh.Wilson(3.0))
    usual, narrow, gpu = (
        one_trajectory(theory, "float32", device=x) for x in ("cpu", Cpu(2, 2), cuda)
    )
    np.testing.assert_array_equal(narrow.final, usual.final)
    np.testing.assert_allclose(gpu.final, usual.final, atol=1e-6)
    assert SU(3).distance(usual.final).max() < 1e-14


def test_the_plaquette_of_su3_in_two_dimensions():
    theory, method = gh.GaugeTheory((8, 8), SU(3), gh.Wilson(6.0)), gh.HMC(precision="single")
    run = gh.sample(theory, draws=500, chains=16, seed=1, method=method)
    assert_agrees(run.estimate("plaquette"), su_n_plaquette_in_2d(3, 6.0), 1e-3)
    assert "in single precision" in str(run)


def test_verify_shows_what_it_costs_in_reversibility():
    theory, method = (
        gh.GaugeTheory((4, 4), SU(3), gh.Wilson(3.0)),
        gh.HMC(steps=3, precision="single"),
    )
    checks = ["reversibility", "constraint", "energy"]
    report = gh.verify(theory, method, seed=1, checks=checks, effort=0.2)
    assert all(check.passed for check in report.checks.values()), report
    single, double = report["reversibility"].measures
    assert double.figure < 1e-12 < 1e-8 < single.figure < 1e-4


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (gh.Target(Euclidean(1), lambda q: q @ q), "for lattices"),
        (gh.FieldTheory((4,), Sphere(3), np.dot), "groups or flat space"),
        (
            gh.GaugeTheory((4, 4), U1(), gh.Wilson(1), fermions=gh.WilsonFermions(0.2)),
            "without fermions",
        ),
    ],
)
def test_what_cannot_be_integrated_in_it_is_refused(target, words):
    with pytest.raises(gh.InputError, match=words):
        gh.sample(target, draws=1, method=gh.HMC(precision="single"))
