"""Scales and warnings, on series whose truth is known and on runs that go wrong."""

import numpy as np
import pytest
from helpers import autoregressive

import gaugehmc as gh
from gaugehmc.analysis import diagnostics
from gaugehmc.analysis.scales import scale_series
from manifolds import SU, U1


@pytest.mark.parametrize(("name", "truth"), [("t0", 3**0.5), ("w0", 1.5**0.25)])
def test_errors_of_the_scales_cover_the_truth_two_times_in_three(name, truth, rng):
    times = np.linspace(0, 2.5, 26)
    curves = (0.1 + 0.01 * autoregressive(rng, 0.6, 500, 1, 300)[..., None]) * times**2
    results = [gh.estimate(scale_series(name, times, x, 0.3)) for x in curves]
    coverage = np.mean([abs(r.mean - truth) < r.error for r in results])
    assert coverage == pytest.approx(0.683, abs=0.07)
    assert np.mean([r.tau_int for r in results]) == pytest.approx(2.0, rel=0.15)


@pytest.mark.parametrize(("rho", "length"), [(0.0, 40), (0.8, 150), (0.95, 2000)])
def test_series_in_equilibrium_are_seldom_called_unthermalised(rho, length, rng):
    series = autoregressive(rng, rho, 500, 1, length)
    assert np.mean([any(diagnostics.of_thermalisation("x", x)) for x in series]) < 0.01


@pytest.mark.parametrize(("size", "decay"), [(20, 3), (8, 60), (30, 1000)])
def test_a_transient_is_called_unthermalised(size, decay, rng):
    series = autoregressive(rng, 0.7, 20, 1, 500) + size * np.exp(-np.arange(500) / decay)
    assert all(any(diagnostics.of_thermalisation("x", x)) for x in series)


def warnings_of(theory, draws=600, **options):
    return " ".join(gh.sample(theory, draws=draws, seed=1, **options).summary()["warnings"])


def test_the_summary_says_what_went_wrong_and_nothing_when_all_went_well():
    theory = gh.GaugeTheory((12, 12), U1(), gh.Wilson(1.0))
    assert warnings_of(theory, 2000) == ""
    assert "too short" in warnings_of(theory, 30)
    creeping = gh.HMC(steps=2, length=0.3)
    assert "not thermalised" in warnings_of(
        gh.GaugeTheory((64, 64), U1(), gh.Wilson(1.0)), warmup=0, method=creeping
    )
    assert "topology is frozen" in warnings_of(gh.GaugeTheory((24, 24), U1(), gh.Wilson(12.0)))


def test_frozen_topology_is_seen_in_four_dimensions_through_the_flow():
    options = {"draws": 20, "method": gh.HeatBath(1), "measure": gh.Flow(1.0, step=0.1)}
    assert "frozen" in warnings_of(gh.GaugeTheory((4,) * 4, SU(2), gh.Wilson(3.0)), **options)
    assert "frozen" not in warnings_of(gh.GaugeTheory((8,) * 4, SU(2), gh.Wilson(2.0)), **options)


def test_sectors_of_a_twisted_field_lie_about_fractional_charges():
    def warnings(twist, charges):
        theory = gh.GaugeTheory((2,) * 4, SU(2), gh.Wilson(2.0), twist=twist)
        run = gh.sample(theory, draws=40, method=gh.HeatBath(0), seed=1, measure=gh.Flow(0.1))
        run.measurements["flow_topological_charge"][0, :, -1] = np.resize(charges, 40)
        return " ".join(run.warnings)

    assert "frozen" not in warnings({"xy": 1, "zt": 1}, [0.45, -0.45])
    assert "frozen" in warnings({"xy": 1, "zt": 1}, [0.45, 0.55])
    assert "frozen" in warnings({"xy": 1}, [0.45, -0.45])


def test_a_scale_that_cannot_be_had_is_explained():
    theory = gh.GaugeTheory((2,) * 4, SU(2), gh.Wilson(2.0))
    for measure, cause in ((None, "measurements of a Flow"), (gh.Flow(0.2), "a longer flow")):
        run = gh.sample(theory, draws=3, warmup=0, seed=1, measure=measure)
        with pytest.raises(gh.InputError, match=cause):
            run.estimate("t0")
    assert "needs a longer flow" in str(run)
    assert run.flow_reference == pytest.approx(0.1125 * 3 / 2)


def test_each_terms_force_is_recorded():
    terms = [gh.Wilson(0.5), gh.Symanzik(1.0)]
    method = gh.HMC(integrator=gh.nested("leapfrog", "omf2", 3), steps=2, length=0.5)
    run = gh.sample(gh.GaugeTheory((4, 5), SU(3), terms), draws=21, chains=2, seed=1, method=method)
    for i, term in enumerate(terms):
        force = gh.action_and_force(run.final[1], term)[1]
        assert run.terms["force"][1, 1, i] == pytest.approx(
            np.sqrt(2 * np.vdot(force, force).real / 40)
        )
    assert [x["forces_per_trajectory"] for x in run.summary()["terms"]] == [3, 2 * 3 * 2 + 1]
