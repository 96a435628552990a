import numpy as np
import pytest
import scipy.linalg
from helpers import EPS, LatticeProbe, dagger, haar, phi4_action, plaquette, wilson_action

import gaugehmc as gh
from gaugehmc.jit import Grid
from gaugehmc.jit.cpu import Cpu
from manifolds import SU, U1

GAUGE_CASES = [
    (U1(), (5, 4)),
    (U1(), (2, 3, 1, 4)),
    (SU(2), (3, 4, 5)),
    (SU(3), (2, 7)),
    (SU(3), (3, 2, 4, 5)),
    (SU(4), (3, 3, 2)),
    (SU(7), (3, 2)),
]
gauge_cases = pytest.mark.parametrize(("group", "shape"), GAUGE_CASES, ids=str)
SCALAR_SHAPES = [(1,), (2,), (7,), (3, 6), (2, 5, 3), (4, 3, 2, 5)]


def gauge_probe(group, links, **options):
    return LatticeProbe(gh.GaugeTheory(links.shape[:-3], group, gh.Wilson(2.5)), links, **options)


@gauge_cases
def test_wilson_action_and_force_against_plain_numpy_and_finite_differences(group, shape, rng):
    links = haar(group, rng, *shape, len(shape))
    probe = gauge_probe(group, links)
    assert probe.potential[0].values[0, 0] == pytest.approx(wilson_action(links, 2.5), rel=1e-14)
    force, h = probe.force(), 1e-5
    for _ in range(3):
        x = group.from_coefficients(rng.normal(size=(*shape, len(shape), group.dimension)))
        plus, minus = (wilson_action(scipy.linalg.expm(t * x) @ links, 2.5) for t in (h, -h))
        work = (1 if group.n == 1 else 2) * np.vdot(x, force).real
        assert work == pytest.approx(-(plus - minus) / (2 * h), rel=1e-6)


@gauge_cases
def test_the_action_is_gauge_invariant_and_the_force_covariant(group, shape, rng):
    links, g = haar(group, rng, *shape, len(shape)), haar(group, rng, *shape)
    ahead = np.stack([np.roll(g, -1, mu) for mu in range(len(shape))], axis=-3)
    g = g[..., None, :, :]
    before, after = gauge_probe(group, links), gauge_probe(group, g @ links @ dagger(ahead))
    np.testing.assert_allclose(after.potential[0].values, before.potential[0].values, atol=1e-11)
    np.testing.assert_allclose(after.force(), g @ before.force() @ dagger(g), atol=1e-13)


@pytest.mark.parametrize("shape", SCALAR_SHAPES, ids=str)
def test_phi4_action_and_force_against_their_formulas(shape, rng):
    phi = rng.normal(size=shape)
    probe = LatticeProbe(gh.Phi4(shape, -0.7, 3.0), phi)
    assert probe.potential[0].values[0, 0] == pytest.approx(phi4_action(phi, -0.7, 3.0), rel=1e-13)
    laplacian = sum(np.roll(phi, 1, mu) + np.roll(phi, -1, mu) - 2 * phi for mu in range(phi.ndim))
    np.testing.assert_allclose(
        probe.force()[..., 0, 0], laplacian + 0.7 * phi - phi**3 / 2, atol=1e-13
    )


THEORIES = [
    *(gh.GaugeTheory(shape, group, gh.Wilson(group.n**2 / 2)) for group, shape in GAUGE_CASES),
    gh.Phi4((3, 6), 1.0, 2.0),
]


def few_trajectories(theory, integrator="omf2", **options):
    method = gh.HMC(integrator=integrator, steps=2, length=0.6, jitter=0.2)
    return gh.sample(
        theory,
        **{
            "draws": 4,
            "warmup": 2,
            "chains": 3,
            "seed": 3,
            "init": "hot",
            "method": method,
            **options,
        },
    )


def assert_same_to_rounding(run, other):
    np.testing.assert_array_equal(run.stats["accepted"], other.stats["accepted"])
    np.testing.assert_allclose(run.stats["delta_h"], other.stats["delta_h"], atol=1e-9)
    np.testing.assert_allclose(run.final, other.final, atol=1e-10)
    assert run.stats["accepted"].any()


@pytest.mark.parametrize("theory", THEORIES, ids=repr)
def test_compiled_chains_equal_direct_numpy_chains(theory):
    assert_same_to_rounding(few_trajectories(theory), few_trajectories(theory, device="numpy"))


@pytest.mark.parametrize(
    ("theory", "integrator"),
    [(THEORIES[i], "omf2") for i in (0, 4, 6, 7)] + [(THEORIES[2], "force-gradient")],
    ids=repr,
)
def test_cuda_chains_equal_cpu_chains(theory, integrator, cuda):
    on_gpu = few_trajectories(theory, integrator, device=cuda)
    assert_same_to_rounding(on_gpu, few_trajectories(theory, integrator))


@pytest.mark.parametrize(
    ("theory", "chains"),
    [
        (gh.GaugeTheory((4, 6, 4, 4), SU(3), gh.Wilson(5.7)), 1),
        (gh.GaugeTheory((5, 3, 7), SU(2), gh.Wilson(3.0)), 3),
        (gh.Phi4((37, 50), -0.5, 2.0), 2),
    ],
    ids=repr,
)
def test_a_tuned_chain_is_bit_identical_for_any_threads_and_width(theory, chains, monkeypatch):
    # Or lattices this small would be left to one thread.
    monkeypatch.setattr("gaugehmc.jit.cpu._WORK_TO_WAKE_A_THREAD", 1)
    monkeypatch.setattr("gaugehmc.jit.cpu._WORK_TO_SHARE_A_LAUNCH", 0)
    devices = [Cpu(1), Cpu(2), Cpu(5), Cpu(1, lanes=2), Cpu(2, lanes=4), Cpu(2, lanes=8)]
    first, *others = (
        gh.sample(theory, draws=15, warmup=20, chains=chains, seed=5, init="hot", device=device)
        for device in devices
    )
    for run in others:
        assert run.method == first.method
        np.testing.assert_equal(run.stats, first.stats)
        np.testing.assert_equal(run.observables, first.observables)
        np.testing.assert_array_equal(run.final, first.final)


def test_a_chain_does_not_depend_on_how_many_run_beside_it():
    one, many = (few_trajectories(THEORIES[3], chains=chains, draws=30) for chains in (1, 6))
    np.testing.assert_array_equal(many.final[0], one.final[0])
    assert not np.allclose(many.final[1], one.final[0])


def test_each_chain_keeps_its_field_exactly_when_it_alone_rejects():
    theory = gh.GaugeTheory((4, 3), SU(3), gh.Wilson(6.0))
    watched = {
        "checksum": lambda u: np.sum(u.real * np.arange(u.size).reshape(u.shape)),
        "own": plaquette,
    }
    method = gh.HMC(integrator="leapfrog", steps=3, length=1.2)
    run = gh.sample(theory, draws=60, chains=5, seed=1, method=method, observables=watched)
    accepted = run.stats["accepted"]
    assert (accepted.any(axis=0) & ~accepted.all(axis=0)).sum() > 10
    np.testing.assert_array_equal(np.diff(run.observables["checksum"]) != 0, accepted[:, 1:])
    np.testing.assert_allclose(run.observables["plaquette"], run.observables["own"], atol=1e-14)


@pytest.mark.parametrize("theory", [gh.Phi4((6, 5), 1.0, 1.0), THEORIES[3]], ids=repr)
def test_an_overflowing_trajectory_is_counted_and_restores_the_field(theory):
    start = few_trajectories(theory).final
    run = few_trajectories(theory, init=start, method=gh.HMC(steps=3, length=1e200))
    assert run.stats["non_finite"].all()
    assert not run.stats["accepted"].any()
    np.testing.assert_array_equal(run.final, start)


@pytest.mark.parametrize("group", [U1(), SU(2), SU(3), SU(5)], ids=repr)
def test_long_runs_stay_on_the_group_to_rounding(group):
    theory = gh.GaugeTheory((2, 2), group, gh.Wilson(1.0))
    links = gh.sample(theory, draws=2000, warmup=0, seed=1, method=gh.HMC(steps=4, length=2)).final
    assert np.abs(links @ dagger(links) - np.eye(group.n)).max() < 8 * EPS
    assert group.n == 1 or np.abs(np.linalg.det(links) - 1).max() < 16 * EPS


def test_a_cold_start_thermalises_where_plain_hmc_rejects_everything():
    theory = gh.GaugeTheory((128, 128), U1(), gh.Wilson(2.0))
    options = {"draws": 100, "seed": 1, "method": gh.HMC(integrator="leapfrog", steps=16, length=1)}
    plain = gh.sample(theory, warmup=0, **options)
    assert not plain.stats["accepted"].any()
    assert "accepted only 0%" in str(plain)
    run = gh.sample(theory, **options)
    assert 0.3 < run.stats["accepted"].mean() < 0.95
    assert run.estimate("plaquette").mean == pytest.approx(0.6977746580, abs=0.004)


def test_warm_up_goes_on_while_the_action_drifts():
    theory = gh.GaugeTheory((64, 64), U1(), gh.Wilson(2.0))
    run = gh.sample(theory, draws=400, seed=1, init="hot", method=gh.HMC(steps=1, length=0.1))
    assert run.warmup > 2 * theory.default_warmup
    assert run.estimate("plaquette").mean == pytest.approx(0.6977746580, abs=0.02)


def test_a_start_in_single_precision_is_put_on_the_group_and_a_wrong_one_refused(rng):
    theory, links = THEORIES[3], haar(SU(3), rng, 2, 7, 2)
    probe = LatticeProbe(theory, links.astype(np.complex64))
    assert SU(3).distance(probe.host(probe.q)).max() < 20 * EPS
    for wrong in (0.0, np.nan, -links[1, 3, 0]):
        broken = links.copy()
        broken[1, 3, 0] = wrong
        with pytest.raises(gh.InputError, match=r"within .* of SU\(3\)"):
            gh.sample(theory, draws=1, init=broken)


@pytest.mark.parametrize("integrator", ["omf4", "force-gradient"])
def test_all_the_memory_that_a_run_takes_is_counted_before_any_is_taken(integrator, monkeypatch):
    events, check, zeros = [], Grid.check_memory, Cpu.zeros

    def counted(grid):
        events.append(("counted", sum(x.size for x in grid._buffers if x.dtype == np.float64)))
        check(grid)

    def taken(device, shape, dtype):
        events.append(("taken", np.prod(shape) * (dtype == np.float64)))
        return zeros(device, shape, dtype)

    monkeypatch.setattr(Grid, "check_memory", counted)
    monkeypatch.setattr(Cpu, "zeros", taken)
    action = gh.Iwasaki(2.0) + gh.Stout(0.1)(gh.Wilson(1.0))
    theory = gh.GaugeTheory((3, 4), SU(2), action, boundary="open")
    measure = ["polyakov", gh.Flow(0.1, every=2), gh.WilsonLoops(2, 2)]
    few_trajectories(
        theory, integrator, measure=measure, thermalise=0, init=np.tile(np.eye(2), (3, 4, 2, 1, 1))
    )
    assert [kind for kind, _ in events[:3]] == ["counted", "counted", "taken"]
    late = sum(size for _, size in events[2:]) - events[1][1]
    assert 0 <= late < 0.02 * events[1][1]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: gh.GaugeTheory((8,), SU(2), gh.Wilson(1)), "no plaquette"),
        (lambda: gh.GaugeTheory((2,) * 5, SU(2), gh.Wilson(1)), "1 to 4 extents"),
        (lambda: gh.GaugeTheory((4, 0), SU(2), gh.Wilson(1)), "extent"),
        (lambda: gh.GaugeTheory((4, 4), "SU(2)", gh.Wilson(1)), "group"),
        (lambda: gh.GaugeTheory((4, 4), SU(500), gh.Wilson(1)), "limit"),
        (lambda: gh.GaugeTheory((4, 4), SU(2), 6.0), "Wilson"),
        (lambda: gh.Wilson(np.inf), "finite"),
        (lambda: gh.Phi4((4,), 0.0, 0.0), "normalised"),
        (lambda: gh.sample(gh.Phi4((10**4,) * 4, 1, 1), draws=1), "GB of memory"),
        (lambda: gh.sample(THEORIES[0], draws=1, init="warm"), "cold, hot"),
        (lambda: gh.sample(THEORIES[0], draws=1, init=np.ones((5, 4))), "shape"),
    ],
)
def test_bad_theories_are_refused_with_the_cause(build, cause):
    with pytest.raises(gh.InputError, match=cause):
        build()
