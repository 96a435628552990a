"""Transitions that a device makes by itself are those that Python steers."""

import numpy as np
import pytest

import gaugehmc as gh
from gaugehmc.lattice import chains, recorded
from manifolds import SO, SU, U1, Drift, Euclidean, Sphere

ROUGH = {"integrator": "leapfrog", "steps": 3, "length": 0.7}
SU2 = gh.GaugeTheory((3, 4, 5), SU(2), gh.Wilson(2.0))
CASES = {
    "uneven": (SU2, {"chains": 3}, {}),
    "random lengths": (SU2, {}, {"jitter": 0.3, "integrator": "force-gradient", "steps": 1}),
    "kept momenta": (SU2, {"chains": 9}, {"persistence": 0.6}),
    "single": (SU2, {}, {"precision": "single"}),
    "several totals": (
        gh.GaugeTheory(
            (4, 6), SO(3), gh.Iwasaki(0.5) + gh.Stout(0.1)(gh.Wilson(1.0)), boundary="open"
        ),
        {"measure": gh.Measure("polyakov", every=7)},
        {},
    ),
    "spins": (gh.FieldTheory((6, 5), Sphere(3), lambda s, t: -3 * s @ t), {}, {}),
    "scalar": (gh.Phi4((70,), -1.0, 2.0), {"observables": {"mean": np.mean}}, {}),
}


def assert_same_run(run, other):
    np.testing.assert_array_equal(run.final, other.final)
    np.testing.assert_array_equal(run.terms["force"], other.terms["force"])
    for group in ("stats", "observables", "measurements"):
        np.testing.assert_equal(dict(getattr(run, group)), dict(getattr(other, group)))


@pytest.fixture
def sampler(monkeypatch):
    """(repeats before recording, …) ↦ a run, and the sizes of its recorded batches."""
    sizes, advance = [], recorded.RecordedTransitions.advance

    def counted(self, first, count):
        sizes.append(count)
        return advance(self, first, count)

    monkeypatch.setattr(recorded.RecordedTransitions, "advance", counted)
    monkeypatch.setattr(recorded, "_TURNS", 30)

    def sample(repeats, theory, hmc=(), **options):
        monkeypatch.setattr(chains, "_REPEATS_BEFORE_RECORDING", repeats)
        sizes.clear()
        options = {
            "draws": 70,
            "warmup": 6,
            "seed": 1,
            "method": gh.HMC(**ROUGH | dict(hmc)),
        } | options
        return gh.sample(theory, **options), list(sizes)

    return sample


@pytest.mark.parametrize(("theory", "options", "hmc"), CASES.values(), ids=CASES)
def test_a_recorded_chain_has_the_same_bits(sampler, theory, options, hmc):
    steered, none = sampler(10**6, theory, hmc, **options)
    run, sizes = sampler(2, theory, hmc, **options)
    assert not none
    assert sum(sizes) >= 70
    assert (max(sizes) > 1) == ("observables" not in options)
    assert 0 < run.stats["accepted"].mean() < 1
    assert_same_run(run, steered)


def test_a_gpu_and_numpy_record_too(sampler, cuda):
    theory = gh.GaugeTheory((4, 3), U1(), gh.Wilson(3.0))
    for device in ("numpy", cuda):
        options = {"device": device, "draws": 25, "chains": 2, "measure": []}
        run, sizes = sampler(2, theory, **options)
        assert sizes
        assert_same_run(run, sampler(10**6, theory, **options)[0])


def test_a_proposal_that_overflows_is_rejected(sampler):
    theory, hmc = gh.Phi4((4, 4), 1.0, 50.0), {"length": 30.0, "steps": 20}
    run, sizes = sampler(2, theory, hmc)
    assert sizes
    assert run.stats["non_finite"].all()
    assert not run.final.any()


def test_saved_fields_and_a_resumed_run_are_those_of_steered_transitions(sampler, tmp_path):
    for name, repeats in {"steered": 10**6, "recorded": 2}.items():
        for draws in (33, 50):
            sampler(repeats, SU2, draws=draws, out=tmp_path / name, save_every=13)
    assert_same_run(gh.load(tmp_path / "steered"), gh.load(tmp_path / "recorded"))
    steered, ours = (
        sorted((tmp_path / x / "configurations").iterdir()) for x in ("steered", "recorded")
    )
    assert len(ours) == 3
    assert [x.read_bytes() for x in ours] == [x.read_bytes() for x in steered]


def test_a_drift_that_reports_to_python_is_not_recorded(sampler):
    spins = gh.FieldTheory((4, 4), Sphere(3, drift="rattle"), lambda s, t: -s @ t)
    assert sampler(2, spins)[1] == []


def test_a_jacobian_that_is_the_same_everywhere_is_not_lost(sampler):
    class Damped(Euclidean):
        def flow(self, q, p, dt):
            return Drift(q + dt * p, np.exp(-0.01 * dt) * p, log_jacobian=-0.01 * dt)

    theory = gh.FieldTheory((4, 4), Damped(1), lambda s, t: np.sum((s - t) ** 2 + s**2))
    run, sizes = sampler(2, theory, {"allow_bias": True})
    assert not sizes
    np.testing.assert_allclose(run.stats["log_jacobian"], -0.01 * 16 * run.stats["length"])
