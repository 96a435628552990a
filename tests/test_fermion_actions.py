"""Pseudofermion actions against dense matrices, and their forces against differences."""

import fermion_formulas as formulas
import numpy as np
import pytest
import scipy.linalg
from fermion_formulas import dirac_matrix, rough_links, schur_complement
from helpers import LatticeProbe
from hypothesis import given
from hypothesis import strategies as st

import gaugehmc as gh
from gaugehmc.fermions.inverter import Inverter
from gaugehmc.fermions.rational import inverse_root
from gaugehmc.jit import open_device
from gaugehmc.sampler.model import Request
from gaugehmc.sampler.randomness import Stream
from manifolds import SO, SU, U1, Sphere, U

pytestmark = pytest.mark.usefixtures("mixed_precision")

TIGHT = gh.Solver(action_tolerance=1e-13, force_tolerance=1e-12, rational_tolerance=1e-10)


def theory_of(group, shape, *fermions, **options):
    return gh.GaugeTheory(shape, group, gh.Wilson(0.0), fermions=fermions, **options)


class Probe(LatticeProbe):
    """With its pseudofermions drawn."""

    def __init__(self, theory, links, device="cpu"):
        super().__init__(theory, links, device=device)
        (self.sea,), (self.quarks,) = self.system.matter, theory.fermions
        self.inverter = Inverter.of(
            self.system.grid, theory.lattice, self.quarks.couplings, self.quarks.solver
        )
        self.even = formulas.is_even(links)
        self.drawn = self.sea.refresh(self.q, Stream(1, None, 0)).values[0, 0]

    def vector(self, field):
        return self.inverter.board.even.download(field).ravel()[self.even]

    def upload(self, field, vector):
        board, whole = self.inverter.board, np.zeros(len(self.even), complex)
        whole[self.even] = vector
        shape = board.lattice.shape
        board.even.upload(field, whole.reshape(1, *shape, 1, 2, len(shape) // 2, -1))
        return field


def dense_w(links, quarks):
    """γ₅D̂, and log |det| of the odd sites."""
    schur, odd = schur_complement(links, quarks.kappa, quarks.csw, abs(quarks.twisted_mass))
    d, n = links.shape[-3:-1]
    signs = np.resize(np.repeat(np.diag(formulas.gamma5(d)), n), len(schur))
    return signs[:, None] * schur, np.linalg.slogdet(odd)[1]


@pytest.mark.parametrize(
    ("group", "shape", "quarks"),
    [
        (U1(), (6, 4), gh.WilsonFermions(0.23)),
        (U1(), (4, 6), gh.WilsonFermions(0.23, csw=1.0, twisted_mass=0.1)),
        (SU(3), (2, 2, 2, 2), gh.WilsonFermions(0.13, csw=1.7, twisted_mass=0.2)),
    ],
    ids=repr,
)
def test_the_even_odd_determinant_is_that_of_the_whole_operator(group, shape, quarks, rng):
    links = rough_links(group, shape, rng)
    probe = Probe(theory_of(group, shape, quarks), links)
    inverter, board, size = probe.inverter, probe.inverter.board, probe.even.sum()
    columns = [
        probe.vector(inverter.operator.apply(1.0, 0.0, probe.upload(inverter.x, x), inverter.image))
        for x in np.eye(size)
    ]
    odd = size * np.log(0.5 / quarks.kappa)
    odd = board.odd.download(inverter.clover.log_det).sum() if quarks.csw else odd
    whole = dirac_matrix(links, quarks.kappa, quarks.csw, quarks.twisted_mass).toarray()
    assert np.linalg.slogdet(columns)[1] + odd == pytest.approx(np.linalg.slogdet(whole)[1], 1e-12)


def kernels(links, quarks):
    """The K of each term's action φ†Kφ."""
    w, _ = dense_w(links, quarks)

    def square(rho):
        shifted = w + 1j * rho * np.eye(len(w))
        return shifted, np.linalg.inv(shifted.conj().T @ shifted)

    found = []
    for rho, greater in quarks.two_flavour_terms:
        v = np.eye(len(w)) if greater is None else square(greater)[0]
        found.append(v @ square(rho)[1] @ v.conj().T)
    values, vectors = np.linalg.eigh(w)
    return found + [vectors / np.abs(values) @ vectors.conj().T] * (quarks.flavours % 2)


@pytest.mark.parametrize(
    "quarks",
    [
        gh.WilsonFermions(0.24, flavours=5, hasenbusch=[0.1, 0.5]),
        gh.WilsonFermions(0.24, csw=1.0, twisted_mass=-0.1, hasenbusch=0.3),
        gh.WilsonFermions(0.24, csw=1.0, flavours=1, solver=gh.Solver(precision="double")),
        gh.WilsonFermions(0.24, flavours=1, spectrum=[2.0, 2.1]),
    ],
    ids=repr,
)
def test_the_action_is_that_of_dense_matrices_whose_determinants_make_the_weight(quarks, rng):
    links, later = (rough_links(U1(), (6, 4), rng) for _ in range(2))
    probe = Probe(theory_of(U1(), (6, 4), quarks), links)
    fields = [probe.vector(term._phi) for term in probe.sea._terms]

    def expected(u):
        forms = (np.vdot(x, k @ x).real for x, k in zip(fields, kernels(u, quarks), strict=True))
        return sum(forms) - quarks.flavours * dense_w(u, quarks)[1] * bool(quarks.csw)

    assert probe.drawn == pytest.approx(expected(links), abs=1e-7)
    probe.system.grid.upload(probe.q, later[None])
    assert probe.sea.value(probe.q).values[0, 0] == pytest.approx(expected(later), rel=1e-9)
    # The integral over each φ gives 1/det K.
    weight = -sum(np.linalg.slogdet(k)[1] for k in kernels(later, quarks))
    assert weight == pytest.approx(
        quarks.flavours * np.linalg.slogdet(dense_w(later, quarks)[0])[1]
    )


def test_the_spectrum_that_is_seen_is_that_of_the_dense_operator(rng):
    links, quarks = rough_links(U1(), (8, 8), rng), gh.WilsonFermions(0.26, flavours=1)
    tally = Probe(theory_of(U1(), (8, 8), quarks), links).system.tally()
    values = scipy.linalg.svdvals(dense_w(links, quarks)[0])
    np.testing.assert_allclose(
        [tally.lowest[0, 0], tally.highest[0, 0]], values[[-1, 0]], rtol=1e-4
    )
    assert values[0] < quarks.spectrum_in(2)[1]


@given(st.floats(-7, -0.01), st.floats(-1, 2), st.floats(-13, -2))
def test_a_rational_function_is_as_accurate_as_was_asked(log_ratio, log_highest, log_error):
    highest, error = 10**log_highest, 10**log_error
    x = np.geomspace(highest * 10**log_ratio, highest, 2000)
    r = inverse_root(x[0], x[-1], error)
    by_poles = r.scale + np.sum(r.residues / (x[:, None] ** 2 + r.mu**2), axis=1)
    assert np.abs(x * by_poles - 1).max() < error + 2e-14
    root = 1 + np.sum(1j * r.root_residues / (x[:, None] + 1j * r.nu), axis=1)
    np.testing.assert_allclose(
        np.abs(root) ** 2 * by_poles, r.scale, rtol=1e-16 / 10**log_ratio * 100
    )


def tight(kappa, **options):
    return gh.WilsonFermions(kappa, solver=TIGHT, **options)


def slow(*args):
    return pytest.param(*args, marks=pytest.mark.slow)


FORCES = [
    (U1(), (4, 6), [tight(0.23, flavours=3, hasenbusch=0.3)], "cpu"),
    (
        U1(),
        (6, 4),
        [tight(0.2, csw=1.0, flavours=1), tight(0.22, csw=0.5, twisted_mass=0.2)],
        "cpu",
    ),
    (SU(2), (4, 4), [tight(0.2, twisted_mass=0.2, hasenbusch=0.4, stout=gh.Stout(0.1, 2))], "cpu"),
    (SU(3), (2, 2, 2, 2), [tight(0.12)], "cpu"),
    slow(SU(3), (2, 4, 2, 2), [tight(0.12, csw=1.5, flavours=3, hasenbusch=0.5)], "cpu"),
    slow(SU(3), (4, 2, 6, 4), [tight(0.12, csw=1.0, twisted_mass=0.1, stout=gh.Stout(0.1))], "cpu"),
    slow(U1(), (2, 4, 2, 4), [tight(0.11, csw=1.0, flavours=1)], "cpu"),
    slow(SU(4), (2, 2, 2, 2), [tight(0.11, csw=1.0)], "cpu"),
    slow(SU(5), (2, 4), [tight(0.2, csw=1.0)], "numpy"),
    slow(SO(3), (4, 2), [tight(0.2, csw=1.0)], "numpy"),
    slow(U(2), (4, 2), [tight(0.2, csw=1.0, twisted_mass=0.1)], "numpy"),
]


def assert_force_is_the_slope(theory, q, device, rng):
    manifold, moves = theory.manifold, theory.completed(None).moves(theory.term_count)
    bench = theory.bench(Request(open_device(device), 4, 1, moves, {}))
    q = q.reshape(1, -1, *manifold.shape)
    bench.anchor(q)
    p = manifold.momentum(q, rng.normal(size=(*q.shape[:2], manifold.normals_per_momentum)))
    force, h = bench.force(q), 2e-4
    work = np.sum(manifold.kinetic_energy(q, p + force) - manifold.kinetic_energy(q, p - force)) / 2
    actions = bench.potential(
        np.concatenate([manifold.drift(q, p, k * h).q for k in (-2, -1, 1, 2)])
    )
    size = np.sqrt(2 * np.sum(manifold.kinetic_energy(q, force)))
    assert size > 0.5
    assert actions @ [1, -8, 8, -1] / (12 * h) == pytest.approx(-work, abs=1e-7 * size)


@pytest.mark.parametrize(("group", "shape", "fermions", "device"), FORCES, ids=repr)
def test_every_force_is_the_slope_of_its_action(group, shape, fermions, device, rng):
    theory = theory_of(group, shape, *fermions)
    assert_force_is_the_slope(theory, rough_links(group, shape, rng), device, rng)


def test_fermions_can_share_a_lattice_with_site_fields(rng):
    higgs = gh.Loops(lambda a, u, b: (a[0] * u[0, 0] * b[1]).real, "phi", "mu", "phi@mu")
    quarks, fields = tight(0.2, csw=1.0, stout=gh.Stout(0.1)), {"phi": Sphere(2)}
    theory = gh.GaugeTheory((4, 4), U1(), higgs, fermions=quarks, site_fields=fields)
    q = theory.manifold.draw(rng.normal(size=(16, *theory.manifold.shape)))
    assert_force_is_the_slope(theory, q, "numpy", rng)


@pytest.mark.parametrize("precision", ["mixed", "double"])
@pytest.mark.parametrize("tolerance", [1e-4, 1e-12])
def test_every_shift_is_solved_to_its_true_residual(precision, tolerance, rng):
    quarks = gh.WilsonFermions(0.25, flavours=1, solver=gh.Solver(precision=precision))
    links = rough_links(U1(), (8, 6), rng)
    probe, (w, _) = Probe(theory_of(U1(), (8, 6), quarks), links), dense_w(links, quarks)
    b, rhos = rng.normal(size=len(w)) + 0j, np.geomspace(1e-3, 30, 25)
    source, residuals = probe.upload(probe.inverter.board.work("source"), b), []
    for k in probe.inverter.solve_each(rhos, source, tolerance):
        x = probe.vector(probe.inverter.x)
        residuals.append(np.linalg.norm(b - w @ (w @ x) - rhos[k] ** 2 * x) / np.linalg.norm(b))
    assert len(residuals) == 25
    assert tolerance / 100 < max(residuals) < 1.01 * tolerance


def test_the_error_of_the_action_is_of_second_order_in_the_residual(rng):
    links, later = (rough_links(U1(), (8, 8), rng) for _ in range(2))
    values = []
    for tolerance in (1e-5, 1e-13):
        quarks = gh.WilsonFermions(0.23, solver=gh.Solver(action_tolerance=tolerance))
        probe = Probe(theory_of(U1(), (8, 8), quarks), links)
        probe.system.grid.upload(probe.q, later[None])
        values.append(probe.sea.value(probe.q).values[0, 0])
    assert 0 < 1 - values[0] / values[1] < 1e-8


def test_the_default_tolerance_bounds_the_action_error_on_the_largest_lattices():
    assert gh.Solver().for_action(6 * 8**4) == 1e-10
    components = 6 * 64**3 * 128
    assert gh.Solver().for_action(components) * components <= 1e-4
