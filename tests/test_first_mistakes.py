"""What a new user gets wrong is named, with what to write in its place."""

import numpy as np
import pytest

import gaugehmc as gh
from manifolds import U1, Drift, Euclidean, Manifold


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


class HalfALine(Manifold):
    shape, dtype, dimension, measure = (1,), np.float64, 1, "lebesgue"

    def momentum(self, q, normals):
        return normals

    def kinetic_energy(self, q, p):
        return np.sum(p * p, axis=-1) / 2

    def drift(self, q, p, dt):
        return Drift(q + self.speed * dt * p, p)

    def project(self, q):
        return q

    draw = project


class Line(HalfALine):
    def __init__(self, speed):
        self.speed, self.table, self._cache = speed, np.zeros(100), 0

    def force(self, q, gradient):
        return -self.speed * gradient

    def distance(self, q):
        return np.zeros_like(q[..., 0])


def test_a_manifold_that_lacks_methods_names_them():
    with pytest.raises(TypeError, match=r"distance.*force"):
        HalfALine()


def test_a_users_manifold_is_named_by_its_class_and_its_short_settings():
    assert repr(gh.Target(Line(2.0), lambda q: q @ q)) == "Target(Line(speed=2.0))"
