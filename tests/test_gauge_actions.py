"""Values against whole-array formulas, and forces against their finite differences."""

import itertools

import gauge_formulas as plain
import numpy as np
import pytest
from fermion_formulas import transformed
from gauge_formulas import assert_is_force, path, random_links, trace
from helpers import LatticeProbe, dagger, haar
from hypothesis import given
from hypothesis import strategies as st

import gaugehmc as gh
from gaugehmc.lattice.gauge.paths import expand
from manifolds import SO, SU, U1, Euclidean, Sphere, U

PLAQUETTE = "mu nu -mu -nu"

# Group, shape, open boundaries, twist.
SETTINGS = [
    (U1(), (5, 4), False, {}),
    (U1(), (2, 3, 1, 4), True, {}),
    (SU(2), (3, 4, 5), True, {"xy": 1}),
    (SU(3), (2, 7), False, {"xt": 2}),
    (SU(3), (3, 2, 4, 5), False, {"xy": 1, "zt": 2, "xt": 1}),
    (SU(3), (2, 3, 2, 4), True, {}),
    (SU(5), (3, 2), False, {"xt": 2}),
    (SO(3), (3, 2, 2), False, {}),
]
settings = pytest.mark.parametrize(("group", "shape", "is_open", "twist"), SETTINGS, ids=str)


def check(action, formula, group, links, rng, twist=None, **options):
    value, force = gh.action_and_force(gh.GaugeField(links, group, twist), action, **options)
    assert value == pytest.approx(formula(links), rel=1e-12)
    assert_is_force(force, formula, links, group, rng)
    return force


@settings
def test_improved_anisotropic_actions(group, shape, is_open, twist, rng):
    links = random_links(group, shape, rng, is_open=is_open)
    force = check(
        gh.Iwasaki(2.5, anisotropy=1.7),
        lambda u: plain.action(u, 2.5, -0.331, 1.7, is_open, twist),
        *(group, links, rng, twist),
    )
    assert force[..., -1, -1, :, :].any() != is_open


@pytest.mark.parametrize("name", plain.C1)
def test_each_named_action_has_its_coefficient(name, rng):
    links = random_links(SU(2), (3, 4), rng)
    check(getattr(gh, name)(2.0), lambda u: plain.action(u, 2.0, plain.C1[name]), SU(2), links, rng)


def test_actions_add_and_scale(rng):
    links = random_links(SU(2), (3, 4), rng)
    action = sum([np.float64(2) * gh.Wilson(1.0), -gh.Symanzik(1.0) / 4]) - gh.Wilson(0.5) * 3
    check(
        action, lambda u: plain.action(u, 0.5) - plain.action(u, 0.25, -1 / 12), SU(2), links, rng
    )
    assert (
        repr(action)
        == "2.0 * Wilson(beta=1.0) + -0.25 * Symanzik(beta=1.0) + -3.0 * Wilson(beta=0.5)"
    )


@pytest.mark.parametrize(
    ("group", "shape", "is_open", "twist"), SETTINGS[:4] + SETTINGS[5:], ids=str
)
def test_an_action_of_stout_links(group, shape, is_open, twist, rng):
    links = random_links(group, shape, rng, is_open=is_open)
    options = {"is_open": is_open, "twist": twist}
    check(
        gh.Wilson(0.7) + gh.Stout(0.13, steps=2)(gh.Wilson(2.0)),
        lambda u: (
            plain.action(u, 0.7, **options)
            + plain.action(plain.stout(u, 0.13, 2, **options), 2.0, **options)
        ),
        *(group, links, rng, twist),
    )


def test_strong_spatial_and_nested_smearing(rng):
    check(
        gh.Stout(0.9, spatial=True)(2 * gh.Stout(-0.1)(gh.Wilson(1.0))),
        lambda u: plain.action(plain.stout(plain.stout(u, 0.9, axes=2), -0.1), 2.0),
        *(SU(2), random_links(SU(2), (3, 2, 3), rng), rng),
    )


def planes(links):
    return itertools.combinations(range(links.shape[-3]), 2)


def over_plaquettes(function):
    return lambda u: sum(function(plain.rectangle(u, *plane)).sum() for plane in planes(u))


OWN = {
    "fundamental and adjoint": (
        gh.Loops(lambda p, b: -b * abs(np.trace(p) + 1) ** 2, PLAQUETTE, couplings=[0.7]),
        over_plaquettes(lambda p: -0.7 * abs(trace(p) + 1) ** 2),
    ),
    "not of the trace alone": (
        gh.Loops(lambda p: np.trace(p @ p).imag + np.sin(p[0, -1].real), "μ ν −μ −ν"),
        over_plaquettes(lambda p: trace(p @ p).imag + np.sin(p[..., 0, -1].real)),
    ),
    "one entry": (
        gh.Loops(lambda p: p[0, -1].real, PLAQUETTE),
        over_plaquettes(lambda p: p[..., 0, -1].real),
    ),
    "Polyakov potential": (
        gh.Loops(lambda p: np.log(1 + abs(np.trace(p)) ** 2) + np.trace(p).real, "t*"),
        lambda u: np.sum(np.log(1 + abs(p := trace(path(u, 2, 2, 2, 2, 2))) ** 2) + p.real),
    ),
    "every winding loop": (
        gh.Loops(lambda p: np.trace(p @ p).real, "mu*"),
        lambda u: sum(trace(path(u, *[mu] * 2 * u.shape[mu])).real.sum() for mu in range(3)),
    ),
    "two loops": (
        gh.Loops(lambda a, b: np.trace(a @ dagger(b)).real ** 2, "i t -i -t", "-i -t i t"),
        lambda u: sum(
            np.sum(trace(path(u, i, 2, ~i, ~2) @ dagger(path(u, ~i, ~2, i, 2))).real ** 2)
            for i in range(2)
        ),
    ),
    "bent": (
        gh.Loops(lambda p: np.trace(p).real, "x, y, t, -x, -y, -t"),
        lambda u: trace(path(u, 0, 1, 2, ~0, ~1, ~2)).real.sum(),
    ),
}


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("group", [U1(), SU(3)], ids=str)
def test_own_functions_of_loops(name, group, rng):
    check(*OWN[name], group, random_links(group, (3, 2, 5), rng), rng)


@pytest.mark.parametrize("group", [U(2), SU(5)], ids=str)
def test_own_functions_for_other_groups_and_in_numpy(group, rng):
    for device in ("cpu", "numpy"):
        check(
            *OWN["not of the trace alone"],
            group,
            random_links(group, (3, 2), rng),
            rng,
            device=device,
        )


@settings
def test_the_wilson_action_as_ones_own_gives_the_same_chain(group, shape, is_open, twist):
    own = gh.Loops(lambda p, beta: beta * (1 - np.trace(p).real / len(p)), PLAQUETTE, couplings=[2])
    options = {"boundary": "open" if is_open else "periodic", "twist": twist}
    method = gh.HMC(integrator="omf2", steps=3, length=0.5)
    ours, built_in = (
        gh.sample(
            gh.GaugeTheory(shape, group, x, **options), draws=3, warmup=2, seed=1, method=method
        )
        for x in (own, gh.Wilson(2.0))
    )
    assert ours.stats["accepted"].any()
    np.testing.assert_allclose(ours.final, built_in.final, atol=1e-11)
    for name in ("plaquette", "action"):
        np.testing.assert_allclose(ours.observables[name], built_in.observables[name], rtol=1e-11)
    assert ours.final[..., -1, -1, :, :].any() != is_open


def test_a_function_needs_no_value_on_loops_that_open_boundaries_cut(rng):
    links = random_links(SU(2), (4, 3), rng, spread=0.1, is_open=True)
    # A gauge transformation of the last slice, after which cut loops have a trace near -2.
    links[::2, -2, 1] *= -1
    links[:, -1, 0] *= -1
    action = gh.Loops(lambda p: -np.log(np.trace(p).real), PLAQUETTE)
    value, force = gh.action_and_force(links, action)
    assert value == pytest.approx(-np.log(trace(plain.rectangle(links, 0, 1))[:, :-1].real).sum())
    assert np.isfinite(force).all()


def doublet(phi):
    return phi[..., :2] + 1j * phi[..., 2:]


def hopping(phi, u, ahead, kappa):
    return -2 * kappa * np.vdot(doublet(phi), u @ doublet(ahead)).real


@pytest.mark.parametrize("smears", [False, True])
def test_links_coupled_to_site_fields(smears, rng):
    shape, smear = (3, 2, 4), gh.Stout(0.1) if smears else lambda action: action
    matter = gh.Loops(hopping, "phi", "mu", "phi@mu", couplings=[0.3])
    matter += gh.Loops(
        lambda phi, s, p: (phi @ phi) ** 2 * s[0] * np.trace(p).real,
        "phi",
        "spin @ -x",
        "x t -x -t",
    )
    fields = {"phi": Euclidean(4), "spin": Sphere(3)}
    theory = gh.GaugeTheory(shape, SU(2), gh.Wilson(2.0) + smear(matter), site_fields=fields)

    def formula(flat):
        links, phi, spin = theory.manifold.to_user(flat)
        u = plain.stout(links, 0.1) if smears else links
        hops = (
            np.einsum(
                "...a,...ab,...b", doublet(phi).conj(), path(u, mu), doublet(np.roll(phi, -1, mu))
            )
            for mu in range(3)
        )
        mixed = (
            np.sum(phi**2, -1) ** 2
            * np.roll(spin, 1, 0)[..., 0]
            * trace(path(u, 0, 2, ~0, ~2)).real
        )
        return plain.action(links, 2.0) - 0.6 * sum(hops).real.sum() + mixed.sum()

    space = theory.manifold
    q = space.draw(rng.normal(size=theory.state_shape))
    probe = LatticeProbe(theory, q)
    assert sum(x.values[0, 0] for x in probe.potential) == pytest.approx(formula(q), rel=1e-12)
    p = space.momentum(q, rng.normal(size=(*shape, space.normals_per_momentum)))
    force = probe.force()[..., 0, :]
    work = np.sum(space.kinetic_energy(q, p + force) - space.kinetic_energy(q, p - force)) / 2
    plus, minus = (formula(space.drift(q, p, h).q) for h in (1e-5, -1e-5))
    assert work == pytest.approx(-(plus - minus) / 2e-5, rel=1e-7)


@pytest.mark.parametrize(
    "action", [gh.DBW2(1.0), gh.Stout(0.1)(gh.Symanzik(1.0)), OWN["two loops"][0]], ids=repr
)
def test_actions_are_gauge_invariant_with_a_twist(action, rng):
    shape = (3, 2, 5)
    links, gauge = haar(SU(3), rng, *shape, 3), haar(SU(3), rng, *shape)
    g = gauge[..., None, :, :]
    before, after = (
        gh.action_and_force(gh.GaugeField(u, twist={"yt": 1}), action)
        for u in (links, transformed(links, gauge))
    )
    assert after[0] == pytest.approx(before[0], rel=1e-12)
    np.testing.assert_allclose(after[1], g @ before[1] @ dagger(g), atol=1e-11)


@pytest.mark.parametrize("n", [2, 3])
def test_twist_eaters_have_no_action(n):
    """Clock and shift matrices on the last links commute up to the twist."""
    phase = np.exp(1j * np.pi * (n - 1) / n)
    links = np.tile(np.eye(n, dtype=complex), (3, 4, 2, 3, 1, 1))
    links[-1, :, :, 0] = phase * np.roll(np.eye(n), 1, axis=0)
    links[:, -1, :, 1] = phase * np.diag(np.exp(2j * np.pi * np.arange(n) / n))
    twisted = gh.GaugeField(links, twist={"xy": 1})
    assert gh.action_and_force(twisted, gh.Iwasaki(1.0))[0] == pytest.approx(0, abs=1e-12)
    assert gh.measure(twisted, "energy_clover")["energy_clover"] == pytest.approx(0, abs=1e-12)
    assert gh.action_and_force(links, gh.Wilson(1.0))[0] > 1
    assert gh.GaugeField(links, twist={"YX": -1 - n}).twist == {"xy": 1}


@pytest.mark.parametrize(
    ("paths", "uses"),
    [
        ([PLAQUETTE], 6),
        (["mu*2 nu -mu*2 -nu"], 12),
        (["i j -i -j"], 3),
        (["i t-i-t"], 3),
        (["mu*"], 4),
        (["mu nu rho -mu -nu -rho"], 12),
    ],
)
def test_each_loop_is_counted_once(paths, uses):
    assert len(expand(paths, (4, 4, 4, 4))) == uses


@given(
    st.lists(
        st.sampled_from(["mu", "nu", "t", "i", "-", "*", "2", " ", " ", "@", "phi", ",", "?", "²"])
    )
)
def test_a_path_is_read_or_refused_but_never_crashes(pieces):
    try:
        uses = expand(["".join(pieces)], (3, 4, 5), ["phi"])
    except gh.InputError as error:
        assert "\n" not in str(error)
    else:
        assert all(x.field or x.path.is_closed((3, 4, 5)) for (x,) in uses)


def theory(action=gh.Wilson(1.0), shape=(4, 4), group=SU(2), **options):  # noqa: B008
    return gh.GaugeTheory(shape, group, action, **options)


def real_trace(p):
    return np.trace(p).real


@pytest.mark.parametrize(
    ("word", "boundary", "time"),
    [("t*5", "periodic", 5), ("t*", "periodic", 2), ("x t*3 -x -t*3", "open", 4)],
)
def test_the_small_lattice_for_verify_still_holds_every_loop(word, boundary, time):
    large = theory(gh.Wilson(1.0) + gh.Loops(real_trace, word), (5, 5), boundary=boundary)
    assert large.shrunk(24).shape == (2, time)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: theory(gh.Loops(real_trace, "mu nu -mu")), "not closed"),
        (lambda: theory(gh.Loops(real_trace, "mu up -mu")), "'up' .* is not a step"),
        (lambda: theory(gh.Loops(real_trace, "x y -x -y")), "axes x, t, and no y"),
        (lambda: theory(gh.Loops(real_trace, "i j -i -j")), "more than 2 dimensions"),
        (lambda: theory(gh.Loops(real_trace, "phi@mu")), "site field called 'phi'"),
        (lambda: theory(gh.Loops(real_trace, "t*"), (2, 500)), "128 links"),
        (lambda: theory(gh.Loops(real_trace, PLAQUETTE, "t*")), "2 arguments"),
        (lambda: theory(gh.Loops(real_trace, "t*"), boundary="open"), r"'t\*'.* fit between"),
        (lambda: gh.Loops(PLAQUETTE, real_trace), "a function, then a path"),
        (lambda: theory(boundary="closed"), "periodic, open"),
        (lambda: theory(shape=(4, 1), boundary="open"), "at least 2"),
        (lambda: theory(twist={"xt": 1}, boundary="open"), "spatial planes"),
        (lambda: theory(twist={"xx": 1}), "two of the axes"),
        (lambda: theory(twist={"xt": 0.5}), "whole number"),
        (lambda: theory(twist={"xt": 1}, group=U1()), r"SU\(N\)"),
        (lambda: theory(site_fields={"links": Sphere(3)}), "cannot be called"),
        (lambda: theory(gh.Stout(0.1, spatial=True)(gh.Wilson(1))), "two spatial"),
        (lambda: gh.Wilson(1.0, anisotropy=0), "positive"),
        (lambda: np.inf * gh.Wilson(1.0), "finite"),
    ],
)
def test_bad_actions_are_refused_with_the_cause(build, cause):
    with pytest.raises(gh.InputError, match=cause):
        build()


def test_a_complex_function_is_refused():
    with pytest.raises(gh.TraceError, match=r"take \.real"):
        theory(gh.Loops(np.trace, PLAQUETTE))
