"""What a new user gets wrong is named, with what to write in its place."""

import numpy as np
import pytest

import gaugehmc as gh
from manifolds import U1, Euclidean, Implicit, Manifold, MatrixGroup


def test_a_space_that_is_looked_for_in_gaugehmc_is_pointed_to():
    with pytest.raises(AttributeError, match="from manifolds import SU"):
        _ = gh.SU
    with pytest.raises(AttributeError, match=r"no attribute 'nothing'$"):
        _ = gh.nothing


def test_the_estimate_of_an_array_gives_code_for_one_entry():
    theory, loops = gh.GaugeTheory((4, 4), U1(), gh.Wilson(1.0)), gh.WilsonLoops(2, 2)
    run = gh.sample(theory, draws=20, warmup=10, seed=1, measure=loops)
    with pytest.raises(gh.InputError, match="as in ") as error:
        run.estimate("wilson_loops")
    advised = eval(str(error.value).partition("as in ")[2], {"gh": gh, "run": run})
    assert advised == run.estimate("wilson_loop_2x2")


def test_an_unknown_name_does_not_list_every_coordinate():
    target = gh.Target(Euclidean(500), value_and_grad=lambda q: ((q * q).sum(axis=1) / 2, q))
    run = gh.sample(target, draws=2, warmup=0, seed=1, method=gh.HMC(steps=1, length=0.1))
    with pytest.raises(gh.InputError, match=r"choose from potential, .* and \d+ more$") as error:
        run.estimate("x")
    assert len(str(error.value)) < 500


class Ball(Manifold):
    def __init__(self, radius):
        self.radius, self.table, self._cache = radius, np.zeros(100), 0


def test_a_users_manifold_is_named_by_its_class_and_its_short_settings():
    assert repr(Ball(2.0)) == "Ball(radius=2.0)"


def test_a_manifold_that_lacks_attributes_names_them():
    with pytest.raises(gh.InputError, match="shape, dtype, dimension, measure"):
        gh.Target(Ball(2.0), lambda q: q @ q)


def test_a_list_of_constraints_is_told_to_be_one_function():
    with pytest.raises(ValueError, match="one function"):
        Implicit([lambda q: q @ q - 1, lambda q: q[0]], [0, 1, 0], measure="surface")


class FirstPhase(MatrixGroup):
    """diag(exp(iθ), 1), which the updates of U(2) would leave."""

    n, shape, dimension = 2, (2, 2), 1

    def from_coefficients(self, coefficients):
        return coefficients[..., None] * np.diag([1j, 0]) / np.sqrt(2)

    unpack_algebra = from_coefficients

    def pack_algebra(self, x):
        return np.sqrt(2) * x[..., 0, :1].imag

    def to_algebra(self, a):
        return self.unpack_algebra(self.pack_algebra(a))

    def project(self, q):
        return q[..., :1, :1] / np.abs(q[..., :1, :1]) * np.diag([1, 0]) + np.diag([0, 1])


@pytest.mark.parametrize("options", [{"method": gh.HeatBath()}, {"thermalise": 1}])
def test_the_heat_bath_refuses_a_users_group(options):
    theory = gh.GaugeTheory((4, 4), FirstPhase(), gh.Wilson(1.0))
    with pytest.raises(gh.InputError, match="no subgroups of FirstPhase"):
        gh.sample(theory, draws=1, warmup=0, seed=1, **options)
